"""Calls of `flashnorm_attn_with_kvcache`, with seeded random inputs."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from flashnorm.verify.problems import Problem, Tensors, under_autocast

_CACHES = ("k_cache", "v_cache")


@dataclasses.dataclass(frozen=True)
class CachedProblem(Problem):
    """`queries` and `keys` count the new tokens, and `lengths` the cached ones. Other rows of the cache hold NaN."""

    lengths: tuple[int, ...] = ()
    page_size: int | None = None
    leftpad: tuple[int, ...] | None = None
    shuffled: bool = False  # the cache's entries

    def _places(self, device: str) -> tuple[tuple[int, int], Tensors]:
        """The cache's first two sizes, and the arguments that say where the sequences lie."""
        batch, room, draw = len(self.lengths), max(self.lengths) + int(self.keys) + 3, torch.Generator().manual_seed(0)  # type: ignore[arg-type]
        places = {"cache_seqlens": torch.tensor(self.lengths)}
        sizes = batch + self.shuffled, room
        if self.page_size is not None:
            pages = -(-room // self.page_size)
            sizes = batch * pages + 2, self.page_size
            places["page_table"] = torch.randperm(sizes[0], generator=draw)[2:].view(batch, pages)
        if self.shuffled:
            places["cache_batch_idx"] = torch.randperm(sizes[0], generator=draw)[1:]
        if self.leftpad is not None:
            places["cache_leftpad"] = torch.tensor(self.leftpad)
        return sizes, {name: x.to(device, torch.int32) for name, x in places.items()}

    def tensors(self, device: str, seed: int = 0) -> Tensors:
        (outer, rows), places = self._places(device)
        batch, room = len(self.lengths), rows * (places["page_table"].shape[1] if self.page_size else 1)
        tensors = Problem.tensors(dataclasses.replace(self, batch=batch), device, seed) | places
        plain = {name: rope._replace(batched=False) for name, rope in self.ropes.items() if not rope.picked}
        tables = Problem.tensors(dataclasses.replace(self, batch=1, queries=room, keys=room, ropes=plain), device, seed)
        tensors |= {name: x for name, x in tables.items() if name.endswith(("cos", "sin"))}
        old = Problem.tensors(dataclasses.replace(self, batch=batch, queries=0, keys=room, ropes={}), device, seed + 1)
        own, starts = torch.arange(room, device=device), places.get("cache_leftpad", 0 * places["cache_seqlens"])
        is_held = (own >= starts[:, None]) & (own < places["cache_seqlens"][:, None])
        holders = places.get("page_table", places.get("cache_batch_idx", torch.arange(batch, device=device))).flatten()
        for name in _CACHES:
            held = old[name[0]].to(self.dtype).masked_fill(~is_held[..., None, None], torch.nan)
            tensors[name] = held.new_full((outer, rows, *held.shape[2:]), torch.nan)
            tensors[name][holders] = held.view(-1, rows, *held.shape[2:])
        return {name: x for name, x in tensors.items() if not name.endswith("upstream")}

    def call(self, library: Any, tensors: Tensors, packing: tuple[Any, ...] | None = None) -> Any:
        given = [tensors[name] for name in ("q", *_CACHES, *(("k", "v") if self.keys else ()))]
        places = {name: x for name, x in tensors.items() if name.startswith(("cache_", "page_"))}
        with under_autocast(tensors["q"], self.dtype, self.autocast):
            return library.flashnorm_attn_with_kvcache(*given, **places, **self.keywords(tensors))

    def run(self, library: Any, tensors: Tensors, packing: tuple[Any, ...] | None = None) -> Tensors:
        """The output, and what has changed in the caches."""
        caches = {name: tensors[name].clone() for name in _CACHES}
        found = self.call(library, tensors | caches)
        results = dict(zip(("out", "lse"), found, strict=True)) if isinstance(found, tuple) else {"out": found}

        def changes(name: str) -> Tensor:
            before, after = tensors[name], caches[name]
            return torch.where((before == after) | (before.isnan() & after.isnan()), 0, after)

        return results | {name: changes(name) for name in _CACHES}
