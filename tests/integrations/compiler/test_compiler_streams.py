"""The compiler backend on blocks over two streams with adaptive norms: what saves a pass, and what must not."""

from collections import Counter
from unittest import mock

import pytest
import torch

from flashnorm.fusion.nodes import BranchEnd, Join
from flashnorm.runtime.descriptions import unpack
from flashnorm.verify.invocation import Invocation
from tests.support.graphs import agrees, assert_close, compiled
from tests.support.joint_block import JointBlock, inputs

JOINED, HANDED_ON = "the GEMMs join the streams", "the MLP's norm is an epilogue"


@pytest.fixture
def calls(seeded_without_inductor):
    """Counts those two in the rewritten graphs."""
    found = Counter()
    lower = torch._inductor.compile

    def count(module, *rest):
        for node in module.graph.nodes:
            if getattr(node.target, "__name__", "") in ("run", "_run_and_cut"):
                at = 2 if node.target.__name__ == "run" else 4
                first, *_, last = 2 * unpack(node.args[at + 1 :], *node.args[at])[0]
                found.update([JOINED] * isinstance(last, Join))
                found.update([HANDED_ON] * (isinstance(first, BranchEnd) and first.norm is not None and first != last))
        return lower(module, *rest)

    with mock.patch.object(torch._inductor, "compile", count):
        yield found


class JoinedBeforeTheHeads(JointBlock):
    def join(self, text, image):
        return torch.cat([x.unflatten(-1, (-1, self.head_dim)) for x in (text, image)], 1).permute(0, 2, 1, 3)


class JoinedBeforeTheyAreCut(JointBlock):
    def join(self, text, image):
        return self.heads(torch.cat([text, image], 1))


class ImageFirst(JointBlock):
    def join(self, text, image):
        return super().join(image, text)


class TwoJoinsAdded(JointBlock):
    def join(self, text, image):
        return super().join(text, image) + super().join(text * 2, image).flip(2)


class HeadsCutAcrossTokens(JointBlock):
    def heads(self, x):
        return x.view(x.shape[0], x.shape[-1] // self.head_dim, -1, self.head_dim)


class ChangedBeforeTheJoin(JointBlock):
    def join(self, text, image):
        heads = self.heads(text), self.heads(image)
        text[:, 0] = 1
        return torch.cat(heads, 2)


class KeptInACache(JointBlock):
    def join(self, text, image):
        self.kept = image
        return super().join(text, image)


class StreamChangedBeforeTheMlp(JointBlock):
    def mlp(self, x, scale, shift):
        x[:, 0].mul_(3)
        return super().mlp(x, scale, shift)


class TableChangedBeforeTheMlp(JointBlock):
    def forward(self, text, image, tables):
        self.own = tables[..., : text.shape[-1]] * 1
        return super().forward(text, image, tables)

    def mlp(self, x, scale, shift):
        own, self.own = self.own, None
        own[0].add_(2)
        return super().mlp(x, own, shift)


class TableFromTheStream(JointBlock):
    def mlp(self, x, scale, shift):
        return super().mlp(x, x.mean(1, keepdim=True), shift)


EXPECTED = {
    JointBlock: {JOINED, HANDED_ON},
    JoinedBeforeTheHeads: {JOINED, HANDED_ON},
    JoinedBeforeTheyAreCut: {JOINED, HANDED_ON},
    ImageFirst: {JOINED, HANDED_ON},
    TwoJoinsAdded: {HANDED_ON},
    HeadsCutAcrossTokens: {HANDED_ON},
    ChangedBeforeTheJoin: {HANDED_ON},
    KeptInACache: {HANDED_ON},
    StreamChangedBeforeTheMlp: {JOINED},
    TableChangedBeforeTheMlp: {JOINED},
    TableFromTheStream: {JOINED},
}


@pytest.mark.parametrize("block", EXPECTED)
def test_a_pass_is_saved_only_where_that_is_right(block, calls):
    agrees(block(), *inputs())
    assert calls.keys() & {JOINED, HANDED_ON} == EXPECTED[block]


def test_one_graph_serves_any_lengths(calls):
    model = JointBlock()
    ours = compiled(model, dynamic=True)
    for step, sizes in enumerate([(2, 3, 7), (5, 11, 4)]):
        given = inputs(*sizes)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_close(Invocation(ours, *given).train(), Invocation(model, *given).train())
    assert (calls[JOINED], calls[HANDED_ON]) == (1, 1)
