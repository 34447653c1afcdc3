"""`check`, `compare` and the commands, on a CPU."""

import json
from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flashnorm
from flashnorm import Norm, flashnorm_attn_func
from flashnorm.__main__ import main
from flashnorm.functional.attention import chunks
from flashnorm.runtime.backend import current_backend
from flashnorm.verify.comparing import Comparison
from flashnorm.verify.contenders import OURS
from tests.support.models import batch, pair

SMALL = ["--batch", "2", "--seqlen", "40", "--heads", "2", "--head-dim", "16"]


def inputs(*shape, count=3):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape or (2, 30, 2, 16), generator=generator).bfloat16() for _ in range(count)]


class Skewed(torch.autograd.Function):
    """Its gradient is wrong in one row, except where `check` works out what is right."""

    @staticmethod
    def forward(ctx, x):
        ctx.factor = 1 if current_backend() == "reference" else 1.2
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        gradient[0, 0, 0] *= ctx.factor
        return gradient


def test_check_gives_every_output_and_gradient():
    q, k, v = inputs()
    weight, before = torch.ones(16), q.clone()
    report = flashnorm.check(flashnorm_attn_func, q, k, v, causal=True, q_norm=Norm("rms", weight), return_lse=True)
    assert report
    assert list(report.verdicts) == ["out", "lse", "d q", "d k", "d v", "d q_norm.weight"]
    assert all(1e-4 < verdict.plain.whole < 2e-2 for verdict in report.verdicts.values())
    assert all(words in str(report) for words in ("q [2, 30, 2, 16] bfloat16", "saw the reference", "Passed"))
    assert torch.equal(q, before) and not q.requires_grad and not weight.requires_grad


def test_check_fails_on_a_planted_wrong_gradient():
    report = flashnorm.check(lambda q, k, v: flashnorm_attn_func(q, Skewed.apply(k), v), *inputs())
    assert not report
    assert [name for name, verdict in report.verdicts.items() if not verdict.passed] == ["d k"]
    assert str(report).splitlines()[-1].startswith("FAILED")


def test_check_fails_on_a_planted_wrong_gradient_of_what_a_function_holds():
    q, k, v = inputs()
    k.requires_grad_()
    report = flashnorm.check(lambda: flashnorm_attn_func(q, Skewed.apply(k), v + k))
    assert [name for name, verdict in report.verdicts.items() if not verdict.passed] == ["d captured 0 [2, 30, 2, 16]"]
    assert all(verdict.plain.whole < 2e-2 for verdict in report.verdicts.values())


def test_check_says_where_a_gradient_is_all_rounding():
    """Softmax ignores a bias on the keys."""
    report = flashnorm.check(flashnorm_attn_func, *inputs(), k_norm=Norm("layer", bias=torch.zeros(16)))
    assert "the rule says little: d k_norm.bias." in str(report)


def test_check_fails_on_a_gradient_that_is_missing():
    def attend(q, k, v):
        return flashnorm_attn_func(q, k, v) + (q if current_backend() == "reference" else q.detach())

    assert not flashnorm.check(attend, *inputs())


def test_check_finds_what_a_function_holds_and_keeps_its_casts_exact():
    weight = inputs(8, 16, count=1)[0].requires_grad_()

    def project(x):
        rounded = (x.float() * 1.001).to(torch.bfloat16)
        return checkpoint(lambda x: flashnorm.norm_linear(x, weight, norm=Norm("rms")), rounded, use_reentrant=False)

    report = flashnorm.check(project, inputs(5, 16)[0])
    assert report
    assert list(report.verdicts) == ["out", "d x", "d captured 0 [8, 16]"]
    assert weight.grad is None


def test_check_takes_modules_and_patched_models():
    module = flashnorm.nn.LinearNorm(16, 8, norm="layer", dtype=torch.bfloat16)
    report = flashnorm.check(module, inputs(5, 16)[0])
    assert report and set(report.verdicts) == {"out", "d weight", "d bias", "d norm.weight", "d norm.bias"}
    model = pair("Qwen3", layers=1)[1].bfloat16()
    report = flashnorm.check(model, **batch("Qwen3", "both"))
    assert report and len(report.verdicts) == 1 + len(list(model.parameters()))
    assert all(x.dtype == torch.bfloat16 and x.grad is None for x in model.parameters())


def test_check_in_chunks_gives_the_same_errors(monkeypatch):
    whole = flashnorm.check(flashnorm_attn_func, *inputs(), causal=True)
    monkeypatch.setattr(chunks, "FEWEST_SCORES", 1)
    monkeypatch.setattr(chunks, "MOST_SCORES", 600)
    for name, verdict in flashnorm.check(flashnorm_attn_func, *inputs(), causal=True).verdicts.items():
        assert verdict.plain.whole == pytest.approx(whole.verdicts[name].plain.whole, rel=0.25)


@pytest.mark.parametrize(
    ("function", "options", "error", "words"),
    [
        (lambda q, k, v: torch.dropout(flashnorm_attn_func(q, k, v), 0.1, True), {}, ValueError, "other dropout off"),
        (lambda q, k, v: q + k, {}, ValueError, "must call at least one of flashnorm's"),
        (lambda q, k, v: None, {}, ValueError, "must return"),
        ("attention", {}, TypeError, "must be a function or a module"),
    ],
)
def test_what_check_refuses(function, options, error, words):
    with pytest.raises(error, match=words):
        flashnorm.check(function, *inputs(), **options)


def test_compare_shows_progress_and_says_that_it_saw_the_reference(capsys):
    report = flashnorm.compare(flashnorm_attn_func, *inputs(), q_norm=Norm("rms"), outer_residual=True)
    assert report and report.differences == {"unfused: PyTorch": dict.fromkeys(("out", "d q", "d k", "d v"), 0.0)}
    assert list(report.microseconds["train"]) == [OURS, "unfused: PyTorch", "bare: PyTorch"]
    assert "saw the reference" in str(report).splitlines()[-1]
    assert "timing 3 contenders" in capsys.readouterr().err
    assert current_backend() == "auto"


def test_compare_notices_other_values():
    report = flashnorm.compare(lambda *x: flashnorm_attn_func(*x, causal=current_backend() == "auto"), *inputs())
    assert not report and "DIFFER" in report.verdict


@pytest.mark.parametrize(("share", "agrees"), [(1e-7, True), (1e-3, False)])
def test_compare_passes_over_a_gradient_that_is_only_rounding(share, agrees):
    def call(x, y):
        return flashnorm.norm_rope(x, Norm("rms")) + x + (y - y.detach()) * share * (current_backend() != "auto")

    assert flashnorm.compare(call, *inputs(count=2)).agree == agrees


def test_the_verdict_is_plain_also_when_we_lose():
    peers = {"unfused: flash-attn": 130.0, "unfused: cuDNN": 120.0, "bare: flash-attn": 100.0, "bare: cuDNN": 80.0}
    times = {"forward": {OURS: 90.0, **peers}, "train": {OURS: 150.0, **peers}}
    report = Comparison("call", "GPU", ("streaming kernels",), times, {}, {}, True, {})
    assert report.verdict.splitlines() == [
        "Forward: flashnorm is 1.33 times as fast as cuDNN + norms, and hides 75% of the norms' time.",
        "Training step: flashnorm is SLOWER, taking 1.25 times as long as cuDNN + norms.",
    ]
    assert "is level with" in replace(report, microseconds=times | {"train": {OURS: 121.0, **peers}}).verdict


@pytest.mark.parametrize("command", ["check", "compare"])
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--kv-heads 1 --causal --q-norm rms --k-norm rms --rope --positions", "k [2, 40, 1, 16]"),
        ("--kv-seqlen 9 --value-dim 8 --sinks --return-lse --window 3 -1 --softcap 5", "window_size=(3, -1)"),
        ("--packed --unused-k 2 --out-norm layer --across-heads out --norm-bias --inner-residual", "seqused_k"),
        ("--activation silu --scale 0.5 --dtype fp16 --v-norm rms --no-weight", "activation='silu'"),
        ("--function norm_rope --q-norm layer --rope --rope-channels 8 --interleaved", "norm_rope(x [2, 40, 2, 16]"),
        ("--function norm_linear --rows 9 --in-features 16 --out-features 8 24 --bias", "weight[1] [24, 16]"),
        ("--function linear_norm --rows 9 --norm layer --residual --residual-after-norm", "residual_after_norm"),
        ("--function linear_norm_linear --rows 9 --return-prenorm", "out[1]"),
        ("--function linear_norm --adaptive token --batch 2 --seqlen 9 --in-features 16", "residual_gate"),
        ("--function norm_mlp --rows 9 --in-features 16 --gated --bias --residual", "gate_weight"),
        ("--function norm_linear_cross_entropy --rows 9 --in-features 16 --softcap 5", "softcap=5"),
        ("--function norm_linear_logprobs --rows 9 --in-features 16 --outputs entropy is_top1", "'entropy'"),
    ],
)
def test_the_flags_reach_the_call(command, flags, words, capsys):
    assert main([command, *flags.split(), *SMALL * ("--rows" not in flags and "--adaptive" not in flags)]) == 0
    assert words in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("check --rows 5", "--rows would have no effect"),
        ("check --interleaved", "--interleaved would have no effect"),
        ("check --unused-k 3", "--unused-k would have no effect"),
        ("check --function norm_linear --seqlen 9", "--seqlen would have no effect"),
        ("check --seqlen 0", "must be at least 1"),
        ("check --kv-heads 3", "must divide"),
        ("check --seqlen 8 --softcap -1", "softcap must be"),
        ("check --across-heads q", "needs --q-norm"),
        ("check --lengths 3 4 --kv-lengths 5", "must have 2 numbers"),
        ("compare --json /no/such/folder/x.json", "cannot write"),
        ("compare --plot x.txt", "ends in one of"),
    ],
)
def test_bad_flags(flags, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(flags.split())
    assert words in capsys.readouterr().err


def test_compare_writes_json_and_a_plot(tmp_path):
    assert main(["compare", *SMALL, "--json", str(tmp_path / "x.json"), "--plot", str(tmp_path / "x.png")]) == 0
    figures = json.loads((tmp_path / "x.json").read_text())
    assert figures["microseconds"]["forward"][OURS] > 0 and figures["speedup"]["train"] > 0
    assert (tmp_path / "x.png").read_bytes().startswith(b"\x89PNG")


def test_info(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert torch.__version__ in printed and "flash-attn-4" in printed and "GPU" in printed


def test_the_plain_run_shares_no_cast_with_ours(monkeypatch):
    x, weight = 100 + torch.randn(64, 256), torch.randn(32, 256) / 16
    with torch.autocast("cpu", torch.bfloat16):
        assert flashnorm.check(flashnorm.norm_linear, x, weight, norm=flashnorm.Norm("layer"))
        monkeypatch.setattr("flashnorm.functional.linear_arguments.checked_input", lambda x: x.bfloat16())
        assert not flashnorm.check(flashnorm.norm_linear, x, weight, norm=flashnorm.Norm("layer"))
