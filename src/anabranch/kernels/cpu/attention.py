"""Graph attention for training on a CPU, which `attention.c` computes."""

import math
from array import array
from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from anabranch.core.graph import SegmentSlice
from anabranch.kernels import check
from anabranch.kernels.cpu import native, ops
from anabranch.kernels.interface import Heads, Keys, Variant
from anabranch.kernels.kv_pool import as_tensor
from anabranch.kernels.plain import beside_sinks

_MAX_SPLITS = 8

_Span = tuple[range, int, int]
"""A slice's rows, with the `start` and `ahead` of its tiles in `attention.c`."""


def fits(heads: Heads) -> bool:
    """Whether the C kernels are there, and can take these heads."""
    takes = heads.device.type == "cpu" and heads.dtype in native.PRECISIONS
    return takes and heads.width % native.HEAD_WIDTH_STEP == 0 and ops.available()


@cache
def available(heads: Heads) -> bool:
    name = "the compiled attention"
    return fits(heads) and check.passes(name, lambda: check.training_trial(CpuAttention, heads), heads.dtype)


class CpuAttention:
    """Keys must be rows of the batch, as `packing.pack` lays them out. The arithmetic is in fp32."""

    def __init__(self, slices: Sequence[SegmentSlice], keys: Keys, device: torch.device) -> None:
        self._slices = slices
        self._slots = array("q")
        self._rows = 0
        spans: list[_Span] = []
        for segment, start, stop in slices:
            first_slot = len(self._slots)
            for ancestor in segment.ancestors:
                self._slots += keys[ancestor]
            self._slots += keys[segment][:stop]
            rows = range(self._rows, self._rows + stop - start)
            visible_to_last_row = len(self._slots) - first_slot
            spans.append((rows, first_slot, visible_to_last_row - (rows.stop - 1)))
            self._rows = rows.stop
        self._tiles = cache(partial(_tiles, spans))

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        rows, heads, width = query.shape
        groups = key.shape[1]
        assert rows == self._rows and key.shape == value.shape == (rows, groups, width)
        tiles = self._tiles(heads // groups)
        positions = self._positions if variant.window else None
        fields = native.struct(*native.variant_fields(variant._replace(sinks=None)))
        layout = tiles, self._slots, positions, len(tiles) // 4, groups, heads // groups, width, fields
        return _CpuAttentionFunction.apply(query, key, value, variant.sinks, layout).to(query.dtype)

    @cached_property
    def _positions(self) -> Tensor:
        """The position of each entry of `_slots`."""
        of_rows = array("q", (position for each in self._slices for position in each.positions))
        return as_tensor(of_rows)[as_tensor(self._slots)]


def _tiles(spans: Sequence[_Span], group_size: int) -> "array[int]":
    """An array of `attention.c`'s `Tile`, which is four numbers."""
    tiles, block = array("q"), native.call("query_block")
    for rows, first_slot, ahead in spans:
        end = rows.stop * group_size
        for first in range(rows.start * group_size, end, block):
            tiles.extend((first, min(first + block, end), first_slot, ahead))
    return tiles


class _CpuAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, layout: Any) -> Tensor:
        query, key, value = (each.float().contiguous() for each in (query, key, value))
        output = native.empty(*query.shape)
        logsumexp = native.empty(*query.shape[:2])
        native.call("attend_forward", query, key, value, output, logsumexp, *layout)
        if sinks is not None:
            output *= beside_sinks(logsumexp, sinks)
            logsumexp = torch.logaddexp(logsumexp, sinks.float())
        ctx.save_for_backward(query, key, value, output, logsumexp, sinks)
        ctx.layout = layout
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        *saved, sinks = ctx.saved_tensors
        query, key, _, output, logsumexp = saved
        threads = torch.get_num_threads()
        # Each key-value head's work is split until all threads can have an equal amount.
        splits = min(threads // math.gcd(threads, key.shape[1]), _MAX_SPLITS)
        grad_query = native.empty(*query.shape)
        grad_key_value = native.empty(2, splits, *key.shape).zero_()
        tensors = *saved, grad_output.contiguous(), grad_query, *grad_key_value
        native.call("attend_backward", *tensors, len(key), splits, *ctx.layout)
        grad_sinks = None if sinks is None else -((sinks - logsumexp).exp() * (grad_output * output).sum(2)).sum(0)
        return grad_query, *grad_key_value.sum(1), grad_sinks, None
