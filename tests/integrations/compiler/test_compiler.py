"""The compiler backend on whole models, in the settings that people use, and as a GPU would route it."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import flashnorm
from examples.nanogpt import GPT, WORDS, Block, RMSNorm, rotate
from flashnorm.integrations import parts
from tests.support.graphs import agrees, assert_close, compiled, fused, left
from tests.support.other_models import MODELS, built
from tests.support.stand_in import stand_in_gpu, traced_as_on_a_gpu

pytestmark = pytest.mark.usefixtures("seeded_without_inductor")

OF_A_BLOCK = ("attention input", "qk norm and rope", "attention", "attention output", "mlp input", "mlp output")


def gpt(layers=1):
    return GPT(32, 16, layers, 40), *[torch.randint(WORDS, (3, 9))] * 2


@pytest.mark.parametrize("name", MODELS)
def test_other_peoples_models_equal_eager(name):
    model, inputs = built(name)
    assert fused(agrees(model, **inputs, options={"fullgraph": False})).keys() >= {"attention", "mlp input"}


def test_explain_names_each_block_that_shares_a_graph():
    model, *inputs = gpt(layers=2)
    torch.compiler.reset()
    for block in model.blocks:
        block.compile(backend="flashnorm")
    findings = flashnorm.explain(model, *inputs)
    assert [finding[:2] for finding in findings] == [(f"blocks.{i}", part) for i in range(2) for part in OF_A_BLOCK]


def test_explain_says_where_a_norm_was_left():
    (finding,) = agrees(torch.nn.Sequential(torch.nn.Tanh(), RMSNorm(8)), torch.randn(3, 8))
    assert finding[:2] == ("1", "norm") and "nanogpt.py, line" in finding.reason


def test_explain_names_a_graph_break():
    def call(x, weight):
        x = F.layer_norm(x, (8,))
        torch._dynamo.graph_break()
        return F.linear(x, weight)

    (reason,) = left(agrees(call, torch.randn(3, 8), torch.randn(8, 8), options={"fullgraph": False}))
    assert "graph break" in reason


def test_check_judges_the_rewritten_graph():
    model, *inputs = gpt()
    report = flashnorm.check(compiled(model), *inputs)
    assert report and report.routes == ("reference, by the compiler backend",)
    with mock.patch.object(parts, "Norm", lambda kind, weight, *rest: flashnorm.Norm(kind, weight * 1.01, *rest)):
        assert not flashnorm.check(compiled(model), *inputs)


def test_one_graph_serves_any_batch():
    model = gpt()[0]
    ours = compiled(model, dynamic=True)
    for step, size in enumerate([(3, 9), (5, 21), (2, 33)]):
        tokens = torch.randint(WORDS, size)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_close({"loss": ours(tokens, tokens.clone())}, {"loss": model(tokens, tokens)})
    assert fused(flashnorm.explain(ours, tokens, tokens.clone())).keys() == {*OF_A_BLOCK, "loss"}


class Around(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.block, self.call, self.tables = Block(32, 16), call, torch.randn(2, 9, 1, 8).unbind()

    def forward(self, x):
        return self.call(self.block, x, *self.tables)


def _with_autocast(block, *inputs):
    with torch.autocast("cpu"):
        return block(*inputs)


def test_inside_a_checkpoint():
    findings = agrees(Around(lambda *given: checkpoint(*given, use_reentrant=False)), torch.randn(3, 9, 32))
    assert fused(findings) == dict.fromkeys(OF_A_BLOCK, 1)


@pytest.mark.parametrize("outside", [False, True])
def test_under_autocast(outside):
    with torch.autocast("cpu", enabled=outside):
        findings = agrees(Around(_with_autocast), torch.randn(3, 9, 32), tolerance=0.05)
    assert fused(findings) == dict.fromkeys(OF_A_BLOCK, 1)


@pytest.mark.parametrize(
    ("given", "setting"),
    [({"mode": "max-autotune"}, "max_autotune"), ({"options": {"shape-padding": True}}, "shape_padding")],
)
def test_the_mode_and_the_options_reach_inductor(given, setting):
    with mock.patch.object(torch._inductor, "compile", side_effect=lambda module, *_: module.forward) as inductor:
        compiled(torch.neg, **given)(torch.ones(3))
    assert inductor.call_args.args[2][setting] is True


@pytest.mark.parametrize(
    "start", ["", "import importlib.metadata as m; m.entry_points = lambda **_: m.EntryPoints(); import flashnorm"]
)
def test_it_is_there_by_entry_point_or_by_import(start):
    program = f"import torch\n{start}\nassert callable(torch._dynamo.lookup_backend('flashnorm'))"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[3])


def on_a_gpu(model, *inputs, **options):
    """The findings, with nothing run."""
    nothing = mock.patch.object(torch._inductor, "compile", lambda module, *_: lambda *_: [inputs[0]] * 9)
    with stand_in_gpu(), nothing:
        return flashnorm.explain(compiled(model, **options), *inputs)


def block_at(width, rows, dtype=torch.bfloat16):
    with torch.device("meta"):
        return Block(width, 128).to(dtype), torch.empty(rows, 2048, width, dtype=dtype), *torch.empty(2, 2048, 1, 64)


def test_on_a_gpu_a_block_takes_the_kernels():
    assert {x.part: x.route for x in on_a_gpu(*block_at(1024, 8))} == dict.fromkeys(OF_A_BLOCK, "fused")


def test_on_a_gpu_fp32_is_left_to_inductor():
    findings = on_a_gpu(*block_at(1024, 8, torch.float32))
    assert not fused(findings) and all("bf16 or fp16" in found for found in left(findings))


def test_a_norm_that_our_plan_would_not_fuse_is_left_to_inductor():
    def model(x, weight):
        return F.linear(F.rms_norm(x, x.shape[-1:]), weight)

    with torch.no_grad():
        findings = on_a_gpu(model, *torch.empty(2, 16384, 16384, device="meta", dtype=torch.bfloat16))
    assert "faster at this shape" in left(findings)[0]


def test_cuda_graphs_lift_the_least_batch():
    assert fused(on_a_gpu(*block_at(1024, 1), mode="reduce-overhead"))["qk norm and rope"] == 1


@pytest.mark.parametrize("packed", [False, True])
def test_our_own_attention_takes_the_steps_around_it(packed):
    with torch.device("meta"):
        norm, (cos, sin), ends = RMSNorm(128), torch.empty(2, 900, 1, 64), torch.empty(3, dtype=torch.int32)
        inputs = torch.empty(3, *[2] * (not packed), 900, 4, 128, dtype=torch.bfloat16).unbind()

    def model(q, k, v):
        q, k = rotate(norm(q), cos, sin), rotate(norm(k), cos, sin)
        if packed:
            return norm(flashnorm.flashnorm_attn_varlen_func(q, k, v, ends, ends, 500, 500, window_size=(9, 0)))
        return norm(flashnorm.flashnorm_attn_func(q, k, v, causal=True))

    with traced_as_on_a_gpu():
        findings = on_a_gpu(model, *inputs)
    assert (fused(findings), left(findings)) == ({"qk norm and rope": 1, "attention": 1}, [])
