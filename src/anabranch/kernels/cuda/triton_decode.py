"""Attention over the KV pool in place, in Triton. Importing this needs Triton.

Shapes: T rows, H query heads, G key-value heads, D head width, P parts into which a row's keys are dealt.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from anabranch.core.graph import SegmentSlice
from anabranch.kernels.kv_pool import AttentionMetadata, KVPool, as_tensor
from anabranch.kernels.tiles import Keys

_BLOCK = 64
_PROGRAMS = 256  # About what keeps a large GPU busy.
_MOST_PARTS = 16


@triton.jit  # type: ignore[untyped-decorator]
def _attend(  # type: ignore[no-untyped-def]
    query, keys, values, bounds, runs, slots, output, sums, scale, parts,
    GROUPS: tl.constexpr, SHARE: tl.constexpr, WIDTH: tl.constexpr,
    HEADS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One row, the heads that share one key head, and every `parts`-th block of the keys that the row sees."""
    row, group, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    own, lane, place = tl.arange(0, HEADS), tl.arange(0, LANES), tl.arange(0, BLOCK)
    head = (row * GROUPS + group) * SHARE + own
    real = (own < SHARE)[:, None] & (lane < WIDTH)[None, :]
    asking = tl.load(query + head[:, None] * WIDTH + lane[None, :], mask=real, other=0.0)
    peak = tl.full([HEADS], float("-inf"), tl.float32)
    total = tl.zeros([HEADS], tl.float32)
    mixed = tl.zeros([HEADS, LANES], tl.float32)
    run, last = tl.load(bounds + row), tl.load(bounds + row + 1)
    while run < last:
        start, length = tl.load(runs + 2 * run), tl.load(runs + 2 * run + 1)
        done = part * BLOCK
        while done < length:
            seen = done + place < length
            slot = tl.load(slots + start + done + place, mask=seen, other=0)
            at = (slot[:, None] * GROUPS + group) * WIDTH + lane[None, :]
            there = seen[:, None] & (lane < WIDTH)[None, :]
            key, value = tl.load(keys + at, mask=there, other=0.0), tl.load(values + at, mask=there, other=0.0)
            scores = tl.dot(asking, tl.trans(key), input_precision="ieee") * scale
            scores = tl.where(seen[None, :], scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            decay, weights = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
            total = total * decay + tl.sum(weights, 1)
            mixed = mixed * decay[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
            peak = higher
            done += parts * BLOCK
        run += 1
    total = tl.maximum(total, 1.0)  # It is at least that, unless this part got no key.
    tl.store(output + (head * parts + part)[:, None] * WIDTH + lane[None, :], mixed / total[:, None], mask=real)
    tl.store(sums + head * parts + part, peak + tl.log(total), mask=own < SHARE)


class TritonPagedAttention:
    """The attention of a pass whose `AttentionMetadata` is in these tensors, which may be refilled between passes."""

    def __init__(self, reach: Sequence[Tensor], pool: KVPool) -> None:
        self._reach, self._pool = reach, pool

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        (rows, heads, width), groups, (written, *reach) = query.shape, key.shape[1], self._reach
        keys, values = self._pool[layer]
        keys.index_copy_(0, written, key)
        values.index_copy_(0, written, value)
        parts, share = min(_MOST_PARTS, max(1, _PROGRAMS // (rows * groups))), heads // groups
        output = query.new_empty((rows, heads, parts, width), dtype=torch.float32)
        sums = output.new_empty((rows, heads, parts))
        padded = [max(16, triton.next_power_of_2(size)) for size in (share, width)]  # The least that `dot` takes.
        tensors = query.contiguous(), keys, values, *reach, output, sums
        _attend[rows, groups, parts](*tensors, scale or width**-0.5, parts, groups, share, width, *padded, _BLOCK)
        joined = output[:, :, 0] if parts == 1 else (output * sums.softmax(2)[..., None]).sum(2)
        return joined.to(query.dtype)


def paged_attention(slices: Sequence[SegmentSlice], keys: Keys, pool: KVPool) -> TritonPagedAttention:
    """An `PoolAttention`."""
    return TritonPagedAttention(
        [as_tensor(values).to(pool.heads.device) for values in AttentionMetadata.of(slices, keys)], pool
    )
