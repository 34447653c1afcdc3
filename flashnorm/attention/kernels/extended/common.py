"""Arguments in the form that flash-attn's kernels of both directions take."""

from typing import Any

from cutlass import AddressSpace, Int64, cute
from flash_attn.cute.utils import AuxData

from flashnorm.attention.kernels.extended.config import Scores, Side

_TENSOR_MAP_BYTES = 128


def capped(scores: Any, *_: Any, aux_scalars: tuple[Any, ...], **__: Any) -> Any:
    """A `score_mod`. flash-attn's own has the cap compiled in."""
    cap, reciprocal = aux_scalars
    return cute.math.tanh(scores * reciprocal, fastmath=True) * cap


def through_cap(gradient: Any, scores: Any, *_: Any, aux_scalars: tuple[Any, ...], **__: Any) -> Any:
    unit = cute.math.tanh(scores * aux_scalars[1], fastmath=True)
    return gradient * (1.0 - unit * unit)


def tensor_maps(space: cute.Tensor | None) -> cute.Tensor | None:
    """Room for the CTAs' own copies of TMA descriptors. `space` has a spare row, for the alignment."""
    if space is None:
        return None
    address = (Int64(space.iterator.toint()) + (_TENSOR_MAP_BYTES - 1)) & -_TENSOR_MAP_BYTES
    start = cute.make_ptr(Int64, address, AddressSpace.gmem, assumed_align=_TENSOR_MAP_BYTES)
    *outer, last = space.shape
    strides = [cute.assume(stride, divby=last) for stride in space.stride[:-1]]
    return cute.make_tensor(start, cute.make_layout((outer[0] - 1, *outer[1:], last), stride=(*strides, 1)))


def shared_arguments(scores: Scores, queries: Side, keys: Side, maps: cute.Tensor | None) -> dict[str, Any]:
    return {
        "softmax_scale": scores.scale,
        "mCuSeqlensQ": queries.cu_seqlens,
        "mCuSeqlensK": keys.cu_seqlens,
        "mSeqUsedQ": queries.seqused,
        "mSeqUsedK": keys.seqused,
        "window_size_left": scores.window_left,
        "window_size_right": scores.window_right,
        "aux_data": AuxData(scalars=None if scores.softcap is None else (scores.softcap, 1.0 / scores.softcap)),
        "tensormap_workspace": tensor_maps(maps),
    }
