"""Packs examples into micro-batches in which a shared prompt, or the shared start of two prompts, is computed once."""

from array import array
from collections.abc import Callable, Sequence
from itertools import groupby

import torch

from anabranch.core.graph import Segment, SegmentSlice, shared_length
from anabranch.core.scoring import Example
from anabranch.kernels.attention import Attend, TiledAttention
from anabranch.kernels.tiles import Keys
from anabranch.model.head import Targets
from anabranch.model.network import Batch


def split(examples: Sequence[Example], max_tokens: int) -> list[list[int]]:
    """The examples' indices for each micro-batch. One that is longer than `max_tokens` goes alone.

    The examples of one prompt are parted only if they cannot fit together, since each part computes the prompt again.
    """
    batches: list[list[int]] = []
    tokens, previous = 0, list[int]()
    order = sorted(range(len(examples)), key=lambda i: examples[i].prefix.ids)
    for prefix, members in groupby(order, key=lambda i: examples[i].prefix.ids):
        group = list(members)
        together = len(prefix) + sum(examples[i].body_tokens for i in group) <= max_tokens
        for unit in [group] if together else [[i] for i in group]:
            alone = len(prefix) + sum(examples[i].body_tokens for i in unit)
            tokens += alone - shared_length(prefix, previous)
            if not batches or tokens > max_tokens:
                batches.append([])
                tokens = alone
            batches[-1] += unit
            previous = prefix
    return batches


def pack(
    examples: Sequence[Example],
    device: torch.device,
    attention: Callable[[Sequence[SegmentSlice], Keys, torch.device], Attend] = TiledAttention,
) -> tuple[Batch, Targets]:
    """Each prompt borrows what it shares with the one before it, so sorted prompts share the most."""
    slices: list[SegmentSlice] = []
    keys: dict[Segment, array[int]] = {}
    predictors: list[int] = []
    rows = 0

    def place(segment: Segment, borrowed: "array[int]") -> None:
        nonlocal rows
        fresh = len(segment.ids) - len(borrowed)
        slices.append(SegmentSlice(segment, len(borrowed), len(segment.ids)))
        keys[segment] = borrowed + array("q", range(rows, rows + fresh))
        rows += fresh

    previous = Segment(())
    keys[previous] = array("q")
    for example in examples:
        place(example.prefix, keys[previous][: shared_length(example.prefix.ids, previous.ids)])
        previous = example.prefix
        predictors += [rows + predictor for predictor in example.predictors]
        for segment in example.body:
            place(segment, array("q"))

    def column(values: Sequence[float], dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=device)

    targets = Targets(
        column(predictors),
        column([label for example in examples for label in example.labels]),
        column([bits for example in examples for bits in example.allowed]),
        column([example.temperature for example in examples for _ in example.labels], torch.float32),
    )
    return Batch.of(slices, attention(slices, keys, device), device), targets
