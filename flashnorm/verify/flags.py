"""The flags of the `check` and `compare` commands, and the call with random inputs that they describe."""

import argparse
import random
from collections.abc import Callable
from typing import Any

import torch

import flashnorm
from flashnorm.functional.attention.arguments import ACTIVATIONS
from flashnorm.functional.loss import OUTPUTS, REDUCTIONS
from flashnorm.spec import NORM_KINDS
from flashnorm.verify.adaptive_problems import AdaptiveProblem
from flashnorm.verify.block_problems import LossProblem, MlpProblem
from flashnorm.verify.cached_problems import CachedProblem
from flashnorm.verify.linear_problems import LinearProblem
from flashnorm.verify.problems import NormRopeProblem, Problem, RandomBias, RandomNorm, RandomRope

_LINEAR_FUNCTIONS = ("norm_linear", "linear_norm", "linear_norm_linear")
_MLP, _LOSS, _LOGPROBS = "norm_mlp", "norm_linear_cross_entropy", "norm_linear_logprobs"
_BLOCKS = _MLP, _LOSS, _LOGPROBS
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_PLACES = ("q", "k", "v", "out")
_KEYWORDS = {"scale": "softmax_scale", "dropout": "dropout_p", "window": "window_size"}


def _at_least(lowest: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}, got {text}")
        return int(text)

    return integer


def add_flags(parser: argparse.ArgumentParser) -> None:
    """The parser must leave out of its result the flags that are not given."""
    size: dict[str, Any] = {"type": _at_least(1), "metavar": "N"}
    count: dict[str, Any] = {"type": _at_least(0), "metavar": "N"}
    switch: dict[str, Any] = {"action": "store_true"}
    functions = ["attention", "norm_rope", *_LINEAR_FUNCTIONS, *_BLOCKS]
    parser.add_argument("--function", choices=functions, help="default: attention")
    parser.add_argument("--dtype", choices=_DTYPES, help="default: bf16")
    parser.add_argument("--autocast", **switch, help="with fp32 inputs and parameters")
    parser.add_argument(
        "--fp8", nargs="?", const=True, choices=["backward"], help="for a linear function, an MLP or a head"
    )
    parser.add_argument("--seed", **count)

    add = parser.add_argument_group("the shape of attention, or of norm_rope's q").add_argument
    add("--batch", **size, help="default: 2")
    add("--seqlen", **size, help="default: 1024")
    add("--kv-seqlen", **size, help="default: --seqlen")
    add("--heads", **size, help="default: 8")
    add("--kv-heads", **size, help="default: --heads")
    add("--head-dim", **size, help="default: 128")
    add("--value-dim", **size, help="default: --head-dim")
    add("--packed", **switch, help="a packed batch, with random numbers of queries up to --seqlen")
    add("--lengths", **count, nargs="+", help="a packed batch with these numbers of queries")
    add("--kv-lengths", **count, nargs="+", help="and of keys; default: --kv-seqlen, or as many as queries")
    add("--unused-q", **count, help="pass seqused_q, with so many rows of each sequence left out")
    add("--unused-k", **count, help="the same for seqused_k")

    add = parser.add_argument_group("attention over a cache, for --seqlen new tokens; default: 1").add_argument
    add("--cache-seqlens", **count, nargs="+", help="the rows that each sequence has in it")
    add("--page-size", **size)

    add = parser.add_argument_group("attention's options").add_argument
    for name in ("causal", "deterministic", "sinks", "return-lse", "inner-residual", "outer-residual"):
        add(f"--{name}", **switch)
    add("--window", type=_at_least(-1), nargs=2, metavar=("LEFT", "RIGHT"), help="-1 is no limit")
    for name in ("scale", "softcap", "dropout"):
        add(f"--{name}", type=float, metavar="X")
    add("--activation", choices=ACTIVATIONS)
    add("--attn-bias", choices=["bhqk", "hqk", "bqk", "qk", "bk"], help="a learned one, that varies along these axes")
    add("--attn-mask", **switch, help="with --attn-bias: a bool mask in its place, that hides half of the keys")
    add("--alibi", **switch)

    add = parser.add_argument_group("norms").add_argument
    for place in _PLACES:
        add(f"--{place}-norm", choices=NORM_KINDS)
    add("--norm", choices=[*NORM_KINDS, "none"], help="of a linear function, an MLP or a loss; default: rms")
    add("--across-heads", choices=_PLACES, nargs="+", help="the norms that span all heads")
    add("--no-weight", **switch)
    add("--norm-bias", **switch)
    add("--fp32-parameters", **switch)
    add("--eps", type=float, metavar="X")
    add("--weight-offset", type=float, metavar="X")

    add = parser.add_argument_group("RoPE, on q and k").add_argument
    add("--rope", **switch)
    add("--rope-channels", **size, help="that rotate; default: all")
    for name in ("interleaved", "rope-before-norm"):
        add(f"--{name}", **switch)
    add("--positions", **switch, help="pick the tables' rows by random positions")

    add = parser.add_argument_group(
        "the linear functions, which take --dropout too if they have a residual"
    ).add_argument
    add("--rows", **size, help="default: 16384")
    add("--in-features", **size, help="default: 1024")
    add("--out-features", **size, nargs="+", help="one for each weight; default: 1024")
    for name in ("bias", "residual", "residual-after-norm", "return-prenorm"):
        add(f"--{name}", **switch)

    add = parser.add_argument_group("an adaptive norm, with a gated residual where the function has one").add_argument
    add("--adaptive", choices=["sample", "token"], help="sizes: --batch, --seqlen, --in-features, --hidden-features")

    add = parser.add_argument_group("the MLP and the head, which take --activation and --softcap too").add_argument
    add("--hidden-features", **size, help="default: 3072")
    add("--gated", **switch)
    add("--vocabulary", **size, help="default: 32000")
    add("--reduction", choices=REDUCTIONS)
    add("--temperature", type=float, metavar="X")
    add("--outputs", nargs="+", choices=OUTPUTS, help="of norm_linear_logprobs; default: logprobs")
    add("--label-smoothing", type=float, metavar="X")
    add("--ignore-index", type=int, metavar="N", help="of every seventh target")


class _Flags:
    """Notes which flags are read, so that none is accepted and ignored."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.given, self.unread = given, dict.fromkeys(given)

    def __call__(self, name: str, default: Any = False) -> Any:
        self.unread.pop(name, None)
        return self.given.get(name, default)

    def norm(self, kind: str, across_heads: bool = False) -> RandomNorm:
        weight, bias, offset = not self("no_weight"), self("norm_bias"), self("weight_offset", 0.0)
        return RandomNorm(kind, across_heads, weight, bias, False, self("fp32_parameters"), self("eps", 1e-5), offset)


def _steps(flag: _Flags, places: tuple[str, ...], head_dim: int) -> dict[str, Any]:
    kinds, spanning = {place: flag(f"{place}_norm") for place in places}, flag("across_heads", [])
    if missing := [place for place in spanning if not kinds.get(place)]:
        raise ValueError(f"--across-heads {missing[0]} needs --{missing[0]}-norm")
    norms, ropes = {place: flag.norm(kind, place in spanning) for place, kind in kinds.items() if kind}, {}
    if flag("rope"):
        if (channels := flag("rope_channels", head_dim)) % 2:
            raise ValueError(f"RoPE needs an even number of channels, got {channels}")
        rope = RandomRope(channels, flag("interleaved"), flag("rope_before_norm"), picked=flag("positions"))
        ropes = dict.fromkeys(places[:2], rope)
    return {"norms": norms, "ropes": ropes}


def _query_lengths(flag: _Flags) -> int | tuple[int, ...]:
    if lengths := flag("lengths"):
        return tuple(lengths)
    draw, longest = random.Random(flag("seed", 0)), int(flag("seqlen", 1024))
    return tuple(draw.randint(1, longest) for _ in range(flag("batch", 2))) if flag("packed") else longest


def _attention_fields(flag: _Flags, head_dim: int, heads: int, keywords: tuple[str, ...]) -> dict[str, Any]:
    """Those that a call has with or without a cache. `keywords` are the further options that it takes."""
    if heads % (key_heads := flag("kv_heads", heads)):
        raise ValueError(f"--kv-heads must divide --heads, {heads}, got {key_heads}")
    names = [
        x for x in ("causal", "softcap", "activation", "return_lse", "scale", "window", *keywords) if x in flag.given
    ]
    options = {_KEYWORDS.get(name, name): tuple(x) if isinstance(x := flag(name), list) else x for name in names}
    fields = {"group": heads // key_heads, "value_dim": flag("value_dim", None), "options": options}
    return fields | {"sinks": flag("sinks"), "autocast": flag("autocast")} | _steps(flag, _PLACES, head_dim)


def _attention(flag: _Flags, function: str, dtype: torch.dtype) -> Problem:
    heads, head_dim = flag("heads", 8), flag("head_dim", 128)
    shared: dict[str, Any] = {"dtype": dtype}
    if function == "attention" and (lengths := flag("cache_seqlens")):
        shared |= {"lengths": tuple(lengths), "page_size": flag("page_size", None)}
        new = flag("seqlen", 1)
        return CachedProblem(heads, head_dim, new, new, **shared, **_attention_fields(flag, head_dim, heads, ()))
    queries = _query_lengths(flag)
    shared |= {"batch": flag("batch", 2)} if isinstance(queries, int) else {}
    if function == "norm_rope":
        return NormRopeProblem(heads, head_dim, queries, 0, **shared, **_steps(flag, ("q",), head_dim))
    if isinstance(queries, int):
        keys = flag("kv_seqlen", queries)
    else:
        keys = tuple(flag("kv_lengths") or [flag("kv_seqlen", length) for length in queries])
        shared["unused"] = flag("unused_q", None), flag("unused_k", None)
        if len(keys) != len(queries):
            raise ValueError(f"--kv-lengths must have {len(queries)} numbers, got {len(keys)}")
    shared |= _attention_fields(flag, head_dim, heads, ("deterministic", "inner_residual", "outer_residual", "dropout"))
    if axes := flag("attn_bias"):
        shared["bias"] = RandomBias(axes, torch.bool, 0.5) if flag("attn_mask") else RandomBias(axes)
    return Problem(heads, head_dim, queries, keys, alibi="h" * flag("alibi"), **shared)


def _linear(flag: _Flags, function: str, dtype: torch.dtype) -> LinearProblem:
    weights = {"linear_norm": 1, "linear_norm_linear": 2}.get(function)
    widths = tuple(flag("out_features", [1024] * (weights or 1)))
    if weights not in (None, len(widths)):
        raise ValueError(f"--out-features must have {weights} for {function}, got {len(widths)} numbers")
    names = (
        ["bias", "autocast"] + ["residual", "return_prenorm"] * bool(weights) + ["residual_after_norm"] * (weights == 1)
    )
    sizes, norm = (flag("rows", 16384), flag("in_features", 1024), widths), flag.norm(flag("norm", "rms"))
    options = {name: flag(name) for name in names} | ({"dropout": flag("dropout", 0.0)} if weights else {})
    return LinearProblem(function, *sizes, norm, dtype, fp8=flag("fp8"), **options)


def _block(flag: _Flags, function: str, dtype: torch.dtype) -> MlpProblem | LossProblem:
    sizes, kind = (flag("rows", 16384), flag("in_features", 1024)), flag("norm", "rms")
    shared = {"norm": None if kind == "none" else flag.norm(kind), "bias": flag("bias"), "autocast": flag("autocast")}
    if function == _MLP:
        shared |= {"activation": flag("activation", "silu"), "gated": flag("gated"), "dropout": flag("dropout", 0.0)}
        shared |= {"residual": "x" if flag("residual") else None, "fp8": flag("fp8")}
        return MlpProblem(*sizes, flag("hidden_features", 3072), dtype=dtype, **shared)
    names = "softcap", "temperature", "reduction", "ignore_index", *["label_smoothing"] * (function == _LOSS)
    options = {name: flag(name) for name in names if name in flag.given}
    options |= {"outputs": tuple(flag("outputs", ["logprobs"]))} if function == _LOGPROBS else {}
    return LossProblem(
        *sizes,
        flag("vocabulary", 32000),
        dtype=dtype,
        options=options,
        fp8="backward" if flag("fp8") else False,
        **shared,
    )


def _adaptive(flag: _Flags, function: str, dtype: torch.dtype) -> AdaptiveProblem:
    if function in ("attention", _LOSS, _LOGPROBS):
        raise ValueError(f"--adaptive needs a linear function, norm_mlp or norm_rope, got {function}")
    sizes = flag("batch", 2), flag("seqlen", 1024), flag("in_features", 1024)
    inner, norm = 0 if function == "norm_rope" else flag("hidden_features", 3072), flag.norm(flag("norm", "layer"))
    return AdaptiveProblem(function, *sizes, inner, norm, dtype, per_token=flag("adaptive") == "token")


def problem_of(given: dict[str, Any]) -> Any:
    flag = _Flags(given)
    function, dtype, _ = flag("function", "attention"), _DTYPES[flag("dtype", "bf16")], flag("seed")
    make = _linear if function in _LINEAR_FUNCTIONS else _block if function in _BLOCKS else _attention
    problem = (_adaptive if flag("adaptive") else make)(flag, function, dtype)
    if flag.unread:
        unread = ", ".join(f"--{name.replace('_', '-')}" for name in flag.unread)
        raise ValueError(f"{unread} would have no effect on {function} with these flags")
    return problem


def run_with_flags(tool: Callable[..., Any], given: dict[str, Any]) -> Any:
    """`tool` is `check` or `compare`."""
    problem, seed = problem_of(given), given.get("seed", 0)

    class Library:
        def __getattr__(self, name: str) -> Callable[..., Any]:
            return lambda *args, **kwargs: tool(getattr(flashnorm, name), *args, **kwargs)

    found = problem.call(Library(), problem.tensors("cuda" if torch.cuda.is_available() else "cpu", seed))
    return found[0] if isinstance(found, tuple) else found
