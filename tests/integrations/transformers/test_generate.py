"""`generate` on a patched model. A traced step stands for the captured one."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import MethodType, SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
import transformers as hf

import flashnorm
from flashnorm.integrations.transformers.generation import cache as our_cache
from tests.support import architectures, models
from tests.support.generation import (
    assert_generates_the_same,
    generated,
    outcome_of,
    prompts,
    traced_in_place_of_captures,
)
from tests.support.models import each_decoder, with_lora

SERVED = (True, None)


@pytest.fixture(autouse=True)
def graphs():
    with traced_in_place_of_captures() as found:
        yield found


def pair(family="Qwen3", **settings):
    return [model.eval() for model in models.pair(family, **settings)]


def rows_of(cache):
    """Without the padding, which nothing reads."""
    return [(x.get_seq_length(), x.keys[0], x.values[0]) for x in cache.layers]


@each_decoder
def test_it_gives_the_stock_tokens_and_cache_from_one_capture(family, graphs):
    stock, patched = pair(family)
    cache, expected = assert_generates_the_same(stock, patched, prompts())
    assert outcome_of(patched) == SERVED and len(graphs) == 1
    assert type(cache) is type(expected)
    torch.testing.assert_close(rows_of(cache), rows_of(expected), rtol=1e-4, atol=1e-4)


def test_the_cache_grows_with_the_answer(graphs):
    stock, patched = pair()
    with mock.patch.object(our_cache, "_LEAST_ROOM", 4):
        cache, expected = assert_generates_the_same(stock, patched, prompts(), tokens=12)
    assert len(graphs) == 3
    torch.testing.assert_close(rows_of(cache), rows_of(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("length", [14, 17])
def test_an_early_stop_leaves_no_trace_of_the_spare_step(length):
    """At 17 tokens, that step would lie past the table of positions."""
    stock, patched = pair("GPT-2", n_positions=16)
    stop = hf.StoppingCriteriaList([lambda ids, _: torch.full((len(ids),), ids.shape[1] == length)])
    cache, expected = assert_generates_the_same(stock, patched, prompts(), tokens=30, stopping_criteria=stop)
    assert outcome_of(patched) == SERVED
    torch.testing.assert_close(rows_of(cache), rows_of(expected), rtol=1e-4, atol=1e-4)


def test_a_short_answer_does_not_reserve_the_context():
    _, patched = pair()
    stop = hf.StoppingCriteriaList([lambda ids, scores, **_: torch.full((len(ids),), ids.shape[1] > 9)])
    keys = generated(patched, prompts(), tokens=30_000, stopping_criteria=stop)[2].layers[1].keys
    assert keys.shape[2] == 9 and keys.untyped_storage().nbytes() < 600 * keys[:, :, 0].nbytes


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 9, "temperature": 0.7, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"eos_token_id": [*range(0, 96, 5)]},
        {"logits_processor": hf.LogitsProcessorList([lambda ids, scores: scores.neg_()])},
    ],
    ids=["sampling", "penalties", "early ends", "a processor that works in place"],
)
def test_transformers_options_work_as_they_did(options):
    stock, patched = pair()
    assert_generates_the_same(stock, patched, prompts(), **options)
    assert outcome_of(patched) == SERVED


def test_a_streamer_gets_each_token():
    _, patched = pair()
    seen = []
    streamer = SimpleNamespace(put=lambda ids: seen.append(ids.view(3, -1)), end=lambda: seen.append(None))
    ids = generated(patched, prompts(), streamer=streamer)[0]
    assert seen.pop() is None and torch.equal(torch.cat(seen, 1), ids)


def test_a_prompt_of_embeddings_and_inference_mode():
    stock, patched = pair()
    given = prompts()
    given["inputs_embeds"] = stock.get_input_embeddings()(given.pop("input_ids")).detach()
    with torch.inference_mode():
        assert_generates_the_same(stock, patched, given)
    assert outcome_of(patched) == SERVED


def test_a_returned_cache_can_be_passed_again():
    def continued(model):
        ids, _, cache = generated(model, given := prompts())
        mask = torch.nn.functional.pad(given["attention_mask"], (0, 9), value=1)
        return generated(model, {"input_ids": ids, "attention_mask": mask}, past_key_values=cache)[:2]

    stock, patched = pair()
    torch.testing.assert_close(continued(patched), continued(stock), rtol=1e-4, atol=1e-4)
    assert outcome_of(patched) == (False, "the caller has passed a cache")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_beams": 2}, "beams"),
        ({"use_cache": False}, "without a cache"),
        ({"cache_implementation": "static"}, "StaticCache"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"prompt_lookup_num_tokens": 2}, "assistant"),
    ],
)
def test_what_it_does_not_serve_takes_the_stock_path(options, words):
    stock, patched = pair("Llama")
    assert_generates_the_same(stock, patched, prompts(padding=(0,)), **options)
    is_served, reason = outcome_of(patched)
    assert not is_served and words in reason


def test_padding_on_the_right_takes_the_stock_path():
    (stock, patched), given = pair(), prompts(padding=(0, 2))
    assert_generates_the_same(stock, patched, given | {"attention_mask": given["attention_mask"].flip(1)})
    assert outcome_of(patched) == (False, "its attention_mask hides more than padding on the left")


def test_a_hook_sees_every_step():
    (_, patched), calls = pair(), []
    patched.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1))
    generated(patched, prompts())
    assert len(calls) == 9 and outcome_of(patched) == (False, "model.layers.1.mlp has hooks")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_rope_that_reads_the_length_is_not_captured(mode, graphs):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    stock, patched = pair("Llama", rope_parameters=rope, max_position_embeddings=11)
    with mode():
        assert_generates_the_same(stock, patched, prompts())
    is_served, reason = outcome_of(patched)
    assert is_served and "syncs" in reason and not graphs


def test_it_sees_weights_that_were_trained_or_replaced():
    both = pair()
    generated(both[1], prompts())
    for model in both:
        model(ids := prompts()["input_ids"], labels=ids).loss.backward()
        torch.optim.SGD(model.parameters(), 0.3).step()
        projection = model.model.layers[0].self_attn.k_proj
        projection.weight = torch.nn.Parameter(projection.weight.detach().flip(0))
    assert_generates_the_same(*both, prompts())
    assert outcome_of(both[1]) == SERVED


@pytest.mark.parametrize("is_patched_first", [False, True])
def test_it_sees_adapters_that_were_switched(is_patched_first):
    stock, patched = models.build("Qwen3"), models.build("Qwen3")
    patched = flashnorm.patch(patched) if is_patched_first else patched
    both = [with_lora(stock, task_type="CAUSAL_LM"), flashnorm.patch(with_lora(patched, task_type="CAUSAL_LM"))]
    for model in both:
        torch.manual_seed(5)
        model.add_adapter("other", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
        model.eval()
    for switch in (lambda x: None, lambda x: x.set_adapter("other"), lambda x: x.merge_adapter()):
        for model in both:
            switch(model)
        assert_generates_the_same(*both, prompts())
        assert outcome_of(both[1]) == SERVED
    with both[0].disable_adapter(), both[1].disable_adapter():
        assert_generates_the_same(*both, prompts())


@pytest.mark.parametrize("change", [None, "position_ids", "cache"])
def test_a_models_own_inputs_are_followed(change):
    """Phi-3 drops its cache at the length where its RoPE changes."""
    stock = architectures.build("phi3", kind=hf.AutoModelForCausalLM)
    stock.config.original_max_position_embeddings = 12 if change == "cache" else 99
    both = stock, flashnorm.patch(copy.deepcopy(stock))

    def prepare(model, input_ids, **kwargs):
        inputs = type(model).prepare_inputs_for_generation(model, input_ids, **kwargs)
        return inputs | {"position_ids": inputs["position_ids"] + 5 * (input_ids.shape[1] > 12)}

    for model in both if change == "position_ids" else ():
        model.prepare_inputs_for_generation = MethodType(prepare, model)
    assert_generates_the_same(*both, prompts())
    assert outcome_of(both[1])[0] == (change is None)


def test_an_error_in_the_loop_leaves_the_model_usable():
    stock, patched = pair()
    failing = hf.LogitsProcessorList([lambda ids, scores: scores * (1 // (ids.shape[1] - 12))])
    with pytest.raises(ZeroDivisionError):
        generated(patched, prompts(), logits_processor=failing)
    assert_generates_the_same(stock, patched, prompts())


def test_two_threads_generate_at_once():
    stock, patched = pair()
    batches = [prompts(padding=(0, i), tokens=5 + i) for i in range(4)]
    no_graphs = mock.patch("flashnorm.integrations.transformers.generation.capturing.can_capture", lambda x: False)
    with no_graphs, ThreadPoolExecutor(2) as pool:
        found = [*pool.map(lambda x: generated(patched, x)[0], batches)]
    torch.testing.assert_close(found, [generated(stock, x)[0] for x in batches])


@pytest.mark.parametrize("ending", ["unpatch", "del"])
def test_no_cache_outlives_the_call_and_no_graph_the_model(ending, graphs):
    _, patched = pair()
    gc.disable()
    try:
        with mock.patch("flashnorm.integrations.transformers.generation.capturing.can_capture", lambda x: False):
            keys = weakref.ref(generated(patched, prompts())[2].layers[0].keys.untyped_storage())
        assert keys() is None
    finally:
        gc.enable()
    generated(patched, prompts())
    replay = weakref.ref(graphs.pop().replay)
    if ending == "unpatch":
        assert type(flashnorm.unpatch(patched)) is hf.Qwen3ForCausalLM
    else:
        del patched
    gc.collect()
    assert replay() is None


@pytest.mark.parametrize("loss", [False, True])
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_generates_as_the_model_does(copied, loss):
    stock = models.build("Qwen3").eval()
    patched = flashnorm.patch(copy.deepcopy(stock), loss=loss)
    generated(patched, prompts())
    assert_generates_the_same(stock, twin := copied(patched), prompts())
    assert outcome_of(twin) == SERVED and isinstance(twin, hf.Qwen3ForCausalLM)


@pytest.mark.parametrize("family", ["Qwen3", "GPT-2"])
@pytest.mark.parametrize("is_static", [False, True])
def test_a_forward_over_earlier_tokens_is_fused(family, is_static):
    (stock, patched), (ids, mask) = pair(family), prompts(tokens=12).values()

    def continued(model, call):
        cache = hf.StaticCache(model.config, 16) if is_static else hf.DynamicCache(config=model.config)
        model(ids[:, :9], attention_mask=mask[:, :9], past_key_values=cache)
        return call(ids[:, 9:], attention_mask=mask, past_key_values=cache)

    with torch.no_grad():
        logits = [continued(model, model).logits for model in (patched, stock)]
        found = continued(patched, lambda *args, **kwargs: flashnorm.explain(patched, *args, **kwargs))
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)
    assert [x.route != "own code" for x in found if x.part.startswith("attention")].count(True) >= 4
    assert all(x.route != "own code" for x in found if x.part.startswith("attention")), str(found)
