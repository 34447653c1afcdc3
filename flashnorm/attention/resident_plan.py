"""Plans the resident kernels' launches."""

from collections.abc import Mapping

import torch

from flashnorm.attention import bias, families, operands, resident_grid
from flashnorm.attention.call import PLACES, BackwardCall, Call, Gradients
from flashnorm.attention.kernels.config import K, V
from flashnorm.attention.kernels.resident.config import (
    BACKWARD_ROWS,
    BACKWARD_WARPS,
    FORWARD_ROWS,
    KEY_CHUNK,
    MAX_CLUSTER,
    NARROWEST_TILE,
    Config,
    Continuations,
    Shares,
    statistic_names,
)
from flashnorm.rowwise.plan import add_reduction, count_tokens
from flashnorm.runtime import gpu
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import Shape, View

NAME = families.RESIDENT
HEADS_ON_CHIP = MAX_CLUSTER  # of q and the output
FORWARD = "flashnorm.attention.kernels.resident.forward_{}:ResidentForward"
BACKWARD = "flashnorm.attention.kernels.resident.backward_{}:ResidentBackward"
ADD_CONTINUATIONS = "flashnorm.attention.kernels.resident.continuations:AddContinuations"


def _config(build: Builder, call: Call) -> Config:
    shared, heads = call.config(build.gpu.generation, [max(call.q.shape[-1], NARROWEST_TILE)] * 2), call.q.shape[-2]
    spanning = {place for place, norm in enumerate(shared.norms) if norm is not None and norm.across_heads}
    cluster = heads if spanning else 1
    assert cluster <= MAX_CLUSTER and spanning.isdisjoint((K, V))
    # A CTA that takes a whole group loads K and V once and sums dK and dV in registers. It stages only one head's
    # parameters, though, and a cluster needs all heads at the same time.
    by_head = [differs for index, differs in enumerate(call.differs_by_head()) if index // 2 not in (K, V)]
    heads_alike = cluster == 1 and not any(by_head)
    group = heads // call.k.shape[-2]
    return Config(**vars(shared), group=group, heads_per_cta=group if heads_alike else 1, cluster=cluster)


def saved_shapes(call: Call) -> dict[str, Shape]:
    names = statistic_names(call.q_norm.config(), call.out_norm.config(), call.softmax)
    return {"statistics": operands.statistics_shape(call, len(names))}


def reads_output(call: Call) -> bool:
    return False


def _coarse(count: int) -> int:
    """Rounds up to four significant bits, so that jagged batches of about the same size share a search for a grid."""
    shift = max(count.bit_length() - 4, 0)
    return -(-count >> shift) << shift


def add_forward(build: Builder, call: Call, out: View, lse: None, saved: Mapping[str, View]) -> dict[str, str]:
    """Returns the norms that it gives a pass of their own: none."""
    config = _config(build, call)
    columns = out.shape[-2] // config.heads_per_cta
    tiles = _coarse(count_tokens(out) // FORWARD_ROWS + call.sequences) * config.heads_per_cta
    build.launch(
        FORWARD,
        config,
        **operands.inputs_of(build, call),
        out=build.rows(out),
        statistics=saved.get("statistics") or build.allocate(operands.statistics_shape(call, 0)),
        settings=operands.settings_of(build, call, bias.add_table(build, call, BACKWARD_ROWS, KEY_CHUNK)),
        shares=resident_grid.forward_shares(columns, gpu.concurrent_ctas(build.gpu, config.cluster), tiles),
    )
    return {}


def _shares_and_splits(build: Builder, call: Call, config: Config, columns: int) -> tuple[Shares, int]:
    capacity, tokens = gpu.concurrent_ctas(build.gpu, config.cluster), count_tokens(call.q)
    if config.packed:
        tiles = _coarse(tokens // BACKWARD_ROWS + call.sequences)
        return resident_grid.packed_backward_shares(columns, capacity, tiles, config.heads_per_cta), 1
    return resident_grid.backward_shares_and_splits(
        columns,
        capacity,
        call.sequences,
        _coarse(-(-call.q.shape[-3] // BACKWARD_ROWS)) * config.heads_per_cta,
        # The partials of dK and dV stay within twice q's size, which is what flash attention needs for dQ.
        _coarse(tokens * config.heads_per_cta // max(count_tokens(call.k), 1)),
    )


def _continuations(build: Builder, config: Config, shares: int, columns: int) -> Continuations:
    dk, dv = (
        build.rows(build.scratch((shares, config.max_keys, columns, config.channels[0]), config.dtype)) for _ in "kv"
    )
    return Continuations(build.scratch((shares,), torch.int32), dk, dv)


def add_backward(build: Builder, backward: BackwardCall, saved: Mapping[str, View], gradients: Gradients) -> None:
    call, q = backward.forward, backward.forward.q
    config = _config(build, call)
    columns = q.shape[-2] // config.heads_per_cta
    shares, splits = _shares_and_splits(build, call, config, columns)
    continuations = _continuations(build, config, shares.total, columns) if config.packed else None
    dk, dv = (operands.key_partials(build, call, x, splits, columns) for x in (gradients.k, gradients.v))
    parameters = sum(x is not None for x in call.parameters)
    partials = build.scratch(
        (shares.total * splits * BACKWARD_WARPS, columns, parameters, config.head_dim), torch.float32
    )
    build.launch(
        BACKWARD,
        config,
        **operands.inputs_of(build, call),
        upstream=build.rows(backward.upstream),
        dq=build.rows(gradients.q),
        dk=build.rows(dk),
        dv=build.rows(dv),
        statistics=saved["statistics"],
        parameter_sums=partials,
        continuations=continuations,
        settings=operands.settings_of(build, call, bias.add_table(build, call, BACKWARD_ROWS, KEY_CHUNK)),
        shares=shares,
        splits=splits,
    )
    if continuations is not None:
        build.launch(
            ADD_CONTINUATIONS,
            config.dtype,
            continuations=continuations,
            dk=build.rows(dk),
            dv=build.rows(dv),
            cu_seqlens_k=build.vector(call.cu_seqlens_k),
            key_rows=call.k.shape[-3],
        )
    operands.add_key_sums(build, (dk, dv), gradients)
    add_reduction(build, partials.permute(2, 0, 1, 3).narrow(3, 0, q.shape[-1]), gradients.of_norms(*PLACES))
