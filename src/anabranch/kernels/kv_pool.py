"""The KV pool's tensors, and attention over them: what the in-place kernels are told, and their plain twin.

Shapes: T rows of a pass, G key-value heads, D head width.
"""

import math
import mmap
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from anabranch.core.graph import Segment, SegmentSlice
from anabranch.kernels.attention import Attend, Heads, TiledAttention
from anabranch.kernels.tiles import Keys


class KVPool(dict[int, tuple[Tensor, Tensor]]):
    """Each layer's keys and values, [slots, G, D], allocated when the layer first asks."""

    def __init__(self, slots: int, heads: Heads) -> None:
        self.slots, self.heads = slots, heads

    def __missing__(self, layer: int) -> tuple[Tensor, Tensor]:
        _, groups, width, dtype, device = self.heads
        shape = (2, self.slots, groups, width)
        if device.type == "cpu":  # Mapped apart from the heap, so that only the slots in use ever cost memory.
            both = torch.frombuffer(
                mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY), dtype=dtype
            )
        else:
            both = torch.empty(shape, dtype=dtype, device=device)
        keys, values = both.view(shape)
        return self.setdefault(layer, (keys, values))


PoolAttention = Callable[[Sequence[SegmentSlice], Keys, KVPool], Attend]
"""Makes the attention of one pass, which writes the pass's keys and values to the pool and then reads it."""


class AttentionMetadata(NamedTuple):
    """What each row of a pass sees, as flat lists. A segment's slots stand once, however many rows see them."""

    written: "array[int]"
    """[T], the slot of each row."""
    bounds: "array[int]"
    """[T + 1], where each row's runs begin."""
    runs: "array[int]"
    """Pairs of a start in `slots` and a length: one for each ancestor, and one for the row's own segment."""
    slots: "array[int]"

    @classmethod
    def of(cls, slices: Sequence[SegmentSlice], keys: Keys) -> Self:
        written, bounds, runs, slots = array("q"), array("q", [0]), array("q"), array("q")
        starts: dict[Segment, int] = {}
        for segment, start, stop in slices:
            seen = array("q")
            for each in (*segment.ancestors, segment):
                if each not in starts:
                    starts[each] = len(slots)
                    slots += keys[each]
                seen.extend((starts[each], len(each.ids)))
            written += keys[segment][start:stop]
            for length in range(start + 1, stop + 1):
                seen[-1] = length
                runs += seen
                bounds.append(len(runs) // 2)
        return cls(written, bounds, runs, slots)


def as_tensor(values: "array[int]") -> Tensor:
    return torch.frombuffer(values, dtype=torch.int64)


def gathering(
    slices: Sequence[SegmentSlice],
    keys: Keys,
    pool: KVPool,
    attention: Callable[[Sequence[SegmentSlice], Keys, torch.device], Attend] = TiledAttention,
) -> Attend:
    """An `PoolAttention` for any device, which copies out the keys that each tile sees."""
    over_pool, fresh = attention(slices, keys, pool.heads.device), array("q")
    for segment, start, stop in slices:
        fresh += keys[segment][start:stop]
    written = as_tensor(fresh).to(pool.heads.device)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        all_keys, all_values = pool[layer]
        return over_pool(
            layer, query, all_keys.index_copy_(0, written, key), all_values.index_copy_(0, written, value), scale
        )

    return attend
