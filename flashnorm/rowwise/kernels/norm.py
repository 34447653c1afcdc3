"""A norm and a rotation as kernels of their own, forward and backward."""

from typing import NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from flashnorm.device import fp8, ptx
from flashnorm.device.fragments import RowSums, Source, add
from flashnorm.device.vectors import Vector, address_of
from flashnorm.rowwise.kernels.config import Config, Settings
from flashnorm.rowwise.kernels.thread import NormGradient, RowThread, Token, all_rows_first, launch_shape


def _finish(thread: RowThread, token: Token, result: Source, mResidual: cute.Tensor | None, mOut: cute.Tensor) -> None:
    residual = None if mResidual is None else thread.read(mResidual, token)
    thread.write(
        mOut, token, (result(j) if residual is None else add(result(j), residual(j)) for j in thread.fragments)
    )


class ForwardRows(NamedTuple):
    x: cute.Tensor
    residual: cute.Tensor | None
    out: cute.Tensor | None
    standardised: cute.Tensor | None
    addend: cute.Tensor | None
    total: cute.Tensor | None
    in_fp8: cute.Tensor | None


class NormForward:
    def __init__(self, config: Config) -> None:
        self.config = config

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        residual: cute.Tensor | None,
        out: cute.Tensor | None,
        standardised: cute.Tensor | None,
        addend: cute.Tensor | None,
        total: cute.Tensor | None,
        in_fp8: cute.Tensor | None,
        scales: cute.Tensor | None,
        settings: Settings,
        stream: CUstream,
    ) -> None:
        """`standardised` gets the norm's result without its weight and bias. `addend` joins x before the norm, and
        `total` gets that sum. `in_fp8` gets the result under `scales`, which are ordered as the statistics are."""
        rows = ForwardRows(*all_rows_first(x, residual, out, standardised, addend, total, in_fp8))
        self.norm_forward(rows, scales, settings).launch(**launch_shape(self.config, settings, rows.x), stream=stream)

    @cute.kernel
    def norm_forward(self, rows: ForwardRows, mScales: cute.Tensor | None, settings: Settings) -> None:
        _normalise(RowThread(self.config, settings, rows.x, rows.x, rows.addend), rows, mScales)


def _round_to_fp8(thread: RowThread, token: Token, x: Source, mOut: cute.Tensor, mScales: cute.Tensor) -> None:
    """The row's length bounds its values. That leaves them at least 128 / √width, where e4m3 has all its digits."""
    squares = RowSums(chains=2)
    for j in thread.fragments:
        kept = [[ptx.select(thread.has(j), value, 0.0) for value in x(j)[0]]]
        squares.add(kept, times=kept)
    (total,) = thread.total(squares.result())
    scale, inverse = fp8.scale_and_inverse(fp8.peak_of_length(total))
    for j, address in enumerate(thread.addresses(mOut, token)):
        fp8.store(address, x(j)[0], inverse, token.exists & thread.has(j))
    leads = thread.works & token.exists & (thread.lane == 0)
    ptx.store("global", address_of(mScales, thread.statistic(token)), [scale], leads)


def _normalise(thread: RowThread, rows: ForwardRows, mScales: cute.Tensor | None) -> None:
    """Loads one token ahead: a thread's single row is too little in flight to reach the copy rate."""
    mX, mResidual, mOut, mStandardised, mAddend, mTotal, mInFp8 = rows
    early = thread.config.rope is not None and thread.config.rope.before_norm
    like = thread.load(mX, thread.token(thread.first_token))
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
        rotate = thread.rotation(token)
        addend = None if mAddend is None else thread.read(mAddend, token)
        keep(thread.load(mX, following := thread.token(index + thread.settings.token_stride)))
        if mAddend is not None and addend is not None:
            thread.prefetch(mAddend, following)
            sums = [add(x(j), addend(j))[0] for j in thread.fragments]
            x = thread.source([Vector.rounded(values, mAddend.element_type) for values in sums])
            if mTotal is not None:
                thread.write(mTotal, token, map(x, thread.fragments))
        x = rotate(x, False) if early else x
        if (norm := thread.norm) is not None:
            statistics = thread.statistics(x, token)
            thread.save(statistics, token)
            if mStandardised is not None:
                thread.write(mStandardised, token, [norm.standardise(x(j), statistics) for j in thread.fragments])
            x = [norm.apply(j, x(j), statistics) for j in thread.fragments].__getitem__
        if mOut is not None:
            _finish(thread, token, x if early else rotate(x, False), mResidual, mOut)
        if mInFp8 is not None:
            _round_to_fp8(thread, token, x, mInFp8, mScales)

    keep(like)
    thread.for_each_token(step)


class Rows(NamedTuple):
    x: cute.Tensor | None
    upstream: cute.Tensor
    addend: cute.Tensor | None
    dx: cute.Tensor
    normalised: cute.Tensor | None = None


class NormBackward:
    def __init__(self, config: Config) -> None:
        self.config = config

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor | None,
        upstream: cute.Tensor,
        addend: cute.Tensor | None,
        dx: cute.Tensor,
        normalised: cute.Tensor | None,
        partials: cute.Tensor,
        settings: Settings,
        stream: CUstream,
    ) -> None:
        """`addend` is another gradient of x. `normalised` gets the forward's result."""
        rows = Rows(*all_rows_first(x, upstream, addend, dx, normalised))
        self.norm_backward(rows, partials, settings).launch(
            **launch_shape(self.config, settings, rows.dx), stream=stream
        )

    @cute.kernel
    def norm_backward(self, rows: Rows, mSums: cute.Tensor, settings: Settings) -> None:
        differentiate(RowThread(self.config, settings, rows.dx, *rows[:3]), rows, mSums)


def differentiate(thread: RowThread, rows: Rows, mSums: cute.Tensor) -> None:
    mX, mUpstream, mResidual, mDx, mNormalised = rows
    early = thread.config.rope is not None and thread.config.rope.before_norm
    through_norm = NormGradient(thread)

    def step(index: Int32) -> None:
        token = thread.token(index)
        x, gradient = None if mX is None else thread.read(mX, token), thread.read(mUpstream, token)
        if mX is not None and mUpstream.element_type.width == 16:  # too few bytes would be in flight
            for tensor in (mX, mUpstream):
                thread.prefetch(tensor, thread.token(index + thread.settings.token_stride))
        rotate = thread.rotation(token)
        gradient = gradient if early else rotate(gradient, True)
        if x is not None:
            gradient = list(through_norm(rotate(x, False) if early else x, gradient, token, mNormalised)).__getitem__
        _finish(thread, token, rotate(gradient, True) if early else gradient, mResidual, mDx)

    thread.for_each_token(step)
    through_norm.write_sums(mSums)
