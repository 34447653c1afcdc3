"""The kernel for a few queries over a cache."""

import functools
from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.verify import accuracy
from flashnorm.verify.problems import Forward
from tests.emulated.common import emulated_verdicts, run_emulated
from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.support import cached_problems as cached
from tests.support.cached_problems import CACHED, FEW_QUERIES
from tests.support.problems import assert_identical, assert_passed, each
from tests.support.stand_in import traced_as_on_a_gpu

pytestmark = pytest.mark.emulated

MANY_SMS = Settings(1, sms=32)  # so that the keys are split
running = functools.partial(emulated_gpu, MANY_SMS)


@pytest.mark.usefixtures("architecture")
@pytest.mark.parametrize("name", CACHED)
def test_the_rule_holds(name):
    results, launched = run_emulated(CACHED[name], MANY_SMS)
    assert ("DecodingForward" in launched) == (name not in cached.BY_OTHER_KERNELS)
    assert launched == ["DecodingForward"] or name not in ("qwen", "paged-speculative", "chunk")
    assert_passed(accuracy.judge(CACHED[name], CACHED[name].tensors("cpu"), results))


@each(FEW_QUERIES)
def test_a_few_queries_without_gradients(problem):
    results, launched = run_emulated(Forward(problem), MANY_SMS)
    assert launched == ["DecodingForward"]
    assert_passed(accuracy.judge(Forward(problem), problem.tensors("cpu"), results))


@pytest.mark.parametrize("name", ["qwen", "paged-speculative"])
def test_the_same_bits_in_any_order(name):
    assert_identical(*[run_emulated(CACHED[name], Settings(seed, sms=16, any_order=True))[0] for seed in (2, 3)])


def test_one_cta_goes_round_its_ring():
    assert_passed(emulated_verdicts(replace(CACHED["qwen"], lengths=(600,), leftpad=(1,)), Settings(0, sms=1)))


@pytest.mark.parametrize("trouble", cached.TROUBLES)
def test_trouble_stays_in_its_sequence(trouble):
    cached.assert_trouble_stays_in_its_sequence(running, "cpu", trouble)


def test_pages_before_the_window_may_be_gone():
    cached.assert_pages_before_the_window_may_be_gone(running, "cpu")


@pytest.mark.parametrize("layout", ["heads first", "one buffer", "misaligned"])
def test_a_cache_of_any_strides_is_written_in_place(layout):
    problem = CACHED["qwen"]
    tensors = problem.tensors("cpu")
    both = torch.stack([tensors["k_cache"], tensors["v_cache"]], 2)
    caches = {
        "heads first": [x.transpose(1, 2).contiguous().transpose(1, 2) for x in both.unbind(2)],
        "one buffer": both.unbind(2),
        "misaligned": torch.nn.functional.pad(both, (1, 0))[..., 1:].unbind(2),
    }[layout]
    with running():
        out = problem.call(flashnorm, tensors | dict(zip(("k_cache", "v_cache"), caches, strict=True)))
        expected = problem.call(flashnorm, tensors)
    torch.testing.assert_close(
        [out, *caches], [expected, tensors["k_cache"], tensors["v_cache"]], equal_nan=True, rtol=0, atol=0
    )


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_a_compiled_call_writes_two_views_of_one_buffer(backend):
    problem = CACHED["qwen"]
    tensors = problem.tensors("cpu")
    both = torch.stack([tensors["k_cache"], tensors["v_cache"]])
    compiled = torch.compile(
        lambda both: problem.call(flashnorm, tensors | {"k_cache": both[0], "v_cache": both[1]}),
        backend=backend,
        fullgraph=True,
    )
    with running(), traced_as_on_a_gpu():
        out, expected = compiled(both), problem.call(flashnorm, tensors)
    torch.testing.assert_close([out, *both], [expected, tensors["k_cache"], tensors["v_cache"]], equal_nan=True)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(40))
def test_random_lengths_windows_and_layouts(seed):
    assert_passed(emulated_verdicts(cached.random_cached_problem(seed), Settings(seed, sms=8 + seed)))
