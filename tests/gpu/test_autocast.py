"""fp32 inputs under autocast, with means that a cast before the norm or the sum would lose."""

from dataclasses import replace

import pytest

from flashnorm.verify.linear_problems import LinearProblem
from tests.support.autocast_problems import UNDER_AUTOCAST, with_large_means
from tests.support.linear_problems import RMS, routed
from tests.support.problems import AFFINE_LAYER, assert_rule, each


@each(UNDER_AUTOCAST)
@pytest.mark.parametrize("fused", [True, False])
def test_the_rule_holds(problem, fused):
    with routed(fused=fused):
        assert_rule(problem, with_large_means(problem, "cuda"))


@pytest.mark.parametrize("norm", [RMS, AFFINE_LAYER], ids=["rms", "layer"])
@pytest.mark.parametrize("width", [136, 768, 1024, 4096])
def test_an_fp32_residual_on_a_full_gpu(width, norm):
    problem = LinearProblem("linear_norm", 20_001, 128, (width,), norm, residual=True, return_prenorm=True)
    problem = replace(problem, autocast=True)
    with routed(fused=True):
        assert_rule(problem, with_large_means(problem, "cuda"))
