"""The backward of `gate * branch`. The gate is a weight with a row for each head, and the heads are groups of rows."""

from typing import NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from flashnorm.device.fragments import multiply
from flashnorm.rowwise.kernels.config import Config, Settings
from flashnorm.rowwise.kernels.thread import ParameterSums, RowThread, all_rows_first, launch_shape


class Rows(NamedTuple):
    branch: cute.Tensor
    upstream: cute.Tensor
    gradient: cute.Tensor  # the branch's


class GateBackward:
    def __init__(self, config: Config) -> None:
        self.config = config

    @cute.jit
    def __call__(
        self,
        branch: cute.Tensor,
        upstream: cute.Tensor,
        gradient: cute.Tensor,
        partials: cute.Tensor,
        settings: Settings,
        stream: CUstream,
    ) -> None:
        rows = Rows(*all_rows_first(branch, upstream, gradient))
        shape = launch_shape(self.config, settings, rows.gradient)
        self.gate_backward(rows, partials, settings).launch(**shape, stream=stream)

    @cute.kernel
    def gate_backward(self, rows: Rows, mSums: cute.Tensor, settings: Settings) -> None:
        _differentiate(RowThread(self.config, settings, rows.gradient, *rows[:2]), rows, mSums)


def _differentiate(thread: RowThread, rows: Rows, mSums: cute.Tensor) -> None:
    slots = thread.slots[0]
    assert slots is not None and thread.norm is not None and thread.norm.weight is not None
    gate, sums = thread.norm.weight, ParameterSums(thread)

    def step(index: Int32) -> None:
        token = thread.token(index)
        branch, upstream = thread.read(rows.branch, token), thread.read(rows.upstream, token)
        for tensor in rows[:2]:  # too few bytes would be in flight
            thread.prefetch(tensor, thread.token(index + thread.settings.token_stride))
        for j in thread.fragments:
            sums(j, multiply(upstream(j), branch(j)))
        thread.write(rows.gradient, token, (multiply(upstream(j), [gate(j)]) for j in thread.fragments))

    thread.for_each_token(step)
    sums.write(mSums[0, None, None, None], slots)
