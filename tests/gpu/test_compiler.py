"""The compiler backend on models that we did not write, against eager."""

import copy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import flashnorm
from examples.nanogpt import GPT, WORDS
from flashnorm.verify.checking import InFloat64
from flashnorm.verify.invocation import Invocation
from tests.graphs import compiled, fused
from tests.linear_problems import routed
from tests.models import assert_accurate
from tests.other_models import MODELS, built, in_bf16


def assert_rule_and_kernels(model, inputs, kernels, **options):
    ours = compiled(copy.deepcopy(model), **options)
    invocation, stock, wide = Invocation(ours, **inputs), Invocation(model, **inputs), InFloat64()
    with routed(fused=True):
        invocation.train()
        with torch.profiler.profile() as profile:
            results = {name.replace("_orig_mod.", ""): x for name, x in invocation.train().items()}
        assert fused(flashnorm.explain(ours, **invocation.kwargs))["attention"] > 0
    with sdpa_kernel(SDPBackend.MATH):  # with torch 2.11's default kernels, stock FLUX's gradients are NaN
        plain = stock.train()
    with wide:
        exact = stock.train(wide.widened)
    assert_accurate({name: results[name] for name in plain}, plain, exact)
    names = " ".join(event.name for event in profile.events())
    assert all(kernel in names for kernel in kernels)


@pytest.mark.parametrize("name", MODELS)
def test_other_peoples_models(name):
    model, inputs = built(name)
    model = model.cuda().bfloat16()
    assert_rule_and_kernels(
        model, in_bf16(inputs, "cuda"), ("ActivationGradient", "NormGradient", "flashnormattention"), fullgraph=False
    )


@pytest.mark.parametrize("batch_first", [False, True])
def test_pytorchs_encoder_layer(batch_first):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(256, 4, 512, 0.0, "gelu", batch_first=batch_first, norm_first=True)
    inputs = in_bf16({"src": torch.randn(37, 53, 256)}, "cuda")
    kernels = ("PreNorm", "ActivationGradient", "flashnormattention")
    assert_rule_and_kernels(layer.cuda().bfloat16(), inputs, kernels)


@pytest.mark.parametrize("dynamic", [False, True])
def test_our_own_gpt(dynamic):
    torch.manual_seed(0)
    tokens, kernels = torch.randint(WORDS, (3, 300), device="cuda"), ("PreNorm", "streaming_backward", "Exponential")
    inputs = {"tokens": tokens, "targets": tokens.flip(1)}
    assert_rule_and_kernels(GPT(256, 64, 1, 400).cuda().bfloat16(), inputs, kernels, dynamic=dynamic)
