"""The presence, frequency and repetition penalties, which make tokens less likely to come again."""

from collections import Counter

import torch
from torch import Tensor

from anabranch.core.response import Branch, ResponseBuilder


class Penalties:
    """The penalties of one response. Only what a branch can see counts against it, so paths stay independent.

    Tags are never penalised, since every block needs the same ones.
    """

    def __init__(self, response: ResponseBuilder, prompt_ids: list[int]) -> None:
        self._response = response
        self._prompt_ids = prompt_ids
        self._counts: dict[Branch, Counter[int]] = {}
        self._counted: Counter[Branch] = Counter()

    def apply(self, logits: Tensor, branch: Branch) -> None:
        """Change the branch's logits [V], which have been divided by the temperature already."""
        sampling, seen = self._response.sampling, self._seen_by(branch)
        ids = torch.tensor(list(seen), dtype=torch.int64, device=logits.device)
        counts = torch.tensor(list(seen.values()), dtype=logits.dtype, device=logits.device)
        own = logits[ids]
        scaled = torch.where(own > 0, own / sampling.repetition_penalty, own * sampling.repetition_penalty)
        subtracted = sampling.presence_penalty * counts.sign() + sampling.frequency_penalty * counts
        logits[ids] = scaled - subtracted / (sampling.temperature or 1.0)

    def _seen_by(self, branch: Branch) -> Counter[int]:
        """How often each token is in the response before the branch's next one. The prompt's are there with 0."""
        trunk = self._response.trunk
        if branch not in self._counts:
            self._counts[branch] = Counter(dict.fromkeys(self._prompt_ids, 0))
            self._counts[branch].update([] if branch is trunk else trunk.ids)
        counts = self._counts[branch]
        counts.update(branch.ids[self._counted[branch] :])
        self._counted[branch] = len(branch.ids)
        for tag in self._response.grammar.tag_of:
            del counts[tag]
        return counts
