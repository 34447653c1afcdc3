"""The head's per-token results, on each of its routes."""

import contextlib

import pytest

from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.support import head_problems as head
from tests.support.block_problems import LOSS_TROUBLES, LOSSES, small_chunks
from tests.support.linear_problems import routed
from tests.support.problems import each

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("architecture")]
on_hopper = pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True)


@pytest.fixture(params=["fused", "unfused", "kept-fused", "kept-unfused"])
def running(request):
    @contextlib.contextmanager
    def context():
        with routed(fused="unfused" not in request.param), emulated_gpu(Settings(0, sms=4)):
            yield

    with small_chunks(keeps_logits="kept" in request.param):
        yield context


def on(*routes):
    return pytest.mark.parametrize("running", routes, indirect=True)


@on_hopper
@each(head.HEADS)
def test_the_rule_holds(problem, running):
    head.assert_rule_in(running, problem, problem.tensors("cpu"))


@on("fused", "kept-fused")
@pytest.mark.parametrize("family", ["trained", "all", "adapter"])
@pytest.mark.parametrize("architecture", ["sm_100a"], indirect=True)
def test_the_rule_holds_on_blackwell(family, running):
    head.assert_rule_in(running, head.HEADS[family], head.HEADS[family].tensors("cpu"))


@on_hopper
@on("kept-fused")
@each(LOSSES)
def test_the_rule_holds_for_a_loss_that_keeps_its_logits(problem, running):
    head.assert_rule_in(running, problem, problem.tensors("cpu"))


@on_hopper
@on("fused", "kept-unfused")
@pytest.mark.parametrize("common_targets", [False, True])
@pytest.mark.parametrize("trouble", LOSS_TROUBLES)
def test_hard_logits(trouble, common_targets, running):
    head.assert_hard_logits(running, "cpu", trouble, common_targets)


@on_hopper
@on("kept-unfused")
@pytest.mark.parametrize("threads", head.THREADS_OF_A_ROW)
def test_any_threads_may_share_a_row(threads, running):
    head.assert_any_threads_may_share_a_row(running, "cpu", threads)


@on_hopper
@on("fused")
def test_most_rows_have_one_target(running):
    head.assert_most_rows_may_have_one_target(running, "cpu", rows=800)


@on_hopper
@on("fused", "unfused")
@pytest.mark.parametrize("softcap", [0.0, 9.0])
def test_top1_is_an_argmax(softcap, running):
    head.assert_top1_is_an_argmax(running, "cpu", softcap)


@on_hopper
@on("fused", "kept-unfused")
def test_ignored_rows_are_zero_and_mute(running):
    head.assert_ignored_rows_are_zero_and_mute(running, "cpu")


@on_hopper
@on("fused")
@pytest.mark.parametrize(("family", "counted"), [("frozen", 200), ("mean", 200), ("frozen", 0)])
def test_ignored_rows_are_left_out(family, counted, running):
    head.assert_ignored_rows_are_left_out(running, "cpu", family, counted)


@on_hopper
@on("fused")
def test_an_expected_sum_is_only_a_guess(running):
    head.assert_an_expected_sum_is_only_a_guess(running, "cpu")


@on_hopper
@on("fused", "kept-fused")
def test_gradients_change_no_bit(running):
    head.assert_gradients_change_no_bit(running, "cpu")
