"""Patched models on the kernels: a residual's gradient, sums with no norm, padding, and the final norm."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import flashnorm
from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.support import architectures
from tests.support.linear_problems import routed
from tests.support.models import FAMILIES, assert_accurate, batch, compile_blocks, pair, step, with_lora
from tests.support.stand_in import traced_as_on_a_gpu

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize("family", FAMILIES)
def test_the_rule_holds_with_padding(architecture, family):
    stock, patched = (model.bfloat16() for model in pair(family, head_dim=64, window=20, layers=1))
    inputs = batch(family, "both", tokens=140 if family in ("Qwen3", "Gemma 3") else 40)
    with emulated_gpu(Settings(sms=4)) as launched, routed(fused=True):
        results = step(patched, inputs)
    assert ("GemmSum" in launched) == (family != "Gemma 3")
    assert_accurate(results, step(stock, inputs), step(copy.deepcopy(stock).double(), inputs))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True)
def test_the_rule_holds_under_autocast(architecture, compiled, request):
    # The stand-in gives the CPU's autocast as the GPU's too, and the tracer restores what it reads.
    request.addfinalizer(lambda: torch.set_autocast_enabled("cuda", False))
    request.addfinalizer(lambda: torch.set_autocast_dtype("cuda", torch.float16))
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    (stock, patched), inputs = pair("Qwen3", head_dim=64, window=20, layers=1), batch("Qwen3", tokens=140)
    expected = [
        step(model, inputs, torch.autocast("cpu")(model.__call__)) for model in (stock, copy.deepcopy(stock).double())
    ]
    if compiled:
        compile_blocks(patched, backend="aot_eager", fullgraph=True)
    with emulated_gpu(Settings(sms=4)) as launched, routed(fused=True), traced_as_on_a_gpu():
        results = step(patched, inputs, torch.autocast("cpu")(patched.__call__))
    assert ("SoftmaxDelta" in launched) != compiled  # a graph has attention as a call of its own
    assert_accurate(results, *expected)


@pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True)
@pytest.mark.parametrize("model_type", ["modernbert", "phi3", "gpt_neox", "whisper", "dinov2"])
def test_layers_with_joined_projections_scales_and_gates(architecture, model_type):
    stock = architectures.build(model_type, head_dim=64)
    inputs = next(architectures.batches(stock))[0] | ({} if model_type == "dinov2" else {"use_cache": False})

    def run(model, dtype):
        given = {name: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for name, x in inputs.items()}
        return architectures.step(model.to(dtype), given)

    plain, exact = run(stock, torch.bfloat16), run(copy.deepcopy(stock), torch.float64)
    with emulated_gpu(Settings(sms=4)) as launched, routed(fused=True):
        results = run(flashnorm.patch(copy.deepcopy(stock)), torch.bfloat16)
    assert "NormGradient" in launched
    assert_accurate(results, plain, exact)


@pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("trained", ["lora", "bias", "norm", "down_proj.weight", "k_proj.weight"])
def test_any_parameters_may_be_the_only_trained_ones(architecture, trained, fused):
    stock, patched = (with_lora(model, r=8).bfloat16() for model in pair("Llama", head_dim=64, layers=1))
    for name, parameter in (*stock.named_parameters(), *patched.named_parameters()):
        parameter.requires_grad_(trained in name.replace(".base_layer", ""))
    inputs = batch("Llama", tokens=40)
    with emulated_gpu(Settings(sms=4)), routed(fused=True) if fused else contextlib.nullcontext():
        results = step(patched, inputs)
    assert_accurate(results, step(stock, inputs), step(copy.deepcopy(stock).double(), inputs))


class ReadsItsInputWholeAndInParts(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.whole, self.first, self.rest = nn.LayerNorm(64), *[nn.Linear(64, 64) for _ in range(3)]

    def forward(self, x):
        whole = self.whole(self.norm(x))
        first, rest = x.chunk(2, 1)
        return whole, self.first(self.norm(first)), self.rest(self.norm(rest))


@pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True)
def test_a_norms_backward_reads_no_gradient_that_slices_have_yet_to_write(architecture):
    def run(layer, dtype):
        torch.manual_seed(0)
        x = torch.randn(2, 6, 64).bfloat16().to(dtype).requires_grad_()
        outs = layer.to(dtype)(x)
        return {"dx": torch.autograd.grad(outs, x, [torch.randn(y.shape).bfloat16().to(dtype) for y in outs])[0]}

    stock = ReadsItsInputWholeAndInParts().bfloat16()
    patched = flashnorm.patch(nn.Sequential(copy.deepcopy(stock)), layers={type(stock): ["norm"]})
    with emulated_gpu(Settings(sms=4)) as launched:
        results = run(patched, torch.bfloat16)
    assert launched
    assert_accurate(results, run(stock, torch.bfloat16), run(stock, torch.float64))
