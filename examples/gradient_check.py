"""Checks flashnorm's gradients in two steps, because finite differences are useless in 16 bits.

1. The formulas, in fp64, against finite differences.
2. The bf16 result against those formulas, beside the error of plain PyTorch in bf16.
"""

import torch

import flashnorm
from flashnorm import Norm

device = "cuda" if torch.cuda.is_available() else "cpu"
on_hopper = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
NAMES = ("q", "k", "v", "q weight", "k weight", "out weight", "out bias")


def attention(*inputs: torch.Tensor) -> torch.Tensor:
    q, k, v, q_weight, k_weight, out_weight, out_bias = inputs
    norms = {"q_norm": Norm("rms", q_weight), "k_norm": Norm("rms", k_weight)}
    return flashnorm.flashnorm_attn_func(q, k, v, causal=True, out_norm=Norm("layer", out_weight, out_bias), **norms)


def random_inputs(tokens: int, head_dim: int) -> list[torch.Tensor]:
    activations = [torch.randn(2, tokens, heads, head_dim, device=device) for heads in (4, 2, 2)]
    return activations + [1 + 0.3 * torch.randn(head_dim, device=device) for _ in range(4)]


torch.manual_seed(0)
torch.autograd.gradcheck(attention, [x.double().requires_grad_() for x in random_inputs(3, 4)])
print("fp64 gradients match finite differences.")

inputs = [x.bfloat16() for x in random_inputs(128, 128)]
upstream = torch.randn_like(inputs[0])


def gradients(route: str, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
    with flashnorm.backend(route):
        return torch.autograd.grad(attention(*leaves), leaves, upstream.to(dtype))


exact, plain = gradients("reference", torch.float64), gradients("reference", torch.bfloat16)
ours = gradients("fused" if on_hopper else "auto", torch.bfloat16)
print(f"bf16 on {'the fused kernels' if on_hopper else 'the default route, for want of a Hopper GPU'}:")
print(f"  {'gradient of':<12}{'flashnorm':>11}{'plain':>11}")
for name, truth, *candidates in zip(NAMES, exact, ours, plain, strict=True):
    our_error, plain_error = (float((x - truth).norm() / truth.norm()) for x in candidates)
    print(f"  {name:<12}{our_error:>11.1e}{plain_error:>11.1e}")
    if not our_error <= 2 * plain_error + 1e-4:
        raise SystemExit(f"The gradient of {name} breaks the accuracy rule.")
print("Every gradient is within twice the plain error.")
