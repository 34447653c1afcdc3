import os
from unittest import mock

import pytest
import torch

from flashnorm.attention import limits
from flashnorm.attention.limits import head_size_obstacle
from flashnorm.runtime import ahead, gpu
from flashnorm.runtime.operator import forget_plans
from tests.support import left_to_the_sweep

# TRL reports each trainer that is built. huggingface_hub reads this when it is imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Blackwell has fewer head sizes than the tests of the GPU use. Any other refusal is a failure."""
    if "tests/gpu/" not in item.nodeid or gpu.missing() or gpu.generation(0) != "sm100":
        return (yield)

    def skip_large_heads(index, head_dim, value_dim, suits=True):
        if (obstacle := head_size_obstacle(index, head_dim, value_dim, suits)) and 128 < max(
            head_dim, value_dim
        ) <= 256:
            pytest.skip("Blackwell has no kernel for this head size")
        return obstacle

    with mock.patch.object(limits, "head_size_obstacle", skip_large_heads):
        return (yield)


@pytest.fixture(autouse=True)
def fresh_plans(monkeypatch):
    """A test may change a heuristic. Its lengths are no reason to compile other routes."""
    forget_plans()
    monkeypatch.setattr(ahead, "note_new_plan", lambda request: None)


@pytest.fixture
def fresh_warnings(monkeypatch):
    """Each is given once in a process."""
    monkeypatch.setattr("flashnorm.runtime.backend._warned", set())


@pytest.fixture
def seeded_without_inductor():
    from tests.support.graphs import without_inductor  # noqa: PLC0415 (it loads the compiler, which most tests do without)

    torch.manual_seed(0)
    with without_inductor():
        yield


def pytest_addoption(parser):
    parser.addoption("--sweep", action="store_true", help="also run the longer tests")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "tests/gpu/" not in item.nodeid and left_to_the_sweep.PATTERN.search(item.nodeid):
            item.add_marker(pytest.mark.sweep)
    if not config.getoption("--sweep"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("sweep")])
        items[:] = [item for item in items if not item.get_closest_marker("sweep")]
