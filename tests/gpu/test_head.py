"""The head's per-token results: the accuracy rule on each route, hard inputs, and PyTorch's own machinery."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import flashnorm
from flashnorm import reference
from flashnorm.verify import accuracy, timing
from flashnorm.verify.block_problems import LossProblem
from tests.gpu import test_linear_pytorch as under_pytorch
from tests.support import head_problems as head
from tests.support.block_problems import LOSS_TROUBLES, LOSSES, small_chunks
from tests.support.linear_problems import routed
from tests.support.problems import assert_identical, assert_opcheck, assert_passed, assert_rule, each, leaves_of


@pytest.fixture(params=["fused", "unfused", "kept-fused", "kept-unfused"])
def running(request):
    with small_chunks(keeps_logits="kept" in request.param):
        yield partial(routed, fused="unfused" not in request.param)


def on(*routes):
    return pytest.mark.parametrize("running", routes, indirect=True)


@each(head.HEADS | {f"loss-{name}": problem for name, problem in LOSSES.items()})
def test_the_rule_holds(problem, running):
    for rows in (127, 129, 2049):
        own = replace(problem, rows=rows)
        head.assert_rule_in(running, own, own.tensors("cuda"))


@on("kept-unfused")
@pytest.mark.parametrize("threads", head.THREADS_OF_A_ROW)
def test_any_threads_may_share_a_row(threads, running):
    head.assert_any_threads_may_share_a_row(running, "cuda", threads)


@on("fused")
def test_most_rows_have_one_target(running):
    head.assert_most_rows_may_have_one_target(running, "cuda", rows=20_000)


@pytest.mark.parametrize("family", ["trained", "frozen", "mean", "z-loss"])
@pytest.mark.parametrize(("rows", "width", "words"), [(5000, 1024, 50257), (300, 2048, 32000), (70001, 512, 10)])
def test_the_rule_holds_on_the_plans_own_route(family, rows, width, words):
    assert_rule(replace(head.HEADS[family], rows=rows, width=width, inner=words))


@pytest.mark.parametrize("common_targets", [False, True])
@pytest.mark.parametrize("trouble", LOSS_TROUBLES)
def test_hard_logits(trouble, common_targets, running):
    head.assert_hard_logits(running, "cuda", trouble, common_targets)


@on("fused", "unfused")
@pytest.mark.parametrize("softcap", [0.0, 9.0])
def test_top1_is_an_argmax(softcap, running):
    head.assert_top1_is_an_argmax(running, "cuda", softcap)


def test_ignored_rows_are_zero_and_mute(running):
    head.assert_ignored_rows_are_zero_and_mute(running, "cuda")


@pytest.mark.parametrize(("family", "counted"), [("frozen", 200), ("mean", 200), ("frozen", 0)])
def test_ignored_rows_are_left_out(family, counted, running):
    head.assert_ignored_rows_are_left_out(running, "cuda", family, counted)


@on("fused")
def test_an_expected_sum_is_only_a_guess(running):
    head.assert_an_expected_sum_is_only_a_guess(running, "cuda")


@on("fused", "kept-fused")
def test_gradients_change_no_bit(running):
    head.assert_gradients_change_no_bit(running, "cuda")


@pytest.mark.parametrize("family", ["trained", "frozen", "mean", "all"])
def test_the_same_bits_in_each_run_on_a_side_stream_and_in_a_graph(family, running):
    problem = replace(head.HEADS[family], rows=3000)
    tensors = problem.tensors("cuda")
    with running():
        first = problem.run(flashnorm, tensors)
        for _ in range(19):
            assert_identical(problem.run(flashnorm, tensors), first)
        under_pytorch.test_a_side_stream_without_a_host_sync(problem)
        under_pytorch.test_cuda_graph_replay_with_new_values(problem)


def test_a_capture_computes_the_rows_that_its_warm_up_left_out():
    problem = replace(head.HEADS["mean"], rows=3000, width=512, inner=4000)
    tensors, graph = problem.tensors("cuda"), torch.cuda.CUDAGraph()
    with head.syncing():
        problem.run(flashnorm, tensors | {"target": torch.full_like(tensors["target"], -100)})
        with torch.cuda.graph(graph):
            results = problem.run(flashnorm, tensors)
    graph.replay()
    assert_passed(accuracy.judge(problem, tensors, results))


@pytest.mark.parametrize(("family", "fused"), [("trained", True), ("frozen", True), ("mean", True), ("mean", False)])
def test_one_compiled_graph_keeps_the_logits_or_the_gradients(family, fused):
    problem = head.HEADS[family]
    torch.compiler.reset()
    compiled = torch.compile(problem.call, fullgraph=True)
    for step, rows in enumerate((300, 77, 1000)):
        tensors = replace(problem, rows=rows).tensors("cuda")
        leaves = leaves_of(tensors)
        stance = torch.compiler.set_stance("fail_on_recompile" if step == 2 else "default")
        with head.syncing(), routed(fused=fused), stance:
            outputs = compiled(flashnorm, tensors | leaves)
        assert_passed(accuracy.judge(problem, tensors, under_pytorch.results_of(outputs, leaves, tensors)))


def test_opcheck():
    assert_opcheck(head.HEADS["all"])


@pytest.mark.parametrize("frozen", [False, True])
def test_a_chosen_and_a_rejected_answer_take_no_more_memory_than_in_plain_pytorch(frozen):
    problem = LossProblem(768, 4096, 32000, None, frozen=frozen)
    tensors = problem.tensors("cuda")
    leaves = leaves_of(tensors)

    def step(library):
        chosen, rejected = (problem.call(library, tensors | leaves)[0] for _ in range(2))
        torch.autograd.grad(chosen - rejected, list(leaves.values()))

    assert timing.peak_bytes(partial(step, flashnorm)) <= timing.peak_bytes(partial(step, reference))
