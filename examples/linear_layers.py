"""A norm between two linear layers: flashnorm's module beside PyTorch's three, in values and in time."""

import time

import torch

import flashnorm

device = "cuda" if torch.cuda.is_available() else "cpu"
rows, width = 131_072 if device == "cuda" else 512, 512
factory = {"device": device, "dtype": torch.bfloat16}

torch.manual_seed(0)
theirs = torch.nn.Sequential(
    torch.nn.Linear(width, width, bias=False, **factory),
    torch.nn.LayerNorm(width, **factory),
    torch.nn.Linear(width, width, bias=False, **factory),
)
ours = flashnorm.nn.LinearNormLinear(width, width, width, bias=False, norm="layer", **factory)
names = {"0.weight": "weight1", "1.weight": "norm.weight", "1.bias": "norm.bias", "2.weight": "weight2"}
ours.load_state_dict({names[name]: value for name, value in theirs.state_dict().items()})
x, upstream = torch.randn(rows, width, **factory, requires_grad=True), torch.randn(rows, width, **factory)


def train(module: torch.nn.Module, steps: int) -> torch.Tensor:
    """Returns x's gradient, once it is ready."""
    for _ in range(steps):
        dx, *_ = torch.autograd.grad(module(x), [x, *module.parameters()], upstream)
    return dx[:512].float().cpu()


gradients = []
for name, module in (("PyTorch, eager", theirs), ("flashnorm", ours)):
    gradients.append(train(module, steps=1))
    start = time.perf_counter()
    train(module, steps=20)
    print(f"{name:<16}{(time.perf_counter() - start) / 20 * 1e3:7.2f} ms for a training step on {device}")
difference = float((gradients[0] - gradients[1]).norm() / gradients[0].norm())
if not difference < 0.01:
    raise SystemExit(f"The gradients differ by {difference:.1e}.")
print(f"The gradients agree, to {difference:.0e}.")
