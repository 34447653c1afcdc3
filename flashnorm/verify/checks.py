"""What `python -m flashnorm verify` runs, and which kernels each problem takes."""

from typing import Any, TypeGuard

import torch

from flashnorm.attention import decoding_plan, flash_attn_4
from flashnorm.attention.call import Call
from flashnorm.attention.kernels.streaming.config import LARGEST_HEAD
from flashnorm.functional.attention import clearance
from flashnorm.functional.attention.clearance import Race
from flashnorm.gemm import heuristics, skinny
from flashnorm.runtime import trust
from flashnorm.spec import AttentionOptions, Packing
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
    Runnable,
    everywhere,
    pffn,
    qk_norm,
)
from flashnorm.verify.projected_problems import ProjectedProblem

_QUERIES, _KEYS = (300, 1, 0, 129, 64, 1000, 77), (128, 5, 40, 0, 127, 128, 16)
_LONG_KEYS = (700, 5, 40, 0, 129, 1000, 256)
_WEIGHTED_RMS = RandomNorm("rms", weight=True)
_AFFINE_LAYER = RandomNorm("layer", weight=True, bias=True, shape_with_heads=True, fp32=True)
_MASK, _DROPOUT = RandomBias("bqk", torch.bool, hidden=0.4), {"dropout_p": 0.1}

CHECKS = {
    "pffn": pffn(4, _QUERIES, _KEYS, affine=False, tail=9),
    "pffn-affine-8-heads": pffn(8, _QUERIES, _KEYS, affine=True),
    "pffn-d64-fp16": pffn(3, 333, 256, affine=True, head_dim=64, dtype=torch.float16),
    "vit": Problem(6, 64, 197, 197, batch=50, norms=everywhere(_WEIGHTED_RMS)),
    "no-norms-causal-grouped": Problem(8, 128, _QUERIES, _KEYS, group=4, options={"causal": True}),
    "layernorm-window-softcap": Problem(
        4,
        128,
        150,
        100,
        group=2,
        dtype=torch.float16,
        norms=everywhere(_AFFINE_LAYER),
        options={"window_size": (40, 7), "softcap": 5.0, "inner_residual": True, "outer_residual": True},
    ),
    "across-12-heads": Problem(
        12,
        64,
        _QUERIES,
        tuple(2 * keys for keys in _KEYS),
        tail=3,
        norms=everywhere(_AFFINE_LAYER._replace(across_heads=True)),
        options={"activation": "silu", "outer_residual": True},
    ),
    "short-qk-norm-rope": qk_norm(4, _QUERIES, _KEYS, group=2, options={"causal": True}),
    "long-qk-norm-rope": qk_norm(8, 1100, 1100, group=4, options={"causal": True}),
    "long-packed-d64-window": qk_norm(4, _QUERIES, _LONG_KEYS, head_dim=64, tail=5, options={"window_size": (200, 9)}),
    "long-d96-softcap": Problem(
        3,
        96,
        700,
        333,
        dtype=torch.float16,
        norms=everywhere(_AFFINE_LAYER),
        ropes={"q": RandomRope(32, before_norm=True), "k": RandomRope(48, interleaved=True, batched=True, fp32=False)},
        options={"softcap": 5.0, "inner_residual": True, "outer_residual": True},
    ),
    "long-d64": Problem(4, 64, 700, 700, dtype=torch.float16, norms=everywhere(_AFFINE_LAYER)),
    "long-d256": qk_norm(4, 600, 600, head_dim=256, group=2, options={"causal": True}),
    "long-pffn": pffn(4, _QUERIES, _LONG_KEYS, affine=True),
    "pooling": Problem(4, 128, 100, 3000, norms=everywhere(_WEIGHTED_RMS)),
    "pooling-d64": Problem(4, 64, (9, 100, 0), (3000, 700, 40), norms=everywhere(_WEIGHTED_RMS)),
    "sinks-lse-seqused": qk_norm(
        4,
        _QUERIES,
        _LONG_KEYS,
        head_dim=64,
        group=2,
        sinks=True,
        unused=(7, 30),
        options={"causal": True, "return_lse": True},
    ),
    "d72-layernorm": Problem(
        3, 72, 300, 280, norms=everywhere(_AFFINE_LAYER), ropes={"q": RandomRope(32, picked=True, per_channel=True)}
    ),
    "d32-gdpa": Problem(4, 32, _QUERIES, _LONG_KEYS, norms=everywhere(_WEIGHTED_RMS), options={"activation": "silu"}),
    "d192-values-128": qk_norm(4, 500, 500, head_dim=192, value_dim=128, options={"causal": True}),
    "split-keys": qk_norm(8, 1, 9000, group=4, sinks=True, options={"causal": True, "return_lse": True}),
    "short-dropout-mask": Problem(4, 128, _QUERIES, _KEYS, bias=_MASK, options=_DROPOUT),
    "short-d64-dropout-alibi": Problem(4, 64, 197, 197, alibi="h", options=_DROPOUT),
    "long-d64-dropout-bias": Problem(4, 64, _QUERIES, _LONG_KEYS, bias=RandomBias(), options=_DROPOUT),
    "long-dropout-mask-alibi": qk_norm(4, 700, 700, bias=_MASK._replace(block=150), alibi="h", options=_DROPOUT),
    "long-gdpa-bias": Problem(4, 128, 700, 700, bias=RandomBias("qk"), options={"activation": "silu"}),
    "windows": Problem(3, 32, 49, 49, batch=2001, bias=RandomBias(), options=_DROPOUT),
    "phrases": qk_norm(4, *[(9, 0, 30, 17) * 50] * 2, head_dim=64, tail=3, unused=(2, 2)),
    "norm-rope": NormRopeProblem(8, 128, 1000, 0, norms={"q": _WEIGHTED_RMS}, ropes={"q": RandomRope()}),
}
# With enough rows that a whole Hopper GPU takes the fused kernels
_ROWS, _FEW_ROWS, _LAYER = 50_001, 9, RandomNorm("layer", weight=True, bias=True)
LINEAR_CHECKS = {
    "rms-linear": LinearProblem("norm_linear", _ROWS, 512, (512, 128, 128), _WEIGHTED_RMS),
    "layernorm-linear-fp16": LinearProblem("norm_linear", _ROWS, 776, (1000,), _LAYER, torch.float16, bias=True),
    "linear-layernorm": LinearProblem("linear_norm", _ROWS, 1024, (768,), _LAYER, bias=True, residual=True),
    "linear-norm-linear": LinearProblem("linear_norm_linear", _ROWS, 256, (512, 256), RandomNorm("layer")),
    "linear-norm-autocast": LinearProblem("linear_norm", _ROWS, 256, (768,), _LAYER, residual=True, autocast=True),
    "linear-norm-dropout": LinearProblem("linear_norm", _ROWS, 256, (768,), _LAYER, residual=True, dropout=0.1),
    "linear-norm-linear-dropout": LinearProblem("linear_norm_linear", _ROWS, 256, (512, 256), _LAYER, dropout=0.1),
    "branches": BranchesProblem("linear_norm_linear", _ROWS, 768, (768, 1536), _LAYER, bias=True),
    "linear-norm-few-rows": LinearProblem("linear_norm", _FEW_ROWS, 256, (4096,), _WEIGHTED_RMS),
}
_LOGPROBS = {"outputs": ("logprobs",), "temperature": 0.7}
BLOCK_CHECKS: dict[str, Runnable] = {
    "swiglu": MlpProblem(_ROWS, 512, 1536, _WEIGHTED_RMS),
    "gelu-fp16": MlpProblem(_ROWS, 768, 1000, _LAYER, torch.float16, bias=True, activation="gelu", gated=False),
    "geglu-autocast": MlpProblem(_ROWS, 512, 1024, _WEIGHTED_RMS, autocast=True, activation="gelu_tanh"),
    "mlp-few-rows": MlpProblem(_FEW_ROWS, 256, 4096, _WEIGHTED_RMS),
    "lora-autocast": LayerProblem(_ROWS, 768, 1024, _WEIGHTED_RMS, autocast=True, rank=16, out_norm=_WEIGHTED_RMS),
    "layer-autocast": LayerProblem(_ROWS, 128, 1024, _WEIGHTED_RMS, autocast=True, out_norm=_WEIGHTED_RMS),
    "swiglu-dropout": MlpProblem(_ROWS, 512, 1024, _WEIGHTED_RMS, dropout=0.1),
    "post-norm-autocast": LayerProblem(_ROWS, 768, 1024, None, autocast=True, out_norm=_LAYER, dropout=0.1),
    "lora-dropout": LayerProblem(_ROWS, 768, 1024, _WEIGHTED_RMS, rank=16, lora_dropout=0.1, hidden_dropout=0.1),
    "adaptive-mlp": AdaptiveProblem("norm_mlp", 45, 1111, 768, 1024, RandomNorm("layer")),
    "adaptive-per-token": AdaptiveProblem("linear_norm_linear", 3, 16667, 768, 512, _WEIGHTED_RMS, per_token=True),
    "joint-streams": JointProblem(45, (333, 1111), 768, 768, RandomNorm("layer")),
    "loss": LossProblem(9000, 512, 32000, _WEIGHTED_RMS),
    "loss-softcap": LossProblem(5000, 256, 50257, _LAYER, bias=True, options={"softcap": 5.0, "reduction": "none"}),
    "logprobs": LossProblem(5000, 256, 32000, None, options=_LOGPROBS, frozen=True, metrics=("entropy", "is_top1")),
    "entropy": LossProblem(1000, 512, 32000, _LAYER, options={"outputs": ("logprobs", "entropy", "lse")}),
    "loss-few-rows": LossProblem(_FEW_ROWS, 256, 50257, None, torch.float16, options={"label_smoothing": 0.1}),
}
_QK: dict[str, Any] = {"norms": dict.fromkeys("qk", _WEIGHTED_RMS), "ropes": dict.fromkeys("qk", RandomRope())}
_CACHED, _CAUSAL = (3000, 0, 64, 777), {"causal": True}
DECODING_CHECKS: dict[str, Runnable] = {
    "cached": CachedProblem(16, 128, 1, 1, group=2, lengths=_CACHED, leftpad=(37, 0, 64, 0), **_QK),
    "cached-paged": CachedProblem(32, 64, 5, 5, group=4, lengths=_CACHED * 20, page_size=16, options=_CAUSAL, **_QK),
    "cached-window": CachedProblem(4, 256, 2, 2, lengths=_CACHED, sinks=True, options={"window_size": (500, 0)}),
    "skinny-swiglu": Forward(MlpProblem(1, 4096, 14336, _WEIGHTED_RMS)),
    "skinny-gelu-fp16": Forward(MlpProblem(7, 768, 1000, _LAYER, torch.float16, activation="gelu", gated=False)),
    "skinny-lora-autocast": Forward(LayerProblem(20, 768, 1024, _WEIGHTED_RMS, autocast=True, rank=16)),
}
HOPPER_CHECKS: dict[str, Runnable] = {
    "projected": ProjectedProblem(qk_norm(8, 1100, 1100, batch=8, options={"causal": True}), 1024),
}
FP8_CHECKS: dict[str, Runnable] = {
    "fp8-swiglu": MlpProblem(9001, 1024, 3072, _WEIGHTED_RMS, fp8=True),
    "fp8-post-norm-autocast": LayerProblem(9001, 768, 1024, None, bias=True, autocast=True, out_norm=_LAYER, fp8=True),
}
ALL_CHECKS: dict[str, Runnable] = {**CHECKS, **LINEAR_CHECKS, **BLOCK_CHECKS, **DECODING_CHECKS, **HOPPER_CHECKS}
ALL_CHECKS |= FP8_CHECKS
_FAMILIES: dict[type, str] = {
    BranchesProblem: "branches",
    LayerProblem: "branches",
    MlpProblem: "norm_mlp",
    LossProblem: "cross_entropy",
}


def _is_attention(problem: Runnable) -> TypeGuard[Problem]:
    return isinstance(problem, Problem) and not isinstance(problem, (NormRopeProblem, CachedProblem))


def _call_of(problem: Problem) -> Call:
    tensors, packing = problem.tensors("meta"), problem.packing("meta")
    keywords = problem.keywords(tensors)
    lengths = *packing, keywords.pop("seqused_q", None), keywords.pop("seqused_k", None)
    options = AttentionOptions(**keywords)
    return Call.of(tensors["q"], tensors["k"], tensors["v"], options, Packing(*lengths) if packing else None)


def race_of(problem: Runnable) -> Race:
    """On a Blackwell."""
    if _is_attention(problem):
        return clearance.race_of(_call_of(problem))
    if isinstance(problem, (CachedProblem, Forward)):
        return Race(skinny.NAME if isinstance(problem, Forward) else decoding_plan.NAME, "any")
    if isinstance(problem, ProjectedProblem):
        return Race("branches", "any")
    if isinstance(problem, (AdaptiveProblem, JointProblem)):
        kernels = problem.function if isinstance(problem, AdaptiveProblem) else "branches"
        return Race(kernels, heuristics.size_class(problem.inner, problem.width))
    if not isinstance(problem, (LinearProblem, MlpProblem, LossProblem)) or problem.rows == _FEW_ROWS:
        return Race(trust.ROWWISE, "any")
    if not isinstance(problem, LinearProblem):
        return Race(_FAMILIES[type(problem)], heuristics.size_class(problem.inner, problem.width))
    kernels = _FAMILIES.get(type(problem), problem.function)
    return Race(kernels, heuristics.size_class(max(problem.widths), problem.depth))


def has_kernel(problem: Runnable, generation: str) -> bool:
    if problem in HOPPER_CHECKS.values() or getattr(problem, "fp8", False):
        return generation == "sm90"
    if isinstance(problem, CachedProblem):
        return max(problem.head_sizes) <= LARGEST_HEAD.get(generation, 0)
    if not _is_attention(problem) or max(problem.head_sizes) <= LARGEST_HEAD.get(generation, 0):
        return True
    return generation == "sm100" and problem.head_sizes in flash_attn_4.LARGE_HEADS and flash_attn_4.obstacle() is None


def checks_for(generation: str) -> list[str]:
    return [name for name, problem in ALL_CHECKS.items() if has_kernel(problem, generation)]
