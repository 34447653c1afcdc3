"""`python -m flashnorm info`: what a bug report needs."""

import importlib.metadata
import os
import platform

import torch

from flashnorm.attention.kernels.streaming.config import LARGEST_HEAD
from flashnorm.runtime import cache, gpu, trust
from flashnorm.verify.checks import RACES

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
        outcomes = trust.recorded(card.number)
        routes |= {name: f"{outcomes.get(name, 'not verified')}" for name in RACES}
        routes["note"] = 'the default backend takes only the kernels that `verify` found "faster"'
    return routes


def info() -> str:
    installed = {(x.name or "").lower().replace("_", "-"): x.version for x in importlib.metadata.distributions()}
    facts = {"python": f"{platform.python_version()} on {platform.platform()}"}
    facts["torch"] = f"{torch.__version__}, for CUDA {torch.version.cuda}" if torch.version.cuda else torch.__version__
    facts |= {name: installed.get(name, "not installed") for name in _PACKAGES}
    facts["compile cache"] = str(cache.cache_directory())
    facts |= {name: value for name, value in os.environ.items() if name.startswith(("FLASHNORM_", "CUTE_DSL_"))}
    for index in range(torch.cuda.device_count()):
        card, capability = gpu.describe(index), ".".join(map(str, torch.cuda.get_device_capability(index)))
        facts[f"GPU {index}"] = f"{card.model}, compute capability {capability}"
        facts |= {f"GPU {index}, {name}": route for name, route in _routes(card).items()}
    facts["reference"] = "for fp32, fp64 and the CPU" if torch.cuda.device_count() else "for all calls: there is no GPU"
    width = max(map(len, facts))
    return "\n".join(f"{name:<{width}}  {fact}" for name, fact in facts.items())
