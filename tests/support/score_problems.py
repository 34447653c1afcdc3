"""Attention with dropout, a bias or ALiBi, small enough for the emulator."""

import torch

from flashnorm.verify.problems import Problem, RandomBias, RandomNorm, everywhere, pffn, qk_norm
from tests.support.problems import CAUSAL, DROPOUT, LSE, RESIDUALS, with_options

_RMS, _FP16, _SILU = RandomNorm("rms", weight=True), torch.float16, {"activation": "silu"}
_MASK, _BLOCKS = RandomBias("bqk", torch.bool, 0.4), RandomBias("bhqk", torch.bool, 0.5, block=128)

RESIDENT = {
    "dropout": Problem(2, 64, (140, 0, 9), (150, 5, 20), tail=3, options=DROPOUT),
    "dropout-residuals": Problem(2, 128, 70, 90, group=2, norms=everywhere(_RMS), options=DROPOUT | RESIDUALS),
    "dropout-pffn": with_options(pffn(2, 70, 40, affine=True, batch=1), **DROPOUT),
    "mask-alibi": Problem(2, 64, (70, 30), (150, 20), bias=_MASK, alibi="bh", options={"softcap": 3.0} | DROPOUT),
    "mask-silu": Problem(1, 128, 40, 50, dtype=_FP16, bias=_MASK, options=_SILU),
}
STREAMING = {
    "dropout": Problem(2, 64, 200, 300, batch=1, options=DROPOUT | {"window_size": (70, 30)}),
    "t5": Problem(2, 64, (150, 0, 20), (140, 9, 33), tail=3, bias=RandomBias(), options=DROPOUT),
    "dropout-llm": qk_norm(2, (150, 20), (150, 20), group=2, sinks=True, options=CAUSAL | DROPOUT | LSE),
    "dropout-256": Problem(1, 256, 70, 100, batch=1, options=DROPOUT),
    "dropout-capped": Problem(1, 96, 70, 100, batch=1, dtype=_FP16, options=DROPOUT | {"softcap": 2.0}),
    "dropout-split": Problem(2, 64, 1, 2100, batch=1, group=2, options=DROPOUT),
    "blocks": Problem(2, 64, 300, 400, batch=1, group=2, bias=_BLOCKS),
    "blocks-packed": qk_norm(2, (290, 140), (300, 400), bias=_BLOCKS._replace(axes="qk"), options=CAUSAL),
    "blocks-split": Problem(1, 64, 3, 2100, batch=1, bias=RandomBias("qk", hidden=0.5, block=256)),
    "padding": Problem(1, 64, 150, 400, bias=RandomBias("bk", hidden=0.4, block=130)),
    "queries": Problem(1, 64, 150, 140, bias=RandomBias("q", hidden=0.3), options=_SILU),
    "hstu": Problem(2, 32, (150, 9), (150, 9), bias=RandomBias("bqk"), options=_SILU | CAUSAL | DROPOUT),
    "swin": Problem(3, 32, 49, 49, batch=5, bias=RandomBias(dtype=torch.float32)),
    "own-bias": Problem(2, 72, 70, 131, norms=everywhere(_RMS), bias=RandomBias("bhqk"), options={"softcap": 2.0}),
    "bias-256": Problem(1, 256, 70, 100, bias=RandomBias(), sinks=True, options=LSE),
    "alibi": Problem(2, 128, 100, 300, batch=1, alibi="h", options=CAUSAL),
    "alibi-gelu": Problem(1, 64, (70, 30), (260, 20), alibi="bh", options={"activation": "gelu", "softcap": 2.0}),
}
