"""Packs examples into micro-batches in which a shared prompt, or the shared start of two prompts, is computed once."""

from array import array
from collections.abc import Sequence
from itertools import groupby

import torch

from anabranch.core.graph import Segment, SegmentSlice, shared_length
from anabranch.core.scoring import Example
from anabranch.kernels.attention import TiledAttention
from anabranch.kernels.interface import MakeAttention
from anabranch.model.head import Targets
from anabranch.model.network import Batch


def split(examples: Sequence[Example], max_tokens: int) -> list[list[int]]:
    """The indices of the examples in each micro-batch. An example that is longer than `max_tokens` goes alone.

    The examples of one prompt are parted only if they cannot fit together, since each part computes the prompt again.
    """
    micro_batches: list[list[int]] = []
    previous_prefix: list[int] = []
    tokens = 0
    order = sorted(range(len(examples)), key=lambda i: examples[i].prefix.ids)
    for prefix, members in groupby(order, key=lambda i: examples[i].prefix.ids):
        group = list(members)
        fits = len(prefix) + sum(examples[i].body_tokens for i in group) <= max_tokens
        parts = [group] if fits else [[i] for i in group]
        for part in parts:
            tokens_alone = len(prefix) + sum(examples[i].body_tokens for i in part)
            tokens += tokens_alone - shared_length(prefix, previous_prefix)
            if not micro_batches or tokens > max_tokens:
                micro_batches.append([])
                tokens = tokens_alone
            micro_batches[-1] += part
            previous_prefix = prefix
    return micro_batches


def pack(
    examples: Sequence[Example], device: torch.device, attention: MakeAttention = TiledAttention
) -> tuple[Batch, Targets]:
    """Lay the examples end to end. A prompt reuses the rows of the start that it shares with the one before it."""
    slices: list[SegmentSlice] = []
    keys: dict[Segment, array[int]] = {}  # For each segment, the rows of the batch that hold its tokens.
    predictors: list[int] = []
    rows = 0

    def place(segment: Segment, reused: "array[int]") -> None:
        nonlocal rows
        new_rows = len(segment.ids) - len(reused)
        slices.append(SegmentSlice(segment, len(reused), len(segment.ids)))
        keys[segment] = reused + array("q", range(rows, rows + new_rows))
        rows += new_rows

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
    return Batch.of(slices, keys, attention(slices, keys, device), device), targets
