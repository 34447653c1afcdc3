"""Models whose attention has dropout, a mask or a bias, against the stock models."""

import copy

import pytest
import torch
import torch.nn.functional as F

import flashnorm
from tests.support.default_models import build, inputs_of, padding, step
from tests.support.models import assert_accurate

TOKENS = 300


def attention_routes(model, *inputs):
    return {x.route for x in flashnorm.explain(model, *inputs) if x.part == "attention"}


def compile_layers(model):
    torch.compiler.reset()
    for module in model.modules():
        if hasattr(module, "flashnorm_recipe"):
            module.compile(fullgraph=True)


@pytest.mark.parametrize(
    ("model_type", "side", "compiled"),
    [
        *[("t5", side, False) for side in (None, "right", "left")],
        *[("falcon", side, False) for side in ("right", "left")],
        *[(name, "left", False) for name in ("gemma2", "gpt_oss", "bart")],
        *[(name, None, False) for name in ("whisper", "swin", "qwen3_vl_vision")],
        ("t5", "right", True),
        ("bert", "holes", True),
        ("qwen3_vl_vision", None, True),
    ],
)
def test_the_rule_holds(model_type, side, compiled):
    stock = build(model_type, head_dim=64).bfloat16().float()
    inputs = inputs_of(stock, side, TOKENS)
    patched = flashnorm.patch(copy.deepcopy(stock))
    if compiled:
        compile_layers(patched)
    results, plain = (step(model, inputs, torch.bfloat16, "cuda") for model in (patched, stock))
    assert_accurate(results, plain, step(copy.deepcopy(stock), inputs, torch.float64, "cuda"))
    assert attention_routes(patched) == {"fused"}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["bert", "gpt2", "t5"])
def test_a_checkpoint_drops_the_same_weights_again(model_type, reentrant):
    stock = build(model_type, head_dim=64)
    inputs, patched = inputs_of(stock, "right", TOKENS) | {"use_cache": False}, flashnorm.patch(stock)
    expected = step(patched.train(), inputs, torch.bfloat16, "cuda")
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    results = step(patched, inputs, torch.bfloat16, "cuda")
    assert attention_routes(patched) == {"fused"}
    # Sums may take another order. Another mask would change a gradient by tenths of its size.
    ours, theirs = (torch.cat([x.float().flatten() for x in [*found.values()][1:]]) for found in (results, expected))
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_a_capture_takes_the_mask_that_its_warm_up_could_read():
    stock = build("bert", head_dim=64).to("cuda", torch.bfloat16)
    patched, ids = flashnorm.patch(copy.deepcopy(stock)), torch.randint(3, 100, (3, TOKENS), device="cuda")
    mask, graph = padding("right", TOKENS).cuda(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        patched(ids, attention_mask=mask)
        with torch.cuda.graph(graph):
            out = patched(ids, attention_mask=mask)[0]
        assert attention_routes(patched) == {"fused"}
        mask.copy_(padding("holes", TOKENS))
        graph.replay()
        plain, exact = (model(ids, attention_mask=mask)[0] for model in (stock, copy.deepcopy(stock).double()))
    assert_accurate({"out": out}, {"out": plain}, {"out": exact})


def test_the_backend_takes_long_attention_with_a_bias_and_dropout():
    def attend(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias, 0.1)

    shapes = [(2, 4, 1024, 64)] * 3 + [(4, 1024, 1024)]
    inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    torch.compiler.reset()
    compiled = torch.compile(attend, backend="flashnorm", fullgraph=True)
    assert attention_routes(compiled, *inputs) == {"fused"}
    assert not torch.equal(compiled(*inputs), compiled(*inputs))
    assert all(x.isfinite().all() and x.any() for x in torch.autograd.grad(compiled(*inputs).sum(), inputs))
