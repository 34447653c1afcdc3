"""PFFN and HSTU blocks, as their users write them in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn


class Pffn(nn.Module):
    """With `shared`, the keys and values are parameters, and not the sample's own."""

    def __init__(self, heads, head_dim, keys, shared=False):
        super().__init__()
        self.heads, self.head_dim, self.shared = heads, head_dim, shared
        self.before, self.after = nn.LayerNorm(heads * head_dim), nn.RMSNorm(heads * head_dim)
        for parameter in self.parameters():
            nn.init.normal_(parameter, 1, 0.3)
        if shared:
            self.weights = nn.Parameter(torch.randn(2, heads, keys, head_dim) * head_dim**-0.5)
        else:
            self.generate = nn.Linear(8, 2 * keys * heads * head_dim)

    def forward(self, x, profile):
        batch, tokens, width = x.shape
        if self.shared:
            k, v = self.weights.unbind()
        else:
            k, v = (self.generate(profile) / 4).view(batch, -1, 2, self.heads, self.head_dim).permute(2, 0, 3, 1, 4)
        normalised = self.before(x)
        q = normalised.view(batch, tokens, self.heads, self.head_dim).transpose(1, 2)
        out = F.gelu(q @ k.transpose(-1, -2), approximate="tanh") @ v
        return x + self.after(out.transpose(1, 2).reshape(batch, tokens, width) + normalised)


class Hstu(nn.Module):
    def __init__(self, heads, head_dim, longest=64):
        super().__init__()
        self.heads, width = heads, heads * head_dim
        self.before, self.after = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.finish = nn.Linear(width, 4 * width), nn.Linear(width, width)
        self.by_distance = nn.Parameter(torch.randn(longest))

    def forward(self, x):
        batch, n, _ = x.shape
        gate, *projected = F.silu(self.project(self.before(x))).chunk(4, -1)
        q, k, v = [y.view(batch, n, self.heads, -1) for y in projected]
        positions = torch.arange(n, device=x.device)
        scores = torch.einsum("bnhd,bmhd->bhnm", q, k) + self.by_distance[(positions[:, None] - positions).abs()]
        later = torch.ones(n, n, dtype=torch.bool, device=x.device).triu(1)
        weights = F.silu(scores) / n * (1.0 - later.to(x.dtype))[None, None]
        out = torch.einsum("bhnm,bmhd->bnhd", weights, v).reshape(batch, n, -1)
        return x + self.finish(gate * self.after(out))
