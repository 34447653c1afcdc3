"""Builds any architecture of the installed transformers small, and compares it patched with the stock model."""

import contextlib
import copy
import inspect
import re
import resource
import warnings
from functools import partial
from typing import NamedTuple

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import flashnorm
from tests.support.models import assert_same

MODEL_TYPES = sorted(MODEL_MAPPING_NAMES)
HEADS, TOKENS, VOCABULARY, IMAGE, FRAMES = 4, 19, 128, 32, 4
MOST_PARAMETERS, MOST_BYTES = 30_000_000, 2**33

# By the names of a config's fields. The windows and multipliers must make a difference at these sizes.
SMALL = {
    r"(.*_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|d_ff|n_inner|mlp_dim)": 96,
    r"(.*_)?(attention_heads|num_heads|n_heads?|num_query_heads)": HEADS,
    r"(.*_)?(key_value_heads|kv_heads)": 2,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*lora_rank|hidden_size_per_layer_input|mamba_d_state|ssm_state_size|state_size": 16,
    r"(.*_)?(hidden_layers|n_layers?|num_layers|depth)|(num_)?(encoder|decoder)_layers": 2,
    r"(.*_)?(local_experts|routed_experts|num_experts)": 4,
    r"num_experts_per_tok(en)?|top_k_experts|moe_topk|moe_k": 2,
    r"n_group|topk_group|first_k_dense_replace|max_window_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"image_size": IMAGE,
    r"patch_size": 8,
    r"mm_tokens_per_image": 4,
    r"max_source_positions": 20,
    r"num_frames|frames_per_clip": FRAMES,
    r"mamba_(n|num)_heads": 8,
    r"mamba_(d_head|head_dim)": 16,
    r"(mamba_)?n_groups|n_shared_experts": 1,
    r"(mamba_)?chunk_size": 8,
    r"sliding_window|attention_chunk_size|local_attention": 6,
    r"query_pre_attn_scalar": 40,
    r"(residual|attention)_multiplier|layerscale_value": 0.3,
    r"clip_qkv|attn_logit_softcapping|swiglu_limit": 0.8,
    r"(pad|bos|eos|sep|cls|decoder_start)_token_id": 1,
    r".*_token_(id|index)": 2,
}
ALSO_IF_NONE = (
    r"sliding_window|clip_qkv|.*experts.*|moe_intermediate_size|head_dim|num_key_value_heads|vocab_size|mask_token_id"
)
HAS_ROPE_SECTIONS = r"vl|qwen3_5|omni|glm4v|glm_(ocr|image)"
BY_MODEL_TYPE = {
    # At full size, rounding changes which of two near values its max pooling takes, in the stock model too.
    "hiera": {"image_size": [IMAGE, IMAGE], "depths": [1, 1, 2, 1]},
    # At full size, rounding changes the sign of one among a million inputs of ReLU, and with that its gradient.
    "fastspeech2_conformer": {"encoder_linear_units": 16, "decoder_linear_units": 16, "speaking_speed": 0.2},
    # Two layers of a hybrid model must have one with attention.
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
}


def _is_size(name, default):
    return type(default) in (int, float) or (default is None and re.fullmatch(ALSO_IF_NONE, name))


def small_fields(config, head_dim):
    fields, defaults = {}, config.to_dict()
    widths = {
        r"(.*_)?(hidden_size|d_model|n_embd|embed_dim|embedding_size|hidden_dim|dim)": HEADS * head_dim,
        r"(.*_)?(head_dim|d_kv|kv_channels)": head_dim,
    }
    parameters = inspect.signature(type(config)).parameters
    for name, default in defaults.items():
        matches = [value for pattern, value in (widths | SMALL).items() if re.fullmatch(pattern, name)]
        if isinstance(inner := vars(config).get(name), hf.PreTrainedConfig):
            fields[name] = {"model_type": inner.model_type} | small_fields(inner, head_dim)
        elif matches and name in parameters and _is_size(name, default):
            fields[name] = matches[-1]
    if "kv_lora_rank" in fields or defaults.get("num_key_value_heads", 0) == defaults.get("num_attention_heads"):
        fields |= {name: HEADS for name in fields if name.endswith("key_value_heads")}
    if "kv_lora_rank" in fields:
        fields.pop("head_dim", None)
    if "use_sliding_window" in parameters:
        fields["use_sliding_window"] = True
    if "no_rope_layers" in parameters:
        fields["no_rope_layers"] = [1, 0]
    for name in ("layer_types", "mlp_layer_types", "layers_block_type"):
        if name in parameters and len(kinds := list(dict.fromkeys(defaults.get(name) or ()))) > 1:
            kinds.sort(key=lambda kind: kind == "full_attention")
            fields[name] = [kinds[0], kinds[-1]]
    rope = defaults.get("rope_parameters") or {}
    if "rope_type" in rope and ("mrope_section" in rope or re.search(HAS_ROPE_SECTIONS, config.model_type)):
        half = int(head_dim * rope.get("partial_rotary_factor", 1)) // 2
        fields["rope_parameters"] = rope | {"mrope_section": [half - 2 * (half // 3), half // 3, half // 3]}
    return fields | BY_MODEL_TYPE.get(config.model_type, {})


def build(model_type, head_dim=16, kind=hf.AutoModel, **settings):
    """With uneven weights, in eval mode."""
    config_class = hf.CONFIG_MAPPING[model_type]
    config = config_class(**small_fields(config_class(), head_dim) | settings)
    with torch.device("meta"):
        if sum(x.numel() for x in kind.from_config(copy.deepcopy(config)).parameters()) > MOST_PARAMETERS:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    model = kind.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1 and parameter.is_floating_point():
                parameter.add_(0.2 * torch.randn_like(parameter))
            elif parameter.dim() in (2, 3) and parameter.is_floating_point():
                is_convolution = parameter.dim() == 3 and parameter.shape[-1] < 16
                parameter.normal_(0, (parameter[0].numel() if is_convolution else parameter.shape[-1]) ** -0.5)
    return model


def _usual_inputs(config):
    generator = torch.Generator().manual_seed(1)
    ids, noise = (
        torch.randint(3, VOCABULARY, (3, TOKENS), generator=generator),
        partial(torch.randn, generator=generator),
    )
    text, decoder, image = (
        {"input_ids": ids},
        {"decoder_input_ids": ids[:, :7]},
        {"pixel_values": noise(3, 3, IMAGE, IMAGE)},
    )
    yield from (text | decoder, text, image, text | image, text | image | decoder)
    bins = getattr(getattr(config, "encoder_config", config), "num_mel_bins", 160)
    for sound in (
        {"input_features": noise(3, bins, 40)},
        {"input_features": noise(3, 40, bins)},
        {"input_values": noise(3, 4000)},
    ):
        yield from (sound | decoder, sound)
    yield from ({name: noise(3, FRAMES, 3, IMAGE, IMAGE)} for name in ("pixel_values", "pixel_values_videos"))
    yield {"pixel_values": noise(1, 3, 224, 224)}
    if isinstance(size := getattr(config, "patch_size", None), int):  # images of any size, as a list of patches
        patches = noise(4 * 6 + 2 * 4, 3 * getattr(config, "temporal_patch_size", 1) * size**2)
        grid = {"grid_thw": torch.tensor([[1, 4, 6], [1, 2, 4]])}
        yield from ({name: patches} | grid for name in ("hidden_states", "pixel_values"))
        shapes, real = torch.tensor([[4, 4], [2, 5]]), torch.arange(16) < torch.tensor([[16], [10]])
        for name in ("attention_mask", "pixel_attention_mask"):
            yield {"pixel_values": patches.view(2, 16, -1), "spatial_shapes": shapes, name: real}


def batches(model):
    """Those of plain, padded and packed that the stock model takes, with its results."""
    names, columns = inspect.signature(model.forward).parameters, torch.arange(TOKENS)
    for plain in _usual_inputs(model.config):
        if plain.keys() <= names.keys() and (expected := _stock_step(model, plain)):
            break
    else:
        raise ValueError("it takes none of the usual inputs")
    yield plain, expected
    padding = torch.stack([columns >= 0, columns >= 3, columns < 9]).long()
    positions = torch.stack([columns % 9, columns, columns % 4])
    uncached = {"use_cache": False} if "use_cache" in names else {}
    for extra in ({"attention_mask": padding}, {"position_ids": positions}) if "input_ids" in plain else ():
        if extra.keys() <= names.keys() and (expected := _stock_step(model, plain | extra | uncached)):
            yield plain | extra | uncached, expected


def step(model, inputs):
    model.zero_grad()
    torch.manual_seed(3)
    found = model(**inputs)
    found = found.values() if isinstance(found, dict) else found if isinstance(found, tuple) else [found]
    out = next(x for x in found if torch.is_tensor(x) and x.requires_grad)
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).bfloat16().to(out))
    return {"out": out.detach()} | {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def _stock_step(model, inputs):
    try:
        results = step(model, inputs)
    except Exception:
        return None
    return results if all(x.isfinite().all() for x in results.values()) else None


class Outcome(NamedTuple):
    not_built: str | None = None
    refusal: str | None = None
    fused: frozenset = frozenset()  # the parts that some layer fuses in every kind of batch
    reasons: tuple = ()  # for the other parts, by part


@contextlib.contextmanager
def _limited_memory():
    """A few models ask for tens of gigabytes on an input of the wrong kind."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def compare(model_type, **settings):
    """Raises if the patched model differs from the stock one."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            stock = build(model_type, **settings)
            with _limited_memory():
                cases = list(batches(stock))
        except Exception as error:
            return Outcome(not_built=f"{type(error).__name__}: {error}")
        try:
            patched = flashnorm.patch(stock)
        except ValueError as error:
            return Outcome(refusal=str(error))
        fused, reasons = [], {}
        for inputs, expected in cases:
            try:
                assert_same(step(patched, inputs), expected, tolerance=1e-4)
            except AssertionError as error:
                raise AssertionError(f"{model_type} with {', '.join(inputs)}: {error}") from None
            findings = [x for x in flashnorm.explain(patched) if x.reason != "it did not run"]
            fused.append({x.part for x in findings if x.reason is None})
            reasons |= {x.part: x.reason for x in reversed(findings) if x.reason and x.part not in fused[-1]}
    return Outcome(fused=frozenset(set.intersection(*fused)), reasons=tuple(reasons.items()))


def with_images(model, tokens=TOKENS):
    """For Gemma 3: two images in one row and one in another, with padding."""
    inputs = next(batches(model))[0] | {"use_cache": False}
    ids, size = inputs["input_ids"].repeat(1, -(-tokens // TOKENS))[:, :tokens], model.config.mm_tokens_per_image
    for row, start in ((0, 1), (0, tokens - size), (2, 3)):
        ids[row, start : start + size] = model.config.image_token_id
    pixels = torch.randn(3, 3, IMAGE, IMAGE, generator=torch.Generator().manual_seed(1))
    padding = torch.arange(tokens) < torch.tensor([[tokens], [tokens - 3], [tokens - 7]])
    is_image = (ids == model.config.image_token_id).long()
    return inputs | {"input_ids": ids, "pixel_values": pixels, "token_type_ids": is_image, "attention_mask": padding}
