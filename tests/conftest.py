import pytest
import torch

from flashnorm.runtime.operator import forget_plans
from tests import left_to_the_sweep


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Blackwell has fewer head sizes than the tests use. On Hopper the same refusal is a failure."""
    try:
        return (yield)
    except NotImplementedError as error:
        if str(error).endswith(("multiples of 8, up to 128", "at head sizes beyond 128")):
            pytest.skip("Blackwell has no kernel for this head size")
        raise


@pytest.fixture(autouse=True)
def fresh_plans():
    """A test may change a heuristic."""
    forget_plans()


@pytest.fixture
def fresh_warnings(monkeypatch):
    """Each is given once in a process."""
    monkeypatch.setattr("flashnorm.runtime.backend._warned", set())


@pytest.fixture
def seeded_without_inductor():
    from tests.graphs import without_inductor  # noqa: PLC0415 (it loads the compiler, which most tests do without)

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
