"""The compiler backend under DDP and FSDP2, beside eager. torchrun starts it."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import flashnorm
from examples.nanogpt import GPT, WORDS
from tests.graphs import assert_close, fused, without_inductor


def under_ddp(model, device, compiles):
    """With small buckets, Dynamo splits the graph."""
    model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    return torch.compile(model, backend="flashnorm") if compiles else model


def under_fsdp(model, device, compiles):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for block in model.blocks:
        if compiles:
            block.compile(backend="flashnorm")
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def gradients(model, tokens):
    model(tokens, tokens).backward()
    return {name: getattr(x.grad, "full_tensor", x.grad.clone)() for name, x in model.named_parameters()}


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    torch.manual_seed(0)
    model = GPT(128, 16, 2, 9).to(device)
    torch.manual_seed(dist.get_rank())
    tokens = torch.randint(WORDS, (3, 9), device=device)
    for wrap in (under_ddp, under_fsdp):
        ours, eager = (wrap(copy.deepcopy(model), device, compiles) for compiles in (True, False))
        with without_inductor():
            assert_close(gradients(ours, tokens), gradients(eager, tokens))
            findings = flashnorm.explain(ours, tokens, tokens)
        assert findings and (device == "cuda" or fused(findings)["qk norm and rope"] > 0), findings
    dist.destroy_process_group()
    print("All agree")


if __name__ == "__main__":
    main()
