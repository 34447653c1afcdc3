"""The benchmark of random calls."""

import pytest

from benchmarks import sweep
from flashnorm.verify.flags import problem_of
from tests.support.stand_in import plans_of, stand_in_gpu


@pytest.mark.filterwarnings("ignore::flashnorm.FallbackWarning")
@pytest.mark.parametrize("seed", [0, *[pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 20)]])
def test_each_call_is_valid_and_can_be_planned(seed):
    calls = sweep.random_calls(seed, 48, [*sweep.FUNCTIONS])
    assert calls == sweep.random_calls(seed, 48, [*sweep.FUNCTIONS]) and len({*calls}) == 48
    with stand_in_gpu():
        for flags in calls:
            assert plans_of(problem_of(sweep.parsed(flags))), flags


def test_the_worst_ratio_comes_first():
    calls = [f"--function norm_linear --rows {rows} --in-features 16 --out-features 8" for rows in (3, 5, 7)]
    results = {flags: sweep.ratios(flags) for flags in calls}
    worst = max(calls, key=lambda flags: results[flags]["ratios"]["forward"])
    text = sweep.tables(results | {"--rows 1": {"failure": "out of memory"}}, 2)
    assert text.split("`")[1] == worst and text.count("--function") == 4 and text.endswith("out of memory\n")
