"""Graph attention for training on a GPU, as a block-sparse mask for FlexAttention.

Shapes: T rows, S slices, B blocks of rows.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from anabranch.core.graph import SegmentSlice
from anabranch.kernels import check
from anabranch.kernels.interface import Heads, Keys

BLOCK = 128


@cache
def available(heads: Heads) -> bool:
    def trial() -> check.Pairs:
        # A second size makes PyTorch compile the kernel for any size, which is the one that must be checked.
        return [pair for copies in (1, 3) for pair in check.training_trial(FlexAttention, heads, copies)]

    return check.passes("FlexAttention", trial, heads.dtype)


class FlexAttention:
    """Keys must be rows of the batch, as `packing.pack` lays them out."""

    def __init__(self, slices: Sequence[SegmentSlice], keys: Keys, device: torch.device) -> None:
        self.mask = block_mask(slices, keys, device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        rows = len(query)
        padded = [F.pad(each, (0, 0, 0, 0, 0, -rows % BLOCK)).transpose(0, 1)[None] for each in (query, key, value)]
        output = _compiled()(*padded, block_mask=self.mask, scale=scale, enable_gqa=True)
        return output[0].transpose(0, 1)[:rows]


@cache
def _compiled() -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, fullgraph=True)  # Uncompiled, it would silently make the dense scores.


def block_mask(slices: Sequence[SegmentSlice], keys: Keys, device: torch.device) -> Any:
    """The mask is built in memory that grows with S² and B², and never with T²."""
    from torch.nn.attention.flex_attention import BlockMask

    lengths = [stop - start for _, start, stop in slices]
    rows = sum(lengths)
    visible_keys = []
    for segment, _, stop in slices:
        inherited = [keys[ancestor] for ancestor in segment.ancestors]
        visible_keys.append(np.concatenate([*inherited, keys[segment][:stop]]))
    lengths.append(-rows % BLOCK)  # Padding is one more slice, which sees only itself.
    visible_keys.append(np.arange(rows, rows + lengths[-1]))
    count = len(lengths)
    slice_of = np.repeat(np.arange(count), lengths)  # [T]
    blocks = len(slice_of) // BLOCK

    # A slice only ever sees the start of another, so one row number says where what it sees ends.
    ends = np.zeros((count, count), dtype=np.int32)
    for slice_ends, visible in zip(ends, visible_keys, strict=True):
        np.maximum.at(slice_ends, slice_of[visible], (visible + 1).astype(np.int32))

    # Counting the visible pairs in each pair of blocks tells which are empty, full or partly masked.
    row_counts = np.stack([np.bincount(block, minlength=count) for block in slice_of.reshape(blocks, BLOCK)])  # [B, S]
    key_counts = np.stack([np.bincount(visible // BLOCK, minlength=blocks) for visible in visible_keys])  # [S, B]
    pairs = np.tril(row_counts.astype(np.float32) @ key_counts.astype(np.float32))
    is_full = np.tril(pairs == BLOCK * BLOCK, -1)

    def on_device(values: npt.NDArray[Any]) -> Tensor:
        return torch.from_numpy(values.astype(np.int32)).to(device)

    def counts_and_indices(chosen: npt.NDArray[np.bool_]) -> list[Tensor]:
        chosen_first = np.argsort(~chosen, axis=1, kind="stable")
        return [on_device(chosen.sum(1))[None, None], on_device(chosen_first)[None, None]]

    flat_ends = on_device(ends.ravel())
    query_offset = on_device(slice_of * count)
    key_offset = on_device(slice_of)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key < flat_ends[query_offset[query] + key_offset[key]])

    partial = counts_and_indices((pairs > 0) & ~is_full)
    full = counts_and_indices(is_full)
    return BlockMask.from_kv_blocks(partial[0], partial[1], full[0], full[1], BLOCK_SIZE=BLOCK, mask_mod=sees)
