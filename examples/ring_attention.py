"""Causal attention over a sequence that is split across ranks, with QK-norm and RoPE.

    torchrun --nproc-per-node 2 examples/ring_attention.py

Each rank keeps its queries, while the keys and values go round the ring. The LSE weighs the partial results, and since
it is differentiable, autograd does the backward. It takes one GPU for each rank, or CPUs if there is none.
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import flashnorm
from flashnorm import Norm, Rope


def shifted(x: Tensor, by: int) -> Tensor:
    rank, ranks, received = dist.get_rank(), dist.get_world_size(), torch.empty_like(x)
    moves = [dist.P2POp(dist.isend, x.contiguous(), (rank + by) % ranks)]
    moves += [dist.P2POp(dist.irecv, received, (rank - by) % ranks)]
    for request in dist.batch_isend_irecv(moves):
        request.wait()
    return received


class PassOn(torch.autograd.Function):
    """To the next rank. The gradient goes the other way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return shifted(x, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return shifted(gradient.contiguous(), -1)


def ring_attention(q: Tensor, k: Tensor, v: Tensor, norm: Norm, cos: Tensor, sin: Tensor) -> Tensor:
    """q, k and v are this rank's part of the tokens, and the tables are whole."""
    rank, ranks, tokens = dist.get_rank(), dist.get_world_size(), q.shape[1]
    rope = Rope(cos, sin, positions=rank * tokens)
    block, outs, lses = torch.stack([flashnorm.norm_rope(k, norm, rope), v]), [], []
    for step in range(ranks):
        block = PassOn.apply(block) if step else block
        # A later rank's keys are all hidden. Taking none of them keeps the block in the graph, so that every rank
        # joins every exchange of the backward. The LSE is then -inf.
        keys, values = block if step <= rank else block[:, :, :0]
        out, lse = flashnorm.flashnorm_attn_func(
            q, keys, values, causal=step == 0, q_norm=norm, q_rope=rope, return_lse=True
        )
        outs.append(out)
        lses.append(lse)
    shares = torch.stack(lses).softmax(0).transpose(2, 3).unsqueeze(-1)
    return (shares * torch.stack(outs)).sum(0).to(q.dtype)


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("Start this with torchrun: see --help.")
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    tokens, dtype = (1024, torch.bfloat16) if on_gpu else (48, torch.float32)
    length, own = tokens * dist.get_world_size(), slice(dist.get_rank() * tokens, (dist.get_rank() + 1) * tokens)

    torch.manual_seed(0)  # every rank makes the whole sequence, to compare with
    q, k, v, upstream = (torch.randn(2, length, heads, 64).to(device, dtype) for heads in (4, 2, 2, 4))
    weight = (1 + 0.2 * torch.randn(64)).to(device)
    leaves, norm = [x.requires_grad_() for x in (q, k, v, weight)], Norm("rms", weight)
    angles = torch.outer(torch.arange(length), 1e4 ** -(torch.arange(32) / 32)).to(device)
    rope = Rope(angles.cos(), angles.sin())

    whole = flashnorm.flashnorm_attn_func(q, k, v, causal=True, q_norm=norm, k_norm=norm, q_rope=rope, k_rope=rope)
    expected = whole[:, own].detach(), *torch.autograd.grad(whole, leaves, upstream)
    out = ring_attention(q[:, own], k[:, own], v[:, own], norm, rope.cos, rope.sin)
    gradients = torch.autograd.grad(out, leaves, upstream[:, own])
    for gradient in gradients:
        dist.all_reduce(gradient)
    gap = max(float((x - y).norm() / y.norm()) for x, y in zip((out.detach(), *gradients), expected, strict=True))
    speaks = dist.get_rank() == 0
    dist.destroy_process_group()
    if not gap < (2e-2 if on_gpu else 1e-5):
        raise SystemExit(f"The ring differs from attention over the whole sequence by {gap:.1e}.")
    if speaks:
        print(f"The ring's output and gradients agree with attention over the whole sequence within {gap:.1e}.")


if __name__ == "__main__":
    main()
