"""The start that all of a step's prompts share, such as an instruction, computed once for all its micro-batches."""

from array import array
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from anabranch.core.graph import Segment, SegmentSlice, shared_length
from anabranch.core.scoring import Example
from anabranch.kernels.attention import Attend, TiledAttention
from anabranch.model.head import Targets
from anabranch.model.network import Batch, Network

_LEAST_SAVING = 256  # tokens; a pass of its own costs about half as much


def worth_sharing(examples: Sequence[Example], micro_batches: int) -> list[int]:
    """The ids that every prompt starts with, or none where that would save too little."""
    prompts = [example.prefix.ids for example in examples] or [[]]
    length = shared_length(min(prompts), max(prompts))
    return prompts[0][:length] if length * (micro_batches - 1) >= _LEAST_SAVING else []


class SharedPrefix:
    """Micro-batches see detached copies of its keys and values, whose gradients `backward` then carries through it."""

    def __init__(self, network: Network, ids: list[int]) -> None:
        self._rows = rows = len(ids)
        self._states: dict[int, Tensor] = {}  # a layer's keys and values, [2, rows, G, D]
        segment, device = Segment(ids), network.device
        slices = [SegmentSlice(segment, 0, rows)]
        batch = Batch.of(slices, TiledAttention(slices, {segment: array("q", range(rows))}, device), device)
        network.hidden(replace(batch, wrap=self._recording), None)
        # In fp32, since many micro-batches add to their gradients.
        self._copies = {n: each.detach().float().requires_grad_(each.requires_grad) for n, each in self._states.items()}

    def without(self, batch: Batch, targets: Targets) -> tuple[Batch, Targets]:
        """A packed batch less its first rows, which are the stem's."""
        rows = self._rows
        shorter = Batch(batch.ids[rows:], batch.positions[rows:], batch.attend, self._lending)
        return shorter, replace(targets, predictors=targets.predictors - rows)

    def backward(self) -> None:
        pairs = [(self._states[layer], copy.grad) for layer, copy in self._copies.items() if copy.grad is not None]
        if pairs:
            torch.autograd.backward([own for own, _ in pairs], [slope.to(own.dtype) for own, slope in pairs])

    def _recording(self, attend: Attend) -> Attend:
        def recorded(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            self._states.setdefault(layer, torch.stack([key, value]))  # Checkpointing comes here a second time.
            return attend(layer, query, key, value, scale)

        return recorded

    def _lending(self, attend: Attend) -> Attend:
        def lent(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            keys, values = self._copies[layer].to(key.dtype)
            # Kernels expect a query for every key. The stem's are zeros, and their results are dropped.
            queries = F.pad(query, (0, 0, 0, 0, self._rows, 0))
            return attend(layer, queries, torch.cat([keys, key]), torch.cat([values, value]), scale)[self._rows :]

        return lent
