"""Attention over the KV pool in place, in Triton. Importing this needs Triton.

With few rows, each row's keys are split among several programs, whose results are then combined (split-KV).
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from anabranch.core.graph import SegmentSlice
from anabranch.kernels.interface import Keys, Variant
from anabranch.kernels.kv_pool import KVPool, as_tensor
from anabranch.kernels.plain import beside_sinks

_MAX_BLOCK = 64
_BLOCK_BYTES = 2**15  # A block's keys, its values and the queries must fit a consumer card's 99 KB of shared memory.
_PROGRAMS = 256  # About this many programs keep a large GPU busy.
_MAX_SPLITS = 32
_LAUNCH = {"num_warps": 2, "num_stages": 2}  # On an H100, these read the pool at 2.5 to 3 TB/s.


@triton.jit(do_not_specialize=["splits"])  # type: ignore[untyped-decorator]
def _attend(  # type: ignore[no-untyped-def]
    query, keys, values, bounds, runs, slots, output, logsumexp, scale, splits,
    GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, WIDTH: tl.constexpr,
    SLOT_STRIDE: tl.constexpr, GROUP_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
):  # fmt: skip
    """A program takes one row, the query heads of one group, and one split of the blocks of keys that the row sees."""
    group, row, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    member, lane, key_index = tl.arange(0, HEADS), tl.arange(0, LANES), tl.arange(0, BLOCK)
    head = (row * GROUPS + group) * GROUP_SIZE + member
    query_mask = (member < GROUP_SIZE)[:, None] & (lane < WIDTH)[None, :]
    queries = tl.load(query + head[:, None] * WIDTH + lane[None, :], mask=query_mask, other=0.0)
    peak = tl.full([HEADS], float("-inf"), tl.float32)
    total = tl.zeros([HEADS], tl.float32)
    weighted = tl.zeros([HEADS, LANES], tl.float32)
    first, last = tl.load(bounds + row), tl.load(bounds + row + 1)
    after_row = tl.load(runs + 3 * last - 1) + tl.load(runs + 3 * last - 2)  # A position. The row ends its last run.
    for run in range(first, last):
        start, length = tl.load(runs + 3 * run), tl.load(runs + 3 * run + 1)
        skipped = split * BLOCK
        if WINDOW > 0:
            skipped += tl.maximum(after_row - WINDOW - tl.load(runs + 3 * run + 2), 0).to(tl.int32)
        for done in range(skipped, length.to(tl.int32), splits * BLOCK):  # Triton pipelines no `while` loop.
            seen = done + key_index < length
            slot = tl.load(slots + start + done + key_index, mask=seen, other=0)
            offsets = slot[:, None] * SLOT_STRIDE + group * GROUP_STRIDE + lane[None, :]
            key_mask = seen[:, None] & (lane < WIDTH)[None, :]
            key = tl.load(keys + offsets, mask=key_mask, other=0.0)
            value = tl.load(values + offsets, mask=key_mask, other=0.0)
            scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
            if SOFTCAP > 0:
                scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # This is tanh.
            scores = tl.where(seen[None, :], scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            decay = tl.exp(peak - new_peak)
            weights = tl.exp(scores - new_peak[:, None])
            total = total * decay + tl.sum(weights, 1)
            weighted = weighted * decay[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
            peak = new_peak
    total = tl.maximum(total, 1.0)  # This changes only a split that got no key.
    target = head * splits + split
    tl.store(output + target[:, None] * WIDTH + lane[None, :], weighted / total[:, None], mask=query_mask)
    tl.store(logsumexp + target, peak + tl.log(total), mask=member < GROUP_SIZE)


@triton.jit(do_not_specialize=["splits"])  # type: ignore[untyped-decorator]
def _combine(  # type: ignore[no-untyped-def]
    parts, logsumexp, output, splits, WIDTH: tl.constexpr, LANES: tl.constexpr, MAX_SPLITS: tl.constexpr
):  # fmt: skip
    """A program takes one head of one row, and weights each split's result by that split's share of the softmax."""
    head, split, lane = tl.program_id(0), tl.arange(0, MAX_SPLITS), tl.arange(0, LANES)
    source = head * splits + split
    shares = tl.load(logsumexp + source, mask=split < splits, other=float("-inf"))
    shares = tl.exp(shares - tl.max(shares, 0))
    mask = (split < splits)[:, None] & (lane < WIDTH)[None, :]
    results = tl.load(parts + source[:, None] * WIDTH + lane[None, :], mask=mask, other=0.0)
    combined = tl.sum(results * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(output + head * WIDTH + lane, combined, mask=lane < WIDTH)


def _tiles(group_size: int, width: int, dtype: torch.dtype) -> tuple[int, int, int]:
    """How many heads, lanes and keys a program takes at once. `tl.dot` needs powers of two, of at least 16."""
    heads, lanes = (max(16, triton.next_power_of_2(size)) for size in (group_size, width))
    return heads, lanes, max(16, min(_MAX_BLOCK, _BLOCK_BYTES // (lanes * dtype.itemsize)))


class TritonPagedAttention:
    """The attention of a pass whose `AttentionMetadata` is in these tensors, which may be refilled between passes."""

    def __init__(self, metadata: Sequence[Tensor], pool: KVPool) -> None:
        self._metadata = metadata
        self._pool = pool

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        rows, heads, width = query.shape
        groups = key.shape[1]
        written, bounds, runs, slots = self._metadata
        keys, values = self._pool[layer]
        keys.index_copy_(0, written, key)
        values.index_copy_(0, written, value)
        splits = min(_MAX_SPLITS, max(1, _PROGRAMS // (rows * groups)))
        output = query.new_empty((rows, heads, width))
        parts = output if splits == 1 else query.new_empty((rows, heads, splits, width), dtype=torch.float32)
        logsumexp = query.new_empty((rows, heads, splits), dtype=torch.float32)
        shape = groups, heads // groups, width, *keys.stride()[:2]
        padded_heads, lanes, block = _tiles(heads // groups, width, key.dtype)
        tensors = query.contiguous(), keys, values, bounds, runs, slots, parts, logsumexp
        constants = *shape, padded_heads, lanes, block, variant.window or 0, variant.softcap or 0
        _attend[groups, rows, splits](*tensors, variant.scale, splits, *constants, **_LAUNCH)
        if splits > 1:
            _combine[(rows * heads,)](parts, logsumexp, output, splits, width, lanes, _MAX_SPLITS)
        if variant.sinks is not None:
            output *= beside_sinks(logsumexp.logsumexp(2), variant.sinks)
        return output


def paged_attention(slices: Sequence[SegmentSlice], keys: Keys, pool: KVPool) -> TritonPagedAttention:
    """A `PoolAttention`."""
    metadata = [as_tensor(values).to(pool.device, copy=True) for values in pool.metadata(slices, keys)]
    return TritonPagedAttention(metadata, pool)
