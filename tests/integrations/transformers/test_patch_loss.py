"""`patch(model, loss=True)` on the CPU route, against the stock models."""

import copy
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch._dynamo.testing import CompileCounterWithBackend

import flashnorm
from flashnorm.integrations.notes import Notes
from flashnorm.integrations.transformers.deferred_logits import Head, Logits
from tests.support.models import VOCABULARY, assert_same, batch, build, each_decoder, step, with_lora

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "vocab_size": VOCABULARY, "eos_token_id": None, "initializer_range": 0.3}


def with_loss(stock):
    return stock, flashnorm.patch(copy.deepcopy(stock), loss=True)


def labelled(**more):
    inputs = batch("Qwen3")
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["input_ids"] < 20, -100)} | more


def reason_of(model):
    (finding,) = [finding for finding in flashnorm.explain(model) if finding.part == "loss"]
    return finding.reason


def assert_fused_and_same(stock, patched, inputs):
    assert_same(step(patched, inputs), step(stock, inputs))
    assert reason_of(patched) is None and patched(**inputs).logits is None


@each_decoder
@pytest.mark.parametrize("more", [{}, {"num_items_in_batch": torch.tensor(11)}], ids=["mean", "counted"])
def test_the_loss_and_gradients_are_unchanged(family, more):
    assert_fused_and_same(*with_loss(build(family, tie_word_embeddings=True)), labelled(**more))


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (hf.Gemma2ForCausalLM, {"final_logit_softcapping": 2.0, "head_dim": 16}),
        (hf.GraniteForCausalLM, {"logits_scaling": 3.0}),
        (hf.CohereForCausalLM, {"logit_scale": 0.3}),
        (hf.PhiForCausalLM, {}),
        (hf.MixtralForCausalLM, {"output_router_logits": True}),
    ],
)
def test_scales_softcaps_biases_and_auxiliary_losses(model, settings):
    torch.manual_seed(0)
    assert_fused_and_same(*with_loss(model(model.config_class(**SIZES | settings))), labelled())


def test_under_peft_and_compiled_whole():
    stock, patched = with_loss(with_lora(build("Qwen3", layers=1)))
    assert_fused_and_same(stock, patched, inputs := labelled())
    torch.compiler.reset()
    assert_same(step(patched, inputs, torch.compile(patched, backend="aot_eager", fullgraph=True)), step(stock, inputs))
    assert reason_of(patched) is None


@pytest.mark.parametrize("path", ["model.embed_tokens", "model.layers.0.mlp", "model.norm"])
def test_a_graph_break_before_the_head(path):
    (stock, patched), counter = with_loss(build("Llama", layers=1)), CompileCounterWithBackend("eager")
    patched.get_submodule(path).register_forward_hook(lambda *_: torch._dynamo.graph_break())
    torch.compiler.reset()
    compiled, frames = torch.compile(patched, backend=counter), []
    for _ in range(4):
        assert_same(step(patched, labelled(), compiled), step(stock, labelled()))
        assert reason_of(patched) is None
        frames.append(counter.frame_count)
    assert frames[1] == frames[-1]


def test_replicas_in_threads_share_no_call():
    """As under nn.DataParallel. The first ends while the second is still in its layers."""
    (stock, patched), inputs = with_loss(build("Llama")), labelled()
    started, first_ended = threading.Barrier(2), threading.Event()

    def wait(*_):
        started.wait(30)
        assert threading.current_thread() is threading.main_thread() or first_ended.wait(30)

    patched.model.embed_tokens.register_forward_hook(wait)
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(patched._replicate_for_data_parallel(), **inputs)
        first = patched._replicate_for_data_parallel()(**inputs)
        assert type(patched.lm_head) is torch.nn.Linear
        first_ended.set()
    for output in (first, second.result()):
        assert output.logits is None
        torch.testing.assert_close(output.loss, stock(**inputs).loss)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("patches_first", [False, True])
def test_pefts_cpt_gets_its_logits(patches_first, compiled):
    def tuned(model):
        tokens = {"cpt_token_ids": [5, 6, 7, 8], "cpt_mask": [1] * 4, "cpt_tokens_type_mask": [1, 2, 3, 4]}
        return peft.get_peft_model(model, peft.CPTConfig(task_type="CAUSAL_LM", **tokens))

    stock, inputs = tuned(build("Llama", layers=1)), labelled()
    own = build("Llama", layers=1)
    patched = tuned(flashnorm.patch(own, loss=True)) if patches_first else flashnorm.patch(tuned(own), loss=True)
    torch.compiler.reset()
    call = torch.compile(patched, backend="eager") if compiled else None
    assert_same(step(patched, inputs, call), step(stock, inputs))
    assert "CPT" in reason_of(patched)


def test_other_calls_return_logits():
    (stock, patched), inputs = with_loss(build("Llama")), labelled()
    assert patched(**inputs, return_dict=False)[1] is None
    torch.testing.assert_close(patched(inputs["input_ids"]).logits, stock(inputs["input_ids"]).logits)
    assert reason_of(patched) == "it is no training call with labels"
    torch.testing.assert_close(patched.eval()(**inputs).logits, stock.eval()(**inputs).logits)
    assert reason_of(patched) == "in eval() mode its caller may read the logits"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.lm_head.register_forward_hook(lambda *call: call[2] * 2), "hooks"),
        (lambda model: setattr(model, "loss_function", lambda logits, **_: logits.square().mean()), "replaced"),
        (lambda model: setattr(model, "lm_head", torch.nn.Sequential(model.lm_head, torch.nn.Tanh())), "no plain"),
    ],
)
def test_a_change_after_patching_changes_both_alike(change, reason):
    (stock, patched), inputs = with_loss(build("Llama")), labelled()
    for model in (stock, patched):
        change(model)
    assert_same(step(patched, inputs), step(stock, inputs))
    assert reason in reason_of(patched)


def test_it_is_still_the_model_that_transformers_and_pickle_know(tmp_path):
    stock, patched = with_loss(build("Llama"))
    assert inspect.signature(patched.forward) == inspect.signature(stock.forward)
    assert_fused_and_same(stock, pickle.loads(pickle.dumps(flashnorm.patch(patched, loss=True))), labelled())
    patched.save_pretrained(tmp_path)
    assert type(hf.AutoModelForCausalLM.from_pretrained(tmp_path)) is type(stock)
    for model in (stock, patched):
        torch.manual_seed(0)
        model.resize_token_embeddings(101, mean_resizing=False)
    assert_fused_and_same(stock, patched, labelled())


def test_a_model_without_a_head_is_refused_unchanged():
    model = build("Llama").model
    with pytest.raises(ValueError, match="needs a language model"):
        flashnorm.patch(model, loss=True)
    assert not hasattr(model.layers[0], "flashnorm_recipe")


def changed_in_place(logits):
    scaled, flat = logits * 2, logits.view(-1, 11)
    logits[..., 3] = -9.0
    return flat + scaled.view(-1, 11)


@pytest.mark.parametrize(
    ("action", "fuses"),
    [
        (lambda z: (2.5 * torch.tanh(z / 1.5) / 2).view(-1, 11), True),
        (lambda z: z.float()[..., :-1, :].contiguous().reshape(-1, 11), True),
        (lambda z: z[torch.arange(10).view(2, 5) % 3 > 0], True),
        (lambda z: torch.tanh((z + torch.arange(11.0)[None] / 9) * 0.5).view(-1, 11), True),
        (lambda z: (torch.arange(11.0) + z).view(-1, 11), True),
        (lambda z: (z * 2 + torch.arange(11.0)).view(-1, 11), False),
        (lambda z: (z + torch.arange(55.0).view(5, 11).sin()).view(-1, 11), False),
        (lambda z: torch.tanh(torch.tanh(z)).view(-1, 11), False),
        (lambda z: (z * -1).view(-1, 11), False),
        (lambda z: z[..., :9].reshape(-1, 9), False),
        (lambda z: z.view(-1, 22), False),
        (lambda z: (z - z.amax(-1, keepdim=True)).view(-1, 11), False),
        (changed_in_place, False),
    ],
)
def test_deferred_logits_act_as_the_tensor_would(action, fuses):
    torch.manual_seed(0)
    head, rows, results = torch.nn.Linear(8, 11), torch.randn(2, 5, 8), []
    for call in (head, Head(head, Notes((), on_gpu=False), False)):
        changed = action(logits := call(rows))
        loss = F.cross_entropy(changed, torch.arange(changed.size(0)) % 9, label_smoothing=0.1)
        results.append((loss, *torch.autograd.grad(loss, [head.weight, head.bias])))
    torch.testing.assert_close(*results)
    assert isinstance(logits, Logits) and logits.family.is_fused == fuses
