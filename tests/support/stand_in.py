"""A GPU that is not there. Calls on meta or CPU tensors are planned as on the real one, cost model included."""

import contextlib
import itertools
import weakref
from unittest import mock

import torch

import flashnorm
from flashnorm.attention import flash_attn_4
from flashnorm.runtime import gpu, operator, plan, program, trust

H100 = gpu.Gpu(0, "A stand-in H100", "sm_90a", 132)
B200 = gpu.Gpu(0, "A stand-in B200", "sm_100a", 148)

# PyTorch has these products with an fp32 result only on a GPU.
_ON_CPU = torch.library.Library("aten", "IMPL")
_ON_CPU.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
_ON_CPU.impl("mm.dtype_out", lambda a, b, dtype, out: torch.mm(a.to(dtype), b.to(dtype), out=out), "CPU")
_ON_CPU.impl("addmm.dtype_out", lambda c, a, b, dtype, out: torch.addmm(c, a.to(dtype), b.to(dtype), out=out), "CPU")
_ON_CPU.impl("_scaled_mm.out", lambda *operands, out, **options: out, "Meta")
_ASKING_ANY_DEVICE = {name: getattr(torch, name) for name in ("is_autocast_enabled", "get_autocast_dtype")}


def _asking_the_cpu(function):
    return lambda device="cpu": function("cpu")


def _load_as_a_new_process_does(self, ahead):
    ahead()
    self.actions = [step.action() for step in self.steps]


@contextlib.contextmanager
def stand_in_gpu(card=H100, launch=lambda step: lambda buffers, stream: None):
    """`launch` turns a program's launch into its action, which by default does nothing."""
    trust.recorded.cache_clear()
    operator.forget_plans()
    with (
        mock.patch.object(torch.Tensor, "is_cuda", property(lambda x: True)),
        mock.patch.object(torch.Tensor, "is_cpu", property(lambda x: False)),
        mock.patch.multiple(torch, **{name: _asking_the_cpu(x) for name, x in _ASKING_ANY_DEVICE.items()}),
        mock.patch.object(gpu, "describe", lambda index: card),
        mock.patch.object(gpu, "concurrent_ctas", lambda card, size: max(card.sms // size, 1) * size),
        mock.patch.object(gpu, "available_sms", lambda card: card.sms),
        mock.patch.object(gpu, "is_current", lambda index: True),
        mock.patch.object(gpu, "current_stream", lambda index: 0),
        mock.patch.object(program.Program, "load", _load_as_a_new_process_does),
        mock.patch.object(program.Launch, "action", launch),
    ):
        try:
            yield
        finally:
            trust.recorded.cache_clear()
            operator.forget_plans()


def without_extended_kernels():
    """A Blackwell then takes the streaming kernels at every length."""
    return mock.patch.object(flash_attn_4, "is_usable", lambda: False)


def _fused_unless(x, obstacle, dtype=None):
    return obstacle() or "fused"


@contextlib.contextmanager
def traced_as_on_a_gpu():
    """Within `stand_in_gpu`. torch.compile reads a tensor's device for itself, so this passes over that check."""
    torch.compiler.reset()
    with mock.patch.multiple(torch, **_ASKING_ANY_DEVICE):  # or Dynamo would list the stand-ins as PyTorch's own
        torch._dynamo.trace_rules.get_torch_obj_rule_map()
    with contextlib.ExitStack() as stack:
        for module in ("attention.interface", "attention.cached", "linear", "mlp", "norm_rope", "loss"):
            stack.enter_context(mock.patch(f"flashnorm.functional.{module}.choose_route", _fused_unless))
        stack.enter_context(mock.patch("flashnorm.fusion.chains.choose_route", _fused_unless))
        yield


def on_meta(problem):
    return problem.tensors("meta")


def plans_of(problem, tensors=None):
    """Of a training step."""
    with plan.recording() as plans:
        problem.run(flashnorm, on_meta(problem) if tensors is None else tensors)
    return plans


def kernels_in(plans):
    return [name for one in plans for name in one.kernels]


def peak_bytes(problem):
    """That the programs of a step have allocated and not yet freed."""
    changes, action = [], program.Allocation.action

    def counting(allocation):
        def allocate(buffers, stream):
            action(allocation)(buffers, stream)
            changes.append(allocation.shape.nbytes)
            weakref.finalize(buffers[allocation.buffer].untyped_storage(), changes.append, -allocation.shape.nbytes)

        return allocate

    with (
        mock.patch.object(program.Allocation, "action", counting),
        mock.patch.object(operator, "misalignment_of", lambda x: 0),
    ):
        problem.run(flashnorm, on_meta(problem))
    return max(itertools.accumulate(changes))
