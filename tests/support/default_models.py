"""Small models whose attention has dropout, a bias, a cache across towers, or a loop over images."""

import torch

from tests.support import architectures
from tests.support.architectures import TOKENS, VOCABULARY

TARGETS = 7
SETTINGS = {
    "falcon": {"alibi": True},
    "t5": {"feed_forward_proj": "gated-gelu"},  # rounding would change which inputs of a ReLU are positive
    "gpt_oss": {"experts_implementation": "batched_mm", "num_experts_per_tok": 4},  # so that rounding picks no others
    "qwen3_vl_vision": {"deepstack_visual_indexes": []},
    "swin": {"depths": [2, 2], "num_heads": [2, 4], "window_size": 3, "patch_size": 4, "drop_path_rate": 0.0},
}


def build(model_type, head_dim=16, **settings):
    """In eval mode. Swin's last stage is smaller than its window."""
    own = SETTINGS.get(model_type, {}) | ({"embed_dim": 2 * head_dim} if model_type == "swin" else {})
    model = architectures.build(model_type, head_dim, **own | settings)
    for name, parameter in model.named_parameters() if model_type == "t5" else ():
        if name.endswith(".q.weight"):  # its scores have no scale, so a trained model has that here
            parameter.data /= head_dim**0.5
    return model


def padding(side, tokens=TOKENS):
    real = torch.arange(tokens) < torch.tensor([[tokens], [tokens - 3], [tokens // 2]])
    real[0, 2] = side != "holes"
    return (real.flip(1) if side == "left" else real).long()


def inputs_of(model, side=None, tokens=TOKENS):
    plain = next(architectures.batches(model))[0]
    if "input_ids" in plain:
        plain["input_ids"] = torch.randint(3, VOCABULARY, (3, tokens), generator=torch.Generator().manual_seed(1))
    masks = {} if side is None else {"attention_mask": padding(side, tokens)}
    if side is not None and "decoder_input_ids" in plain:
        masks["decoder_attention_mask"] = padding(side, TARGETS)
    return plain | masks


def step(model, inputs, dtype=torch.float32, device="cpu"):
    """With PyTorch's plain attention: its kernels give a query whose keys are all at the lowest number too large
    a gradient."""
    given = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
    given = {name: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for name, x in given.items()}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return architectures.step(model.to(device, dtype), given)
