"""A rehearsed call is one operator, and is replayed only where it would have come out the same."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import flashnorm
from flashnorm.fusion import replay
from flashnorm.fusion.replay import replayed
from flashnorm.runtime.plan import recording
from tests.support.models import batch, build, step
from tests.support.stand_in import kernels_in, stand_in_gpu

NORM = flashnorm.Norm("rms")


@pytest.fixture(autouse=True)
def hopper():
    with stand_in_gpu():
        yield


def leaf(*shape):
    return torch.ones(shape, dtype=torch.bfloat16, requires_grad=True)


def rehearsals():
    return mock.patch.object(replay, "Rehearsal", wraps=replay.Rehearsal)


@pytest.mark.parametrize("kind", ["plain", "right padding"])
@pytest.mark.parametrize("family", ["Qwen3", "Llama", "Gemma 3", "OLMo 2", "GPT-2", "BERT"])
def test_a_layer_is_one_operator_and_a_second_step_rehearses_nothing(family, kind):
    model, inputs = flashnorm.patch(build(family, head_dim=64)).bfloat16(), batch(family, kind)
    step(model, inputs)
    with recording() as plans, rehearsals() as rehearsed:
        step(model, batch(family, kind))
    of_layers = [plan for plan in plans if len(plan.routes) > 1]
    assert len(of_layers) == 4 and len(plans) <= 6
    assert rehearsed.call_count == 0


def test_the_layers_of_a_model_share_a_rehearsal_for_a_new_length():
    model = flashnorm.patch(build("Llama", head_dim=64, layers=4)).bfloat16()
    with rehearsals() as rehearsed:
        step(model, batch("Llama", tokens=37))
    assert rehearsed.call_count == 1


def test_a_number_that_only_equals_the_last_one_is_checked_again():
    q = leaf(1, 8, 2, 64)
    flashnorm.flashnorm_attn_func(q, q, q, causal=True)
    with pytest.raises(TypeError, match="causal"):
        flashnorm.flashnorm_attn_func(q, q, q, causal=1)


def test_one_tensor_in_two_places_is_not_taken_for_two():
    x, other, up, down = leaf(9, 64), leaf(9, 64), leaf(64, 64), leaf(64, 64)
    for residual in (x, other, x):
        out = flashnorm.norm_mlp(x, up, down, norm=NORM, activation="gelu", residual=residual)
        assert (torch.autograd.grad(out.sum(), other, allow_unused=True)[0] is None) == (residual is x)


def test_each_setting_has_its_own_entry():
    x, weight = leaf(9, 64), leaf(64, 64)
    assert flashnorm.norm_linear(x, weight, norm=NORM).requires_grad
    with torch.no_grad():
        assert not flashnorm.norm_linear(x, weight, norm=NORM).requires_grad
    with torch.autocast("cpu", torch.float16):
        assert flashnorm.norm_linear(x, weight, norm=NORM).dtype == torch.float16
    with flashnorm.backend("reference"), recording() as plans:
        flashnorm.norm_linear(x, weight, norm=NORM)
    assert [plan.route.name for plan in plans] == ["reference"]


def cut(function):
    return replayed(lambda x, w: flashnorm.norm_rope(function(flashnorm.norm_linear(x, w, norm=NORM)), NORM))


@pytest.mark.parametrize(
    ("between", "operators"),
    [
        (lambda x: x.view(9, 2, 64), 1),
        (lambda x: x.view(9, 2, 64).transpose(0, 1), 1),
        (lambda x: x.view(9, 2, 64)[:, :1], 2),  # the other part would have no gradient
        (lambda x: x.view(9, 1, 128).expand(9, 2, 128), 2),
        (lambda x: x.view(9, 2, 64).detach(), 2),
        (lambda x: x.view(9, 2, 64).transpose(0, 1).contiguous(), 2),
        (lambda x: x.view(9, 2, 64) * 2, 2),
    ],
)
def test_only_views_whose_gradient_is_known_join_two_calls(between, operators):
    with recording() as plans:
        cut(between)(leaf(9, 64), leaf(128, 64))
    assert len(plans) == operators and "NormForward" in kernels_in(plans)


def test_a_rehearsal_has_no_effect_and_keeps_no_tensor():
    function, x = cut(lambda x: torch.nn.functional.dropout(x.view(9, 2, 64))), leaf(9, 64)
    states = []
    for _ in range(2):
        torch.manual_seed(0)
        function(x, leaf(128, 64))
        states.append(torch.get_rng_state())
    assert torch.equal(*states)
    gc.disable()
    try:
        cut(lambda x: x.view(9, 2, 64))(x, leaf(128, 64))
        gone = weakref.ref(x)
        del x
        assert gone() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("observed", ["forward", "backward"])
def test_a_recomputation_keeps_what_its_forward_kept_although_only_one_is_observed(observed):
    model = flashnorm.patch(build("Llama", head_dim=64)).bfloat16().train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    modes = {observed: FlopCounterMode(display=False)}
    with modes.get("forward", contextlib.nullcontext()):
        loss = model(**batch("Llama"))[0].sum()
    with modes.get("backward", contextlib.nullcontext()):
        loss.backward()
    assert all(x.grad is not None for x in model.parameters())
