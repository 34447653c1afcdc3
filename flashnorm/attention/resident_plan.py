"""Plans the resident kernels' launches."""

from collections.abc import Mapping

import torch

from flashnorm.attention import operands, resident_grid
from flashnorm.attention.call import PLACES, Call, Gradients
from flashnorm.attention.kernels.config import K, V
from flashnorm.attention.kernels.resident.config import (
    BACKWARD_ROWS,
    BACKWARD_WARPS,
    FORWARD_ROWS,
    MAX_CLUSTER,
    Config,
    statistic_names,
)
from flashnorm.rowwise.plan import add_reduction, count_tokens
from flashnorm.runtime import gpu
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import Shape, View

NAME = "resident"
HEADS_ON_CHIP = MAX_CLUSTER  # of q and the output
FORWARD = "flashnorm.attention.kernels.resident.forward_{}:ResidentForward"
BACKWARD = "flashnorm.attention.kernels.resident.backward_{}:ResidentBackward"


def _config(call: Call) -> Config:
    shared, heads = call.config(), call.q.shape[-2]
    spanning = {place for place, norm in enumerate(shared.norms) if norm is not None and norm.across_heads}
    cluster = heads if spanning else 1
    assert cluster <= MAX_CLUSTER and spanning.isdisjoint((K, V))
    # A CTA that takes a whole group loads K and V once and sums dK and dV in registers. It stages only one head's
    # parameters, though, and a cluster needs all heads at the same time.
    heads_alike = cluster == 1 and not any(map(call.differs_by_head, call.q_norm.parameters + call.out_norm.parameters))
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


def add_forward(build: Builder, call: Call, out: View, saved: Mapping[str, View]) -> dict[str, str]:
    """Returns the norms that it gives a pass of their own: none."""
    config = _config(call)
    columns = out.shape[-2] // config.heads_per_cta
    tiles = _coarse(count_tokens(out) // FORWARD_ROWS + call.sequences) * config.heads_per_cta
    build.launch(
        FORWARD,
        config,
        **operands.inputs_of(build, call),
        out=build.rows(out),
        statistics=saved.get("statistics") or build.allocate(operands.statistics_shape(call, 0)),
        settings=operands.settings_of(build, call),
        shares=resident_grid.forward_shares(columns, gpu.concurrent_ctas(build.gpu, config.cluster), tiles),
    )
    return {}


def add_backward(
    build: Builder, call: Call, upstream: View, out: View | None, saved: Mapping[str, View], gradients: Gradients
) -> None:
    config, q, tokens = _config(call), call.q, count_tokens(call.q)
    columns = q.shape[-2] // config.heads_per_cta
    shares, splits = resident_grid.backward_shares_and_splits(
        columns,
        gpu.concurrent_ctas(build.gpu, config.cluster),
        _coarse(call.sequences) if config.packed else call.sequences,
        _coarse(-(-tokens // (call.sequences * BACKWARD_ROWS))) * config.heads_per_cta,
        _coarse(-(-min(call.max_seqlen_q, q.shape[-3]) // BACKWARD_ROWS)) * config.heads_per_cta,
        # The partials of dK and dV stay within twice q's size, which is what flash attention needs for dQ.
        _coarse(tokens * config.heads_per_cta // max(count_tokens(call.k), 1)),
    )
    dk, dv = (operands.key_partials(build, call, x, splits, columns) for x in (gradients.k, gradients.v))
    parameters = sum(x is not None for x in call.parameters)
    partials = build.scratch((shares.total * splits * BACKWARD_WARPS, columns, parameters, q.shape[-1]), torch.float32)
    build.launch(
        BACKWARD,
        config,
        **operands.inputs_of(build, call),
        upstream=build.rows(upstream),
        dq=build.rows(gradients.q),
        dk=build.rows(dk),
        dv=build.rows(dv),
        statistics=saved["statistics"],
        parameter_sums=partials,
        settings=operands.settings_of(build, call),
        shares=shares,
        splits=splits,
    )
    operands.add_key_sum(build, dk, splits, gradients.k)
    operands.add_key_sum(build, dv, splits, gradients.v)
    add_reduction(build, partials.permute(2, 0, 1, 3), gradients.of_norms(*PLACES))
