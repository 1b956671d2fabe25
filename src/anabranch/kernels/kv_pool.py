"""The KV pool's tensors, and attention over them: the metadata of the paged kernels, and a kernel for any device."""

import math
import mmap
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from anabranch.core.graph import Segment, SegmentSlice
from anabranch.kernels.attention import TiledAttention
from anabranch.kernels.interface import Attend, Heads, Keys, MakeAttention, Variant


class KVPool(dict[int, tuple[Tensor, Tensor]]):
    """Each layer's keys and values, [slots, G, D], which are allocated on first use."""

    def __init__(self, slots: int, heads: Mapping[int, Heads]) -> None:
        self.slots = slots
        self.heads = heads
        self.device = next(iter(heads.values())).device

    def __missing__(self, layer: int) -> tuple[Tensor, Tensor]:
        _, groups, width, dtype, device, _ = self.heads[layer]
        shape = (2, self.slots, groups, width)
        if device.type == "cpu":
            # Memory that is mapped outside the heap costs nothing until a slot is used.
            memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
            both = torch.frombuffer(memory, dtype=dtype)
        else:
            both = torch.empty(shape, dtype=dtype, device=device)
        keys, values = both.view(shape)
        return self.setdefault(layer, (keys, values))


PoolAttention = Callable[[Sequence[SegmentSlice], Keys, KVPool], Attend]
"""Makes the attention of one pass, which writes the pass's keys and values to the pool and then reads it."""


class AttentionMetadata(NamedTuple):
    """What each row of a pass sees, as flat lists. A segment's slots are listed once, however many rows see it."""

    written: "array[int]"
    """[T], the slot of each row."""
    bounds: "array[int]"
    """[T + 1], where each row's runs begin."""
    runs: "array[int]"
    """A run is a start in `slots`, a length and a first position. A row has one for each ancestor, and then its own."""
    slots: "array[int]"

    @classmethod
    def of(cls, slices: Sequence[SegmentSlice], keys: Keys) -> Self:
        seen: dict[Segment, int] = {}
        slots = array("q")
        for segment, _, _ in slices:
            for each in (*segment.ancestors, segment):
                if each not in seen:
                    seen[each] = len(slots)
                    slots += keys[each]
        inherited: dict[tuple[Segment, ...], list[int]] = {}  # Siblings have the same ancestors.
        written, bounds, runs = [], [0], []
        for segment, start, stop in slices:
            ancestors, first = segment.ancestors, seen[segment]
            if ancestors not in inherited:
                inherited[ancestors] = [n for each in ancestors for n in (seen[each], len(each.ids), each.start)]
            for offset in range(start, stop):
                written.append(slots[first + offset])
                runs += inherited[ancestors]
                runs += first, offset + 1, segment.start
                bounds.append(len(runs) // 3)
        return cls(array("q", written), array("q", bounds), array("q", runs), slots)


def as_tensor(values: "array[int]") -> Tensor:
    return torch.frombuffer(values, dtype=torch.int64)


def gathering(
    slices: Sequence[SegmentSlice], keys: Keys, pool: KVPool, attention: MakeAttention = TiledAttention
) -> Attend:
    """A `PoolAttention` for any device. It is slower than a paged kernel, since it copies the keys out of the pool."""
    over_pool = attention(slices, keys, pool.device)
    slots = array("q")
    for segment, start, stop in slices:
        slots += keys[segment][start:stop]
    written = as_tensor(slots).to(pool.device)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        all_keys, all_values = pool[layer]
        all_keys.index_copy_(0, written, key)
        all_values.index_copy_(0, written, value)
        return over_pool(layer, query, all_keys, all_values, variant)

    return attend
