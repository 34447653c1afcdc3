"""Plans the kernels for many short sequences. They hold no norm, and what they save fits into any other
family's buffer."""

from collections.abc import Mapping

from flashnorm.attention import bias, families, operands
from flashnorm.attention.call import BackwardCall, Call, Gradients
from flashnorm.attention.kernels.config import SOFTMAX_STATISTICS, Settings
from flashnorm.attention.kernels.short.config import ShortConfig, Walk, tile_lengths, tile_width
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import Shape, View

NAME, HEADS_ON_CHIP = families.SHORT, 0
FORWARD = "flashnorm.attention.kernels.short.forward:ShortForward"
BACKWARD = "flashnorm.attention.kernels.short.backward:ShortBackward"

_WARPS_FOR_AN_SM = 48  # a multiple of what it holds of most variants, so that the waves are whole
_MOST_CTAS_ON_AN_SM = 32


def saved_shapes(call: Call) -> dict[str, Shape]:
    return {"statistics": operands.statistics_shape(call, len(SOFTMAX_STATISTICS))} if call.softmax else {}


def reads_output(call: Call) -> bool:
    return False


def _config(build: Builder, call: Call) -> ShortConfig:
    (*shorter, length), longest = tile_lengths(call.q.shape[-1]), families.longest_sequence(call)
    length = next((x for x in shorter if build.by_size((NAME, x), longest <= x)), length)
    return ShortConfig(call.config(build.gpu.generation, [tile_width(call.q.shape[-1])] * 2), length)


def _walk(build: Builder, call: Call, config: ShortConfig, kept: tuple[int, ...] = (1, 1)) -> Walk:
    """`kept` counts the sequences and the heads that a bias's gradient tells apart."""
    sequences, heads = call.sequences // kept[0], call.q.shape[-2] // kept[1]
    ctas = build.gpu.sms * min(_WARPS_FOR_AN_SM * 16 // config.length, _MOST_CTAS_ON_AN_SM)
    return Walk(sequences, heads, kept[0], kept[1], max(min(ctas // (kept[0] * kept[1]), sequences * heads), 1))


def _settings(build: Builder, call: Call, config: ShortConfig) -> Settings:
    return operands.settings_of(build, call, bias.add_table(build, call, config.length, config.length))


def add_forward(build: Builder, call: Call, out: View, lse: None, saved: Mapping[str, View]) -> dict[str, str]:
    build.launch(
        FORWARD,
        config := _config(build, call),
        inputs=[*operands.inputs_of(build, call).values()],
        out=build.rows(out),
        statistics=operands.statistics_of(build, call, saved),
        settings=_settings(build, call, config),
        walk=_walk(build, call, config),
    )
    return {}


def add_backward(build: Builder, backward: BackwardCall, saved: Mapping[str, View], gradients: Gradients) -> None:
    call, config = backward.forward, _config(build, backward.forward)
    dk, dv = [operands.key_partials(build, call, x, 1, call.q.shape[-2]) for x in (gradients.k, gradients.v)]
    of_bias = gradients.bias and bias.with_four_dimensions(gradients.bias).unsqueeze(0)
    kept = of_bias.shape[1:3] if of_bias else (1, 1)
    walk = _walk(build, call, config, kept)
    partials = of_bias and bias.partials_of(build, (walk.parts, *kept, call.q.shape[1], call.k.shape[1]), of_bias)
    build.launch(
        BACKWARD,
        config,
        inputs=[*operands.inputs_of(build, call).values(), build.rows(backward.upstream)],
        gradients=[*map(build.rows, (gradients.q, dk, dv))],
        statistics=operands.statistics_of(build, call, saved),
        delta=build.allocate(operands.statistics_shape(call, int(call.packed and call.softmax))),
        of_bias=partials,
        settings=_settings(build, call, config),
        walk=walk,
    )
    operands.add_key_sums(build, (dk, dv), gradients)
    if partials and of_bias:
        bias.add_total(build, partials, of_bias)
