"""flashnorm beside flash-attn with compiled norms, in values and in time. Needs a Hopper GPU."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

import flashnorm

if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
    raise SystemExit("This comparison needs a Hopper GPU (H100 or H200).")

from flash_attn.cute import flash_attn_func
from triton.testing import do_bench

torch.manual_seed(0)
q, k, v, upstream = torch.randn(4, 256, 256, 16, 64, device="cuda", dtype=torch.bfloat16)
weights = list(1 + 0.1 * torch.randn(4, 64, device="cuda", dtype=torch.bfloat16))
leaves = [x.requires_grad_() for x in (q, k, v, *weights)]
rms_norm = torch.compile(lambda x, weight: F.rms_norm(x, (64,), weight, 1e-5))


def separate() -> torch.Tensor:
    out, _ = flash_attn_func(rms_norm(q, weights[0]), rms_norm(k, weights[1]), rms_norm(v, weights[2]))
    return rms_norm(out, weights[3])


def fused() -> torch.Tensor:
    q_norm, k_norm, v_norm, out_norm = (flashnorm.Norm("rms", weight) for weight in weights)
    with flashnorm.backend("fused"):
        return flashnorm.flashnorm_attn_func(q, k, v, q_norm=q_norm, k_norm=k_norm, v_norm=v_norm, out_norm=out_norm)


def train(attention: Callable[[], torch.Tensor]) -> list[torch.Tensor]:
    out = attention()
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream)]


print(f"A ViT layer's attention, with RMSNorm on q, k, v and the output, on {torch.cuda.get_device_name()}")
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
