"""A norm and a rotation as kernels of their own, forward and backward."""

from collections.abc import Sequence

import torch
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from flashnorm.device.dtypes import stand_in
from flashnorm.device.jagged import rows_first
from flashnorm.device.pieces import Source, add
from flashnorm.device.vectors import Vector
from flashnorm.rowwise.thread import NormGradient, RowThread, Settings, Token, stand_in_tokens
from flashnorm.rowwise.variant import Variant


def all_rows_first(tensors: Sequence[cute.Tensor | None]) -> tuple[cute.Tensor | None, ...]:
    return tuple(None if tensor is None else rows_first(tensor) for tensor in tensors)


def _finish(thread: RowThread, token: Token, result: Source, mResidual: cute.Tensor | None, mOut: cute.Tensor) -> None:
    residual = None if mResidual is None else thread.read(mResidual, token)
    thread.write(mOut, token, (result(j) if residual is None else add(result(j), residual(j)) for j in thread.pieces))


class NormForward:
    def __init__(self, variant: Variant) -> None:
        self.variant = variant

    def stand_ins(self) -> tuple[object, ...]:
        tensors = tuple(stand_in_tokens(self.variant, present) for present in (True, self.variant.residual, True))
        return tensors, Settings.stand_in(self.variant)

    @cute.jit
    def __call__(self, tensors: Sequence[cute.Tensor | None], settings: Settings, stream: CUstream) -> None:
        """`tensors` are x, the residual and the result."""
        mX, mResidual, mOut = all_rows_first(tensors)
        self.norm_forward(mX, mResidual, mOut, settings).launch(
            **settings.launch_shape(self.variant, mX), stream=stream
        )

    @cute.kernel
    def norm_forward(
        self, mX: cute.Tensor, mResidual: cute.Tensor | None, mOut: cute.Tensor, settings: Settings
    ) -> None:
        _normalise(RowThread(self.variant, settings, mX), mX, mResidual, mOut)


def _normalise(thread: RowThread, mX: cute.Tensor, mResidual: cute.Tensor | None, mOut: cute.Tensor) -> None:
    """Loads one token ahead: a thread's single row is too little in flight to reach the copy rate."""
    early = thread.variant.rope is not None and thread.variant.rope.before_norm
    like = thread.load(mX, thread.token(thread.slot))
    ahead = [cute.make_rmem_tensor(len(vector.words), Int32) for vector in like]

    def keep(loaded: list[Vector]) -> None:
        for registers, vector in zip(ahead, loaded, strict=True):
            for i, word in enumerate(vector.words):
                registers[i] = word

    def step(index: Int32) -> None:
        token = thread.token(index)
        x = thread.source(
            [v._replace(words=[r[i] for i in range(len(v.words))]) for v, r in zip(like, ahead, strict=True)]
        )
        turn = thread.rotation(token)
        keep(thread.load(mX, thread.token(index + thread.settings.slots)))
        x = turn(x, False) if early else x
        if (norm := thread.norm) is not None:
            statistics = thread.statistics(x, token)
            x = [norm.apply(j, x(j), statistics) for j in thread.pieces].__getitem__
        _finish(thread, token, x if early else turn(x, False), mResidual, mOut)

    keep(like)
    thread.for_each_token(step)


class NormBackward:
    def __init__(self, variant: Variant) -> None:
        self.variant = variant

    def stand_ins(self) -> tuple[object, ...]:
        variant = self.variant
        x, residual, dx = (stand_in_tokens(variant, x) for x in (variant.norm is not None, variant.residual, True))
        upstream = stand_in_tokens(variant, dtype=torch.float32 if variant.wide_upstream else None)
        return (x, upstream, residual, dx), stand_in(torch.float32, 4), Settings.stand_in(variant)

    @cute.jit
    def __call__(
        self, tensors: Sequence[cute.Tensor | None], sums: cute.Tensor, settings: Settings, stream: CUstream
    ) -> None:
        """`tensors` are x, the upstream gradient, another to add to the result, and the result."""
        rows = all_rows_first(tensors)
        self.norm_backward(rows, sums, settings).launch(**settings.launch_shape(self.variant, rows[3]), stream=stream)

    @cute.kernel
    def norm_backward(self, rows: Sequence[cute.Tensor | None], mSums: cute.Tensor, settings: Settings) -> None:
        _differentiate(RowThread(self.variant, settings, rows[3]), rows, mSums)


def _differentiate(thread: RowThread, rows: Sequence[cute.Tensor | None], mSums: cute.Tensor) -> None:
    mX, mUpstream, mResidual, mDx = rows
    early = thread.variant.rope is not None and thread.variant.rope.before_norm
    through_norm = NormGradient(thread)

    def step(index: Int32) -> None:
        token = thread.token(index)
        x, gradient = None if mX is None else thread.read(mX, token), thread.read(mUpstream, token)
        if mX is not None and not thread.variant.wide_upstream:  # too few bytes would be in flight
            for tensor in (mX, mUpstream):
                thread.prefetch(tensor, thread.token(index + thread.settings.slots))
        turn = thread.rotation(token)
        gradient = gradient if early else turn(gradient, True)
        if x is not None:
            gradient = list(through_norm(turn(x, False) if early else x, gradient, token)).__getitem__
        _finish(thread, token, turn(gradient, True) if early else gradient, mResidual, mDx)

    thread.for_each_token(step)
    through_norm.write_sums(mSums)
