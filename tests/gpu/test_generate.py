"""`generate` on a patched model, with real captures."""

import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import flashnorm
from flashnorm.integrations.transformers.generation.cache import DecodingCache
from flashnorm.runtime.plan import recording
from tests.support.generation import assert_steps_are_accurate, generated, outcome_of, prompts
from tests.support.models import each_decoder, pair, with_lora


def on_gpu(family="Qwen3", change=lambda model: model):
    return [change(model).to("cuda", torch.bfloat16).eval() for model in pair(family, head_dim=64, window=70)]


def check(stock, patched, tokens=20, **options):
    given = prompts("cuda", padding=(0, 3, 60), tokens=61)
    ids, logits, _ = generated(patched, given, tokens, **options)
    assert outcome_of(patched) == (True, None)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_steps_are_accurate(stock, given, ids, logits)


@each_decoder
@pytest.mark.parametrize("samples", [False, True])
def test_the_rule_holds_in_a_captured_step(family, samples):
    check(*on_gpu(family), do_sample=samples)


def test_the_rule_holds_as_the_cache_grows():
    check(*on_gpu(), tokens=600)


def test_it_sees_adapters_and_new_weights():
    both = on_gpu(change=lambda model: with_lora(model, r=8))
    check(*both)
    for model in both:
        for name, x in model.named_parameters():
            x.data = x.data.flip(0) if "proj" in name else x.data
    check(*both)


def test_a_replay_runs_no_python():
    _, patched = on_gpu()
    generated(patched, prompts("cuda"))
    counts = []
    for tokens in (10, 100):
        with recording() as plans:
            generated(patched, prompts("cuda"), tokens)
        counts.append(len(plans))
    assert counts[0] == counts[1] > 0


def test_a_failed_capture_leaves_a_process_that_can_sample_and_capture():
    (stock, patched), end_step = on_gpu(), DecodingCache.end_step

    def syncing(cache):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
        end_step(cache)

    with mock.patch.object(DecodingCache, "end_step", syncing):
        ids, logits, _ = generated(patched, given := prompts("cuda", padding=(0, 0)), do_sample=True)
    assert outcome_of(patched)[1].startswith("its capture failed")
    assert_steps_are_accurate(stock, given, ids, logits)
    check(stock, patched, do_sample=True)


def test_a_graph_reads_no_memory_that_others_may_free():
    def freeing(ids, scores):
        torch.clear_autocast_cache()
        torch.cuda.empty_cache()
        torch.full((2**20,), torch.nan, device="cuda")
        return scores

    patched, given = on_gpu()[1].float(), prompts("cuda")
    with torch.autocast("cuda", torch.bfloat16):
        expected = generated(patched, given)[1]
        torch.testing.assert_close(generated(patched, given, logits_processor=[freeing])[1], expected)
    assert outcome_of(patched) == (True, None)


def test_two_threads_generate_at_once():
    _, patched = on_gpu()
    batches = [prompts("cuda", padding=(0, i), tokens=5 + i) for i in range(8)]
    expected = [generated(patched, x, 40)[0] for x in batches]
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close([*pool.map(lambda x: generated(patched, x, 40)[0], batches)], expected)


def test_calls_and_unpatch_leave_no_memory_behind():
    def held():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    (_, warm), (_, patched) = on_gpu(), on_gpu()
    generated(warm, prompts("cuda"))  # cuBLAS keeps a workspace for the side stream
    del warm
    before, after = held(), []
    for _ in range(5):
        generated(patched, prompts("cuda"))
        after.append(held())
    assert after[1] == after[-1]
    flashnorm.unpatch(patched)
    assert held()[0] <= before[0] and held()[1] <= before[1]
