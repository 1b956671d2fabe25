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
from anabranch.kernels.cpu import ops
from anabranch.kernels.interface import Heads, Keys

_QUERY_BLOCK = 3 * ops.LANES
_MAX_SPLITS = 8


@cache
def available(heads: Heads) -> bool:
    if heads.dtype != torch.float32 or heads.width % ops.LANES or not ops.available():
        return False
    return check.passes("the compiled attention", lambda: check.training_trial(CpuAttention, heads), heads.dtype)


class CpuAttention:
    """Keys must be rows of the batch, as `packing.pack` lays them out."""

    def __init__(self, slices: Sequence[SegmentSlice], keys: Keys, device: torch.device) -> None:
        self._slots = array("q")
        self._rows = 0
        self._slices: list[tuple[range, int, int]] = []
        """Each slice's rows, with the `start` and `ahead` of its tiles in `train.c`."""
        self._tiles_by_group_size: dict[int, array[int]] = {}
        for segment, start, stop in slices:
            first_slot = len(self._slots)
            for ancestor in segment.ancestors:
                self._slots += keys[ancestor]
            self._slots += keys[segment][:stop]
            rows = range(self._rows, self._rows + stop - start)
            visible_to_last_row = len(self._slots) - first_slot
            self._slices.append((rows, first_slot, visible_to_last_row - (rows.stop - 1)))
            self._rows = rows.stop

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        rows, heads, width = query.shape
        groups = key.shape[1]
        assert rows == self._rows and key.shape == value.shape == (rows, groups, width) and query.dtype == torch.float32
        tiles = self._tiles(heads // groups)
        addresses = tiles.buffer_info()[0], self._slots.buffer_info()[0]
        layout = *addresses, len(tiles) // 4, groups, heads // groups, width, scale or width**-0.5
        return _CpuAttentionFunction.apply(query.contiguous(), key.contiguous(), value.contiguous(), layout, self)

    def _tiles(self, group_size: int) -> "array[int]":
        """An array of `train.c`'s `Tile`, which is four numbers."""
        if group_size not in self._tiles_by_group_size:
            tiles = self._tiles_by_group_size[group_size] = array("q")
            for rows, first_slot, ahead in self._slices:
                end = rows.stop * group_size
                for first in range(rows.start * group_size, end, _QUERY_BLOCK):
                    tiles.extend((first, min(first + _QUERY_BLOCK, end), first_slot, ahead))
        return self._tiles_by_group_size[group_size]


class _CpuAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, layout: Any, attention: CpuAttention) -> Tensor:
        output = ops.empty(*query.shape)
        logsumexp = query.new_empty(query.shape[:2])
        ctx.save_for_backward(query, key, value, output, logsumexp)
        ctx.layout = layout
        ctx.attention = attention  # This keeps alive the arrays that `layout` points to.
        pointers = [tensor.data_ptr() for tensor in (query, key, value, output, logsumexp)]
        ops.library().attend_forward(*pointers, *layout, torch.get_num_threads())
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        query, key = saved[:2]
        threads = torch.get_num_threads()
        # Each key-value head's work is split until all threads can have an equal amount.
        splits = min(threads // math.gcd(threads, key.shape[1]), _MAX_SPLITS)
        grad_query = ops.empty(*query.shape)
        grad_key_value = ops.empty(2, splits, *key.shape).zero_()
        tensors = *saved, grad_output.contiguous(), grad_query, *grad_key_value
        ops.library().attend_backward(*[each.data_ptr() for each in tensors], len(key), splits, *ctx.layout, threads)
        return grad_query, *grad_key_value.sum(1), None, None
