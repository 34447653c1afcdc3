"""Trains a small PFFN model twice from the same start, fused and unfused, and compares the loss curves.

Each user has a jagged history of events and a profile. A PFFN block turns the profile into keys and values, which act
as the weights of that user's own feed-forward layer. The task is to predict a fixed random function of both.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import flashnorm

HEADS, HEAD_DIM, KEYS, FEATURES, USERS, LONGEST = 2, 64, 16, 8, 8, 100


class PffnBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.keys_and_values = nn.Linear(FEATURES, KEYS * 2 * HEADS * HEAD_DIM)
        self.attention = flashnorm.nn.FlashNormAttention.pffn(HEADS, HEAD_DIM)

    def forward(self, events: Tensor, profiles: Tensor, cu_seqlens: Tensor) -> Tensor:
        k, v = (self.keys_and_values(profiles) * HEAD_DIM**-0.5).view(-1, 2, HEADS, HEAD_DIM).unbind(1)
        cu_seqlens_k = torch.arange(USERS + 1, dtype=torch.int32, device=events.device) * KEYS
        return self.attention(events, k, v, cu_seqlens, cu_seqlens_k, LONGEST, KEYS)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.predict = nn.Linear(FEATURES, HEADS * HEAD_DIM), nn.Linear(HEADS * HEAD_DIM, 1)
        self.blocks = nn.ModuleList(PffnBlock() for _ in range(2))

    def forward(self, events: Tensor, profiles: Tensor, cu_seqlens: Tensor) -> Tensor:
        x = self.embed(events).view(-1, HEADS, HEAD_DIM)
        for block in self.blocks:
            x = block(x, profiles, cu_seqlens)
        return self.predict(x.flatten(1)).squeeze(1)


def train(route: str, device: str, steps: int) -> Tensor:
    torch.manual_seed(0)
    model, interaction = Model().to(device), torch.randn(FEATURES, FEATURES) / FEATURES
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses = []
    for _ in range(steps):
        lengths = torch.randint(1, LONGEST + 1, (USERS,))
        events, profiles = torch.randn(int(lengths.sum()), FEATURES), torch.randn(USERS, FEATURES)
        target = torch.tanh((events @ interaction * profiles.repeat_interleave(lengths, 0)).sum(1))
        cu_seqlens = F.pad(lengths.cumsum(0), (1, 0)).int()
        with flashnorm.backend(route), torch.autocast(device, torch.bfloat16):
            prediction = model(events.to(device), profiles.to(device), cu_seqlens.to(device))
        loss = F.mse_loss(prediction.float(), target.to(device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses).view(10, -1).mean(1).cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="rounded up to a multiple of 10")
    steps = 10 * max(-(-parser.parse_args().steps // 10), 1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    on_hopper = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    if not on_hopper:
        print("No Hopper GPU: the first run takes the default route, which may be unfused too.")
    fused, unfused = train("fused" if on_hopper else "auto", device, steps), train("reference", device, steps)
    print(f"{'steps':>9}{'fused':>9}{'unfused':>9}")
    for tenth, (a, b) in enumerate(zip(fused.tolist(), unfused.tolist(), strict=True), 1):
        print(f"{tenth * steps // 10:>9}{a:>9.4f}{b:>9.4f}")
    gap = float(((fused - unfused).abs() / unfused).max())
    if not (gap < 0.05 and fused[-1] < fused[0]):
        raise SystemExit(f"The curves differ by {gap:.1%}, or do not fall.")
    print(f"The curves agree within {gap:.1%}.")


if __name__ == "__main__":
    main()
