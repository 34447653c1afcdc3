"""Translates a layer's linear layers, norms, activations and sums to nodes, and the chooser's chains back to steps."""

from typing import Any

from torch import Tensor, nn

from flashnorm.fusion import nodes
from flashnorm.fusion.chooser import Chain, Chooser, activations_of
from flashnorm.fusion.nodes import BranchEnd, BranchStart, all_nodes
from flashnorm.integrations import parts
from flashnorm.integrations.reading.graph import Known, Step, inputs_of
from flashnorm.integrations.transformers.mlps import PRODUCT, activation_before, input_of
from flashnorm.integrations.transformers.modules import Linear, NormModule, is_linear_call, is_norm_call
from flashnorm.integrations.transformers.reasons import SUM, Reasons, is_attention_path
from flashnorm.integrations.transformers.rewrite import NOTES, Rewrite
from flashnorm.runtime.descriptions import mapped


def _is_sum(step: Step | None) -> bool:
    return step is not None and step.template == SUM and all(isinstance(x, Step) for x in step.operands)


def _calls_a_linear(step: Step) -> bool:
    """Itself, or inside a module that is called whole."""
    module = step.callee and step.callee.value
    inner = module.modules() if isinstance(module, nn.Module) else ()
    return is_linear_call(step) or any(isinstance(x, nn.Linear) for x in inner)


class Linears:
    def __init__(self, rewrite: Rewrite, attention: list[Step], compiled: bool) -> None:
        """`attention` has the steps that compute it."""
        self.rewrite, self.graph, self.modules, self.compiled = rewrite, rewrite.graph, rewrite.modules, compiled
        self.fp8 = self.graph.assume_same("getattr(layer, 'flashnorm_options', {}).get('fp8', False)")
        self.steps_of: dict[Step, list[Step]] = {}  # that compute a node, by its result
        self.replacements: dict[Step, Step] = {}
        calls = [step for step in self.graph.steps if _calls_a_linear(step) or step in attention]
        self.of_attention = {step for step in calls if step.callee and is_attention_path(step.callee.path or "")}
        if attention:
            self.of_attention |= {*calls[: calls.index(attention[0]) + 2]}

    def run(self) -> None:
        self.reasons = Reasons(self.rewrite, self.of_attention)
        found = self.translate()
        values = {x for node in found for x in (node.result, *activations_of(node))}
        shared = {x for x in values if not {*self.rewrite.uses(x)} <= {*self.steps_that_read(found, x)}}
        Chooser(found, shared.__contains__).run(self.take, across_sums=True)
        for step, part, reason, norm in self.reasons.left():
            site = self.rewrite.site(part, reason)
            if norm is not None and not self.compiled and (first := input_of(step)) in self.graph.steps:
                call = self.rewrite.call(first, parts.normalise, NOTES, site, input_of(first), norm.argument)
                self.rewrite.replace({first: call})

    def steps_that_read(self, found: list[Any], x: Step) -> list[Step]:
        return [y for node in found if x in activations_of(node) for y in self.steps_of[node.result]]

    def node_at(self, step: Step) -> Any:
        rewrite = self.rewrite
        if is_linear_call(step) and isinstance(linear := self.modules.linear(step), Linear):
            return nodes.Linear(step, input_of(step), (*linear[:3], tuple(map(tuple, linear.adapters)), self.fp8))
        if (rate := self.modules.dropout(step)) is not None:
            return nodes.Dropout(step, input_of(step), rate)
        if is_norm_call(step) and isinstance(norm := self.reasons.norm(step), NormModule):
            return nodes.Norm(step, input_of(step), norm.argument, self.reasons.keeps_dtype(step, norm))
        if step.template == PRODUCT and _is_sum(rewrite.only_user(step)):
            for x, table in (step.operands, step.operands[::-1]):
                is_dropped = isinstance(x, Step) and self.modules.dropout(x) is not None
                if is_linear_call(input_of(x) if is_dropped else x) and self.is_gate(table):
                    return nodes.Gate(step, x, table)
        return nodes.Add(step, *step.operands) if _is_sum(step) and len({*step.operands}) == 2 else None

    def is_gate(self, table: Any) -> bool:
        """A parameter that widens nothing, as in LayerScale."""
        if not isinstance(table, Known) or not isinstance(table.value, Tensor):
            return False
        return bool(self.graph.assume_same(f"{table.source}.dtype") == self.modules.dtypes.stream)

    def translate(self) -> list[Any]:
        """In the order of the steps."""
        found = {step: node for step in self.graph.steps if (node := self.node_at(step)) is not None}
        self.steps_of = {step: [step] for step in found}
        for last in [x for x in self.graph.steps if is_linear_call(x) and x not in self.of_attention]:
            if (activation := activation_before(self.rewrite, last)) is not None:
                found[input_of(last)], self.steps_of[input_of(last)] = activation
        return [found[step] for step in self.graph.steps if step in found]

    def with_sizes_read(self, chain: Chain) -> Chain | None:
        """A value whose sizes are read must exist, unless it is a pre-norm's result, which has its input's."""
        outputs = [*chain.outputs]
        for fusion in chain.fusions:
            if isinstance(fusion, BranchEnd):
                possible = [fusion.add, None if fusion.residual_after_norm else fusion.norm, nodes.nodes_of(fusion)[-1]]
            else:
                possible = [] if fusion.activation else [*fusion.linears]
            for node in nodes.nodes_of(fusion):
                if any(user.reads_sizes for user in self.graph.users(node.result)):
                    is_pre_norm = isinstance(fusion, BranchStart) and node is fusion.norm
                    if not is_pre_norm and node not in possible:
                        return None
                    outputs += [x for x in [node.x if is_pre_norm else node.result] if x in self.steps_of_chain(chain)]
        return chain._replace(outputs=tuple(dict.fromkeys(outputs)))

    def steps_of_chain(self, chain: Chain) -> list[Step]:
        return [step for node in all_nodes(chain.fusions) for step in self.steps_of[node.result]]

    def place_for(self, chain: Chain, members: list[Step]) -> Step | None:
        """The first step before which it can stand, if no step that it then passes may change what it reads."""
        steps, own = self.graph.steps, all_nodes(chain.fusions)
        inputs = [x for node in own for x in activations_of(node) if x not in members and x in steps]
        place = max([min(map(steps.index, members)), *[steps.index(x) + 1 for x in inputs]])
        if any(step not in members and any(x in chain.outputs for x in inputs_of(step)) for step in steps[:place]):
            return None
        of_nodes = {step for group in self.steps_of.values() for step in group}  # they change only their own values
        with_parameters = self.rewrite.steps_with_parameters()
        for node in own:
            is_exposed = any(x not in members or x in chain.outputs for x in activations_of(node))
            first, last = sorted((place, steps.index(node.result)))
            passed = [x for x in steps[first:last] if x not in of_nodes and (is_exposed or x in with_parameters)]
            if not all(map(self.rewrite.changes_nothing, passed)):
                return None
        return steps[place]

    def sites_of(self, number: int, fusion: Any) -> list[tuple[int, int]]:
        return [(self.rewrite.site(*site), number) for site in self.reasons.fused(fusion)]

    def take(self, offered: Chain) -> bool:
        rewrite, graph = self.rewrite, self.graph
        chain = self.with_sizes_read(
            mapped(offered, lambda x: self.replacements.get(x, x) if isinstance(x, Step) else x)
        )
        if chain is None or (place := self.place_for(chain, members := self.steps_of_chain(chain))) is None:
            return False
        sites = tuple([site for pair in enumerate(chain.fusions) for site in self.sites_of(*pair)])
        call = rewrite.call(place, parts.run, NOTES, sites, *parts.arguments_of(chain))
        items = {x: rewrite.item(place, call, i) for i, x in enumerate(chain.outputs + chain.carried)}
        for x in chain.carried:
            later = graph.steps[graph.steps.index(items[x]) + 1 :]
            graph.redirect(x, items[x], within=[y for y in rewrite.uses(x) if y in later and y not in members])
        pre_norms = [x.norm for x in chain.fusions if isinstance(x, BranchStart) and x.norm is not None]
        inputs = {norm.result: items[norm.x] if norm.x in chain.outputs else norm.x for norm in pre_norms}
        rewrite.replace({x: items[x] for x in chain.outputs} | inputs, *members)
        self.replacements = {x: items.get(y, y) for x, y in self.replacements.items()} | items
        return True
