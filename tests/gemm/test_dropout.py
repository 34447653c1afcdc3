"""`dropout_p` of the linear functions and their modules, and the seeds that the kernels are given."""

import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import flashnorm
from flashnorm import nn
from flashnorm.__main__ import main
from flashnorm.gemm import limits
from flashnorm.runtime.plan import recording
from tests.support.dropout_problems import seeded_step, with_dropout
from tests.support.graphs import compiled, without_inductor
from tests.support.linear_problems import routed
from tests.support.models import batch
from tests.support.stand_in import stand_in_gpu, traced_as_on_a_gpu

NORM = flashnorm.Norm("rms")
# Each call, and its formula
CALLS = {
    "linear_norm": (
        lambda x, w, p: flashnorm.linear_norm(x, w, norm=NORM, residual=x, dropout_p=p),
        lambda x, w, p: normed(F.dropout(x @ w.T, p) + x),
    ),
    "late": (
        lambda x, w, p: flashnorm.linear_norm(x, w, norm=NORM, residual=x, residual_after_norm=True, dropout_p=p),
        lambda x, w, p: x + F.dropout(normed(x @ w.T), p),
    ),
    "linear_norm_linear": (
        lambda x, w, p: flashnorm.linear_norm_linear(x, w, w, norm=NORM, dropout_p=p),
        lambda x, w, p: normed(F.dropout(x @ w.T, p)) @ w.T,
    ),
    "norm_mlp": (
        lambda x, w, p: flashnorm.norm_mlp(x, w, w, norm=NORM, activation="relu", residual=x, dropout_p=p),
        lambda x, w, p: F.dropout((normed(x) @ w.T).relu() @ w.T, p) + x,
    ),
}
each_call = pytest.mark.parametrize("name", CALLS)


def normed(x):
    return F.rms_norm(x, x.shape[-1:], eps=NORM.eps)


def seeded(function, *args):
    torch.manual_seed(0)
    return function(*args)


@each_call
@pytest.mark.parametrize("rate", [0, 0.3, 1])
def test_the_formulas(name, rate):
    x, weight = torch.randn(2, 9, 16), torch.randn(16, 16)
    torch.testing.assert_close(*[seeded(function, x, weight, rate) for function in CALLS[name]])


@each_call
@pytest.mark.parametrize(
    ("rate", "error"), [(-0.1, ValueError), (1.5, ValueError), (torch.nan, ValueError), ("0.1", TypeError)]
)
def test_a_bad_rate_is_refused(name, rate, error):
    with pytest.raises(error, match="dropout_p"):
        CALLS[name][0](torch.randn(9, 16), torch.randn(16, 16), rate)


@pytest.mark.parametrize(
    "make",
    [
        lambda **given: nn.LinearNorm(16, 16, norm="rms", **given),
        lambda **given: nn.LinearNormLinear(16, 16, 16, norm="rms", **given),
        lambda **given: nn.NormMLP(16, 16, norm="rms", activation="silu", **given),
    ],
)
def test_a_module_drops_only_in_training(make):
    x, plain, module = torch.randn(9, 16), seeded(make), seeded(lambda: make(dropout_p=0.5))
    assert not torch.allclose(module(x), plain(x)) and "dropout_p=0.5" in repr(module)
    assert torch.equal(module.eval()(x), plain(x))
    del module.dropout_p  # as an older version pickled it
    assert torch.equal(pickle.loads(pickle.dumps(module.train()))(x), plain(x))
    with pytest.raises(ValueError, match="dropout_p must be between 0 and 1"):
        make(dropout_p=2)


@pytest.mark.sweep
@pytest.mark.parametrize("function", ["linear_norm", "norm_mlp"])
def test_the_command_checks_a_call_with_dropout(function, capsys):
    sizes = ["--rows", "40", "--in-features", "16"]
    assert not main(["check", "--function", function, *sizes, "--residual", "--dropout", "0.2"])
    assert "dropout_p=0.2" in capsys.readouterr().out


@pytest.fixture
def seeds():
    """Gets those that each launch is given, in order."""
    found = []

    def action(launch):
        own = [view.buffer for view in launch.views if (view.dtype, view.shape, view.offset) == (torch.int32, (2,), 0)]
        return lambda buffers, _: found.extend(tuple(buffers[i].tolist()) for i in own if buffers[i].shape == (2,))

    with stand_in_gpu(launch=action):
        yield found


def drawn(seeds, function, *args):
    """The different ones, in the order of their first use."""
    seeds.clear()
    function(*args)
    return [*dict.fromkeys(seeds)]


@pytest.mark.parametrize(("family", "dropouts"), [("BERT", 2), ("LoRA", 7)])
def test_each_dropout_has_its_own_seed_which_the_backward_and_a_recomputation_use(seeds, family, dropouts):
    model, inputs = with_dropout(family, head_dim=64).bfloat16(), batch(family) | {"use_cache": False}
    model.enable_input_require_grads()
    first = drawn(seeds, seeded_step, model, inputs)
    assert len(first) == 2 * dropouts
    assert drawn(seeds, seeded_step, model, inputs) == first
    assert {*first}.isdisjoint(drawn(seeds, lambda: model(**inputs)))
    for reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert drawn(seeds, seeded_step, model, inputs) == first


@pytest.mark.parametrize(("family", "autocast"), [("BERT", False), ("BERT", True), ("GPT-2", True), ("LoRA", False)])
def test_a_layer_is_one_operator(seeds, family, autocast):
    model, inputs = with_dropout(family, head_dim=64, layers=1), batch(family) | {"use_cache": False}
    model = model if autocast else model.bfloat16()
    with recording() as plans, routed(fused=True):
        seeded_step(model, inputs, torch.autocast("cpu", enabled=autocast)(model.__call__))
    forward, backward = [plan for plan in plans if len(plan.routes) > 1]
    assert len(forward.routes) == 5 and "DropoutPass" not in forward.kernels
    assert backward.kernels.count("DropoutPass") == (0 if family == "LoRA" else 1 + (family == "BERT" and autocast))


@pytest.mark.parametrize("name", ["late", "norm_mlp"])
def test_a_compiled_call_has_one_seed_for_both_directions(seeds, name):
    x, weight = torch.ones(9, 64).bfloat16().requires_grad_(), torch.ones(64, 64).bfloat16()
    with traced_as_on_a_gpu():
        call = torch.compile(CALLS[name][0], backend="aot_eager", fullgraph=True)
        first, second = [drawn(seeds, lambda: call(x, weight, 0.1).sum().backward()) for _ in range(2)]
    assert len(seeds) == 2 and len(first) == 1 and first != second


@pytest.mark.parametrize("forward_pays", [False, True])
def test_the_backend_fuses_the_same_dropout_with_and_without_gradients(seeds, monkeypatch, forward_pays):
    """A reentrant checkpoint runs it both ways. The backward has fused kernels in any case."""
    if not forward_pays:
        slower = dict.fromkeys(("for_table", "for_sum", "for_whole_rows"), lambda *sizes: limits.SLOWER)
        monkeypatch.setattr("flashnorm.gemm.forward.limits", SimpleNamespace(**slower))

    def layers(x, first, second):
        return F.linear(normed(F.dropout(F.linear(x, first), 0.1) + x), second)

    x, *weights = [torch.ones(shape).bfloat16().requires_grad_() for shape in ((9, 64), (64, 64), (64, 64))]
    with traced_as_on_a_gpu(), without_inductor(), routed(fused=True):
        call = compiled(layers)
        with torch.no_grad():
            without = seeded(drawn, seeds, call, x, *weights)
        assert seeded(drawn, seeds, call, x, *weights) == without
    assert len(without) == forward_pays
