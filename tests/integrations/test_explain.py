"""What `patch` and `explain` do at real sizes, by the real cost model."""

import pytest
import torch
import transformers as hf

import flashnorm
from tests.support.linear_problems import routed
from tests.support.stand_in import stand_in_gpu

pytestmark = pytest.mark.filterwarnings("ignore::flashnorm.FallbackWarning")


def llama(width, dtype=torch.bfloat16):
    sizes = {"hidden_size": width, "intermediate_size": width * 7 // 2, "num_attention_heads": width // 128}
    with torch.device("meta"):
        model = hf.LlamaModel(hf.LlamaConfig(**sizes, num_key_value_heads=8, num_hidden_layers=1))
    return flashnorm.patch(model.to(dtype))


def routes(width, tokens):
    model, ids = llama(width), torch.empty(tokens // 2048, 2048, dtype=torch.long, device="meta")
    with stand_in_gpu():
        return {finding.part: finding.route for finding in flashnorm.explain(model, ids, use_cache=True)}


def test_a_norm_in_a_gemm_is_told_from_a_pass_beside_cublas():
    small, llama_70b = routes(1024, 16384), routes(8192, 4096)
    assert small["attention input"] == small["attention"] == llama_70b["attention"] == "fused"
    assert llama_70b["attention input"] == llama_70b["mlp input"] == "row-wise"


def test_a_fused_mlp_is_reported_from_a_call_without_gradients():
    with routed(fused=True):
        assert set(routes(1024, 16384).values()) == {"fused"}


def test_with_dropout_in_place_each_line_names_its_own_part_and_the_models_file():
    model = flashnorm.patch(hf.BertModel(hf.BertConfig(num_hidden_layers=1, vocab_size=100)))
    (layer,) = model.encoder.layer
    layer.attention.output.dropout.inplace = layer.output.dropout.inplace = True
    findings = flashnorm.explain(model, torch.zeros(1, 8, dtype=torch.long))
    assert [x.part for x in findings if x.route == "reference"] == ["attention", "mlp input"]
    assert [x.part for x in findings if "modeling_bert.py" in (x.reason or "")] == ["attention output", "mlp output"]
