"""How sure a model is of a response while it writes it, as DeepConf (arXiv 2508.15260) measures that."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable
from statistics import fmean

import torch
from torch import Tensor

_ALTERNATIVES = 20


def of_tokens(logits: Tensor) -> list[float]:
    """For each row of [B, V], minus the mean log-probability of its likeliest tokens. Banned ones are left out."""
    logprobs = logits.log_softmax(1).topk(min(_ALTERNATIVES, logits.shape[1])).values
    return (-logprobs.masked_fill(logprobs == -math.inf, torch.nan).nanmean(1)).tolist()


class Confidence:
    """A response is as sure as its worst window of tokens. A window lies in the trunk, or in one path."""

    def __init__(self, max_tokens: int) -> None:
        self.window = min(max(max_tokens // 16, 4), 2048)
        self.worst = math.inf
        """The lowest mean of any full window so far."""
        self._recent: defaultdict[Hashable, deque[float]] = defaultdict(deque)
        self._sums: defaultdict[Hashable, float] = defaultdict(float)

    def add(self, branch: Hashable, confidence: float) -> None:
        recent = self._recent[branch]
        recent.append(confidence)
        self._sums[branch] += confidence
        if len(recent) > self.window:
            self._sums[branch] -= recent.popleft()
        if len(recent) == self.window:
            self.worst = min(self.worst, self._sums[branch] / self.window)

    @property
    def value(self) -> float:
        """If no window was filled, this is the mean of all the tokens."""
        if self.worst < math.inf:
            return self.worst
        return fmean([each for recent in self._recent.values() for each in recent] or [0])
