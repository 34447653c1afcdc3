"""Each rank of `torchrun` checks every function on DTensors against the same call on whole tensors."""

import os
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import flashnorm
from flashnorm.runtime.plan import recording
from flashnorm.verify import accuracy
from flashnorm.verify.adaptive_problems import AdaptiveProblem
from flashnorm.verify.block_problems import LossProblem, MlpProblem
from flashnorm.verify.linear_problems import LinearProblem
from flashnorm.verify.problems import (
    NormRopeProblem,
    Problem,
    RandomBias,
    RandomNorm,
    RandomRope,
    everywhere,
    pffn,
    qk_norm,
)
from tests.support.autocast_problems import with_large_means
from tests.support.linear_problems import routed
from tests.support.problems import AFFINE_LAYER, LSE, assert_passed, leaves_of

RMS, BY_HEAD = RandomNorm("rms", weight=True), AFFINE_LAYER._replace(shape_with_heads=True)
DENSE = qk_norm(4, 150, 140, batch=3, group=2, options={"causal": True})
BATCHED = replace(DENSE, norms=everywhere(BY_HEAD), ropes=dict.fromkeys("qk", RandomRope(batched=True)))
ROWWISE = NormRopeProblem(4, 64, 9, 0, norms={"q": BY_HEAD}, ropes={"q": RandomRope()})
PRE = LinearProblem("norm_linear", 37, 64, (48, 32), AFFINE_LAYER, bias=True)
POST = LinearProblem("linear_norm", 38, 64, (48,), RMS, bias=True, residual=True, return_prenorm=True)
BOTH = LinearProblem("linear_norm_linear", 38, 64, (48, 32), AFFINE_LAYER, bias=True, residual=True)
MLP, LOSS = MlpProblem(38, 64, 48, RMS, bias=True), LossProblem(38, 64, 50, RMS)
ADAPTIVE_MLP = AdaptiveProblem("norm_mlp", 2, 38, 64, 48, RMS)
HIDDEN = {"gate_weight": 0, "gate_bias": 0, "up_weight": 0, "up_bias": 0, "down_weight": 1}
COLUMNS = {"weight0": 0, "weight1": 0, "bias0": 0, "bias1": 0}


def qkv(dimension):
    return dict.fromkeys("qkv", dimension)


# A problem, the dimension on which some tensors are sharded, the result's, and the forward's number of collectives
CASES = {
    "batch": (DENSE, qkv(0), 0, 0),
    "batch, with tables for each row": (BATCHED, qkv(0), 0, 0),
    "heads": (DENSE, qkv(2), 2, 0),
    "heads, with parameters for each": (BATCHED, qkv(2) | {"q_weight": 0}, 2, 0),
    "heads over one key head": (Problem(4, 64, 20, 30, group=4, norms=everywhere(BY_HEAD)), {"q": 2}, 2, 0),
    "packed heads": (qk_norm(4, (30, 0, 7), (20, 5, 9), group=2), qkv(1), 1, 0),
    "heads, with sinks and the LSE": (replace(DENSE, sinks=True, options=LSE), qkv(2), 2, 0),
    "heads, with a bias and ALiBi": (replace(DENSE, bias=RandomBias(), alibi="bh"), qkv(2), 2, 0),
    "batch, with a bias and ALiBi": (replace(DENSE, bias=RandomBias(), alibi="bh"), qkv(0), 0, 0),
    "a norm across sharded heads": (pffn(4, 20, 30, affine=True), qkv(2), None, 3),
    "tokens": (DENSE, qkv(1), None, 3),
    "norm_rope over tokens": (ROWWISE, {"q": 1}, 1, 0),
    "norm_rope over heads": (ROWWISE, {"q": 2}, 2, 0),
    "norm_linear over rows": (PRE, {"x": 0}, 0, 0),
    "norm_linear, column-parallel": (PRE, COLUMNS, 1, 0),
    "norm_linear, sequence- and column-parallel": (PRE, COLUMNS | {"x": 0}, 1, 1),
    "linear_norm over rows": (POST, {"x": 0, "residual": 0}, 0, 0),
    "linear_norm, row-parallel": (POST, {"x": 1, "weight0": 1}, None, 1),
    "linear_norm, column-parallel": (POST, {"weight0": 0, "bias0": 0}, None, 1),
    "linear_norm, row- and sequence-parallel": (
        replace(POST, residual_after_norm=True),
        {"x": 1, "weight0": 1, "residual": 0},
        0,
        1,
    ),
    "linear_norm_linear over rows": (BOTH, {"x": 0, "residual": 0}, 0, 0),
    "linear_norm_linear, row- then column-parallel": (BOTH, {"x": 1, "weight0": 1, "weight1": 0, "bias1": 0}, 1, 1),
    "norm_linear under autocast": (replace(PRE, autocast=True), COLUMNS | {"x": 0}, 1, 1),
    "linear_norm under autocast": (replace(POST, autocast=True), {"x": 0, "residual": 0}, 0, 0),
    "linear_norm under autocast, row-parallel": (replace(POST, autocast=True), {"x": 1, "weight0": 1}, None, 1),
    "heads under autocast": (replace(DENSE, autocast=True), qkv(2), 2, 0),
    "norm_mlp over rows": (MLP, {"x": 0}, 0, 0),
    "norm_mlp, tensor-parallel": (MLP, HIDDEN, None, 1),
    "norm_mlp, tensor- and sequence-parallel": (MLP, HIDDEN | {"x": 0}, 0, 2),
    "an adaptive MLP over samples": (ADAPTIVE_MLP, dict.fromkeys(("x", "scale", "shift", "residual_gate"), 0), 0, 0),
    "an adaptive MLP over tokens": (ADAPTIVE_MLP, {"x": 1}, 1, 0),
    "a gate after a row-parallel layer": (
        replace(ADAPTIVE_MLP, function="linear_norm"),
        {"x": 2, "weight0": 1},
        None,
        1,
    ),
    "the loss over rows": (LOSS, {"x": 0}, None, 2),  # for the sum and the count
    "each row's loss, with a sharded head": (replace(LOSS, options={"reduction": "none"}), {"x": 0, "weight": 0}, 0, 1),
    "log-probabilities over rows": (replace(LOSS, options={"outputs": ("logprobs", "entropy")}), {"x": 0}, 0, 0),
}


def placed(dimension):
    return [Replicate() if dimension is None else Shard(dimension)]


def check(mesh, problem, sharded, result_dimension, collectives, wrap=lambda call: call):
    has_means = getattr(problem, "autocast", False)
    tensors = with_large_means(problem, mesh.device_type) if has_means else problem.tensors(mesh.device_type)
    leaves = {
        n: distribute_tensor(x, mesh, placed(sharded.get(n))).requires_grad_() for n, x in leaves_of(tensors).items()
    }
    with CommDebugMode() as communication:
        problem.call(flashnorm, tensors | leaves)
    with recording() as plans:
        outs = wrap(problem.call)(flashnorm, tensors | leaves)
    names = ("out", "lse") if isinstance(problem, Problem) else ("out0", "out1")
    outs = {"out": outs} if isinstance(outs, DTensor) else dict(zip(names, outs, strict=False))
    if mesh.size() > 1:
        assert list(next(iter(outs.values())).placements) == placed(result_dimension)
        assert communication.get_total_counts() == collectives, communication.get_comm_counts()
    if mesh.device_type == "cuda":
        assert plans and all(plan.kernels for plan in plans)
    upstreams = [tensors["upstream" if name == "out" else f"{name}_upstream"] for name in outs]
    torch.autograd.backward([out.full_tensor() for out in outs.values()], upstreams)
    results = outs | {f"d{name}": leaf.grad for name, leaf in leaves.items()}
    assert_passed(accuracy.judge(problem, tensors, {name: x.detach().full_tensor() for name, x in results.items()}))


def check_dropout(mesh, problem, sharded):
    """The problem's last result is the sum."""
    tensors = problem.tensors(mesh.device_type)
    given = {n: distribute_tensor(x, mesh, placed(sharded.get(n))) for n, x in leaves_of(tensors).items()}
    residual, whole = tensors.get("residual", tensors["x"]), problem.call(flashnorm, tensors)[-1]
    branch = replace(problem, dropout=0.5).call(flashnorm, tensors | given)[-1].full_tensor() - residual
    kept = branch != 0
    assert 0.4 < kept.float().mean() < 0.6
    torch.testing.assert_close(branch, 2 * kept * (whole - residual), rtol=0.05, atol=0.1)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    with flashnorm.backend("fused" if device == "cuda" else "auto"), routed(fused=True):
        for name, case in CASES.items():
            print(name, flush=True)
            check(mesh, *case)
        for name in ("heads", "linear_norm_linear, row- then column-parallel"):
            check(mesh, *CASES[name], wrap=lambda call: torch.compile(call, fullgraph=True, backend="aot_eager"))
        check_dropout(mesh, POST, {"x": 0, "residual": 0})
        check_dropout(mesh, POST, {"x": 1, "weight0": 1})
        check_dropout(mesh, MLP, {"x": 0})
    print("All agree", flush=True)
    dist.destroy_process_group()
    os._exit(0)  # see examples/train_distributed.py


if __name__ == "__main__":
    main()
