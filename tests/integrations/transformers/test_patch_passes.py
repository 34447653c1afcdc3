"""The passes that a patched model's step is spared on a GPU, and when it must keep them."""

import copy
import math
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import flashnorm
from flashnorm.runtime.plan import recording
from tests.support.linear_problems import routed
from tests.support.models import batch, build, step, with_lora
from tests.support.rounding_problems import converted_in
from tests.support.stand_in import B200, H100, kernels_in, stand_in_gpu

TOKENS = 300


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.rounded = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.overloadpacket.__name__)
        if self.names[-1] == "_to_copy" and (args[0].dtype, kwargs.get("dtype")) == (torch.float32, torch.bfloat16):
            self.rounded.append(args[0].shape)
        return operator(*args, **(kwargs or {}))


def kernels_of(model, family, card=H100):
    with stand_in_gpu(card), routed(fused=True), recording() as plans:
        step(model, batch(family, "right padding", TOKENS))
    return kernels_in([plan for plan in plans if plan.program])


def patched(family, **settings):
    return flashnorm.patch(build(family, head_dim=64, layers=1, **settings)).bfloat16()


@pytest.mark.parametrize("family", ["Qwen3", "Llama", "Gemma 3", "OLMo 2"])
@pytest.mark.parametrize("lora", [False, True])
def test_softmaxs_delta_is_an_epilogue(family, lora):
    model = with_lora(patched(family), r=8) if lora else patched(family)
    kernels = kernels_of(model, family)
    assert "SoftmaxDelta" in kernels and "BackwardPreprocess" not in kernels
    with stand_in_gpu():
        routes = {finding.part: finding.route for finding in flashnorm.explain(model)}
    assert routes["attention"] == routes["attention output"] == "fused"


def test_a_hook_on_the_projection_or_a_blackwell_keeps_the_pass():
    model = patched("Llama")
    assert "BackwardPreprocess" in kernels_of(model, "Llama", B200)
    model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda module, args: None)
    assert "BackwardPreprocess" in kernels_of(model, "Llama")


def rounded_by_passes(family, card=H100):
    """The shapes of what a step of one layer under autocast rounds outside its GEMMs and norms."""
    model, inputs = patched(family).float(), batch(family, tokens=TOKENS)
    with stand_in_gpu(card), flashnorm.backend("fused"), routed(fused=True), recording() as plans:
        with torch.autocast("cpu"):
            loss = model.base_model(**inputs)[0].sum()
        with Calls() as calls:
            loss.backward()
    by_pytorch = [shape for shape in calls.rounded if math.prod(shape[:-1]) == 3 * TOKENS]
    return [view.shape for view in converted_in(plans)] + by_pytorch


@pytest.mark.parametrize("card", [H100, B200])
@pytest.mark.parametrize("family", ["Qwen3", "Llama", "GPT-2"])
def test_the_streams_gradient_is_rounded_only_where_it_enters_a_layer(family, card):
    assert [shape[0] for shape in rounded_by_passes(family, card)].count(3 * TOKENS) == 1


def takes_kernel(norm):
    with stand_in_gpu(), Calls() as calls:
        norm(torch.ones(2, 3, len(norm.weight), dtype=torch.bfloat16))
    assert ("rsqrt" in calls.names) != ("block" in calls.names)
    return "block" in calls.names


@pytest.mark.parametrize("family", ["Qwen3", "Gemma 3", "OLMo 2"])
def test_the_final_norm_is_one_kernel_also_in_a_copy(family):
    norm, stock = patched(family).model.norm, build(family).model.norm
    assert all(map(takes_kernel, (norm, copy.deepcopy(norm), pickle.loads(pickle.dumps(norm)))))
    assert isinstance(norm, type(stock)) and type(norm).__name__ == type(stock).__name__
    assert flashnorm.Norm.from_module(norm).eps == flashnorm.Norm.from_module(stock).eps
    assert not takes_kernel(stock.bfloat16())


def test_the_final_norm_follows_changes(monkeypatch):
    norm = patched("Llama").model.norm
    base, x = type(norm).__base__, torch.ones(2, 3, 256, dtype=torch.bfloat16)
    assert takes_kernel(norm)
    norm.variance_epsilon = 0.25
    with stand_in_gpu(), recording() as plans:
        norm(x)
    assert 0.25 in plans[0].program.steps[-1].constants
    with flashnorm.backend("reference"):
        assert not takes_kernel(norm)
    assert not takes_kernel(copy.deepcopy(norm).float())  # its result is then fp32
    forward = base.forward
    monkeypatch.setattr(base, "forward", lambda self, x: forward(self, x) + 1)
    assert not takes_kernel(norm)
