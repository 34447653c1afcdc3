"""Trains a small HSTU recommender twice from the same start, fused and unfused, and compares the loss curves.

HSTU (Zhai et al., 2024) weighs a user's earlier items by SiLU, not softmax, and adds a learned bias for their distance.
The histories are jagged. In this task the next item follows from the one two places back, which only the bias can find.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import flashnorm

HEADS, HEAD_DIM, ITEMS, USERS, LONGEST = 2, 32, 32, 8, 48
WIDTH = HEADS * HEAD_DIM


class HstuLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.finish = flashnorm.nn.NormLinear(WIDTH, 4 * WIDTH, norm="layer"), nn.Linear(WIDTH, WIDTH)
        self.by_distance = nn.Parameter(torch.zeros(HEADS, LONGEST))
        self.attention = flashnorm.nn.FlashNormAttention(
            HEADS,
            HEAD_DIM,
            activation="silu",
            causal=True,
            out_norm=flashnorm.Norm("layer", across_heads=True),
            dropout_p=0.05,
        )

    def forward(self, x: Tensor, cu_seqlens: Tensor) -> Tensor:
        gate, q, k, v = F.silu(self.project(x)).view(-1, 4, HEADS, HEAD_DIM).unbind(1)
        positions = torch.arange(LONGEST, device=x.device)
        bias = self.by_distance[:, (positions[:, None] - positions).abs()]  # [H, S, S], which all users share
        attended = self.attention(q, k, v, cu_seqlens, cu_seqlens, LONGEST, LONGEST, attn_bias=bias)
        return x + self.finish((gate * attended).flatten(1))


def train(route: str, device: str, steps: int) -> Tensor:
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Embedding(ITEMS, WIDTH), HstuLayer(), nn.Linear(WIDTH, ITEMS)]).to(device)
    (embed, layer, predict), data, losses = model, torch.Generator().manual_seed(0), []
    others = [x for x in model.parameters() if x is not layer.by_distance]
    optimiser = torch.optim.AdamW([{"params": others}, {"params": [layer.by_distance], "lr": 0.1}], lr=1e-2)
    for _ in range(steps):
        lengths = torch.randint(3, LONGEST + 1, (USERS,), generator=data)
        histories = [torch.randint(ITEMS, (length,), generator=data) for length in lengths.tolist()]
        targets = torch.cat([F.pad(items[:-2], (2, 0), value=-100) for items in histories]).to(device)
        cu_seqlens = F.pad(lengths.cumsum(0), (1, 0)).to(device, torch.int32)
        with flashnorm.backend(route), torch.autocast(device, torch.bfloat16):
            logits = predict(layer(embed(torch.cat(histories).to(device)), cu_seqlens))
        loss = F.cross_entropy(logits.float(), targets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses).view(10, -1).mean(1).cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="rounded up to a multiple of 10")
    steps = 10 * max(-(-parser.parse_args().steps // 10), 1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ours, plain = train("auto", device, steps), train("reference", device, steps)
    print(f"{'steps':>9}{'ours':>9}{'plain':>9}")
    for tenth, (a, b) in enumerate(zip(ours.tolist(), plain.tolist(), strict=True), 1):
        print(f"{tenth * steps // 10:>9}{a:>9.4f}{b:>9.4f}")
    # On a GPU the two routes drop different weights, so their curves differ as two seeds would.
    gap = float((ours - plain).abs().max() / plain[0])
    if not (gap < 0.1 and ours[-1] < ours[0] / 2):
        raise SystemExit(f"The curves differ by {gap:.1%} of the first loss, or do not fall.")
    print(f"The curves agree within {gap:.1%} of the first loss.")


if __name__ == "__main__":
    main()
