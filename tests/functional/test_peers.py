"""What reaches a peer's kernel, with a stand-in that reads memory as they do."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flashnorm
from flashnorm import reference
from flashnorm.functional.attention import composed
from flashnorm.verify import accuracy
from flashnorm.verify.problems import Problem
from tests.support import machinery
from tests.support.problems import assert_passed
from tests.support.stand_in import stand_in_gpu

pytestmark = pytest.mark.filterwarnings("ignore::flashnorm.FallbackWarning")
PROBLEM = Problem(2, 20, 70, 70, options={"window_size": (9, 0)})


def read(x):
    assert x.data_ptr() > 0
    assert x.data_ptr() % 16 == 0
    assert not x.is_neg()
    return x.detach().requires_grad_()


class Peer(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, q, k, v, options, packing):
        Peer.calls += 1
        ctx.attention = lambda *inputs: reference.plain_core(*inputs, options, packing)[0]
        out = ctx.attention(*map(read, (q, k, v)))
        ctx.save_for_backward(q, k, v, out)
        return out

    @staticmethod
    def backward(ctx, dout):
        with torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack(), torch.enable_grad():
            *inputs, _ = map(read, ctx.saved_tensors)
            return *torch.autograd.grad(ctx.attention(*inputs), inputs, read(dout)), None, None


@pytest.fixture(autouse=True)
def through_the_stand_in(monkeypatch):
    def by_a_peer(*inputs, options, packing):
        return Peer.apply(*inputs, options, packing), None

    monkeypatch.setattr(composed, "_by_a_peer", by_a_peer)
    monkeypatch.setattr(Peer, "calls", 0)
    with stand_in_gpu():
        yield
    assert Peer.calls > 0


@pytest.mark.parametrize("check", machinery.ON_THE_KERNELS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("problem", [PROBLEM, Problem(2, 20, (30, 9), (20, 40))], ids=["dense", "packed"])
def test_pytorchs_machinery(problem, check):
    check(problem, problem.tensors("cpu"))


def test_a_checkpoints_hooks_stay_in_force():
    tensors = PROBLEM.tensors("cpu")
    leaves = {name: tensors[name].detach().requires_grad_() for name in "qkv"}
    out = checkpoint(PROBLEM.call, flashnorm, tensors | leaves, use_reentrant=False)
    gradients = torch.autograd.grad(out, list(leaves.values()), tensors["upstream"])
    assert_passed(accuracy.judge(PROBLEM, tensors, dict(zip(("dq", "dk", "dv"), gradients, strict=True))))
    assert Peer.calls == 2
