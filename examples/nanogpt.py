"""Trains a small GPT in plain PyTorch twice: eagerly, and compiled with `backend="flashnorm"`."""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import flashnorm

WORDS = 512


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * self.weight).type_as(x)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1).type_as(x)


class Block(nn.Module):
    def __init__(self, width: int, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.attention_norm, self.mlp_norm, self.q_norm, self.k_norm = map(RMSNorm, (width, width, head_dim, head_dim))
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normalised = self.attention_norm(x)
        q, k, v = (layer(normalised).unflatten(-1, (-1, self.head_dim)) for layer in (self.q, self.k, self.v))
        q, k = rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin)
        attended = F.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True
        )
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.relu(self.up(self.mlp_norm(x))).square())


class GPT(nn.Module):
    def __init__(self, width: int, head_dim: int, layers: int, length: int) -> None:
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(WORDS, width), RMSNorm(width), nn.Linear(width, WORDS)
        self.blocks = nn.ModuleList(Block(width, head_dim) for _ in range(layers))
        angles = torch.outer(torch.arange(length), 1e4 ** -torch.linspace(0, 1, head_dim // 2))[:, None]
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x, length = self.embedding(tokens), tokens.shape[1]
        for block in self.blocks:
            x = block(x, self.cos[:length], self.sin[:length])
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    steps, on_gpu = parser.parse_args().steps, torch.cuda.is_available()
    device, (width, head_dim, layers, rows, length) = (
        ("cuda", (1024, 128, 2, 16, 1024)) if on_gpu else ("cpu", (64, 16, 1, 4, 32))
    )
    torch.manual_seed(0)
    eager = GPT(width, head_dim, layers, length).to(device)
    compiled = torch.compile(copy.deepcopy(eager), backend="flashnorm")

    # Each row counts up from a random start.
    batches = ((torch.randint(WORDS, (steps, rows, 1)) + torch.arange(length + 1)) % WORDS).to(device)
    curves = []
    for model in (eager, compiled):
        optimiser, losses = torch.optim.AdamW(model.parameters(), lr=0.2 / width), []
        for batch in batches:
            with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
                loss = model(batch[:, :-1], batch[:, 1:])
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            losses.append(loss.detach())
        curves.append(torch.stack(losses).cpu())

    with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
        print(flashnorm.explain(compiled, batch[:, :-1], batch[:, 1:]))
    stock, ours = curves
    gap = float((ours - stock).abs().max() / stock[0])
    if not (gap < (1e-2 if on_gpu else 1e-4) and ours[-1] < ours[0]):
        raise SystemExit(f"The losses differ, or do not fall: {ours} compiled, {stock} eager.")
    print(f"The loss fell from {ours[0]:.3f} to {ours[-1]:.3f}. The curves agree within {gap:.1e}.")


if __name__ == "__main__":
    main()
