"""The head's products, chunks and memory at real sizes, as an H100 would plan them."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import flashnorm
from flashnorm.functional import counted_rows
from flashnorm.loss.plan import chunk_rows
from flashnorm.verify.block_problems import LossProblem
from tests.support.head_problems import METRICS, FrontEndProblem, of
from tests.support.stand_in import kernels_in, on_meta, peak_bytes, plans_of, stand_in_gpu

QWEN = LossProblem(16384, 1024, 151936, None, metrics=METRICS, **of("logprobs"))
SUMMED = replace(QWEN, **of("logprobs", reduction="sum"))


@pytest.fixture(autouse=True)
def hopper():
    with stand_in_gpu():
        yield


@pytest.mark.parametrize(
    ("problem", "products"),
    [
        (QWEN, 4),
        (SUMMED, 3),
        (replace(QWEN, frozen=True), 2),
        (replace(QWEN, rows=512), 3),
        (replace(QWEN, frozen=True, rows=512), 2),
        (FrontEndProblem(16384, 1024, 151936, None, frozen=True, rank=16, **of("logprobs", reduction="sum")), 2),
    ],
)
def test_the_number_of_products(problem, products):
    with FlopCounterMode(display=False) as counter:
        problem.run(flashnorm, on_meta(problem))
    assert counter.get_total_flops() / (2 * problem.rows * problem.width * problem.inner) == pytest.approx(
        products, 0.03
    )
    assert "Exponential" in kernels_in(plans_of(problem))


@pytest.mark.parametrize("problem", [QWEN, SUMMED, replace(QWEN, frozen=True)], ids=["rows", "sum", "frozen"])
@pytest.mark.parametrize(
    ("rows", "width", "words"),
    [(16, 4096, 151936), (512, 4096, 151936), (768, 4096, 32000), (8300, 4096, 32000), (16384, 768, 1000)],
)
def test_no_more_memory_than_plain_pytorch(problem, rows, width, words):
    """Its softmax's backward holds three fp32 matrices. Later it holds both gradients, and the logits' in 16 bits."""
    problem = replace(problem, rows=rows, width=width, inner=words)
    gradients = 2 * width * (rows + words * (not problem.frozen))
    assert peak_bytes(problem) <= 1.01 * max(12 * rows * words, gradients + 2 * rows * words)


@pytest.mark.parametrize(("rows", "keeps_logits"), [(561, True), (5610, False)])
def test_a_small_trained_head_keeps_its_logits(rows, keeps_logits):
    assert ("AddTargets" not in kernels_in(plans_of(LossProblem(rows, 256, 24000, None)))) == keeps_logits


def test_two_words_add_little_to_the_inputs_gradient():
    assert peak_bytes(LossProblem(262144, 1024, 2, None)) < 1.03 * 2 * 262144 * 1024


def test_fp8_adds_little_beyond_the_weights_copy():
    assert peak_bytes(replace(SUMMED, fp8=True)) <= peak_bytes(SUMMED) + SUMMED.width * (SUMMED.inner + 2 * SUMMED.rows)


def test_a_frozen_head_takes_a_small_chunk():
    assert peak_bytes(replace(QWEN, rows=8192, frozen=True)) < 280 * 2**20


@pytest.mark.parametrize(
    ("rows", "words", "has_weight_gradient", "expected"),
    [
        (16384, 128256, True, 8192),
        (16384, 128256, False, 1024),
        (16384, 262144, False, 768),
        (16384, 151936, True, 4096),
        (8192, 128256, True, 4096),
        (200, 151936, True, 200),
    ],
)
def test_larger_chunks_only_where_they_pay_and_stay_small(rows, words, has_weight_gradient, expected):
    assert chunk_rows(rows, words, has_weight_gradient) == expected


def test_only_a_large_eager_call_syncs(monkeypatch):
    targets, weight = torch.zeros(8192, dtype=torch.long), torch.empty(151936, 1024, device="meta")
    assert counted_rows.may_sync(targets, weight) and not counted_rows.may_sync(targets[:512], weight)
    assert not torch.compile(counted_rows.may_sync, fullgraph=True, backend="eager")(targets, weight)
    monkeypatch.setattr("flashnorm.runtime.gpu.is_captured", lambda x: True)
    assert not counted_rows.may_sync(targets, weight)


@pytest.mark.parametrize(("rows", "words", "threads"), [(6, 151936, 8192), (40, 151936, 1024), (6, 17000, 1024)])
def test_a_few_long_rows_take_a_cluster_each(rows, words, threads):
    plans = plans_of(LossProblem(rows, 256, words, None, torch.float16))
    assert {x.config for plan in plans for x in plan.program.kernels if x.name == "SoftmaxLoss"} == {threads}
