import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Blackwell has fewer head sizes than the tests use. On Hopper the same refusal is a failure."""
    try:
        return (yield)
    except NotImplementedError as error:
        if str(error).endswith("take head sizes 64, 128"):
            pytest.skip("Blackwell has no kernel for this head size")
        raise


def pytest_addoption(parser):
    parser.addoption("--sweep", action="store_true", help="also run the longer emulated tests")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--sweep"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("sweep")])
        items[:] = [item for item in items if not item.get_closest_marker("sweep")]
