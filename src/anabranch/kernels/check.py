"""Holds a kernel to its plain twin before it is trusted."""

from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anabranch.core.graph import Segment, SegmentSlice
from anabranch.core.progress import log
from anabranch.kernels.attention import Attend, Heads, PlainAttention
from anabranch.kernels.kv_pool import KVPool, PoolAttention, gathering
from anabranch.kernels.tiles import Keys

Pairs = Sequence[tuple[Tensor, Tensor]]
"""What a kernel gave, and what its twin did."""


def random_states(heads: Heads, rows: int) -> list[Tensor]:
    """Queries, keys and values."""
    generator = torch.Generator().manual_seed(rows)
    counts = (heads.queries, heads.groups, heads.groups)
    drawn = (torch.randn(rows, count, heads.width, generator=generator) for count in counts)
    return [states.to(heads.device, heads.dtype) for states in drawn]


def passes(kernel: str, trial: Callable[[], Pairs], precision: torch.dtype) -> bool:
    tolerance = 1e-4 if precision == torch.float32 else 3e-2
    try:
        pairs = [(found.float(), expected.float()) for found, expected in trial()]
        if all((found - expected).norm() <= tolerance * expected.norm() for found, expected in pairs):
            return True
        reason = "its results differ from the plain routine's"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Compilers and drivers raise all kinds.
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
    log.warning(f"Going on more slowly without {kernel} ({reason}).")
    return False


def trial_graph(copies: int = 1) -> tuple[list[SegmentSlice], Keys]:
    """A prompt, paths and their join, with lengths on both sides of the kernels' block sizes."""
    prompt = Segment([0] * 140)
    paths = [Segment([0] * length, [prompt]) for length in (1, 150, 33) * copies]
    keys, rows = {}, 0
    for segment in (prompt, *paths, Segment([0] * 9, paths)):
        keys[segment] = array("q", range(rows, rows := rows + len(segment.ids)))
    return [SegmentSlice(segment, 0, len(segment.ids)) for segment in keys], keys


def pool_trial(kernel: PoolAttention, heads: Heads, *, decoding: bool = False) -> Pairs:
    """A pass over the whole graph, or a pass of a few rows after it."""
    slices, in_order = trial_graph()
    rows = sum(map(len, in_order.values()))
    slots = {segment: array("q", (rows - 1 - row for row in own)) for segment, own in in_order.items()}
    pool, (query, key, value) = KVPool(rows, heads), random_states(heads, rows)
    expected = gathering(slices, slots, pool, PlainAttention)(0, query, key, value, None)
    if not decoding:
        return [(kernel(slices, slots, KVPool(rows, heads))(0, query, key, value, None), expected)]
    last = [in_order[segment][-1] for segment, _, _ in slices[1:]]
    tips = [SegmentSlice(segment, stop - 1, stop) for segment, _, stop in slices[1:]]
    return [(kernel(tips, slots, pool)(0, query[last], key[last], value[last], None), expected[last])]


@torch.inference_mode(False)
@torch.enable_grad()
def training_trial(
    kernel: Callable[[Sequence[SegmentSlice], Keys, torch.device], Attend], heads: Heads, copies: int = 1
) -> Pairs:
    """The output, and the gradients in queries, keys and values."""
    slices, keys = trial_graph(copies)
    states = [each.requires_grad_() for each in random_states(heads, sum(map(len, keys.values())))]
    results = []
    for attention in (kernel, PlainAttention):
        with torch.autocast(heads.device.type, heads.dtype, enabled=heads.dtype != torch.float32):
            output = attention(slices, keys, heads.device)(0, states[0], states[1], states[2], heads.width**-0.5)
        results.append([output.detach(), *torch.autograd.grad(output, states, states[0].detach().cos())])
    return list(zip(*results, strict=True))
