"""The cache that a decoding step gets in place of transformers' DynamicCache. Only our attention can use it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashnorm.integrations.transformers.rotations import read_storages
from flashnorm.spec import KVCache

_LEAST_ROOM = 512  # for new tokens. Each growth costs a capture.


class Unserved(Exception):
    """The step cannot run on our cache, and has changed nothing that counts. The argument is the reason."""


class Held(NamedTuple):
    """What one layer's attention gets."""

    cache: KVCache
    window: int | None  # the keys that a query sees, its own included
    mask: Tensor  # that it must be given


def _window_of(layer: Any) -> int | None:
    return int(layer.sliding_window) if layer.is_sliding else None


class DecodingCache:
    """It shares its memory with the stock cache, which `hand_back` brings up to date."""

    def __init__(self, stock: Any, padding: Tensor, most_steps: int) -> None:
        """`padding` counts each sequence's first tokens that are hidden."""
        self.stock, self.padding, self.most_steps, self.tokens = stock, padding, most_steps, stock.get_seq_length()
        # transformers passes a mask of four dimensions on as it is, and so builds none.
        self.mask = torch.ones(len(padding), 1, 1, 1, dtype=torch.bool, device=padding.device)
        self.is_sliding = stock.is_sliding  # it looks here first
        self.held, self.taken = list[Held](), list[int]()
        self.steps = self.room = 0  # since the buffers were allocated, and how many they are for
        self.storages: dict[Any, tuple[str, ...]] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        is_update = name == "update"
        raise Unserved("a layer's attention keeps its code" if is_update else f"the model asks its cache for {name}")

    def grow(self) -> None:
        """Layer by layer, so that little is held twice. A layer with a window leaves its older keys behind."""
        self.hand_back()
        self.room = max(min(self.most_steps, max(_LEAST_ROOM, self.tokens // 4)), 1)
        counts = [*dict.fromkeys(layer.keys.shape[2] for layer in self.stock.layers)]
        self.lengths = torch.stack([torch.full_like(self.padding, count) for count in counts])
        leftpads = [(self.padding - (self.tokens - count)).clamp(min=0) for count in counts]
        places = dict(zip(counts, zip(self.lengths, leftpads, strict=True), strict=True))
        for layer in self.stock.layers:
            count, buffers = layer.keys.shape[2], []
            for name in ("keys", "values"):
                batch, heads, _, channels = (old := getattr(layer, name)).shape
                buffers.append(old.new_empty(batch, heads, count + self.room, channels))
                setattr(layer, name, buffers[-1][:, :, :count].copy_(old))
            (keys, values), (lengths, leftpad) = [x.transpose(1, 2) for x in buffers], places[count]
            self.held.append(Held(KVCache(keys, values, lengths, None, leftpad), _window_of(layer), self.mask))

    def hand_back(self) -> None:
        """The stock cache then holds what it would after the same steps."""
        for layer, (cache, window, _) in zip(self.stock.layers, self.held, strict=False):
            end = layer.keys.shape[2] + self.steps
            first = 0 if window is None else max(end - (window - 1), 0)
            layer.keys, layer.values = [x[:, first:end].transpose(1, 2) for x in (cache.keys, cache.values)]
            if window is not None:
                layer.cumulative_length += self.steps
        self.tokens, self.most_steps = self.tokens + self.steps, self.most_steps - self.steps
        self.held, self.steps, self.room = [], 0, 0

    def take(self, layer: int) -> Held:
        self.taken.append(layer)
        return self.held[layer]

    def end_step(self) -> None:
        """On the GPU. The host's `steps` are for the caller to count."""
        if sorted(self.taken) != [*range(len(self.held))]:
            raise Unserved("a step does not append once to each layer of the cache")
        self.lengths.add_(1)

    def storages_of(self, tables: Any) -> tuple[str, ...] | None:
        """How RoPE's tables hold their angles. That is the same in each step, and a capture cannot read it."""
        if type(tables) is not tuple or [*map(type, tables)] != [Tensor, Tensor]:
            return None
        if tables[0].shape not in self.storages:
            self.storages[tables[0].shape] = read_storages(*tables)
        return self.storages[tables[0].shape]
