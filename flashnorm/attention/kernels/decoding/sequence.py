"""Where one head of a sequence lies in the cache. No value of a length, an entry or a page leads outside it."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from flashnorm.attention.kernels.decoding.config import BLOCK_KEYS, STRIP, Cache
from flashnorm.device import ptx
from flashnorm.device.control import Invariant
from flashnorm.device.dependent_launch import peek
from flashnorm.device.jagged import clamp
from flashnorm.device.vectors import address_of


class Place(NamedTuple):
    """In the cache's first two dimensions."""

    outer: Int32
    row: Int32
    exists: Boolean


class Block(NamedTuple):
    """Of keys. They count as the cache's places do."""

    start: Int32
    end: Int32  # of all old keys, or of the new ones
    is_new: Boolean


class CachedSequence(Invariant):
    """Its blocks are one of all new keys, if there are any, and then those of the old keys that some query may see."""

    def __init__(self, cache: Cache, batch: Int32, head: Int32, queries: Int32, new: Int32 | None, left: Int32) -> None:
        self.cache, self.batch, self.head = cache, batch, head
        entries, self.capacity = Int32(cache.keys.shape[0]), Int32(cache.keys.shape[1])

        def own(vector: cute.Tensor | None, default: Int32) -> Int32:
            return default if vector is None else peek(address_of(vector, batch))

        length, self.entry, padding = (
            own(cache.lengths, cache.length),
            own(cache.entries, batch),
            own(cache.leftpad, Int32(0)),
        )
        if cache.page_table is not None:
            self.capacity, self.entry = self.capacity * cache.page_table.shape[1], Int32(0)
        self.is_valid = (length >= 0) & (length <= self.capacity) & (self.entry >= 0) & (self.entry < entries)
        self.length = ptx.select(self.is_valid, length, 0, Int32)
        self.total = self.length if new is None else self.length + new
        self.first_query = self.total - queries  # the key at which it stands
        self.first = clamp(Int32(cutlass.max(padding, self.first_query - left)), 0, self.length)
        if cache.page_table is not None:
            self.first = ptx.select(self.first < self.length, self.first & -STRIP, self.first, Int32)
        self.new_blocks = int(new is not None)
        self.blocks = self.new_blocks + ptx.divide(self.length - self.first + (BLOCK_KEYS - 1), BLOCK_KEYS)[0]

    def block(self, number: Int32) -> Block:
        is_new = number < self.new_blocks
        start = ptx.select(is_new, self.length, self.first + BLOCK_KEYS * (number - self.new_blocks), Int32)
        return Block(start, ptx.select(is_new, self.total, self.length, Int32), is_new)

    def place(self, key: Int32, wanted: Boolean) -> Place:
        cache, exists = self.cache, wanted & self.is_valid & (key < self.capacity)
        if cache.page_table is None:
            return Place(self.entry, key, exists)
        index, row = ptx.divide(key, Int32(cache.keys.shape[1]))
        page = peek(address_of(cache.page_table, self.batch, index), exists)
        return Place(page, row, exists & (page >= 0) & (page < cache.keys.shape[0]))

    def address(self, tensor: cute.Tensor, place: Place) -> Int64:
        return address_of(tensor, place.outer, place.row, self.head, 0)
