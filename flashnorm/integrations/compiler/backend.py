"""`torch.compile(model, backend="flashnorm")`: it rewrites Dynamo's graph, and hands that to Inductor."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from flashnorm.integrations import notes
from flashnorm.integrations.compiler.attention import Attention
from flashnorm.integrations.compiler.gdpa import fuse_written_out
from flashnorm.integrations.compiler.graph import Graph, Mode
from flashnorm.integrations.compiler.linears import Linears
from flashnorm.integrations.compiler.loss import fuse_losses
from flashnorm.integrations.compiler.norms import find_norms
from flashnorm.integrations.compiler.respelling import respell
from flashnorm.spec import Fp8, as_fp8
from flashnorm.torch_private import inductor

_HOLD_GRAPHS = ("tag_activation_checkpoint", "invoke_subgraph")  # whose bodies autograd differentiates as usual


def _why_alone(result: fx.Node) -> str:
    if all(reader.op == "output" for reader in result.users):
        return "the graph ends there, perhaps at a graph break, and no layer before it can take it"
    return "no linear layer or attention beside it can take it"


def rewrite(module: fx.GraphModule, mode: Mode, fp8: Fp8 = False) -> list[notes.Place]:
    """In place. Returns what was fused and what was left, in the graph's order."""
    graph = Graph(module, mode)
    for node in graph.steps:
        if getattr(node.target, "__name__", "") in _HOLD_GRAPHS:
            body: Any = module.get_submodule(node.args[0].target)  # type: ignore[union-attr, arg-type]
            if "flashnorm" not in body.meta:  # several calls may share it
                body.meta["flashnorm"] = rewrite(body, graph.modes[node], fp8)
            graph.places += [(node, place) for place in body.meta["flashnorm"]]
    respell(graph)
    norms, misses = find_norms(graph.steps)
    attention = Attention(graph, norms)
    attention.run()
    fuse_written_out(attention)
    fuse_losses(graph, fp8)
    Linears(graph, norms, attention.calls, fp8).run()
    unfused = [norm for norm in norms if graph.has(norm.result)]
    left = {norm.statistic: graph.reasons.get(norm.result) or _why_alone(norm.result) for norm in unfused}
    for node, reason in (misses | left).items():
        graph.leave(node, notes.NORM, reason)
    module.recompile()
    return [place for _, place in sorted(graph.places, key=lambda pair: pair[0])]


def compile_graph(
    module: fx.GraphModule,
    examples: list[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """`name` is PyTorch's label for the region, which has no bearing on the code."""
    settings = {key.replace("-", "_"): x for key, x in (options or {}).items()}
    settings = inductor.list_mode_options(mode or "default") | settings
    places = rewrite(module, Mode(differentiates=torch.is_grad_enabled()), as_fp8(settings.pop("fp8", False)))
    compiled: Callable[..., Any] = inductor.compile(module, examples, settings)

    @functools.wraps(compiled)
    def run(*arguments: Any) -> Any:
        for calls in notes.listeners:
            calls.append((places, arguments))
        return compiled(*arguments)

    return run
