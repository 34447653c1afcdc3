"""The workloads, each with flashnorm and its peers as functions of the same inputs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import flashnorm
from flashnorm import Norm

Contender = Callable[[], Tensor]
EPS = 1e-5


@dataclasses.dataclass
class Workload:
    """Contenders are named "role: implementation". The fastest of a role stands for it."""

    inputs: list[Tensor]  # q, k, v, then the weights
    contenders: dict[str, Contender]

    @functools.cached_property
    def upstream(self) -> Tensor:
        return torch.randn_like(self.inputs[0])

    @property
    def floor_bytes(self) -> int:
        """Reading q, k and v and writing the output, once."""
        return sum(x.nbytes for x in self.inputs[:3]) + self.inputs[0].nbytes

    def forward(self, name: str) -> Tensor:
        with torch.no_grad():
            return self.contenders[name]()

    def train(self, name: str) -> object:
        return torch.autograd.grad(self.contenders[name](), self.inputs, self.upstream, allow_unused=True)


def _random(*shape: int, mean: float = 0.0, deviation: float = 1.0) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(mean, deviation).requires_grad_()


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, fullgraph=True)


def _flash_attn(name: str, *inputs: Tensor, **options: Any) -> Tensor:
    from flash_attn import cute  # noqa: PLC0415

    out: Tensor = getattr(cute, name)(*inputs, **options)[0]
    return out


def _cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def pffn(heads: int, sequences: int = 768, affine: bool = False) -> Workload:
    """Sequences of 1 to 1024 queries and 128 keys."""
    lengths = torch.randint(1, 1025, (sequences,), generator=torch.Generator().manual_seed(0))
    packing: dict[str, Any] = {
        "cu_seqlens_q": F.pad(lengths.cumsum(0), (1, 0)).to("cuda", torch.int32),
        "cu_seqlens_k": torch.arange(sequences + 1, device="cuda", dtype=torch.int32) * 128,
        "max_seqlen_q": 1024,
        "max_seqlen_k": 128,
    }
    q = _random(int(lengths.sum()), heads, 128)
    k, v = (_random(sequences * 128, heads, 128, deviation=128**-0.5) for _ in range(2))
    parameters = [_random(heads * 128, mean=mean, deviation=0.1) for mean in (1, 0, 1) if affine]
    q_weight, q_bias, out_weight = parameters or (None, None, None)
    gdpa = functools.partial(flashnorm.flashnorm_attn_varlen_func, activation="gelu_tanh", softmax_scale=1.0, **packing)
    flash = functools.partial(_flash_attn, "flash_attn_varlen_func", **packing)

    @_compiled
    def before(q: Tensor) -> Tensor:
        return F.layer_norm(q.flatten(1), (heads * 128,), q_weight, q_bias, EPS).view_as(q)

    @_compiled
    def after(out: Tensor, q1: Tensor, q: Tensor) -> Tensor:
        return F.rms_norm((out + q1).flatten(1), (heads * 128,), out_weight, EPS).view_as(q) + q

    def unfused(attention: Callable[..., Tensor]) -> Tensor:
        q1 = before(q)
        out: Tensor = after(attention(q1, k, v), q1, q)
        return out

    block: dict[str, Any] = {
        "q_norm": Norm("layer", q_weight, q_bias, across_heads=True),
        "out_norm": Norm("rms", out_weight, across_heads=True),
        "inner_residual": True,
        "outer_residual": True,
    }
    contenders: dict[str, Contender] = {
        "fused: flashnorm": lambda: gdpa(q, k, v, **block),
        "bare: flash-attn": lambda: flash(q, k, v),
        "unfused: flash-attn": lambda: unfused(flash),
        "own bare: flashnorm": lambda: gdpa(q, k, v),
        "own unfused: flashnorm": lambda: unfused(gdpa),
    }
    return Workload([q, k, v, *parameters], contenders)


def vit(batch: int = 256) -> Workload:
    """Softmax over 256 tokens with 16 heads of 64, and a weighted RMSNorm on each head of q, k, v and the output."""
    q, k, v = (_random(batch, 256, 16, 64) for _ in range(3))
    weights = [_random(64, mean=1.0, deviation=0.1) for _ in range(4)]
    flash = functools.partial(_flash_attn, "flash_attn_func")

    @_compiled
    def before(*inputs: Tensor) -> list[Tensor]:
        return [F.rms_norm(x, (64,), weight, EPS) for x, weight in zip(inputs, weights[:3], strict=True)]

    @_compiled
    def after(out: Tensor) -> Tensor:
        return F.rms_norm(out, (64,), weights[3], EPS)

    norms: dict[str, Any] = {
        f"{place}_norm": Norm("rms", weight) for place, weight in zip(("q", "k", "v", "out"), weights, strict=True)
    }
    contenders: dict[str, Contender] = {
        "fused: flashnorm": lambda: flashnorm.flashnorm_attn_func(q, k, v, **norms),
        "bare: flash-attn": lambda: flash(q, k, v),
        "bare: cuDNN": lambda: _cudnn(q, k, v),
        "unfused: flash-attn": lambda: after(flash(*before(q, k, v))),
        "unfused: cuDNN": lambda: after(_cudnn(*before(q, k, v))),
        "own bare: flashnorm": lambda: flashnorm.flashnorm_attn_func(q, k, v),
        "own unfused: flashnorm": lambda: after(flashnorm.flashnorm_attn_func(*before(q, k, v))),
    }
    return Workload([q, k, v, *weights], contenders)


# Each takes a multiplier for the number of sequences.
WORKLOADS: dict[str, Callable[[int], Workload]] = {
    "pffn-h2": lambda times: pffn(2, 768 * times),
    "pffn-h4": lambda times: pffn(4, 768 * times),
    "pffn-h8": lambda times: pffn(8, 768 * times),
    "pffn-h4-affine": lambda times: pffn(4, 768 * times, affine=True),
    "vit": lambda times: vit(256 * times),
}
