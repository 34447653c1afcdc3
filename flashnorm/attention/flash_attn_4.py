"""Whether the installed flash-attn-4 can be extended, and the tuning that it chooses for a call."""

import functools
import importlib
import importlib.metadata
from typing import Any

from flashnorm.attention.call import Call
from flashnorm.attention.kernels.config import NO_LIMIT
from flashnorm.attention.kernels.extended.config import Attention, Scores
from flashnorm.rowwise.plan import count_tokens
from flashnorm.runtime.backend import warn_once
from flashnorm.runtime.gpu import Gpu
from flashnorm.torch_private import runs_while_tracing

VERSION = "4.0.0b43"  # our subclass overrides its methods, which any release may change
LARGE_HEADS = ((192, 128), (256, 256))  # beyond 128, as the sizes of q and of v
REPAIR = f"run `pip install --force-reinstall --no-deps flash-attn-4=={VERSION}`"


@runs_while_tracing
def obstacle() -> str | None:
    return _obstacle()


@runs_while_tracing
def is_usable() -> bool:
    if (reason := _obstacle()) is not None:
        warn_once(f"flashnorm cannot extend flash-attn-4's kernels, and takes a slower route for attention: {reason}.")
    return reason is None


@functools.cache
def _obstacle() -> str | None:
    try:
        installed = importlib.metadata.version("flash-attn-4")
    except importlib.metadata.PackageNotFoundError:
        return f"flash-attn-4 is not installed; {REPAIR}"
    if installed != VERSION:
        return f"flash-attn-4 is version {installed}; {REPAIR}"
    try:
        importlib.import_module("flash_attn.cute.config")
    except Exception as error:  # flash-attn 2 overwrites it with an older copy, which fails in ways of its own
        return f"flash_attn.cute does not import ({error!r}); {REPAIR}"
    return None


def scores_of(call: Call) -> Scores:
    """flash-attn adds a window to a row number in 32 bits, and says "causal" with no window at all."""
    left, right = (None if side >= NO_LIMIT else side for side in (call.window_left, call.window_right))
    left = left and min(left, call.k.shape[-3])
    right = None if (left, right) == (None, 0) else right and min(right, call.q.shape[-3])
    return Scores(call.scores.softmax_scale, call.scores.softcap or None, left, right)


def _facts(call: Call, card: Gpu) -> dict[str, Any]:
    """What the heuristics of both directions take."""
    _, _, left, right = scores_of(call)
    local = (left, right) != (None, None)
    return {
        "device_arch": int(card.architecture.removeprefix("sm_").removesuffix("a")),
        "num_sms": card.sms,
        "dtype": str(call.q.dtype),
        "head_dim": call.q.shape[-1],
        "head_dim_v": call.v.shape[-1],
        "num_heads": call.q.shape[-2],
        "num_heads_kv": call.k.shape[-2],
        "batch_size": call.sequences,
        "total_q": count_tokens(call.q),
        "total_k": max(count_tokens(call.k), 1),
        "max_seqlen_q": max(min(call.max_seqlen_q, call.q.shape[-3]), 1),
        "max_seqlen_k": max(min(call.max_seqlen_k, call.k.shape[-3]), 1),
        "causal": call.masked and not local,
        "local": local,
    }


def _attention(inputs: Any, tuning: Any) -> Attention:
    return Attention(inputs.head_dim, inputs.head_dim_v, inputs.qhead_per_kvhead, inputs.causal, inputs.local, tuning)


def forward(call: Call, card: Gpu, has_lse: bool) -> Attention:
    from flash_attn.cute import config  # noqa: PLC0415

    scores = scores_of(call)
    inputs = config.FwdHeuristicInputs(
        **_facts(call, card),
        # No result may depend on a packed batch's maxima, which nobody has checked.
        has_max_seqlen_q_hint=not call.packed,
        window_size_left=scores.window_left,
        window_size_right=scores.window_right,
        has_cu_seqlens_q=call.packed,
        has_cu_seqlens_k=call.packed,
        has_seqused_q=call.seqused_q is not None,
        has_seqused_k=call.seqused_k is not None,
        has_score_mod=scores.softcap is not None,
        has_learnable_sink=call.sinks is not None,
        has_lse=has_lse,
        requested_num_splits=1,
        requested_use_swapab=False,
    )
    return _attention(inputs, config.select_fwd_config(inputs))


def backward(call: Call, card: Gpu, deterministic: bool) -> Attention:
    """Sinks are part of the LSE by now."""
    from flash_attn.cute import config  # noqa: PLC0415

    inputs = config.BwdHeuristicInputs(
        **_facts(call, card),
        has_cu_seqlens=call.packed,
        deterministic=deterministic,
        has_softcap=call.scores.config().softcap,
    )
    return _attention(inputs, config.select_bwd_config(inputs))


def accumulator_orders(tuning: Any) -> tuple[Any, Any]:
    """Of dQ, and of dK and dV."""
    from flash_attn.cute.flash_bwd_sm100 import FlashAttentionBackwardSm100  # noqa: PLC0415

    orders: tuple[Any, Any] = FlashAttentionBackwardSm100.accum_tile_orders(tuning.use_2cta_instrs, tuning.tile_n)
    return orders
