"""Our head under TRL, in the Trainer's evaluation, and in masked, encoder-decoder and adapted models."""

import contextlib
import copy

import pytest
import torch
import transformers as hf
from accelerate.state import AcceleratorState

import flashnorm
from flashnorm.verify import timing
from tests.support.head_problems import syncing
from tests.support.heads import model_and_batch, with_adapted_head
from tests.support.linear_problems import routed
from tests.support.models import assert_accurate, batch, build, step

DEVICE = "cuda"


@pytest.fixture(autouse=True)
def fresh_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(params=[True, False], ids=["fused", "row-wise"])
def each_route(request):
    """At these sizes the head would take cuBLAS, and would not leave out ignored rows."""
    with routed(fused=True) if request.param else contextlib.nullcontext(), syncing():
        yield


def labelled():
    inputs = batch("Qwen3", "plain", 300, DEVICE)
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["input_ids"] < 20, -100)}


def three_ways(model):
    """Patched, stock, and stock in fp64."""
    stock = model.to(DEVICE, torch.bfloat16)
    return flashnorm.patch(copy.deepcopy(stock), loss=True), stock, copy.deepcopy(stock).double()


def assert_took_our_head(model):
    assert {finding.route for finding in flashnorm.explain(model) if finding.part == "loss"} in (
        {"fused"},
        {"row-wise"},
    )


@pytest.mark.usefixtures("each_route")
@pytest.mark.parametrize("name", ["BERT", "ModernBERT", "T5", "BART", "LoRA"])
def test_the_rule_holds_for_the_gradients(name):
    if name == "LoRA":
        model, inputs = with_adapted_head(build("Qwen3", 64, 70, layers=1)), labelled()
    else:
        # With so few rows, the values that round across ReLU's kink would decide the worst row.
        model, inputs = model_and_batch(
            name, head_dim=64, **{"feed_forward_proj": "gated-gelu"} if name == "T5" else {}
        )
    models, inputs = three_ways(model), {key: x.to(DEVICE) if torch.is_tensor(x) else x for key, x in inputs.items()}
    results, plain, exact = [step(x, inputs) for x in models]
    # One number's error is a matter of luck, so the loss only has to be right to bf16's precision.
    assert float(results.pop("out")) == pytest.approx(float(exact.pop("out")), rel=2**-7)
    del plain["out"]
    assert_accurate(results, plain, exact)
    assert_took_our_head(models[0])


@pytest.mark.usefixtures("each_route")
def test_the_rule_holds_for_what_trl_gets():
    pytest.importorskip("datasets")
    trl = pytest.importorskip("trl.trainer.utils")
    from tests.support.trl_trainers import token_results  # noqa: PLC0415

    models = three_ways(build("Qwen3", 64, 70, layers=1))
    models[2].float()  # TRL's kernels work in fp32
    for model in models:
        trl.add_fused_lm_head(model, temperature=0.7, outputs=("log_probs", "entropy", "mean_logits", "is_top1"))
    found = [token_results(x, labelled()) for x in models]
    tops, masks, _ = [[x.pop(name) for x in found] for name in ("is_top1", "label_mask", "loss")]
    assert_accurate(found[0], found[1], {name: x.double() for name, x in found[2].items()})
    assert (tops[0] != tops[2]).float().mean() < 0.01 and torch.equal(masks[0], masks[2])
    assert_took_our_head(models[0])


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trls_trainers_log_the_same(kind, lora, tmp_path):
    pytest.importorskip("datasets")
    pytest.importorskip("trl")
    from tests.support.trl_trainers import models_of, train_both  # noqa: PLC0415

    stock = build("Qwen3", 64, 70).to(DEVICE)
    trainer, log, expected = train_both(kind, stock, tmp_path, True, lora=lora, bf16=True, learning_rate=1e-5)
    for name in ("loss", "grad_norm", "entropy"):
        assert [x[name] for x in log] == pytest.approx([x[name] for x in expected], rel=0.02)
    for model in models_of(trainer):
        assert_took_our_head(model)


def test_the_trainers_evaluation_takes_no_more_memory_than_a_step(tmp_path):
    model = flashnorm.patch(build("Qwen3", 64, 70, vocab_size=65536).to(DEVICE, torch.bfloat16), loss=True)
    ids = torch.randint(65536, (8, 1024), device=DEVICE)
    trainer = hf.Trainer(model, hf.TrainingArguments(tmp_path, report_to=[]))
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    training = timing.peak_bytes(lambda: torch.autograd.grad(model(**inputs).loss, list(model.parameters())))
    model.eval()
    assert timing.peak_bytes(lambda: trainer.prediction_step(model, inputs, prediction_loss_only=True)) <= training
    assert_took_our_head(model)
