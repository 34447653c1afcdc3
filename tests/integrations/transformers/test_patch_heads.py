"""The loss of masked and encoder-decoder models, of a head with adapters, and in the Trainer's evaluation."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from accelerate.state import AcceleratorState

import flashnorm
from tests.integrations.transformers.test_patch_loss import labelled, reason_of, with_loss
from tests.support.heads import MODELS, model_and_batch, with_adapted_head
from tests.support.models import assert_same, build, step


def assert_fused_and_same(stock, patched, inputs, call=None):
    assert_same(step(patched, inputs, call), step(stock, inputs))
    assert {x.reason for x in flashnorm.explain(patched) if x.part == "loss"} == {None}
    assert patched(**inputs).logits is None


@pytest.mark.parametrize("name", MODELS)
def test_masked_and_encoder_decoder_models(name):
    stock, inputs = model_and_batch(name)
    stock, patched = with_loss(stock)
    assert_fused_and_same(stock, patched, inputs)
    torch.testing.assert_close(patched.eval()(**inputs).logits, stock.eval()(**inputs).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name in (*MODELS, "LoRA") if name != "BERT to BERT"])
def test_compiled_whole(name):
    """EncoderDecoderModel's own forward gives a warning, which breaks the stock model's graph too."""
    stock, inputs = (
        (with_adapted_head(build("Llama", layers=1)), labelled()) if name == "LoRA" else model_and_batch(name)
    )
    stock, patched = with_loss(stock)
    torch.compiler.reset()
    assert_fused_and_same(stock, patched, inputs, torch.compile(patched, backend="aot_eager", fullgraph=True))


def test_a_model_that_names_no_loss_function_gets_no_warning_of_it():
    stock, inputs = model_and_batch("BERT to BERT")
    with mock.patch.object(hf.modeling_utils.logger, "warning_once") as warn:
        assert with_loss(stock)[1](**inputs).logits is None
    assert not [call for call in warn.call_args_list if "loss_type" in str(call)]


def test_a_nested_head_in_copies_and_after_unpatch():
    stock, inputs = model_and_batch("BERT")
    stock, patched = with_loss(stock)
    for other in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert_fused_and_same(stock, other, inputs)
    assert [*map(type, flashnorm.unpatch(patched).modules())] == [*map(type, stock.modules())]


def test_a_hook_between_the_model_and_its_head_gets_a_tensor():
    (stock, inputs), seen = model_and_batch("BERT"), []
    stock, patched = with_loss(stock)
    patched.cls.register_forward_hook(lambda module, args, logits: seen.append(type(logits)))
    assert_same(step(patched, inputs), step(stock, inputs))
    assert seen == [torch.Tensor] and "hooks" in reason_of(patched)


def test_a_modeling_files_own_loss_class_gets_a_tensor(monkeypatch):
    class Doubled(torch.nn.CrossEntropyLoss):
        def forward(self, logits, target):
            assert type(logits) is torch.Tensor
            return 2 * super().forward(logits, target)

    monkeypatch.setattr(hf.models.bert.modeling_bert, "CrossEntropyLoss", Doubled)
    stock, inputs = model_and_batch("BERT")
    stock, patched = with_loss(stock)
    assert_same(step(patched, inputs), step(stock, inputs))
    assert "replaced" in reason_of(patched)


def add_second(model):
    torch.manual_seed(1)
    model.add_adapter("second", peft.LoraConfig(r=3, target_modules=["lm_head"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])


@pytest.mark.parametrize(
    "change",
    [lambda x: None, add_second, lambda x: x.merge_adapter(), lambda x: x.base_model.disable_adapter_layers()],
    ids=["one", "two", "merged", "disabled"],
)
@pytest.mark.parametrize("patches_first", [False, True])
def test_a_head_with_adapters(change, patches_first):
    own = build("Llama", layers=1)
    stock = with_adapted_head(copy.deepcopy(own))
    patched = flashnorm.patch(with_adapted_head(flashnorm.patch(own, loss=patches_first)), loss=True)
    for model in (stock, patched):
        change(model)
        model.get_input_embeddings().requires_grad_()
    assert_fused_and_same(stock, patched, labelled())


def test_an_adapters_dropout_follows_its_mode():
    """At a rate of 1, no draw matters."""
    stock, patched = with_loss(with_adapted_head(build("Llama", layers=1), lora_dropout=1.0))
    assert_fused_and_same(stock, patched, labelled())
    dropped = patched(**labelled()).loss
    for model in (stock, patched):
        model.get_output_embeddings().eval()
    assert_fused_and_same(stock, patched, labelled())
    assert patched(**labelled()).loss != dropped


def test_dora_keeps_its_code():
    stock, patched = with_loss(with_adapted_head(build("Llama", layers=1), use_dora=True))
    assert_same(step(patched, labelled()), step(stock, labelled()))
    assert "DoRA" in reason_of(patched)


@pytest.fixture
def trainer_of(tmp_path):
    def make(model, kind=hf.Trainer, inputs=None, settings=None, **more):
        AcceleratorState._reset_state(reset_partial_state=True)
        arguments = hf.Seq2SeqTrainingArguments(
            tmp_path, report_to=[], disable_tqdm=True, use_cpu=True, **settings or {}
        )
        inputs = inputs or {name: labelled()[name] for name in ("input_ids", "labels")}
        rows = [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]
        return kind(model, arguments, eval_dataset=rows, **more)

    yield make
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("adapted", [False, True])
def test_the_trainer_evaluates_a_loss_without_logits_and_predicts_with_them(trainer_of, adapted):
    model = build("Llama", layers=1)
    model = with_adapted_head(model, task_type="CAUSAL_LM") if adapted else model
    stock, patched = map(trainer_of, with_loss(model))
    assert patched.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)
    assert reason_of(patched.model) is None
    torch.testing.assert_close(*[x.predict(x.eval_dataset).predictions for x in (patched, stock)])


def test_evaluation_under_mixed_precision_is_fused(trainer_of):
    stock, patched = [trainer_of(x, settings={"bf16": True}) for x in with_loss(build("Llama", layers=1))]
    assert patched.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=2**-8)
    assert reason_of(patched.model) is None


def test_the_loss_beside_generated_tokens_is_fused(trainer_of):
    model, inputs = model_and_batch("T5")
    more = {"settings": {"predict_with_generate": True, "generation_max_length": 3}, "inputs": inputs}
    more["compute_metrics"] = lambda found: {"sum": int(found.predictions.sum())}
    stock, patched = [trainer_of(x, hf.Seq2SeqTrainer, **more) for x in with_loss(model)]
    results, expected = patched.evaluate(), stock.evaluate()
    assert all(results[name] == pytest.approx(expected[name], rel=1e-5) for name in ("eval_loss", "eval_sum"))
    assert reason_of(patched.model) is None


@pytest.mark.parametrize("reader", ["compute_metrics", "compute_loss", "hook", "wrapper"])
def test_whoever_reads_logits_in_an_evaluation_gets_them(trainer_of, reader):
    (stock, patched), seen = with_loss(build("Llama", layers=1)), []

    class Reading(hf.Trainer):
        def compute_loss(self, *args, **kwargs):
            loss, outputs = super().compute_loss(*args, **kwargs)
            seen.append(outputs.logits)
            return loss, outputs

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = patched

        def forward(self, input_ids, labels):
            loss, logits, *_ = self.inner(input_ids, labels=labels, return_dict=False)
            seen.append(logits)
            return (loss,)

    def metrics(found):
        seen.append(torch.from_numpy(found.predictions))
        return {}

    if reader == "hook":
        patched.register_forward_hook(lambda module, args, outputs: seen.append(outputs.logits))
    more = {"compute_metrics": {"compute_metrics": metrics}, "compute_loss": {"kind": Reading}}.get(reader, {})
    trainer_of(Wrapper() if reader == "wrapper" else patched, **more).evaluate()
    torch.testing.assert_close(seen, [stock.eval()(labelled()["input_ids"]).logits])


def test_a_replica_knows_of_the_evaluation_in_its_own_thread(trainer_of):
    """nn.DataParallel makes none without a GPU, so this wrapper stands in for it, under its module's name."""
    code = """class Parallel(nn.DataParallel):
    def forward(self, **inputs):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self.module._replicate_for_data_parallel(), **inputs).result()"""
    exec(code, names := {"__name__": "torch.nn.parallel", "nn": torch.nn, "ThreadPoolExecutor": ThreadPoolExecutor})
    (_, patched), inputs = with_loss(build("Llama", layers=1).eval()), labelled()
    trainer, parallel = trainer_of(patched), names["Parallel"](patched)
    loss = trainer.prediction_step(parallel, inputs, prediction_loss_only=True)[0]
    assert reason_of(patched) is None
    expected, logits, _ = trainer.prediction_step(parallel, inputs, prediction_loss_only=False)
    torch.testing.assert_close(loss, expected)
    assert logits.shape[:2] == inputs["labels"].shape
