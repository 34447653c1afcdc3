"""A Qwen3 layer's attention beside flash-attn and cuDNN with compiled norms, in values, time and memory.

For other shapes and options, see `python -m flashnorm compare --help`.
"""

import argparse

import torch

import flashnorm
from flashnorm import Norm, Rope

argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
device, batch, length = ("cuda", 16, 1024) if torch.cuda.is_available() else ("cpu", 1, 64)

torch.manual_seed(0)
q, k, v = (torch.randn(batch, length, heads, 128, device=device).bfloat16() for heads in (32, 8, 8))
q_norm, k_norm = (Norm("rms", 1 + 0.1 * torch.randn(128, device=device).bfloat16()) for _ in range(2))
angles = torch.outer(torch.arange(length), 1e6 ** -(torch.arange(64) / 64)).to(device)
rope = Rope(angles.cos(), angles.sin())

report = flashnorm.compare(
    flashnorm.flashnorm_attn_func, q, k, v, causal=True, q_norm=q_norm, k_norm=k_norm, q_rope=rope, k_rope=rope
)
print(report)
raise SystemExit(not report)
