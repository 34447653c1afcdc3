"""A training step of the PFFN block on a jagged batch, with its gradients checked against fp64."""

import copy

import torch

import flashnorm

on_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
device = "cuda" if torch.cuda.is_available() else "cpu"
if on_hopper:
    print(f"Running the fused kernels on {torch.cuda.get_device_name()}. The first run compiles them.")
elif device == "cuda":
    print(f"{torch.cuda.get_device_name()} is no Hopper GPU: taking the default route for it.")
else:
    print("No GPU: running the plain PyTorch reference on the CPU.")

torch.manual_seed(0)
heads, head_dim, keys = 4, 128, 128
cu_seqlens_q = torch.tensor([0, 300, 301, 801, 928], dtype=torch.int32, device=device)
cu_seqlens_k = torch.arange(5, dtype=torch.int32, device=device) * keys
q, upstream = torch.randn(2, 928, heads, head_dim, device=device).bfloat16()
k, v = (torch.randn(2, 4 * keys, heads, head_dim, device=device) * head_dim**-0.5).bfloat16()
block = flashnorm.nn.FlashNormAttention.pffn(heads, head_dim, device=device)


def training_step(block: torch.nn.Module, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    inputs = {name: x.detach().to(dtype).requires_grad_() for name, x in {"q": q, "k": k, "v": v}.items()}
    out = block(*inputs.values(), cu_seqlens_q, cu_seqlens_k, 500, keys)
    out.backward(upstream.to(dtype))
    leaves = inputs | dict(block.named_parameters())
    return {"output": out.detach()} | {f"gradient of {name}": x.grad for name, x in leaves.items()}


exact = training_step(copy.deepcopy(block).double(), torch.float64)
with flashnorm.backend("fused" if on_hopper else "auto"):
    results = training_step(block, torch.bfloat16)

print("Relative error of bf16 against fp64:")
errors = {name: float((x - exact[name]).norm() / exact[name].norm()) for name, x in results.items()}
for name, error in errors.items():
    print(f"  {name:<28}{error:.1e}")
if not all(error < 1e-2 for error in errors.values()):
    raise SystemExit("That is more than bf16's rounding explains.")
print("All within bf16's rounding.")
