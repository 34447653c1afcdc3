"""`python -m flashnorm info`: what a bug report needs."""

import importlib.metadata
import os
import platform

import torch

from flashnorm.attention import flash_attn_4
from flashnorm.attention.kernels.streaming.config import LARGEST_HEAD
from flashnorm.runtime import cache, gpu, trust

_PACKAGES = (
    "flashnorm",
    "nvidia-cutlass-dsl",
    "apache-tvm-ffi",
    "quack-kernels",
    "flash-attn-4",
    "flash-attn",
    "transformers",
)


def _routes(card: gpu.Gpu) -> dict[str, str]:
    if card.obstacle is not None:
        return {"all calls": f"PyTorch's operators, since {card.obstacle}"}
    if not card.fuses:
        return {"attention": "PyTorch's kernels, with our row-wise norms", "linear": "cuBLAS, with our row-wise norms"}
    sizes = f"head sizes that are multiples of 8, up to {LARGEST_HEAD[card.generation]}"
    routes = {"attention": f"fused kernels for {sizes}", "linear": "fused GEMMs, or cuBLAS where that is faster"}
    if card.generation == "sm100":
        routes["extended kernels"] = flash_attn_4.obstacle() or "also for head size 256, and 192 with values of 128"
        outcomes = {name: str(outcome) for name, outcome in trust.recorded(card.number).items()}
        routes |= outcomes or {"record": "none: the fused kernels are off until `python -m flashnorm verify` has run"}
    return routes


def facts() -> dict[str, str]:
    installed = {(x.name or "").lower().replace("_", "-"): x.version for x in importlib.metadata.distributions()}
    found = {"python": f"{platform.python_version()} on {platform.platform()}"}
    found["torch"] = f"{torch.__version__}, for CUDA {torch.version.cuda}" if torch.version.cuda else torch.__version__
    found |= {name: installed.get(name, "not installed") for name in _PACKAGES}
    found["compile cache"] = str(cache.cache_directory())
    found |= {name: value for name, value in os.environ.items() if name.startswith(("FLASHNORM_", "CUTE_DSL_"))}
    for index in range(torch.cuda.device_count()):
        card, capability = gpu.describe(index), ".".join(map(str, torch.cuda.get_device_capability(index)))
        found[f"GPU {index}"] = f"{card.model}, compute capability {capability}"
        found |= {f"GPU {index}, {name}": route for name, route in _routes(card).items()}
    found["reference"] = "for fp32, fp64 and the CPU" if torch.cuda.device_count() else "for all calls: there is no GPU"
    return found


def info() -> str:
    found = facts()
    width = max(map(len, found))
    return "\n".join(f"{name:<{width}}  {fact}" for name, fact in found.items())
