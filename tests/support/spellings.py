"""Norms, rotations and activations as people write them, and near misses of each."""

import math

import torch
import torch.nn.functional as F

EPS = 0.05  # so large that its place shows


def _by_var_mean(x, w, b):
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - mean) * (variance + EPS).rsqrt() * w + b


def _by_moments(x, w, b):
    u = x.mean(-1, keepdim=True)
    s = (x - u).pow(2).mean(-1, keepdim=True)
    return w * ((x - u) / torch.sqrt(s + EPS)) + b


def _llamas(x, w, b):
    wide = x.to(torch.float32)
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def _in_place(x, w, b):
    return x.mul(x.square().mean(dim=-1, keepdim=True).add_(EPS).rsqrt_()).mul_(w)


def _squares(x):
    return (x * x).mean(-1, keepdim=True)


NORMS = {
    "F.rms_norm": lambda x, w, b: F.rms_norm(x, (x.size(-1),), w, EPS),
    "F.rms_norm, bare": lambda x, w, b: F.rms_norm(x, x.shape[-1:]),
    "F.layer_norm": lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS),
    "F.layer_norm in fp32": lambda x, w, b: F.layer_norm(x.float(), w.shape, w.float(), None, eps=EPS).type_as(x),
    "an outer weight": lambda x, w, b: F.layer_norm(x, w.shape) * (1 + w) + b,
    "addcmul": lambda x, w, b: b.addcmul(F.layer_norm(x, w.shape), w),
    "Llama's": _llamas,
    "Gemma's": lambda x, w, b: (x.float() * torch.rsqrt(_squares(x.float()) + EPS) * (1.0 + w.float())).type_as(x),
    "the weight first": lambda x, w, b: w * x / torch.sqrt(EPS + (x**2).mean(dim=[x.dim() - 1], keepdim=True)),
    "a power": lambda x, w, b: x * (torch.sum(x * x, -1, True) / x.shape[-1] + EPS) ** -0.5 * w,
    "a reciprocal": lambda x, w, b: x * (1 / (_squares(x) + EPS).sqrt()),
    "in place": _in_place,
    "var": lambda x, w, b: w * (x - x.mean(-1, True)) / (x.var(-1, unbiased=False, keepdim=True) + EPS).sqrt() + b,
    "var_mean": _by_var_mean,
    "moments": _by_moments,
}
# With a word of the reason, if there is one
NEAR_NORMS = {
    "eps outside": (lambda x, w, b: w * x / (_squares(x).sqrt() + EPS), "outside the root"),
    "std": (lambda x, w, b: w * (x - x.mean(-1, True)) / (x.std(-1, keepdim=True) + EPS) + b, "outside the root"),
    "normalize": (lambda x, w, b: F.normalize(x, dim=-1) * x.shape[-1] ** 0.5 * w, "clamps the length"),
    "unbiased": (lambda x, w, b: (x - x.mean(-1, True)) * (x.var(-1, keepdim=True) + EPS).rsqrt(), "unbiased"),
    "another axis": (lambda x, w, b: x * (x.pow(2).mean(-2, keepdim=True) + EPS).rsqrt(), "last dimension"),
    "two axes": (lambda x, w, b: F.layer_norm(x, x.shape[-2:]), "last dimension"),
    "the mean of another axis": (
        lambda x, w, b: (x - x.mean(-2, True)) * (x.var(-1, False, True) + EPS).rsqrt(),
        "last dimension",
    ),
    "not centred": (lambda x, w, b: x * (x.var(-1, False, True) + EPS).rsqrt(), None),
    "centred above only": (lambda x, w, b: (x - x.mean(-1, True)) * (_squares(x) + EPS).rsqrt(), None),
    "a sum": (lambda x, w, b: x * (x.pow(2).sum(-1, keepdim=True) + EPS).rsqrt(), None),
    "one too few": (lambda x, w, b: x * (x.pow(2).sum(-1, keepdim=True) / (x.shape[-1] - 1) + EPS).rsqrt(), None),
    "a fourth power": (lambda x, w, b: x * (x.pow(4).mean(-1, keepdim=True) + EPS).rsqrt(), None),
    "no root": (lambda x, w, b: x / (_squares(x) + EPS), None),
    "a detached statistic": (lambda x, w, b: x * (_squares(x) + EPS).rsqrt().detach(), None),
    "another's statistic": (lambda x, w, b: x * (_squares(x + b) + EPS).rsqrt(), None),
    "its size alone": (lambda x, w, b: (x.square() / (_squares(x) + EPS)).sqrt(), None),
    "alpha": (lambda x, w, b: torch.add(F.rms_norm(x, w.shape), b, alpha=2), "no linear layer"),
    "addcmul's value": (lambda x, w, b: torch.addcmul(b, F.rms_norm(x, w.shape), w, value=2), "no linear layer"),
    "a factor": (lambda x, w, b: 2 * F.rms_norm(x, w.shape), "no linear layer"),
    "a weight after the bias": (lambda x, w, b: F.layer_norm(x, w.shape, None, b) * w, "no linear layer"),
    "a divisor": (lambda x, w, b: F.rms_norm(x, w.shape) / (3 + w.abs()), "no linear layer"),
    "a scale without its 1": (lambda x, w, b: F.rms_norm(x, w.shape) * x[:, :1], "no linear layer"),
    "a scale for each position": (lambda x, w, b: F.rms_norm(x, w.shape) * (1 + x[:1]), "no linear layer"),
    "a scale after the shift": (
        lambda x, w, b: (F.rms_norm(x, w.shape) + x[:, :1]) * (1 + x[:, 1:2]),
        "no linear layer",
    ),
    "a rounding": (lambda x, w, b: F.rms_norm(x, w.shape).half().to(x.dtype), "rounds"),
}


def _rotate_half(x):
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


def _by_halves(x, cos, sin):
    a, b = x.chunk(2, dim=-1)
    cos, sin = cos[..., : a.shape[-1]], sin[..., : a.shape[-1]]
    return torch.cat([a * cos + b * sin, -a * sin + b * cos], 3)


def _by_neighbours(x, cos, sin):
    a, b, cos, sin = x[..., 0::2], x[..., 1::2], cos[..., ::2], sin[..., 1::2]
    return torch.stack((a * cos - b * sin, b * cos + a * sin), -1).flatten(-2)


def _fluxs(x, cos, sin):
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return (x.float() * cos + torch.stack([-imaginary, real], dim=-1).flatten(3).float() * sin).to(x.dtype)


def _complex(x, cos, sin):
    turns = torch.complex(cos[..., ::2].float(), sin[..., ::2].float())
    return torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turns).flatten(3).type_as(x)


def _partial(x, cos, sin):
    turning, rest = x.split([8, x.shape[-1] - 8], -1)
    return torch.cat((turning * cos[..., :8] + _rotate_half(turning) * sin[..., :8], rest), -1)


def _assigned(x, cos, sin):
    (a, b), cos, sin = x.unflatten(-1, (-1, 2)).unbind(-1), cos[..., 0::2], sin[..., 1::2]
    out = torch.empty_like(x)
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out.type_as(x)


# The tables are random, and as wide as a head. So two channels of a pair need not share an angle.
ROPES = {
    "rotate-half": lambda x, cos, sin: x * cos + _rotate_half(x) * sin,
    "backwards": lambda x, cos, sin: cos * x - sin * _rotate_half(x),
    "halves": _by_halves,
    "neighbours": _by_neighbours,
    "FLUX's": _fluxs,
    "complex": _complex,
    "partial": _partial,
    "assigned": _assigned,
}
NEAR_ROPES = {
    "flipped": lambda x, cos, sin: x * cos + _rotate_half(x).flip(-1) * sin,
    "rolled": lambda x, cos, sin: x * cos + torch.cat((-x[..., 2:], x[..., :2]), -1) * sin,
    "unscaled": lambda x, cos, sin: x + _rotate_half(x) * sin,
    "detached": lambda x, cos, sin: x * cos + _rotate_half(x.detach()) * sin,
    "regrouped": lambda x, cos, sin: _by_neighbours(x, cos, sin).unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(3),
    "the last channels": lambda x, cos, sin: torch.cat((x[..., :8], _by_halves(x[..., 8:], cos, sin)), -1),
    "angles for each head": lambda x, cos, sin: x * (cos + x.detach()) + _rotate_half(x) * sin,
}


def _gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu, written out": _gelu,
    "silu in fp32": lambda x: F.silu(x.float()).type_as(x),
    "silu, written out": lambda x: x * torch.sigmoid(x),
    "relu": torch.relu,
    "relu2": lambda x: F.relu(x).square(),
    "leaky_relu": F.leaky_relu,
    "hardswish": F.hardswish,
}
NEAR_ACTIVATIONS = {
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "another cubic": lambda x: _gelu(x, 0.1),
    "another slope": lambda x: F.leaky_relu(x, 0.2),
    "relu3": lambda x: F.relu(x) ** 3,
    "twice": lambda x: 2 * F.silu(x),
}


def _ones(n):
    return torch.ones(n, n, dtype=torch.bool)


def _with_a_prefix(n):
    mask = _ones(n).tril()
    mask[:, :2].fill_(True)
    return mask


CAUSAL_MASKS = {
    "tril": lambda n: _ones(n).tril(),
    "in place": lambda n: torch.ones(n, n).tril_().bool()[None, None],
    "not triu": lambda n: ~torch.triu(_ones(n), diagonal=1).view(1, 1, n, n).expand(2, 1, n, n),
    "PyTorch's": torch.nn.Transformer.generate_square_subsequent_mask,
    "filled": lambda n: torch.zeros(n, n).masked_fill(torch.ones(n, n).tril() == 0, float("-inf")),
    "positions": lambda n: torch.arange(n)[:, None] >= torch.arange(0, n),
    "where": lambda n: torch.where(torch.arange(n).view(1, n) > torch.arange(n).unsqueeze(1), -torch.inf, 0.0),
}
NEAR_MASKS = {
    "one key ahead": lambda n: _ones(n).tril(1),
    "the upper half": lambda n: _ones(n).triu(),
    "transposed": lambda n: _ones(n).tril().mT,
    "a window": lambda n: _ones(n).tril().triu(-2),
    "added ones": lambda n: torch.ones(n, n).tril(),
    "a finite penalty": lambda n: torch.full((n, n), -3.0).triu(1),
    "shifted positions": lambda n: torch.arange(1, n + 1)[:, None] >= torch.arange(n),
    "reversed positions": lambda n: torch.arange(0, -n, -1)[:, None] >= torch.arange(0, -n, -1),
    "a prefix": _with_a_prefix,
}
