"""Graph attention for training on a GPU, as a block-sparse mask for FlexAttention.

Shapes: T rows, S slices, B blocks of rows.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from anabranch.core.graph import SegmentSlice
from anabranch.kernels import check
from anabranch.kernels.cuda.compiled_layers import compile_function
from anabranch.kernels.interface import Heads, Keys, Variant
from anabranch.kernels.plain import beside_sinks

BLOCK = 128

_Ints = npt.NDArray[np.int64]


@cache
def available(heads: Heads) -> bool:
    def trial() -> check.Pairs:
        # A second size makes PyTorch compile the kernel for any size, which is the one that must be checked.
        return [pair for copies in (1, 3) for pair in check.training_trial(FlexAttention, heads, copies)]

    return check.passes("FlexAttention", trial, heads.dtype)


class FlexAttention:
    """Keys must be rows of the batch, as `packing.pack` lays them out."""

    def __init__(self, slices: Sequence[SegmentSlice], keys: Keys, device: torch.device) -> None:
        self._mask = cache(partial(block_mask, slices, keys, device))

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        rows = len(query)
        padded = [F.pad(each, (0, 0, 0, 0, 0, -rows % BLOCK)).transpose(0, 1)[None] for each in (query, key, value)]
        options = {"block_mask": self._mask(variant.window), "scale": variant.scale, "enable_gqa": True}
        if variant.softcap:
            options["score_mod"] = _capping(variant.softcap)
        if variant.sinks is None:
            output = _compiled()(*padded, **options)
        else:
            output, extras = _compiled()(*padded, **options, return_aux=AuxRequest(lse=True))
            output = (output * beside_sinks(extras.lse, variant.sinks[:, None])).to(query.dtype)
        return output[0].transpose(0, 1)[:rows]


@cache
def _capping(softcap: float) -> Callable[..., Tensor]:
    def score_mod(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return softcap * torch.tanh(score / softcap)

    return score_mod


@cache
def _compiled() -> Callable[..., Any]:
    return compile_function(flex_attention, fullgraph=True)  # Uncompiled, it would silently make the dense scores.


def block_mask(slices: Sequence[SegmentSlice], keys: Keys, device: torch.device, window: int | None = None) -> Any:
    """The mask is built in memory that grows with S² and B², and never with T²."""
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
    is_used, is_full = pairs > 0, np.tril(pairs == BLOCK * BLOCK, -1)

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

    def sees_in_window(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return sees(batch, head, query, key) & (key_position[key] > before_window[query])

    if window:
        positions = np.array([position for each in slices for position in each.positions] + [0] * lengths[-1])
        key_position, before_window = on_device(positions), on_device(positions - window)
        first, last = positions.reshape(blocks, BLOCK).min(1), positions.reshape(blocks, BLOCK).max(1)
        is_used &= _reaches(visible_keys, slice_of, positions, window)
        is_full &= last[:, None] - first < window
    masked, full = counts_and_indices(is_used & ~is_full), counts_and_indices(is_full)
    mask_mod = sees_in_window if window else sees
    return BlockMask.from_kv_blocks(masked[0], masked[1], full[0], full[1], BLOCK_SIZE=BLOCK, mask_mod=mask_mod)


def _reaches(visible_keys: Sequence[_Ints], slice_of: _Ints, positions: _Ints, window: int) -> npt.NDArray[np.bool_]:
    """[B, B], whether a slice's first row in a block has any of its keys in another block within its window."""
    blocks = len(positions) // BLOCK
    reaches = np.zeros((blocks, blocks), dtype=bool)
    for number, visible in enumerate(visible_keys):
        rows = np.flatnonzero(slice_of == number)
        own_blocks, first_rows = np.unique(rows // BLOCK, return_index=True)
        latest = np.full(blocks, -window)
        np.maximum.at(latest, visible // BLOCK, positions[visible])
        reaches[own_blocks] |= positions[rows[first_rows], None] - latest < window
    return reaches
