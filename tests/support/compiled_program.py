"""The compiler backend under DDP and FSDP2, beside eager. torchrun starts it."""

import copy
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import flashnorm
from examples.nanogpt import GPT, WORDS
from tests.support.graphs import assert_close, fused, without_inductor
from tests.support.linear_problems import routed
from tests.support.models import assert_accurate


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


def on_cpu(wrap, model, tokens):
    ours, eager = (wrap(copy.deepcopy(model), "cpu", compiles) for compiles in (True, False))
    with without_inductor():
        assert_close(gradients(ours, tokens), gradients(eager, tokens))
        return flashnorm.explain(ours, tokens, tokens)


def on_gpu(wrap, model, tokens):
    model, tokens = model.cuda().bfloat16(), tokens.cuda()
    ours, eager = (wrap(copy.deepcopy(model), "cuda", compiles) for compiles in (True, False))
    exact = gradients(wrap(copy.deepcopy(model).double(), "cuda", compiles=False), tokens)
    with flashnorm.backend("fused"), routed(fused=True):
        results = dict(zip(exact, gradients(ours, tokens).values(), strict=True))
        assert_accurate(results, gradients(eager, tokens), exact)
        return flashnorm.explain(ours, tokens, tokens)


def main():
    has_gpu = torch.cuda.is_available()
    dist.init_process_group("nccl" if has_gpu else "gloo")
    check, width, head_dim, length = (on_gpu, 256, 64, 300) if has_gpu else (on_cpu, 128, 16, 9)
    torch.manual_seed(0)
    model = GPT(width, head_dim, 2, length)
    torch.manual_seed(dist.get_rank())
    tokens = torch.randint(WORDS, (3, length))
    for wrap in (under_ddp, under_fsdp):
        findings = check(wrap, model, tokens)
        assert fused(findings)["qk norm and rope"] > 0, findings
    dist.destroy_process_group()
    print("All agree", flush=True)
    os._exit(0)  # see examples/train_distributed.py


if __name__ == "__main__":
    main()
