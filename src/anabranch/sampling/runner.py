"""Runs a scheduled pass: owns the KV pool's tensors, and turns logits into tokens."""

from array import array

import torch
from torch import Tensor

from anabranch.errors import AnabranchError
from anabranch.model import head
from anabranch.model.attention import TiledAttention
from anabranch.model.frozen import Kernel, freeze
from anabranch.model.model import Model
from anabranch.model.network import Batch
from anabranch.model.tiles import Keys
from anabranch.sampling.draw import Choice, draw, likeliest
from anabranch.sampling.scheduler import Pass


class Runner:
    """Holds a frozen view of the weights, so it lives for no longer than they stay the same."""

    def __init__(self, model: Model, kernel: Kernel, capacity: int) -> None:
        self._network = freeze(model.network, kernel)
        self._bans = model.bans
        self._capacity = capacity
        self._pool: dict[int, tuple[Tensor, Tensor]] = {}  # a layer's keys and values, [slots, G, D]

    @torch.inference_mode()
    def run(self, work: Pass, slots: Keys) -> list[Choice]:
        """A token for each of the pass's draws."""
        device = self._network.device
        attention = TiledAttention(work.stretches, slots, device)
        fresh = array("q")
        for segment, start, stop in work.stretches:
            fresh += slots[segment][start:stop]
        written = torch.frombuffer(fresh, dtype=torch.int64).to(device)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            if layer not in self._pool:
                self._pool[layer] = (self._allocate(key), self._allocate(value))
            keys, values = self._pool[layer]
            return attention(
                layer, query, keys.index_copy_(0, written, key), values.index_copy_(0, written, value), scale
            )

        rows = torch.tensor([each.row for each in work.draws], dtype=torch.int64, device=device)
        hidden = self._network.hidden(Batch.of(work.stretches, attend, device), rows)
        drawn: list[Choice] = []
        for at in head.chunks(len(hidden), len(self._network.output.weight)):
            draws = work.draws[at]
            settings = [job.request.sampling for job, _, _ in draws]
            logits = self._bans.apply(
                self._network.output(hidden[at]),
                torch.tensor([job.draft.allowed(branch) for job, branch, _ in draws], device=device),
                torch.tensor([each.temperature or 1.0 for each in settings], device=device),
            )
            keys = [(job.key, job.draft.blocks, branch.path, len(branch.ids)) for job, branch, _ in draws]
            counts = [job.request.alternatives for job, _, _ in draws]
            others = [likeliest(logits[row], count) if count else () for row, count in enumerate(counts)]
            drawn += map(Choice, *draw(logits, settings, keys), others)
        if not all(choice.logprob <= 0 for choice in drawn):
            raise AnabranchError("The model's logits are not finite: its weights are damaged, or training diverged.")
        return drawn

    def _allocate(self, like: Tensor) -> Tensor:
        return like.new_empty(self._capacity, *like.shape[1:])
