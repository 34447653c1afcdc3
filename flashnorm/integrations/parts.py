"""What a patched layer or a rewritten graph calls in place of its norms, linear layers and residual sums.

torch.compile puts each call into its graph without tracing it, and so checks no guards for it in every step. For that,
the arguments are tensors, literals and plain tuples of them. A front end's nodes hold:

    a norm       the first fields of a `Norm`
    a linear     (weight, bias, whether the weight is [K, N], adapters), and perhaps `fp8`
    an adapter   (down weight, up weight, scale, dropout's rate), as in LoRA. One with dropout is its layer's only one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm.functional.loss import Options, run_head
from flashnorm.fusion import chains, nodes
from flashnorm.fusion.chooser import Chain
from flashnorm.fusion.nodes import BranchEnd, BranchStart
from flashnorm.fusion.replay import replayed
from flashnorm.gemm.call import Layer, Mask
from flashnorm.integrations.graph_calls import in_graph
from flashnorm.integrations.notes import Handle, Notes, note, resolve
from flashnorm.runtime.descriptions import mapped, pack, unpack
from flashnorm.runtime.plan import take_latest
from flashnorm.spec import Norm, TokenResults

Fields = tuple[Any, ...]


def arguments_of(chain: Chain) -> tuple[Any, ...]:
    """The last ones of `run`: the description, then the values that the chain reads."""
    names = {id(node.result): f"%t{i}" for i, node in enumerate(nodes.all_nodes(chain.fusions))}
    operands, description = pack(mapped((chain.fusions, chain.outputs + chain.carried), lambda x: names.get(id(x), x)))
    return tuple(description), *operands


def _as_one(adapters: Fields, number: int) -> Fields:
    """Of a rank that is a multiple of 8, as the kernels need."""
    if not adapters:
        return ()
    down, up, scale, rate = adapters[0]
    if len(adapters) > 1:
        down, up, scale = torch.cat([x[0] for x in adapters]), torch.cat([x[1] * x[2] for x in adapters], 1), 1.0
    if spare := -len(down) % 8:
        down, up = F.pad(down, (0, 0, 0, spare)), F.pad(up, (0, spare))
    return down, up, float(scale), Mask.of(rate, 1 + number)


def as_layer(linear: Fields, number: int = 0) -> Layer:
    """`number` counts the layers that share an input."""
    weight, bias, transposed, adapters, fp8, *_ = *linear, False
    return Layer(weight.T if transposed else weight, bias, *_as_one(adapters, number))._replace(fp8=fp8)


def _with_halves_apart(start: BranchStart, activation: nodes.Activation, half: int) -> BranchStart:
    """One layer gives both of the activation's operands."""
    ((result, x, layer),) = start.linears
    weights, biases, ups = [(None, None) if y is None else y.chunk(2) for y in (layer.weight, layer.bias, layer.lora_b)]
    linears = [
        nodes.Linear(f"{result}_{i}", x, layer._replace(weight=weights[i], bias=biases[i], lora_b=ups[i]))
        for i in (half, 1 - half)
    ]
    both = activation._replace(x=linears[0].result, factor=linears[1].result, half=None)
    return BranchStart(start.norm, tuple(linears), both)


def _with_mask(node: Any) -> Any:
    return node if node is None or node.mask is None else node._replace(mask=Mask.of(node.mask))


def _with_objects(fusion: Any, rank: int) -> Any:
    """A `Layer` for each linear, a `Norm` for its norm, and a `Mask` for a rate. A gate may have been a vector, as in
    LayerScale."""
    if isinstance(fusion, nodes.Join):
        return fusion
    fusion = fusion._replace(norm=fusion.norm and fusion.norm._replace(norm=Norm(*fusion.norm.norm)))
    if isinstance(fusion, BranchEnd):
        linear, gate = fusion.linear._replace(layer=as_layer(fusion.linear.layer)), fusion.gate
        if gate is not None and gate.table.dim() < rank:
            gate = gate._replace(table=gate.table[(None,) * (rank - gate.table.dim())])
        return fusion._replace(linear=linear, gate=gate, dropout=_with_mask(fusion.dropout))
    linears = tuple([linear._replace(layer=as_layer(linear.layer, i)) for i, linear in enumerate(fusion.linears)])
    start = fusion._replace(linears=linears, activation=_with_mask(fusion.activation))
    half = start.activation and start.activation.half
    return start if half is None else _with_halves_apart(start, start.activation, half)


@replayed
def _run(sites: tuple[tuple[int, int], ...], description: Fields, operands: Fields) -> tuple[Any, ...]:
    fusions, outputs = unpack(operands, *description)
    rank = nodes.nodes_of(fusions[0])[0].x.dim()
    results, outcomes = chains.run([_with_objects(fusion, rank) for fusion in fusions], outputs)
    taken = Notes((), on_gpu=False)
    taken.outcomes = {site: outcomes[fusion] for site, fusion in sites}
    return *results, taken


@in_graph
def run(notes: Handle, sites: tuple[tuple[int, int], ...], description: Fields, *operands: Any) -> tuple[Tensor, ...]:
    """A chain's outputs, then what it carries. `sites` pairs each with the number of its fusion."""
    *results, taken = _run(sites, description, operands)
    resolve(notes).outcomes.update(taken.outcomes)
    return tuple(results)


@in_graph
def normalise(notes: Handle, site: int, x: Tensor, norm: Fields) -> Tensor:
    take_latest()
    result = chains.normalise(x, Norm(*norm))
    note(notes, site, take_latest())
    return result


def _head(notes: Handle, x: Tensor, linear: Fields, target: Tensor, scale: float, options: Options) -> TokenResults:
    """`scale` multiplies the logits, before any softcap."""
    layer = as_layer(linear)
    if scale > 0:  # which costs no pass, and no rounding
        options = options._replace(softcap=options.softcap / scale, temperature=options.temperature / scale)
    else:
        x, layer = x * scale, layer._replace(bias=None if layer.bias is None else layer.bias * scale)
    take_latest()
    results = run_head(x, None, layer, target, options)
    note(notes, 0, take_latest())
    return results


@in_graph
def cross_entropy(
    notes: Handle, x: Tensor, linear: Fields, target: Tensor, scale: float, softcap: float, **options: Any
) -> Tensor:
    return _head(notes, x, linear, target, scale, Options(softcap, **options))[0]  # type: ignore[return-value]


@in_graph
def logprobs(
    notes: Handle, x: Tensor, linear: Fields, target: Tensor, scale: float, softcap: float, **options: Any
) -> tuple[Tensor | None, ...]:
    """The fields of `TokenResults`."""
    given = Options(softcap, reduction="none", outputs=("logprobs",))._replace(**options)
    return tuple(_head(notes, x, linear, target, scale, given))
