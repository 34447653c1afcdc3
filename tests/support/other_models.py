"""Small models of code that we did not write, each with its inputs."""

import pytest
import torch
from torch.utils import _pytree as pytree

from benchmarks import diffusion


def timm_vit(rows):
    timm = pytest.importorskip("timm")
    sizes = {"img_size": 48, "patch_size": 4, "embed_dim": 128, "depth": 1, "num_heads": 2, "qk_norm": True}
    return timm.models.VisionTransformer(**sizes), {"x": torch.randn(rows, 3, 48, 48)}


MODELS = {
    "SD3": lambda rows: diffusion.sd3(rows, 2, 2, 12, 21),
    "Wan": lambda rows: diffusion.wan(rows, 1, 2, (3, 12, 16), 21),
    "FLUX": lambda rows: diffusion.flux(rows, 1, 2, 12, 21),
    "Qwen-Image": lambda rows: diffusion.qwen_image(rows, 1, 2, 12, 21),
    "timm's ViT": timm_vit,
}


def built(name, rows=2):
    """With uneven norm parameters, which start at 1 and 0."""
    if "timm" not in name:
        pytest.importorskip("diffusers")
    torch.manual_seed(0)
    model, inputs = MODELS[name](rows)
    with torch.no_grad():
        for x in model.parameters():
            x.add_(0.2 * torch.randn_like(x) * (x.dim() == 1))
    return model, inputs


def in_bf16(inputs, device):
    def moved(x):
        return x.to(device, torch.bfloat16 if x.is_floating_point() else None)

    return pytree.tree_map_only(torch.Tensor, moved, inputs)
