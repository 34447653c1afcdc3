"""The compiler backend on models that we did not write, against eager."""

import copy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import flashnorm
from examples.nanogpt import GPT, WORDS, RMSNorm, rotate
from flashnorm.verify.checking import InFloat64
from flashnorm.verify.invocation import Invocation
from tests.support.graphs import compiled, fused
from tests.support.linear_problems import routed
from tests.support.models import assert_accurate
from tests.support.other_models import MODELS, built, in_bf16


def assert_rule_and_kernels(model, inputs, kernels, **options):
    ours = compiled(copy.deepcopy(model), **options)
    invocation, stock, wide = Invocation(ours, **inputs), Invocation(model, **inputs), InFloat64()
    with routed(fused=True):
        for _ in range(2):  # a CUDA graph is recorded in the second run
            invocation.train()
        with torch.profiler.profile() as profile:
            # A CUDA graph's next run overwrites its results.
            results = {name.replace("_orig_mod.", ""): x.clone() for name, x in invocation.train().items()}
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


def gpt_inputs():
    torch.manual_seed(0)
    tokens = torch.randint(WORDS, (3, 300), device="cuda")
    return {"tokens": tokens, "targets": tokens.flip(1)}


@pytest.mark.parametrize("options", [{"dynamic": False}, {"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_our_own_gpt(options):
    inputs, kernels = gpt_inputs(), ("PreNorm", "streaming_backward", "Exponential")
    assert_rule_and_kernels(GPT(256, 64, 1, 400).cuda().bfloat16(), inputs, kernels, **options)


class UnderAutocast(GPT):
    def forward(self, tokens, targets):
        with torch.autocast("cuda", torch.bfloat16):
            return super().forward(tokens, targets)


def test_fp32_weights_under_autocast():
    inputs, kernels = gpt_inputs(), ("Convert", "ActivationGradient", "streaming_backward", "Exponential")
    assert_rule_and_kernels(UnderAutocast(256, 64, 1, 400).cuda(), inputs, kernels)


class AroundOurAttention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q_norm, self.k_norm, self.out_norm = (RMSNorm(64) for _ in range(3))
        angles = torch.randn(300, 1, 32)
        self.cos, self.sin = torch.nn.Buffer(angles.cos()), torch.nn.Buffer(angles.sin())

    def forward(self, q, k, v):
        q, k = rotate(self.q_norm(q), self.cos, self.sin), rotate(self.k_norm(k), self.cos, self.sin)
        return self.out_norm(flashnorm.flashnorm_attn_func(q, k, v, causal=True))


def test_the_steps_around_our_own_attention():
    torch.manual_seed(0)
    model, inputs = AroundOurAttention().cuda(), in_bf16({name: torch.randn(3, 300, 4, 64) for name in "qkv"}, "cuda")
    ours = compiled(model)
    assert flashnorm.check(ours, **inputs)
    assert fused(flashnorm.explain(ours, **inputs)) == {"qk norm and rope": 1, "attention": 1}
