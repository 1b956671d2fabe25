"""Computes the start that all prompts share, such as an instruction, apart from the micro-batches of an update."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from anabranch.core.graph import Segment, shared_length
from anabranch.core.scoring import Example
from anabranch.kernels.attention import TiledAttention
from anabranch.kernels.interface import Attend, Variant, end_to_end
from anabranch.model.head import Targets
from anabranch.model.network import Batch, Network

_MIN_SAVED_TOKENS = 256  # The extra passes cost about as much as this many tokens.


def worth_sharing(examples: Sequence[Example], micro_batches: int) -> list[int]:
    """The ids that every prompt starts with, or none where that would save too little."""
    prompts = [example.prefix.ids for example in examples] or [[]]
    length = shared_length(min(prompts), max(prompts))
    return prompts[0][:length] if length * (micro_batches - 1) >= _MIN_SAVED_TOKENS else []


class SharedPrefix:
    """Micro-batches attend to detached copies of its keys and values, and `backward` passes their gradients on.

    That computes the prefix a second time, so that its activations need not be kept beside those of each micro-batch.
    """

    def __init__(self, network: Network, ids: list[int]) -> None:
        self._network = network
        self._ids = ids
        self._length = len(ids)
        trains = torch.is_grad_enabled()
        with torch.no_grad():
            states = self._compute()
        # They are in fp32, since many micro-batches add to their gradients.
        self._copies = {layer: each.float().requires_grad_(trains) for layer, each in states.items()}

    def remove_from(self, batch: Batch, targets: Targets) -> tuple[Batch, Targets]:
        """Cut the prefix off the front of a packed batch, whose other tokens then attend to the copies."""
        rest = slice(self._length, None)
        shorter = replace(batch, ids=batch.ids[rest], positions=batch.positions[rest], wrap=self._prepend)
        return shorter, replace(targets, predictors=targets.predictors - self._length)

    def backward(self) -> None:
        gradients = {layer: copy.grad for layer, copy in self._copies.items() if copy.grad is not None}
        if gradients:
            states = self._compute()
            trained = [layer for layer in gradients if states[layer].requires_grad]
            torch.autograd.backward([states[i] for i in trained], [gradients[i].to(states[i].dtype) for i in trained])

    def _compute(self) -> dict[int, Tensor]:
        """Each layer's keys and values, [2, tokens, heads, head width]."""
        states: dict[int, Tensor] = {}

        def record(attend: Attend) -> Attend:
            def recording(layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
                states.setdefault(layer, torch.stack([key, value]))  # Checkpointing comes here a second time.
                return attend(layer, query, key, value, variant)

            return recording

        slices, keys = end_to_end([Segment(self._ids)])
        device = self._network.device
        batch = Batch.of(slices, keys, TiledAttention(slices, keys, device), device)
        self._network.hidden(replace(batch, wrap=record), None)
        return states

    def _prepend(self, attend: Attend) -> Attend:
        def prepending(layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
            keys, values = self._copies[layer].to(key.dtype)
            # Kernels expect a query for every key, so the prefix gets queries of zeros, whose results are dropped.
            queries = F.pad(query, (0, 0, 0, 0, self._length, 0))
            return attend(layer, queries, torch.cat([keys, key]), torch.cat([values, value]), variant)[self._length :]

        return prepending
