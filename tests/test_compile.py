"""Every kernel family compiles for its GPUs with no spills, no serialised MMA and no barrier warning."""

import contextlib
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.verify.adaptive_problems import AdaptiveProblem, JointProblem
from flashnorm.verify.block_problems import LayerProblem, LossProblem, MlpProblem
from flashnorm.verify.cached_problems import CachedProblem
from flashnorm.verify.linear_problems import BranchesProblem, LinearProblem
from flashnorm.verify.problems import (
    Forward,
    NormRopeProblem,
    Problem,
    RandomBias,
    RandomNorm,
    RandomRope,
    everywhere,
    pffn,
    qk_norm,
)
from flashnorm.verify.projected_problems import ProjectedProblem
from tests.support.cached_problems import CACHED, QK
from tests.support.head_problems import ALL, METRICS, of
from tests.support.linear_problems import routed
from tests.support.problems import AFFINE_LAYER, DROPOUT, RESIDUALS
from tests.support.stand_in import H100, plans_of, stand_in_gpu, without_extended_kernels

pytest.importorskip("cutlass", reason="the CuTe DSL is for Linux only")

RMS, WIDE_LAYER = RandomNorm("rms", weight=True), AFFINE_LAYER._replace(across_heads=True)
EVERYTHING = everywhere(AFFINE_LAYER) | {"q": WIDE_LAYER, "out": WIDE_LAYER}
CAUSAL, CAPPED, FP16 = {"causal": True}, {"softcap": 1.0, **RESIDUALS}, torch.float16
BERT = LayerProblem(9, 768, 3072, None, bias=True, activation="gelu", gated=False, out_norm=AFFINE_LAYER, dropout=0.1)
T5 = LayerProblem(9, 768, 3072, RMS, activation="relu", gated=False, dropout=0.1, hidden_dropout=0.1)

# A problem, and a pattern for those of its kernels to compile
PROBLEMS = {
    "pffn": (pffn(4, (9,), (9,), affine=False), ""),
    "pffn-affine": (pffn(8, (9,), (9,), affine=True), ""),
    "vit": (Problem(2, 64, 9, 9, norms=everywhere(RMS)), "Resident"),
    "qk-norm-grouped": (Problem(4, 128, (9,), (9,), group=4, norms=dict.fromkeys("qk", RMS)), "Resident"),
    "no-norms": (Problem(1, 128, 9, 9, dtype=FP16), ""),
    "residual-alone": (Problem(2, 64, (9,), (9,), group=2, options={"outer_residual": True}), ""),
    "everything-128": (Problem(6, 128, (9,), (9,), group=2, dtype=FP16, norms=EVERYTHING, options=CAPPED), "Resident"),
    "everything-64": (
        Problem(8, 64, (9,), (9,), group=2, norms=EVERYTHING, options={"activation": "gelu", **CAPPED}),
        "Resident",
    ),
    "llm": (qk_norm(4, 600, 600, group=4, options=CAUSAL), "Streaming|Norm|Preprocess"),
    "dit-packed": (qk_norm(1, (600,), (600,)), "Streaming"),
    "pooling": (Problem(1, 128, 9, 600, norms=everywhere(RMS)), "Streaming|Preprocess"),
    "long-pffn": (pffn(2, (9,), (600,), affine=False), "Streaming"),
    "long-64": (qk_norm(1, 900, 600, head_dim=64), "Streaming"),
    "long-96": (Problem(1, 96, 9, 9, dtype=FP16), "Streaming"),
    "long-256": (qk_norm(1, 600, 600, head_dim=256, options=CAUSAL), "Streaming"),
    "long-32": (Problem(1, 32, (9,), (600,), options={"activation": "silu"}), "Streaming"),
    "long-72": (qk_norm(1, 600, 600, head_dim=72), "Streaming"),
    "bare-72": (Problem(1, 72, 600, 600), "Streaming"),
    "bare-192": (Problem(1, 192, 600, 600), "Streaming"),
    "long-192-128": (Problem(1, 192, 600, 600, value_dim=128, options=CAUSAL), "Streaming"),
    "sinks": (
        qk_norm(1, (600,), (600,), sinks=True, unused=(1, 1), options={"return_lse": True}),
        "Streaming|Preprocess",
    ),
    "split-keys": (Problem(4, 128, 1, 9000, group=4, sinks=True), "StreamingForward|Combine"),
    "dropout-64": (Problem(2, 64, 600, 600, options=DROPOUT), "Streaming"),
    "dropout-128": (qk_norm(2, (600,), (600,), options=CAUSAL | DROPOUT), "Streaming"),
    "dropout-256": (Problem(2, 256, 600, 600, options=DROPOUT), "Streaming"),
    "dropout-resident-64": (Problem(2, 64, (9,), (9,), options=DROPOUT), "Resident"),
    "dropout-resident-128": (Problem(2, 128, 9, 9, norms=everywhere(RMS), options=DROPOUT), "Resident"),
    "mask-resident": (Problem(2, 64, 9, 9, bias=RandomBias("bqk", torch.bool)), "Resident"),
    "bias-64": (Problem(2, 64, 600, 600, bias=RandomBias()), "Streaming|Bias"),
    "bias-128": (qk_norm(2, 600, 600, bias=RandomBias(dtype=torch.float32), options=CAUSAL), "Streaming|Bias"),
    "t5": (Problem(2, 64, (600,), (600,), bias=RandomBias(), options=DROPOUT), "Streaming|Bias"),
    "hstu": (Problem(2, 64, (600,), (600,), bias=RandomBias(), options={"activation": "silu"}), "Streaming|Bias"),
    "alibi": (Problem(2, 128, 600, 600, alibi="h", options=CAUSAL), "Streaming"),
    "rms-linear": (LinearProblem("norm_linear", 9, 1024, (512, 64), RMS), "Fold|PreNorm|Gradient$"),
    "layernorm-linear": (LinearProblem("norm_linear", 9, 264, (256,), AFFINE_LAYER, FP16, bias=True), "Fold|PreNorm"),
    "linear-norm": (LinearProblem("linear_norm", 9, 2048, (4096,), AFFINE_LAYER, bias=True, residual=True), "Norm"),
    "wide-norm": (
        LinearProblem("linear_norm", 9, 3072, (768,), AFFINE_LAYER, bias=True, residual=True, autocast=True),
        "Norm",
    ),
    "linear-norm-linear": (LinearProblem("linear_norm_linear", 9, 512, (512, 512), RandomNorm("layer")), "Norm"),
    "branches": (BranchesProblem("linear_norm_linear", 9, 256, (256, 512), RMS, bias=True), "Sum$|Gradient$"),
    "swiglu": (MlpProblem(9, 1024, 3072, RMS), "Activation|Sum$"),
    "gelu": (MlpProblem(9, 768, 3072, AFFINE_LAYER, bias=True, activation="gelu", gated=False), "Activation|Gradient$"),
    "geglu": (MlpProblem(9, 1152, 6912, None, FP16, activation="gelu_tanh"), "Activation"),
    "lora": (LayerProblem(9, 1024, 3072, RMS, rank=16), "Activation$|Linear|Gradient$|Convert"),
    "autocast": (LayerProblem(9, 1024, 3072, RMS, bias=True, autocast=True, out_norm=RMS), "Norm$|NormGradient|Linear"),
    "autocast-layernorm": (MlpProblem(9, 768, 3072, AFFINE_LAYER, bias=True, autocast=True), "Sum$|NormGradient"),
    "bert-dropout": (BERT, "PostNorm|Gradient$|Dropout"),
    "bert-autocast-dropout": (replace(BERT, autocast=True), "PostNorm|Sum$|Dropout"),
    "gpt2-dropout": (replace(BERT, norm=AFFINE_LAYER, out_norm=None), "Sum$|NormGradient"),
    "late-dropout": (LayerProblem(9, 1024, 3072, RMS, out_norm=RMS, dropout=0.1), "PostNorm|Dropout"),
    "t5-dropout": (T5, "Activation$|NormGradient"),
    "t5-gated-dropout": (replace(T5, gated=True, activation="gelu_tanh"), "Activation"),
    "lora-dropout": (LayerProblem(9, 1024, 3072, RMS, rank=16, lora_dropout=0.1), "Adapter|Gradient$"),
    "lora-64-dropout": (LayerProblem(9, 1024, 3072, RMS, FP16, rank=64, lora_dropout=0.1), "Adapter"),
    "passes": (replace(T5, gated=True, rank=16, lora_dropout=0.1), "Pass|Adapter"),
    "loss": (LossProblem(4096, 1024, 151936, None), "Exponential|Target|Finish"),
    "logprobs": (LossProblem(4096, 1024, 151936, None, frozen=True, metrics=METRICS, **of("logprobs")), "Exp|Finish"),
    "capped-logprobs": (LossProblem(9, 1024, 50257, None, metrics=METRICS, **of("logprobs", softcap=30.0)), "Exp|Soft"),
    "entropy": (LossProblem(9, 1024, 50257, None, FP16, **of(*ALL, softcap=30.0)), "Softmax"),
    "capped-loss": (LossProblem(4096, 1024, 50257, None, bias=True, options={"softcap": 30.0}), "Exponential|Target"),
    "fp16-loss": (LossProblem(9, 1024, 50257, RMS, FP16, options={"softcap": 30.0}), ""),
    "adaptive-mlp": (AdaptiveProblem("norm_mlp", 2, 99, 1536, 6144, RandomNorm("layer")), "Sum$|Gate|Norm"),
    "adaptive-closing": (
        AdaptiveProblem("linear_norm", 2, 99, 1536, 1536, RandomNorm("layer")),
        "PostNorm|NormBackward",
    ),
    "joint": (JointProblem(2, (99, 99), 1536, 1536, RandomNorm("layer")), "Placed|PostNorm|SumParameter"),
    "projected": (ProjectedProblem(Problem(16, 128, 9, 600), 1024, bias=True), "Delta|Sum$"),
    "projected-zeros": (ProjectedProblem(Problem(16, 128, 9, 600), 1024), "Delta|Sum$"),
    "per-channel": (
        Problem(1, 128, 600, 600, norms={"q": RMS}, ropes=dict.fromkeys("qk", RandomRope(per_channel=True))),
        "Streaming|Norm",
    ),
    "cached-128": (CachedProblem(16, 128, 1, 1, group=2, lengths=(999,), leftpad=(0,), **QK), "Decoding"),
    "cached-256": (CachedProblem(8, 256, 1, 1, group=2, lengths=(999,), **QK), "Decoding"),
    **{f"cached-{name}": (CACHED[name], "Decoding") for name in ("paged-speculative", "window-softcap", "chunk")},
    "swin": (Problem(3, 32, 49, 49, batch=99, bias=RandomBias()), "Short"),
    "short-t5": (Problem(3, 64, 60, 60, batch=99, bias=RandomBias(), options=DROPOUT), "Short"),
    "short-packed": (Problem(3, 64, (60,) * 99, (60,) * 99, unused=(1, 1), options=DROPOUT), "Short"),
    "short-packed-256": (Problem(3, 256, (9,) * 99, (9,) * 99), "Short"),
    "key-parts": (
        Problem(16, 128, 300, 300, batch=1, group=8, options={"activation": "silu"}),
        "SumKeyParts|NormBackward",
    ),
    "odd-sizes": (MlpProblem(9999, 635, 1021, RMS, bias=True), "Resize"),
    "skinny": (Forward(LayerProblem(1, 1024, 3072, RMS)), "Skinny"),
    "skinny-32": (Forward(LayerProblem(32, 4096, 12288, RMS)), "Skinny"),
    "skinny-lora": (Forward(LayerProblem(32, 256, 3072, AFFINE_LAYER, bias=True, rank=16)), "Skinny"),
    "fp8": (LayerProblem(9, 4096, 12288, RMS, fp8=True), "Activation|Sum$|Linear|Gradient$|Quantise|NormForward"),
    "fp8-kept": (MlpProblem(9000, 4096, 12288, RMS, fp8=True), "Activation|Quantise"),
    "fp8-kept-gelu": (
        MlpProblem(9000, 768, 3072, RMS, bias=True, activation="gelu", gated=False, fp8=True),
        "Activation|Quantise",
    ),
    "fp8-lora": (LayerProblem(9000, 4096, 12288, RMS, rank=16, fp8=True), "Activation|Sum$|Gradient$|Quantise"),
    "fp8-adaptive": (
        AdaptiveProblem("norm_mlp", 4, 4096, 1536, 6144, RandomNorm("layer"), fp8=True),
        "Activation|Quantise",
    ),
    "fp8-loss": (LossProblem(4096, 2048, 32000, None, fp8="backward"), "Quantise|Sum$"),
    "fp8-post-norm": (replace(BERT, dropout=0.0, fp8=True), "PostNorm|Activation$"),
    "width-1020": (LinearProblem("norm_linear", 9, 1020, (8,), AFFINE_LAYER), "Norm"),
    "width-2731": (LinearProblem("norm_linear", 9, 2731, (8,), AFFINE_LAYER), "Norm"),
    "40-heads": (
        NormRopeProblem(40, 128, 9, 0, norms={"q": WIDE_LAYER}, ropes={"q": RandomRope(interleaved=True)}),
        "Norm",
    ),
}

# For Blackwell alone. flash-attn-4 chooses its tuning by the shape, so these have real sizes.
EXTENDED = {
    "extended-llm": (qk_norm(32, 4096, 4096, group=4, options=CAUSAL), "Extended|Finish|Pad"),
    "extended-pairs": (Problem(16, 128, 4096, 4096, norms=everywhere(RMS)), "ExtendedForward|Finish"),
    "extended-64": (qk_norm(16, 4096, 4096, head_dim=64), "ExtendedForward|Finish"),
    "extended-packed": (qk_norm(16, (4096, 99), (4096, 99), options=CAUSAL), "ExtendedForward|Finish|Pad|Boundaries"),
    "extended-256": (qk_norm(16, 4096, 4096, head_dim=256, options=CAUSAL), "ExtendedForward|Finish"),
    "extended-everything": (
        Problem(16, 128, 4096, 4096, norms=everywhere(AFFINE_LAYER), options=CAUSAL | RESIDUALS),
        "ExtendedForward|Finish",
    ),
}

_SPILLED_ON_BLACKWELL = {"gelu": 84, "geglu": 140, "capped-loss": 16, "per-channel": 28, "adaptive-mlp": 52}
_SPILLED_ON_BLACKWELL |= {"dropout-128": 8, "mask-resident": 8, "bias-64": 16, "bias-128": 128, "t5": 36}
_SPILLED_ON_BLACKWELL |= {"t5-gated-dropout": 296, "lora-dropout": 168, "cached-window-softcap": 8}
SPILLED_BYTES = {
    ("everything-128", "sm_90a"): 4,  # this backward parks one scalar for the length of a sequence
    ("long-256", "sm_90a"): 8,  # in a producer warp
    ("extended-packed", "sm_103a"): 112,  # flash-attn's own forward keeps so many on its stack
    # An affine LayerNorm's backward holds the sums for two parameters, in the registers of an epilogue warp.
    ("gelu", "sm_90a"): 168,
    ("autocast-layernorm", "sm_90a"): 24,
    ("autocast", "sm_90a"): 16,  # two kernels each park an address, and read it once for a strip
    ("bert-dropout", "sm_90a"): 120,
    ("gpt2-dropout", "sm_90a"): 400,
    # The norm's backward has no register to spare for a second addend, or for a second result.
    ("t5-dropout", "sm_90a"): 24,
    ("lora-dropout", "sm_90a"): 56,
    ("bert-autocast-dropout", "sm_90a"): 24,  # an fp32 sum beside a bias's, with or without dropout
    **{("width-1020", target): 8 for target in ("sm_90a", "sm_100a", "sm_103a")},  # while it stages the parameters
    ("fp8", "sm_90a"): 16,  # the pass through a gated activation holds three tiles
    ("fp8-kept", "sm_90a"): 12,  # the pass through the activation also expands what was kept
    ("fp8-lora", "sm_90a"): 16,  # and writes 16 bits too
    ("cached-256", "sm_90a"): 240,  # a warp holds 16 rows of both q and the output
    ("per-channel", "sm_90a"): 16,  # twice the angles are in flight
    # Dropout's mask and a bias's address come on top of loops that were full.
    ("dropout-64", "sm_90a"): 24,
    ("dropout-resident-64", "sm_90a"): 8,
    ("dropout-resident-128", "sm_90a"): 104,
    ("mask-resident", "sm_90a"): 12,
    # The walk over sequences that are longer than stated is in the same kernels.
    ("short-packed", "sm_90a"): 60,
    ("short-packed-256", "sm_90a"): 60,
    # Blackwell's warps have fewer registers.
    **{(name, target): size for name, size in _SPILLED_ON_BLACKWELL.items() for target in ("sm_100a", "sm_103a")},
}

# The main kernels, for every run; the sweep has the rest.
EVERY_RUN = {
    "sm_90a": ("pffn", "llm", "rms-linear", "linear-norm", "cached-128"),
    "sm_100a": ("pffn", "rms-linear"),
    "sm_103a": ("pooling",),
}
CASES = [
    pytest.param(name, architecture, marks=() if name in usual else [pytest.mark.sweep, pytest.mark.emulated])
    for architecture, usual in EVERY_RUN.items()
    for name, (problem, _) in PROBLEMS.items()
    if architecture == "sm_90a"
    or (getattr(problem, "head_dim", 64) <= 128 and not name.startswith(("projected", "fp8")))
]
CASES += [
    pytest.param(name, architecture, marks=() if usual else [pytest.mark.sweep, pytest.mark.emulated])
    for name in EXTENDED
    for architecture in ("sm_100a", "sm_103a")
    for usual in [(name, architecture) == ("extended-everything", "sm_103a")]
]
CASES += [("40-heads", architecture) for architecture in ("sm_80", "sm_89", "sm_120")]
CASES += [pytest.param("passes", x, marks=[pytest.mark.sweep, pytest.mark.emulated]) for x in ("sm_80", "sm_120")]
# setmaxnreg waits for ever for registers that a kernel was not launched with. By its name, on Blackwell:
LAUNCH_REGISTERS = {
    "resident_forward": 96,
    "streaming_forward": 96,
    "streaming_backward": 128,
    "resident_backward": 168,
    "bias_gradient": 168,
}
GEMM_REGISTERS = {"PostNorm": 168, "NormGradient": 168}  # any other has 128


def compile_kernels(name, folder, architecture="sm_90a"):
    from flashnorm.runtime.compiler import compile_kernel  # noqa: PLC0415

    problem, pattern = (PROBLEMS | EXTENDED)[name]
    family = contextlib.nullcontext() if name in EXTENDED else without_extended_kernels()
    route = flashnorm.backend("fused") if name.startswith("skinny") else routed(fused=name != "passes")
    with stand_in_gpu(H100._replace(architecture=architecture)), route, family:
        plans = plans_of(problem, problem.tensors("cpu") if getattr(problem, "autocast", False) else None)
    for kernel in dict.fromkeys(kernel for plan in plans for kernel in plan.program.kernels):
        if re.search(pattern, kernel.name):
            compile_kernel(kernel, f"--keep-cubin --dump-dir {folder}")


def assert_nothing_is_touched_before_the_wait(cubin, must_wait):
    """A kernel with that wait starts while the one before it runs. Apart from its copies of what is settled, only a
    length or a page may come from memory that early, by a load that leaves nothing in L1. ptxas is free to move a load
    that it takes for a constant."""
    from benchmarks.sass import instructions_in  # noqa: PLC0415

    instructions = instructions_in(cubin)
    waits = [i for i, x in enumerate(instructions) if "ACQBULK" in x]
    assert waits or not must_wait
    early = instructions[: waits[0]] if waits else []
    assert all("LDG" in x and "STRONG.GPU" in x for x in early if re.search(r"\b(LDG\b|STG|LD\.|ST\.|ATOM|RED\.)", x))


@pytest.mark.parametrize(("name", "architecture"), CASES)
def test_compiles_cleanly(name, architecture, tmp_path):
    # The compiler reads its options once, and reports on the process's own stderr.
    program = f"from tests.test_compile import compile_kernels; compile_kernels{name, str(tmp_path), architecture}"
    environment = os.environ | {"CUTE_DSL_COMPILER_OPT": "warnings{nvvm} remarks{ptx}"}
    child = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=False
    )
    report = " ".join((child.stdout + child.stderr).split())
    assert child.returncode == 0, report
    spilled = [int(count) for count in re.findall(r"(\d+) bytes spill stores", report)]
    assert len(spilled) >= 2 - name.startswith("cached"), report
    assert sum(spilled) <= SPILLED_BYTES.get((name, architecture), 0), report
    assert "Performance Loss" not in report
    assert "warning[" not in report
    for cubin in tmp_path.glob("*.cubin"):
        assert_nothing_is_touched_before_the_wait(cubin, must_wait=name.startswith(("cached", "skinny")))
    if architecture.startswith("sm_10"):
        used = re.findall(r"function 'kernel_cutlass_([a-z_]+?)_flash[a-z_0-9]*([A-Za-z]*).*?Used (\d+) reg", report)
        assert len(used) == len(spilled), report
        for kernel, cls, count in used:
            expected = GEMM_REGISTERS.get(cls, 128) if kernel == "gemm" else LAUNCH_REGISTERS.get(kernel, int(count))
            assert int(count) == expected, used
