"""Samples the next token of some branches from their logits, again and again while the branches stay the same."""

import numpy as np
import torch
from torch import Tensor

from anabranch.core.response import Branch
from anabranch.distributed.devices import send
from anabranch.engine import confidence
from anabranch.engine.sampler import filters_of, sample_tokens, top_logprobs
from anabranch.engine.sequence import Sequence
from anabranch.errors import AnabranchError
from anabranch.model.head import Bans


class BatchSampler:
    """Between two calls, each branch must have written exactly one token, which changed nothing else."""

    def __init__(self, branches: list[tuple[Sequence, Branch]], bans: Bans, device: torch.device) -> None:
        self._branches = branches
        self._bans = bans
        settings = [sequence.request.sampling for sequence, _ in branches]
        self._filters = filters_of(settings)
        self._temperatures = send(torch.tensor([each.temperature or 1.0 for each in settings]), device)
        self._keys = np.array([sequence.random_key(branch) for sequence, branch in branches], dtype=np.uint64)
        self._allowed = send(torch.tensor([branch.upcoming.allowed for _, branch in branches]), device)
        self._special = [
            (row, sequence, branch)
            for row, (sequence, branch) in enumerate(branches)
            if sequence.confidence or sequence.penalties or sequence.request.alternatives
        ]

    def __call__(self, logits: Tensor) -> list[tuple[int, float]]:
        """Each branch's token and its log-probability. It overwrites the logits."""
        logits = self._bans.apply(logits, self._allowed, self._temperatures)
        self._measure_confidence(logits)
        unpenalised = {}
        for row, sequence, branch in self._special:
            if sequence.request.alternatives:
                likeliest = top_logprobs(logits[row], sequence.request.alternatives)
                sequence.alternatives[branch, len(branch.ids)] = likeliest
            if sequence.penalties:
                unpenalised[row] = logits[row].log_softmax(0)
                sequence.penalties.apply(logits[row], branch)
        tokens, logprobs = sample_tokens(logits, self._filters, self._keys)
        self._keys[:, -1] += 1
        for row, before in unpenalised.items():  # Like top-k and top-p, penalties do not change what is recorded.
            logprobs[row] = before[tokens[row]].item()
        if not sum(logprobs) <= 0:
            raise AnabranchError("The model's logits are not finite: its weights are damaged, or training diverged.")
        return list(zip(tokens, logprobs, strict=True))

    def _measure_confidence(self, logits: Tensor) -> None:
        measured = [
            (row, sequence.confidence, branch) for row, sequence, branch in self._special if sequence.confidence
        ]
        if measured:
            values = confidence.of_tokens(logits[[row for row, _, _ in measured]])
            for (_, so_far, branch), value in zip(measured, values, strict=True):
                so_far.add(branch, value)
