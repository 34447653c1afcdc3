"""Checks a module's gradients in two steps, because finite differences are useless in 16 bits.

1. The formulas, in fp64, against finite differences.
2. The bf16 result against those formulas, beside the error of plain PyTorch in bf16.

For other shapes and options, see `python -m flashnorm check --help`.
"""

import argparse

import torch

import flashnorm

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--seqlen", type=int, default=256)
tokens = parser.parse_args().seqlen
if tokens < 1:
    parser.error(f"--seqlen must be at least 1, got {tokens}")


def attention_and_inputs(tokens: int, head_dim: int, dtype: torch.dtype) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    factory = {"device": "cuda" if torch.cuda.is_available() else "cpu", "dtype": dtype}
    norms = {"q_norm": "rms", "k_norm": "rms", "out_norm": "layer"}
    attention = flashnorm.nn.FlashNormAttention(4, head_dim, num_kv_heads=2, causal=True, **norms, **factory)
    for parameter in attention.parameters():
        torch.nn.init.normal_(parameter, 1, 0.3)
    return attention, [torch.randn(2, tokens, heads, head_dim, **factory, requires_grad=True) for heads in (4, 2, 2)]


torch.manual_seed(0)
torch.autograd.gradcheck(*attention_and_inputs(3, 4, torch.float64))
print("fp64 gradients match finite differences.\n")

attention, inputs = attention_and_inputs(tokens, 128, torch.bfloat16)
report = flashnorm.check(attention, *inputs)
print(report)
raise SystemExit(not report)
