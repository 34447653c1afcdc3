"""Prompts, a record of `generate`'s logits, and a stand-in for CUDA graphs."""

import contextlib
import copy
from types import SimpleNamespace
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import flashnorm
from flashnorm.integrations.transformers.generation import capturing
from tests.support.models import VOCABULARY, assert_accurate


def prompts(device="cpu", padding=(0, 3, 6), tokens=7):
    ids = torch.randint(3, VOCABULARY, (len(padding), tokens), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(tokens) >= torch.tensor(padding)[:, None]
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def generated(model, given, tokens=9, **options):
    """The tokens, the logits of all steps, and the cache."""
    torch.manual_seed(0)
    options = {"max_new_tokens": tokens, "do_sample": False, "pad_token_id": 0, "eos_token_id": None} | options
    found = model.generate(**given, return_dict_in_generate=True, output_logits=True, **options)
    return found.sequences, torch.stack(found.logits), [*found.values()][-1]


def assert_generates_the_same(stock, patched, given, **options):
    (ids, logits, cache), expected = generated(patched, given, **options), generated(stock, given, **options)
    torch.testing.assert_close((ids, logits), expected[:2], rtol=1e-3, atol=1e-4 * float(expected[1].abs().max()))
    return cache, expected[2]


def assert_steps_are_accurate(stock, given, ids, logits):
    """The accuracy rule, against the stock model's steps along the same tokens."""

    def next_token(row, before):
        return [int(ids[row, len(before)])]

    plain, exact = [
        generated(model, given, len(logits), prefix_allowed_tokens_fn=next_token)[1]
        for model in (stock, copy.deepcopy(stock).double())
    ]
    assert_accurate({"logits": logits}, {"logits": plain}, {"logits": exact.double()})


def outcome_of(model):
    *_, finding = [x for x in flashnorm.explain(model) if x.part == "generate"]
    return finding.route != "own code", finding.reason


@contextlib.contextmanager
def traced_in_place_of_captures():
    """A replay then repeats the operators on the same tensors, and none of the Python code. Yields the graphs."""
    graphs = []

    def capture(step, device, spent):
        steps = step.__self__
        counters = [(x, x.clone()) for x in (steps.positions, steps.cache.lengths)]
        traced = make_fx(lambda: step())()  # noqa: PLW0108
        like = traced.graph.output_node().args[0].meta["val"]
        result = torch.empty(like.shape, dtype=like.dtype)
        for x, before in counters:
            x.copy_(before)
        graphs.append(SimpleNamespace(replay=lambda: result.copy_(traced())))
        return graphs[-1], result

    def replay_at_once(graph, device):
        graph.replay()
        return SimpleNamespace(join=lambda: None)

    with mock.patch.multiple(capturing, capture=capture, can_capture=lambda x: True, EarlyReplay=replay_at_once):
        yield graphs
