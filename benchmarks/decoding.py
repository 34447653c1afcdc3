"""Times attention for one query and `generate`, beside their peers and the memory's limit:
python -m benchmarks.decoding"""

import argparse
import copy
import functools
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers as hf
from torch import Tensor

import flashnorm
from benchmarks import report
from benchmarks.models import qwen3_config
from benchmarks.workload import require_gpu
from flashnorm.integrations import generations
from flashnorm.spec import AttentionOptions
from flashnorm.verify import timing
from flashnorm.verify.contenders import CORES

Row = dict[str, float]

KEYS, NEW_TOKENS, PAGE_SIZE = 1024, 256, 16
_CACHED_BYTES = 2**28  # at least, in caches that take turns, so that none stays in L2
# Sequences, keys, heads, key heads and head size
SHAPES = [(1, 1024, 16, 8, 128), (32, 1024, 16, 8, 128), (1, 1024, 32, 8, 64), (32, 1024, 32, 8, 64)]
SHAPES += [(1, 32768, 32, 8, 128), (7, 4992, 28, 4, 128), (256, 512, 12, 12, 64)]


def _sizes(width: int, hidden: int, layers: int, head_dim: int) -> dict[str, int]:
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers, "head_dim": head_dim}
    return sizes | {"num_attention_heads": 32, "num_key_value_heads": 8}


MODELS = {
    "Qwen3-0.6B": qwen3_config(),
    "Llama-3.2-1B": hf.LlamaConfig(**_sizes(2048, 8192, 16, 64), vocab_size=128256, tie_word_embeddings=True),
    "Qwen3-8B": hf.Qwen3Config(**_sizes(4096, 12288, 36, 128)),
}


@functools.cache
def read_bytes_per_microsecond() -> float:
    source = torch.randn(2**29, device="cuda")
    return source.nbytes / timing.gpu_microseconds(source.sum)


def attention_calls(q: Tensor, keys: int, key_heads: int) -> dict[str, Callable[[Tensor, Tensor], object]]:
    """Each takes the two caches. Only ours with a cache normalise, rotate and append."""
    (batch, _, _, head_dim), pages = q.shape, len(q) * keys // PAGE_SIZE
    k, v = torch.randn(2, batch, 1, key_heads, head_dim).to(q)
    norm, rope = flashnorm.Norm("rms", q.new_ones(head_dim)), flashnorm.Rope(*torch.rand(2, keys, head_dim // 2).to(q))
    given = {"q_norm": norm, "k_norm": norm, "q_rope": rope, "k_rope": rope, "k": k, "v": v}
    given["cache_seqlens"] = q.new_full((batch,), keys - 1, dtype=torch.int32)
    cached = functools.partial(flashnorm.flashnorm_attn_with_kvcache, q, **given)
    table, paged = torch.randperm(pages).view(batch, -1).to(q.device, torch.int32), (pages, PAGE_SIZE, *k.shape[2:])
    bare = {"options": AttentionOptions(), "packing": None}
    return {
        "With a cache": cached,
        "Paged": lambda *caches: cached(*[x.view(paged) for x in caches], page_table=table),
        "flashnorm_attn_func": functools.partial(flashnorm.flashnorm_attn_func, q),
        **{name: functools.partial(CORES[name], q, **bare) for name in ("cuDNN", "flash-attn")},
    }


def _captured(call: Callable[[Tensor, Tensor], object], caches: Tensor) -> timing.Step:
    call(*caches[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for keys, values in caches:
            call(keys, values)
    return graph.replay


@torch.no_grad()
def measure_attention(batch: int, keys: int, heads: int, key_heads: int, head_dim: int) -> Row:
    q = torch.randn(batch, 1, heads, head_dim, device="cuda", dtype=torch.bfloat16)
    count = max(_CACHED_BYTES // (4 * batch * keys * key_heads * head_dim), 8)
    caches = q.new_empty(count, 2, batch, keys, key_heads, head_dim).normal_()
    calls = attention_calls(q, keys, key_heads)
    with flashnorm.backend("fused"):
        times = timing.side_by_side({name: _captured(call, caches) for name, call in calls.items()})
    times["Limit"] = caches.nbytes / read_bytes_per_microsecond()
    return {name: total / count for name, total in times.items()}


class _Clock(hf.LogitsProcessor):
    """It starts once the prompt's logits are there."""

    start = 0.0

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if not self.start:
            scores[0, 0].item()
            self.start = time.perf_counter()
        return scores


def milliseconds_a_token(model: Any, ids: Tensor, tokens: int = NEW_TOKENS, **options: Any) -> float:
    """By the wall clock. Allocating the cache and capturing the step count."""
    clock = _Clock()
    options |= {"max_new_tokens": tokens + 1, "do_sample": False, "pad_token_id": 0}
    model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[clock], **options).cpu()
    return 1e3 * (time.perf_counter() - clock.start) / tokens


def _step_milliseconds(patched: Any, ids: Tensor) -> float:
    """Of the captured step alone, by CUDA events."""
    events, untimed = [], torch.cuda.CUDAGraph.replay

    def timed(graph: torch.cuda.CUDAGraph) -> None:
        events.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        events[-1][0].record()
        untimed(graph)
        events[-1][1].record()

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", timed):
        milliseconds_a_token(patched, ids)
    return statistics.median(start.elapsed_time(end) for start, end in events)


def measure_generation(config: Any, batch: int, compiles: bool, rounds: int = 3) -> Row:
    """On the default backend. The prompt is so long that a step has `KEYS` keys on average."""
    with torch.device("cuda"):
        stock = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids = torch.randint(1000, 30000, (batch, KEYS - NEW_TOKENS // 2))
    stock.generation_config.eos_token_id = None
    patched = flashnorm.patch(copy.deepcopy(stock))
    runs = {
        "Stock": functools.partial(milliseconds_a_token, stock, ids, NEW_TOKENS // 8),
        "Static cache, compiled": functools.partial(milliseconds_a_token, stock, ids, cache_implementation="static"),
        "flashnorm": functools.partial(milliseconds_a_token, patched, ids),
        "Its step alone": functools.partial(_step_milliseconds, patched, ids),
    }
    runs = {name: run for name, run in runs.items() if compiles or "compiled" not in name}
    turns = [{name: run() for name, run in runs.items()} for _ in range(1 + rounds)][1:]
    if (outcome := generations.of_models[patched].last) != (True, None):
        raise RuntimeError(f"the steps were not captured: {outcome}")
    layers = sum(x.nbytes for module in (stock.model.layers, stock.lm_head) for x in module.parameters())
    cache = 2 * 2 * batch * KEYS * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    limit = (layers + cache) / read_bytes_per_microsecond() / 1e3
    return {name: statistics.median(turn[name] for turn in turns) for name in runs} | {"Limit": limit}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("--only", action="append", choices=["attention", *MODELS], help="may be repeated")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="leave out the compiled peer")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="default: %(default)s")
    arguments = parser.parse_args()
    require_gpu()
    torch.manual_seed(0)
    arguments.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, dict[str, Row]] = {}

    def keep(title: str, case: str, row: Row) -> None:
        results.setdefault(title, {})[case] = row
        print(case, row, flush=True)
        (arguments.out / "decoding.json").write_text(json.dumps(results, indent=1) + "\n")

    for name in arguments.only or ["attention", *MODELS]:
        for shape in SHAPES if name == "attention" else ():
            keep("Attention for one query, µs", str(shape), measure_attention(*shape))
        for batch in (1, 32) if name in MODELS else ():
            keep("generate, ms a token", f"{name}, {batch}", measure_generation(MODELS[name], batch, arguments.compile))
    text = f"{torch.cuda.get_device_name()}; torch {torch.__version__}; transformers {hf.__version__}\n"
    for title, rows in results.items():
        cells = [[name, *(f"{x:.3g}" for x in row.values())] for name, row in rows.items()]
        text += f"\n## {title}\n\n{report.table(['Case', *next(iter(rows.values()))], cells)}"
    (arguments.out / "decoding.md").write_text(text, encoding="utf-8")
    print(f"{text}\nWritten to {arguments.out}")


if __name__ == "__main__":
    main()
