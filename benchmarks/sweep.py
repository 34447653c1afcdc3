"""Times seeded random calls of every public function beside the best peer, and lists the worst ratios.

Each call is printed as flags, which `python -m flashnorm compare` and `check` take.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import flashnorm
from benchmarks import report
from benchmarks.workload import require_gpu
from flashnorm.verify.chart import MODES, best
from flashnorm.verify.comparing import Comparison, compare_invocation
from flashnorm.verify.contenders import OURS
from flashnorm.verify.flags import add_flags, run_with_flags
from flashnorm.verify.invocation import Invocation

_MOST_VALUES = 2**27  # in an activation
_MOST_SCORES = 2**32


class _Draw(random.Random):
    def size(self, low: int, high: int) -> int:
        """Small and large ones are equally likely."""
        return round(math.exp(self.uniform(math.log(low), math.log(max(low, high)))))

    def width(self, low: int, high: int) -> int:
        unit = self.choice([1, 2, 8, 64, 128, 128])
        return -(-self.size(low, high) // unit) * unit

    def maybe(self, chance: float, flags: str) -> str:
        return f" {flags}" if self.random() < chance else ""

    def norm(self, place: str) -> str:
        return f"--{place}norm {self.choice(['rms', 'layer'])}"


def _attention(draw: _Draw) -> str:
    group, head_dim = draw.choice([1, 1, 2, 4, 7]), draw.choice([32, 40, 64, 64, 72, 80, 96, 128, 128, 192, 256])
    heads, queries = group * draw.size(1, 8), draw.size(1, 8192)
    keys = queries if draw.random() < 0.6 else draw.size(8, 16384)
    most = min(_MOST_VALUES // (max(queries, keys) * heads * head_dim), _MOST_SCORES // (queries * keys * heads))
    flags = f"--batch {draw.size(1, most)} --seqlen {queries} --heads {heads} --kv-heads {heads // group}"
    flags += f" --head-dim {head_dim}" + (f" --kv-seqlen {keys}" if keys != queries else draw.maybe(0.4, "--causal"))
    flags += draw.maybe(0.2, "--packed") + draw.maybe(0.5, f"{draw.norm('q-')} {draw.norm('k-')}")
    flags += draw.maybe(0.4, "--rope") + draw.maybe(0.15, draw.norm("out-")) + draw.maybe(0.15, "--dropout 0.1")
    return flags + draw.maybe(0.15 * (queries * keys <= 2**20), "--attn-bias hqk")


def _norm_rope(draw: _Draw) -> str:
    heads, head_dim, tokens = draw.size(1, 64), 4 * draw.size(8, 64), draw.size(1, 8192)
    batch = draw.size(1, _MOST_VALUES // (tokens * heads * head_dim))
    flags = f"--batch {batch} --seqlen {tokens} --heads {heads} --head-dim {head_dim} {draw.norm('q-')}"
    return flags + draw.maybe(0.7, "--rope")


def _layer(draw: _Draw, widest: int) -> str:
    width = draw.width(64, 8192)
    flags = f"--rows {draw.size(1, _MOST_VALUES // max(width, widest))} --in-features {width} {draw.norm('')}"
    return flags + draw.maybe(0.4, "--bias") + draw.maybe(0.2, "--autocast")


def _linear(draw: _Draw, weights: int, has_residual: bool) -> str:
    widths = [draw.width(64, 8192) for _ in range(weights)]
    flags = f"{_layer(draw, max(widths))} --out-features {' '.join(map(str, widths))}"
    return flags + draw.maybe(0.7 * has_residual, "--residual" + draw.maybe(0.3, "--dropout 0.1"))


def _mlp(draw: _Draw) -> str:
    hidden, kind = draw.width(128, 16384), draw.choice(["--activation gelu", "--activation silu --gated"])
    return f"{_layer(draw, hidden)} --hidden-features {hidden} {kind}" + draw.maybe(0.8, "--residual")


def _head(draw: _Draw) -> str:
    words = draw.width(2, 262144)
    return f"{_layer(draw, words // 8)} --vocabulary {words}" + draw.maybe(0.2, "--softcap 30")


FUNCTIONS: dict[str, Callable[[_Draw], str]] = {
    "attention": _attention,
    "norm_rope": _norm_rope,
    "norm_linear": lambda draw: _linear(draw, draw.choice([1, 3]), has_residual=False),
    "linear_norm": lambda draw: _linear(draw, 1, has_residual=True),
    "linear_norm_linear": lambda draw: _linear(draw, 2, has_residual=True),
    "norm_mlp": _mlp,
    "norm_linear_cross_entropy": _head,
    "norm_linear_logprobs": lambda draw: _head(draw) + draw.maybe(0.5, "--outputs logprobs entropy"),
}


def random_calls(seed: int, count: int, functions: list[str]) -> list[str]:
    draw, names = _Draw(seed), [functions[i % len(functions)] for i in range(count)]
    return [f"--function {name} {FUNCTIONS[name](draw)}" + draw.maybe(0.2, "--dtype fp16") for name in names]


def parsed(flags: str) -> dict[str, Any]:
    add_flags(parser := argparse.ArgumentParser(argument_default=argparse.SUPPRESS))
    return vars(parser.parse_args(flags.split()))


def _compare(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Comparison:
    return compare_invocation(Invocation(function, *args, **kwargs), with_all=True)


def ratios(flags: str) -> dict[str, Any]:
    """Ours over the best peer's, or what went wrong."""
    try:
        with warnings.catch_warnings(action="ignore", category=flashnorm.FallbackWarning):
            found = run_with_flags(_compare, parsed(flags))
    except Exception as error:  # one call's trouble must not cost the others' figures
        return {"failure": f"{type(error).__name__}: {error}".splitlines()[0]}
    finally:
        torch.compiler.reset()
        torch.cuda.empty_cache()
    figures = {mode: 1 / found.speedup(mode) for mode in MODES}
    if found.peak_bytes:
        figures["memory"] = found.peak_bytes[OURS] / best(found.peak_bytes, "unfused")
    others = {"routes": found.routes, "microseconds": found.microseconds}
    return {"ratios": figures} | others | ({} if found else {"failure": "the values differ from a peer's"})


def tables(results: dict[str, dict[str, Any]], shown: int) -> str:
    measured, text = {flags: x for flags, x in results.items() if "ratios" in x}, ""
    for name, title in (MODES | {"memory": "Peak memory"}).items():
        worst = sorted([(x["ratios"][name], flags) for flags, x in measured.items() if name in x["ratios"]])[::-1]
        rows = [[f"`{flags}`", ", ".join(measured[flags]["routes"]), f"{x:.2f}"] for x, flags in worst[:shown]]
        text += f"\n## {title}\n\n{report.table(['Call', 'Routes', 'Over the best peer'], rows)}"
    return text + "".join([f"\n`{flags}`: {x['failure']}\n" for flags, x in results.items() if "failure" in x])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calls", type=int, default=64, help="default: %(default)s")
    parser.add_argument("--only", action="append", choices=FUNCTIONS, help="may be repeated")
    parser.add_argument("--jobs", type=int, default=8, help="processes that compile first; default: %(default)s")
    parser.add_argument("--worst", type=int, default=10, help="calls in each table; default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="default: %(default)s")
    arguments = parser.parse_args()
    require_gpu()
    os.environ.update(FLASHNORM_QUIET="1", FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="1")
    arguments.out.mkdir(parents=True, exist_ok=True)
    calls, results = random_calls(arguments.seed, arguments.calls, arguments.only or [*FUNCTIONS]), {}
    if arguments.jobs > 1:  # they share the GPU, so their times are dropped
        with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(ratios, calls))
    for number, flags in enumerate(calls, 1):
        print(f"[{number}/{len(calls)}] {flags}", flush=True)
        results[flags] = ratios(flags)
        (arguments.out / "sweep.json").write_text(json.dumps(results, indent=1) + "\n")
    text = f"{torch.cuda.get_device_name()}, seed {arguments.seed}\n{tables(results, arguments.worst)}"
    (arguments.out / "sweep.md").write_text(text, encoding="utf-8")
    print(f"\n{text}\nWritten to {arguments.out}")


if __name__ == "__main__":
    main()
