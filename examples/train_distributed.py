"""Trains a small patched Qwen3 under DDP or FSDP2, beside the stock model, and compares the losses.

    torchrun --nproc-per-node 2 examples/train_distributed.py --parallel fsdp --compile

It takes one GPU for each rank, or CPUs if there is none. Needs `pip install ".[transformers]"`.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import Qwen3Config, Qwen3ForCausalLM

import flashnorm


def train(arguments: argparse.Namespace, device: torch.device, *, patched: bool) -> torch.Tensor:
    on_gpu = device.type == "cuda"
    width, rows, length = (1024, 16, 1024) if on_gpu else (64, 4, 32)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "head_dim": width // 8, "vocab_size": 256}
    torch.manual_seed(0)
    model = Qwen3ForCausalLM(Qwen3Config(**sizes, num_hidden_layers=2, num_attention_heads=8, num_key_value_heads=4))
    model.to(device)
    if patched:
        flashnorm.patch(model, padding_at_ends=True)

    if arguments.compile and patched:
        for layer in model.model.layers:
            layer.compile()
    if arguments.parallel == "fsdp":
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16 if on_gpu else None))
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)

    optimiser, losses = torch.optim.AdamW(model.parameters(), lr=0.1 / width), []
    data = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(arguments.steps):
        # Each row counts up from a random start, and is padded on the right.
        tokens = (torch.randint(256, (rows, 1), generator=data) + torch.arange(length)) % 256
        real = torch.arange(length) < torch.randint(length // 2, length + 1, (rows, 1), generator=data)
        batch = {"input_ids": tokens, "attention_mask": real, "labels": tokens.masked_fill(~real, -100)}
        batch = {name: x.to(device) for name, x in batch.items()}
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu and arguments.parallel == "ddp"):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.detach())
    if patched and dist.get_rank() == 0:
        print(flashnorm.explain(model))  # of the last step
    mean = torch.stack(losses) / dist.get_world_size()
    dist.all_reduce(mean)
    return mean.cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parallel", choices=["ddp", "fsdp"], default="fsdp")
    parser.add_argument("--compile", action="store_true", help="compile each patched layer")
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("Start this with torchrun: see --help.")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    ours, stock = (train(arguments, device, patched=patched) for patched in (True, False))
    gap, speaks = float((ours - stock).abs().max() / stock[0]), dist.get_rank() == 0
    dist.destroy_process_group()
    if not (gap < (1e-2 if device.type == "cuda" else 1e-5) and ours[-1] < ours[0]):
        raise SystemExit(f"The losses differ, or do not fall: {ours} patched, {stock} stock.")
    if speaks:
        print(f"The loss fell from {ours[0]:.3f} to {ours[-1]:.3f}. The curves agree within {gap:.1e}.", flush=True)
    if device.type == "cpu":
        # A device mesh keeps gloo's threads alive. One that frees a tensor as Python shuts down aborts the process.
        os._exit(0)


if __name__ == "__main__":
    main()
