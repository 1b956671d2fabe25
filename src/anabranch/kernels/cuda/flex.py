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
from anabranch.kernels.attention import Heads
from anabranch.kernels.tiles import Keys

BLOCK = 128


@cache
def available(heads: Heads) -> bool:
    def trial() -> check.Pairs:
        # Two graphs, so that the kernel for any size is the one that is checked.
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
    """Built from the slices, in memory that grows with S² and B², and never with T²."""
    from torch.nn.attention.flex_attention import BlockMask

    lengths = [stop - start for _, start, stop in slices]
    rows = sum(lengths)
    seen = [
        np.concatenate([*(keys[each] for each in segment.ancestors), keys[segment][:stop]])
        for segment, _, stop in slices
    ]
    lengths.append(-rows % BLOCK)  # Padding is one more stretch, which sees only itself.
    seen.append(np.arange(rows, rows + lengths[-1]))
    owner = np.repeat(np.arange(len(lengths)), lengths)  # [T]
    blocks = len(owner) // BLOCK

    # What a stretch sees of another is always its start, so one row number says where that ends.
    ends = np.zeros((len(seen), len(seen)), dtype=np.int32)
    for own, visible in zip(ends, seen, strict=True):
        np.maximum.at(own, owner[visible], (visible + 1).astype(np.int32))
    queries = np.stack([np.bincount(block, minlength=len(seen)) for block in owner.reshape(blocks, BLOCK)])  # [B, S]
    in_block = np.stack([np.bincount(visible // BLOCK, minlength=blocks) for visible in seen])  # [S, B]
    pairs = np.tril(queries.astype(np.float32) @ in_block.astype(np.float32))
    whole = np.tril(pairs == BLOCK * BLOCK, -1)

    def on_device(values: npt.NDArray[Any]) -> Tensor:
        return torch.from_numpy(values.astype(np.int32)).to(device)

    def listed(chosen: npt.NDArray[np.bool_]) -> list[Tensor]:
        return [on_device(each)[None, None] for each in (chosen.sum(1), np.argsort(~chosen, axis=1, kind="stable"))]

    table, line, column = on_device(ends.ravel()), on_device(owner * len(seen)), on_device(owner)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key < table[line[query] + column[key]])

    partial, full = listed((pairs > 0) & ~whole), listed(whole)
    return BlockMask.from_kv_blocks(partial[0], partial[1], full[0], full[1], BLOCK_SIZE=BLOCK, mask_mod=sees)
