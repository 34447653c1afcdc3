"""The rule has to catch what it is there to catch."""

import pytest
import torch

from flashnorm import reference
from flashnorm.verify import accuracy
from flashnorm.verify.problems import Problem

PROBLEM = Problem(4, 64, 2000, 16)


@pytest.mark.parametrize("fault", [None, "one row off by a tenth", "one NaN", "everything off by 2%"])
def test_planted_faults(fault):
    tensors = PROBLEM.tensors("cpu")
    out = PROBLEM.call(reference, tensors)
    if fault == "one row off by a tenth":
        out[1, 7, 2] *= 1.1
    elif fault == "one NaN":
        out[0, 0, 0, 0] = torch.nan
    elif fault is not None:
        out *= 1.02
    (verdict,) = accuracy.judge(PROBLEM, tensors, {"out": out})
    assert verdict.passed == (fault is None)


def test_new_tensors_are_poisoned():
    with accuracy.poisoned_allocations():
        assert torch.ones(1).new_empty(100).isnan().all()
    assert not torch.are_deterministic_algorithms_enabled()
