"""Diffusion transformers of diffusers, with random weights. Each function gives a model and its inputs."""

from typing import Any

import torch
from torch import nn

Built = tuple[nn.Module, dict[str, Any]]


def sd3(rows: int = 16, layers: int = 6, heads: int = 24, side: int = 32, words: int = 154) -> Built:
    """`side` counts an image's tokens."""
    from diffusers import SD3Transformer2DModel  # noqa: PLC0415

    sizes = {"num_attention_heads": heads, "attention_head_dim": 64, "caption_projection_dim": 64 * heads}
    model = SD3Transformer2DModel(2 * side, num_layers=layers, qk_norm="rms_norm", pos_embed_max_size=side, **sizes)
    return model, {
        "hidden_states": torch.randn(rows, 16, 2 * side, 2 * side),
        "encoder_hidden_states": torch.randn(rows, words, 4096),
        "pooled_projections": torch.randn(rows, 2048),
        "timestep": torch.randint(1000, (rows,)),
    }


def wan(
    rows: int = 2, layers: int = 4, heads: int = 12, video: tuple[int, ...] = (5, 60, 104), words: int = 512
) -> Built:
    from diffusers import WanTransformer3DModel  # noqa: PLC0415

    model = WanTransformer3DModel(num_attention_heads=heads, ffn_dim=heads * 8960 // 12 // 8 * 8, num_layers=layers)
    return model, {
        "hidden_states": torch.randn(rows, 16, *video),
        "encoder_hidden_states": torch.randn(rows, words, 4096),
        "timestep": torch.randint(1000, (rows,)),
    }


def flux(rows: int = 2, layers: int = 2, heads: int = 24, side: int = 64, words: int = 512) -> Built:
    """With twice as many single blocks as double ones."""
    from diffusers import FluxTransformer2DModel  # noqa: PLC0415

    model = FluxTransformer2DModel(num_layers=layers, num_single_layers=2 * layers, num_attention_heads=heads)
    return model, {
        "hidden_states": torch.randn(rows, side**2, 64),
        "encoder_hidden_states": torch.randn(rows, words, 4096),
        "pooled_projections": torch.randn(rows, 768),
        "timestep": torch.rand(rows),
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1, side, side))),
        "txt_ids": torch.zeros(words, 3, dtype=torch.long),
    }


def qwen_image(rows: int = 2, layers: int = 2, heads: int = 24, side: int = 64, words: int = 512) -> Built:
    from diffusers import QwenImageTransformer2DModel  # noqa: PLC0415

    return QwenImageTransformer2DModel(num_layers=layers, num_attention_heads=heads), {
        "hidden_states": torch.randn(rows, side**2, 64),
        "encoder_hidden_states": torch.randn(rows, words, 3584),
        "timestep": torch.rand(rows),
        "img_shapes": [[(1, side, side)]] * rows,
    }
