"""The KV pool's tensors, and attention over them: the metadata of the paged kernels, and a kernel for any device."""

import math
import mmap
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from anabranch.core.graph import Segment, SegmentSlice
from anabranch.errors import AnabranchError
from anabranch.kernels.attention import TiledAttention
from anabranch.kernels.interface import Attend, Heads, Keys, MakeAttention, Variant

SPARE_SLOTS = 64


class KVPool(dict[int, tuple[Tensor, Tensor]]):
    """Each layer's keys and values, [slots, G, D], which are allocated on first use."""

    def __init__(self, slots: int, heads: Mapping[int, Heads]) -> None:
        self.slots = slots
        self.heads = heads
        self.device = next(iter(heads.values())).device
        self._metadata: AttentionMetadata | None = None
        self._continuation: tuple[tuple[Segment, ...], tuple[int, ...]] | None = None
        self._spare = 0

    def metadata(self, slices: Sequence[SegmentSlice], keys: Keys) -> "AttentionMetadata":
        """It is valid until the next call, which updates it in place if each row has only moved on by one token."""
        segments, starts, stops = zip(*slices, strict=True)
        is_decoding = sum(stops) - sum(starts) == len(slices)
        if self._metadata and is_decoding and self._spare and (segments, starts) == self._continuation:
            self._metadata.advance([keys[segment][start] for segment, start, _ in slices])
            self._spare -= 1
        else:
            self._spare = SPARE_SLOTS if is_decoding else 0
            self._metadata = AttentionMetadata.of(slices, keys, self._spare)
        self._continuation = segments, stops
        return self._metadata

    def __missing__(self, layer: int) -> tuple[Tensor, Tensor]:
        _, groups, width, dtype, device, _ = self.heads[layer]
        shape = 2, self.slots, groups, width
        if device.type == "cpu":
            try:  # Memory that is mapped outside the heap costs nothing until a slot is used.
                memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
            except OSError:
                raise AnabranchError("Out of memory while making the KV pool. Lower pool_tokens.") from None
            # A head's slots lie together. At the stride of a whole slot, they would evict each other from the caches.
            keys, values = torch.frombuffer(memory, dtype=dtype).view(2, groups, self.slots, width).transpose(1, 2)
        else:
            keys, values = torch.empty(shape, dtype=dtype, device=device)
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
    def of(cls, slices: Sequence[SegmentSlice], keys: Keys, spare: int = 0) -> Self:
        """Each segment's list of slots gets room for `spare` more."""
        seen: dict[Segment, int] = {}
        slots, room = array("q"), array("q", [0] * spare)
        for segment, _, _ in slices:
            for each in (*segment.ancestors, segment):
                if each not in seen:
                    seen[each] = len(slots)
                    slots += keys[each]
                    slots += room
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

    def advance(self, new_slots: list[int]) -> None:
        """Move each row on to the next token of its segment."""
        written, bounds, runs, slots = (np.frombuffer(each, np.int64) for each in self)
        own_runs = 3 * (bounds[1:] - 1)
        slots[runs[own_runs] + runs[own_runs + 1]] = written[:] = np.array(new_slots)
        runs[own_runs + 1] += 1

    def padded(self, rows: int, slot: int) -> "AttentionMetadata":
        """With more rows, which write and see only one slot."""
        runs = self.bounds[-1]
        more = [slot] * rows, range(runs + 1, runs + 1 + rows), [len(self.slots), 1, 0] * rows, [slot]
        return AttentionMetadata(*(own + array("q", extra) for own, extra in zip(self, more, strict=True)))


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
