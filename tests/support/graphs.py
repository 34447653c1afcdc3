"""Runs a model through the compiler backend, beside eager."""

from collections import Counter
from unittest import mock

import torch
import torch._inductor
from torch._dynamo.backends.debugging import aot_eager

import flashnorm
from flashnorm.verify.invocation import Invocation


def without_inductor():
    """The rewritten graph is still traced and differentiated, but no code is generated."""
    return mock.patch.object(torch._inductor, "compile", lambda module, examples, options: aot_eager(module, examples))


def compiled(model, **options):
    torch.compiler.reset()
    return torch.compile(model, **{"backend": "flashnorm", "fullgraph": True} | options)


def assert_close(results, expected, tolerance=1e-4):
    """A gradient that is 0 but for rounding is judged by the others' size."""
    assert len(results) == len(expected)
    floor = 1e-2 * torch.stack([x.double().square().mean().sqrt() for x in expected.values()]).median()
    for (name, exact), result in zip(expected.items(), results.values(), strict=True):
        assert (result.dtype, result.shape) == (exact.dtype, exact.shape), name
        error, size = (x.double().square().mean().sqrt() for x in (result - exact, exact))
        assert error <= tolerance * (size + floor), (name, error, size)


def agrees(model, *args, tolerance=1e-4, options=None, **kwargs):
    """Asserts that it equals eager, and returns the findings."""
    ours = compiled(model, **options or {})
    invocation = Invocation(ours, *args, **kwargs)
    assert_close(invocation.train(), Invocation(model, *args, **kwargs).train(), tolerance)
    return flashnorm.explain(ours, *invocation.args, **invocation.kwargs)


def fused(findings):
    return Counter(finding.part for finding in findings if finding.route != "own code")


def left(findings, part="norm"):
    return [finding.reason for finding in findings if finding.part == part and finding.route == "own code"]
