"""flashnorm beside flash-attn with compiled norms, in values and in time. Needs a Hopper GPU."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import flashnorm
from flashnorm import Norm, Rope

if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
    raise SystemExit("This comparison needs a Hopper GPU (H100 or H200).")

from flash_attn.cute import flash_attn_func
from triton.testing import do_bench

BATCH, LENGTH, HEADS, KEY_HEADS, HEAD_DIM = 16, 1024, 32, 8, 128

torch.manual_seed(0)
q, k, v, upstream = (
    torch.randn(BATCH, LENGTH, heads, HEAD_DIM, device="cuda", dtype=torch.bfloat16)
    for heads in (HEADS, KEY_HEADS, KEY_HEADS, HEADS)
)
q_weight, k_weight = (1 + 0.1 * torch.randn(HEAD_DIM, device="cuda", dtype=torch.bfloat16) for _ in range(2))
leaves = [x.requires_grad_() for x in (q, k, v, q_weight, k_weight)]
angles = torch.outer(torch.arange(LENGTH), 1e6 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)).cuda()
cos, sin = angles.cos(), angles.sin()


@torch.compile(dynamic=False)
def norm_and_rotate(x: Tensor, weight: Tensor) -> Tensor:
    a, b = F.rms_norm(x, (HEAD_DIM,), weight, 1e-5).chunk(2, dim=-1)
    return torch.cat((a * cos[:, None] - b * sin[:, None], b * cos[:, None] + a * sin[:, None]), dim=-1).to(x.dtype)


def separate() -> Tensor:
    out, _ = flash_attn_func(norm_and_rotate(q, q_weight), norm_and_rotate(k, k_weight), v, causal=True)
    return out


def fused() -> Tensor:
    norms, rope = {"q_norm": Norm("rms", q_weight), "k_norm": Norm("rms", k_weight)}, Rope(cos, sin)
    with flashnorm.backend("fused"):
        return flashnorm.flashnorm_attn_func(q, k, v, causal=True, q_rope=rope, k_rope=rope, **norms)


def train(attention: Callable[[], Tensor]) -> list[Tensor]:
    out = attention()
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream)]


print(f"A Qwen3 layer's attention, with RMSNorm and RoPE on q and k, on {torch.cuda.get_device_name()}")
for name, ours, theirs in zip(("output", "dq", "dk", "dv"), train(fused), train(separate), strict=False):
    difference = float((ours.float() - theirs.float()).norm() / theirs.float().norm())
    print(f"  {name:<7}differs by {difference:.1e}")
    if not difference < 1e-2:
        raise SystemExit("That is more than bf16's rounding explains.")
for name, attention in (("flash-attn + norms", separate), ("flashnorm", fused)):
    with torch.no_grad():
        forward = do_bench(attention, return_mode="median")
    step = do_bench(lambda attention=attention: train(attention), return_mode="median")
    print(f"  {name:<20}forward {1e3 * forward:5.0f} µs, training step {1e3 * step:5.0f} µs")
