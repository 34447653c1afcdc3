"""A small model of each family, the kinds of batch, and a training step's results."""

import copy

import peft
import pytest
import torch
import transformers as hf

import flashnorm
from flashnorm.verify.accuracy import Error, Verdict

VOCABULARY = 96
DECODERS = ("Qwen3", "Gemma 3", "OLMo 2", "Llama", "GPT-2")
FAMILIES = (*DECODERS, "BERT", "ViT")
each_family, each_decoder = (pytest.mark.parametrize("family", names) for names in (FAMILIES, DECODERS))


def build(family, head_dim=16, window=5, layers=2, **overrides):
    width = 4 * head_dim
    sizes = {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
    }
    decoder = sizes | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "eos_token_id": None, "bos_token_id": None}
    encoder = sizes | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    sliding = {"sliding_window": window, "layer_types": ["sliding_attention", "full_attention"][:layers]}
    gpt2 = {"n_embd": width, "n_layer": layers, "n_head": 4, "vocab_size": VOCABULARY, "eos_token_id": None}
    gpt2 |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0) | {"bos_token_id": None}
    model_class, settings = {
        "Qwen3": (hf.Qwen3ForCausalLM, decoder | sliding | {"head_dim": 2 * head_dim, "use_sliding_window": True}),
        "Gemma 3": (hf.Gemma3ForCausalLM, decoder | sliding | {"head_dim": head_dim, "query_pre_attn_scalar": 90}),
        "OLMo 2": (hf.Olmo2ForCausalLM, decoder),
        "Llama": (hf.LlamaForCausalLM, decoder | {"attention_bias": True, "mlp_bias": True}),
        "GPT-2": (hf.GPT2LMHeadModel, gpt2 | {"scale_attn_by_inverse_layer_idx": True}),
        "BERT": (hf.BertForMaskedLM, encoder | {"vocab_size": VOCABULARY}),
        "ViT": (hf.ViTForMaskedImageModeling, encoder | {"image_size": 24, "patch_size": 2, "encoder_stride": 2}),
    }[family]
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings | overrides))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            elif parameter.shape[0] != VOCABULARY:
                parameter.normal_(0, width**-0.5)
    return model


def pair(family, **settings):
    """Stock and patched."""
    stock = build(family, **settings)
    return stock, flashnorm.patch(copy.deepcopy(stock))


def with_lora(model, r=4, **settings):
    torch.manual_seed(4)
    config = peft.LoraConfig(r=r, lora_alpha=6, target_modules="all-linear", init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config)


def compile_blocks(model, wrapped=False, backend="eager", **options):
    """In place, or as `torch.compile(block)` in the model's list."""
    for blocks in [x for x in model.modules() if isinstance(x, torch.nn.ModuleList)]:
        for index, block in enumerate(blocks):
            if wrapped:
                blocks[index] = torch.compile(block, backend=backend, **options)
            else:
                block.compile(backend=backend, **options)


def batch(family, kind="plain", tokens=19, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    if family == "ViT":
        inputs, tokens = {"pixel_values": torch.randn(3, 3, 24, 24, generator=generator)}, 145
    else:
        inputs = {"input_ids": torch.randint(3, VOCABULARY, (3, tokens), generator=generator)}
    columns, few, many = torch.arange(tokens), tokens // 6, tokens // 2
    spans = {
        "right padding": [(0, tokens), (0, tokens - few), (0, few)],
        "left padding": [(0, tokens), (few, tokens), (many, tokens)],
        "both": [(few, many), (0, many), (many, tokens)],
        "holes": [(0, tokens), (few, tokens), (0, many)],
    }
    if kind in spans:
        inputs["attention_mask"] = torch.stack([(columns >= a) & (columns < b) for a, b in spans[kind]]).long()
        inputs["attention_mask"][0, many] *= kind != "holes"
    elif kind == "packed":
        inputs["position_ids"] = torch.stack([columns % many, columns, columns % (few + 1)])
    elif kind == "4D mask":
        seen = torch.rand(3, 1, tokens, tokens, generator=generator) < 0.7
        inputs["attention_mask"] = seen | torch.eye(tokens, dtype=torch.bool)
    inputs = {name: x.to(device) for name, x in inputs.items()}
    return inputs | ({"use_cache": kind == "cached"} if family in DECODERS else {})


def step(model, inputs, call=None):
    """The output and every gradient."""
    model.zero_grad()
    out = (model if call is None else call)(**inputs)[0]
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).bfloat16()
    out.backward(upstream.to(out))
    return {"out": out.detach()} | {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_same(results, expected, tolerance=2e-5):
    """In fp32, relative to the largest of the outputs, or of the gradients."""
    assert results.keys() == expected.keys()
    largest = max((float(x.abs().max()) for name, x in expected.items() if name != "out" and x.numel()), default=0)
    for name, x in expected.items():
        scale = float(x.abs().max()) if name == "out" else largest
        torch.testing.assert_close(results[name], x, rtol=0, atol=tolerance * scale, msg=lambda m, n=name: f"{n}: {m}")


def assert_accurate(results, plain, exact):
    """The accuracy rule, with the stock model as the plain chain."""
    assert [(n, x.dtype) for n, x in results.items()] == [(n, x.dtype) for n, x in plain.items()]
    # A key's bias moves all of a query's scores alike. Its exact gradient is 0, so no error is relative to it.
    largest = max(float(x.norm()) for x in exact.values())
    names = [name for name, x in exact.items() if x.norm() > 1e-9 * largest]
    verdicts = [Verdict(n, Error.of(results[n], exact[n]), Error.of(plain[n], exact[n])) for n in names]
    assert all(verdict.passed for verdict in verdicts), "\n".join(str(v) for v in verdicts if not v.passed)


def own_code(model, inputs):
    """The parts that are not fused, and why."""
    return {finding.part: finding.reason for finding in flashnorm.explain(model, **inputs) if finding.reason}
