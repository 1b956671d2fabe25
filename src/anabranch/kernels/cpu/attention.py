"""Graph attention for training on a CPU, which `train.c` computes."""

import math
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from anabranch.core.graph import SegmentSlice
from anabranch.kernels import check
from anabranch.kernels.attention import Heads
from anabranch.kernels.cpu import ops
from anabranch.kernels.tiles import Keys

_CROWD = 3 * ops.LANES
_MOST_PARTS = 8


@cache
def available(heads: Heads) -> bool:
    if heads.dtype != torch.float32 or heads.width % ops.LANES or not ops.available():
        return False
    return check.passes("the compiled attention", lambda: check.training_trial(CpuAttention, heads), heads.dtype)


class CpuAttention:
    """Keys must be rows of the batch, as `packing.pack` lays them out."""

    def __init__(self, slices: Sequence[SegmentSlice], keys: Keys, device: torch.device) -> None:
        self._slots, self._tiles = array("q"), dict[int, "array[int]"]()
        self._slices: list[tuple[int, int, int, int]] = []
        self._rows = 0
        for segment, start, stop in slices:
            first, listed = self._rows, len(self._slots)
            for ancestor in segment.ancestors:
                self._slots += keys[ancestor]
            self._slots += keys[segment][:stop]
            self._rows += stop - start
            self._slices.append((first, self._rows, listed, len(self._slots) - listed - self._rows + 1))

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        (rows, heads, width), groups = query.shape, key.shape[1]
        assert rows == self._rows and key.shape == value.shape == (rows, groups, width) and query.dtype == torch.float32
        share = heads // groups
        if share not in self._tiles:
            self._tiles[share] = tiles = array("q")
            for first, end, start, ahead in self._slices:
                for pair in range(first * share, end * share, _CROWD):
                    tiles.extend((pair, min(pair + _CROWD, end * share), start, ahead))
        shape = groups, share, width, scale or width**-0.5
        return _Function.apply(
            *(each.contiguous() for each in (query, key, value)), self._tiles[share], self._slots, shape
        )


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: "array[int]", slots: "array[int]", shape: Any
    ) -> Tensor:
        output, sums = ops.empty(*query.shape), query.new_empty(query.shape[:2])
        ctx.save_for_backward(query, key, value, output, sums)
        ctx.lists, ctx.plan = (tiles, slots), (tiles.buffer_info()[0], slots.buffer_info()[0], len(tiles) // 4, *shape)
        pointers = [each.data_ptr() for each in (query, key, value, output, sums)]
        ops.library().attend_forward(*pointers, *ctx.plan, torch.get_num_threads())
        return output

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, threads = ctx.saved_tensors, torch.get_num_threads()
        query, key = saved[:2]
        parts = min(threads // math.gcd(threads, key.shape[1]), _MOST_PARTS)
        to_query, to_both = ops.empty(*query.shape), ops.empty(2, parts, *key.shape).zero_()
        tensors = *saved, upstream[0].contiguous(), to_query, *to_both
        ops.library().attend_backward(*[each.data_ptr() for each in tensors], len(key), parts, *ctx.plan, threads)
        return to_query, *to_both.sum(1), None, None, None
