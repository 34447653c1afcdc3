"""`generate` on a patched model, with real captures."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import flashnorm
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
    before, after = held(), []
    for _ in range(5):
        generated(patched, prompts("cuda"))
        after.append(held())
    assert after[1] == after[-1]
    flashnorm.unpatch(patched)
    assert held()[0] == before[0] and held()[1] < after[-1][1]
