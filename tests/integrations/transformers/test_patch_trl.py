"""`patch(model, loss=True)` under the real TRL, against TRL's own head."""

import copy
import pickle

import pytest
import torch
import transformers as hf
import trl
from accelerate.state import AcceleratorState
from trl.trainer import utils as trl_utils
from trl.trainer.utils import add_fused_lm_head

import flashnorm
from flashnorm.integrations import generations
from tests.integrations.transformers.test_patch_accelerate import dispatched, prepared
from tests.integrations.transformers.test_patch_loss import SIZES, labelled, reason_of
from tests.support.models import build
from tests.support.trl_trainers import models_of, token_results, train_both

OUTPUTS = ("log_probs", "entropy", "is_top1", "mean_logits")
sweep = pytest.mark.sweep


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Its precision is set once for the process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def pair(stock=None, **settings):
    stock = stock or build("Llama", layers=1)
    patched = flashnorm.patch(copy.deepcopy(stock), loss=True)
    for model in (stock, patched):
        add_fused_lm_head(model, **{"outputs": OUTPUTS} | settings)
    return stock, patched


def assert_same_results(stock, patched, inputs, call=None):
    results, expected = token_results(patched, inputs, call), token_results(stock, inputs)
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=2e-5)


def ran_trls_head(model, **more):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(**labelled(**more), fused_lm_head=True)
    return "ChunkedLogProbFunction" in {event.name for event in profile.events()}


PACKED, EVALUATES = {"packing": True, "max_length": 32}, {"eval_strategy": "steps", "eval_steps": 2}


@pytest.mark.parametrize(
    ("kind", "patches_first", "settings"),
    [
        ("SFT", True, PACKED | {"lora": True}),
        ("DPO", False, {}),
        ("GRPO", True, {"lora": True, "beta": 0.1, "temperature": 0.7}),
        pytest.param("SFT", False, EVALUATES | {"gradient_accumulation_steps": 2}, marks=sweep),
        pytest.param("SFT", False, {"padding_free": True, "max_length": None, "lora": True}, marks=sweep),
        pytest.param("SFT", True, {"loss_type": "dft", "gradient_checkpointing": False}, marks=sweep),
        pytest.param("DPO", True, EVALUATES, marks=sweep),
        pytest.param("DPO", False, {"lora": True}, marks=sweep),
        pytest.param("DPO", True, {"lora": True, "precompute_ref_log_probs": True}, marks=sweep),
        pytest.param("GRPO", False, {"top_entropy_quantile": 0.5}, marks=sweep),
    ],
)
def test_a_trainer_logs_the_same(kind, patches_first, settings, tmp_path):
    trainer, log, expected = train_both(kind, build("Qwen3"), tmp_path, patches_first, **settings)
    if "precompute_ref_log_probs" in settings:  # the first margins are 0 but for rounding, and this counts their signs
        del log[0]["rewards/accuracies"], expected[0]["rewards/accuracies"]
    assert len(log) >= 2 and log == [pytest.approx(entry, rel=1e-3, abs=1e-4) for entry in expected]
    for model in models_of(trainer):
        findings = flashnorm.explain(model)
        assert findings[-1].part == "loss" and {finding.reason for finding in findings} == {None}
    if kind == "GRPO":
        generators = [x for x in trainer.model.modules() if x in generations.of_models]
        assert [generations.of_models[x].last for x in generators] == [(True, None)]


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (hf.PhiForCausalLM, {}),
        (hf.CohereForCausalLM, {"logit_scale": 0.3}),
        (hf.LlamaForCausalLM, {"unpadded_vocab_size": 96, "vocab_size": 104}),
        (hf.MixtralForCausalLM, {"output_router_logits": True}),
        (hf.Gemma2ForCausalLM, {"final_logit_softcapping": 2.0, "head_dim": 16}),
    ],
)
def test_biases_scales_padded_heads_auxiliary_losses_and_softcaps(model, settings):
    torch.manual_seed(0)
    stock, outputs = model(model.config_class(**SIZES | settings)), OUTPUTS[: 3 if "head_dim" in settings else 4]
    if stock.lm_head.bias is not None:
        torch.nn.init.normal_(stock.lm_head.bias, 1.0)
    stock, patched = pair(stock, temperature=0.6, outputs=outputs)
    assert_same_results(stock, patched, labelled())
    assert reason_of(patched) is None


def test_shifted_labels_and_a_batch_with_none():
    stock, patched = pair()
    labels = labelled()["labels"]
    assert_same_results(stock, patched, labelled(shift_labels=labels, num_items_in_batch=torch.tensor(5)))
    assert_same_results(stock, patched, labelled(labels=torch.full_like(labels, -100)))
    assert reason_of(patched) is None


def test_trl_and_other_models_are_untouched():
    before = dict(vars(trl_utils))
    stock, patched = pair()
    assert not ran_trls_head(patched) and ran_trls_head(stock) and vars(trl_utils) == before


IDS = labelled()["input_ids"][..., None]


@pytest.mark.parametrize(
    ("settings", "more", "reason"),
    [
        ({"outputs": ("log_probs", "log_sum_sq_probs")}, {}, "log_sum_sq_probs"),
        ({"cast_lm_head_to_fp32": True}, {}, "cast_lm_head_to_fp32"),
        ({}, {"support_ids": IDS}, "support_ids"),
        ({}, {"score_ids": IDS}, "score_ids"),
    ],
)
def test_what_we_lack_keeps_trls_head(settings, more, reason):
    stock, patched = pair(**settings)
    assert_same_results(stock, patched, labelled(**more))
    assert reason in reason_of(patched) and ran_trls_head(patched, **more)


def test_mean_logits_under_a_softcap_keep_trls_head():
    stock, patched = pair(build("Gemma 3", layers=1, final_logit_softcapping=2.0))
    assert_same_results(stock, patched, labelled())
    assert "softcap" in reason_of(patched)


def test_another_version_keeps_its_head(monkeypatch):
    monkeypatch.setattr(trl, "__version__", "1.210.0")
    _, patched = pair()
    assert ran_trls_head(patched) and "TRL 1.210.0" in reason_of(patched)


def with_head(model):
    add_fused_lm_head(model, outputs=OUTPUTS)
    return model


@pytest.mark.parametrize(
    "wrappers",
    [[with_head], [with_head, prepared], [dispatched, with_head, prepared, with_head]],
    ids=lambda steps: "-".join(step.__name__ for step in steps),
)
@pytest.mark.parametrize("patches_first", [False, True])
def test_patch_and_unpatch_reach_through_the_wrappers(wrappers, patches_first):
    model = flashnorm.patch(build("Qwen3"), loss=True) if patches_first else build("Qwen3")
    for wrap in wrappers:
        model = wrap(model)
    flashnorm.patch(model, loss=True)
    assert not ran_trls_head(model) and model(**labelled()).logits is None
    flashnorm.unpatch(model)
    assert ran_trls_head(model) and model(**labelled()).logits is not None and type(model) is hf.Qwen3ForCausalLM


def test_copies_pickles_and_checkpoints(tmp_path):
    stock, patched = pair()
    copied, opened = copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))
    patched.save_pretrained(tmp_path)
    flashnorm.unpatch(patched)
    # A pickle drops TRL's forward, from a stock model too.
    for model in (copied, with_head(opened)):
        assert_same_results(stock, model, labelled())
        assert reason_of(model) is None
    for model in (copied, hf.AutoModelForCausalLM.from_pretrained(tmp_path)):
        torch.testing.assert_close(model(**labelled()).loss, stock(**labelled()).loss)


def test_patching_a_copy_leaves_the_original_alone():
    stock = prepared(with_head(build("Llama", layers=1)))
    assert not ran_trls_head(flashnorm.patch(copy.deepcopy(stock), loss=True)) and ran_trls_head(stock)


@sweep
@pytest.mark.parametrize("breaks", [False, True])
def test_compiled(breaks):
    stock, patched = pair()
    if breaks:
        patched.model.norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    torch.compiler.reset()
    compiled = torch.compile(patched, backend="aot_eager", fullgraph=not breaks)
    for _ in range(2):
        assert_same_results(stock, patched, labelled(), compiled)
        assert reason_of(patched) is None
