"""The head's softmax, over a whole vocabulary or over one rank's part of it.

Shapes: P scored tokens, V logits on this rank.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


class Softmax:
    """Its methods overwrite their logits [P, V] with probabilities."""

    def probabilities(self, logits: Tensor) -> Tensor:
        return torch.softmax(logits, 1, out=logits)

    def score(self, logits: Tensor, labels: Tensor) -> Tensor:
        """A label's probability may be too small for fp32, so this starts from that of the likeliest token."""
        below_likeliest = logits.gather(1, labels[:, None])[:, 0] - logits.amax(1)
        return below_likeliest + self.probabilities(logits).amax(1).log()

    def add_at(self, tensor: Tensor, labels: Tensor, values: Tensor) -> Tensor:
        return tensor.scatter_add_(1, labels[:, None], values[:, None])


@dataclass(frozen=True)
class SplitSoftmax(Softmax):
    """Over a vocabulary of which this rank has only some `rows`. `sum` and `max` go over the ranks."""

    rows: range
    sum: Callable[[Tensor], Tensor]
    max: Callable[[Tensor], Tensor]

    def probabilities(self, logits: Tensor) -> Tensor:
        self._normalise(logits)
        return logits

    def score(self, logits: Tensor, labels: Tensor) -> Tensor:
        columns, is_own = self._locate(labels)
        of_labels = self.sum(logits.gather(1, columns[:, None])[:, 0].where(is_own, 0))
        peak, total = self._normalise(logits)
        return of_labels - peak - total.log()

    def add_at(self, tensor: Tensor, labels: Tensor, values: Tensor) -> Tensor:
        columns, is_own = self._locate(labels)
        return super().add_at(tensor, columns, values * is_own)

    def _normalise(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        peak = self.max(logits.amax(1))
        total = self.sum(logits.sub_(peak[:, None]).exp_().sum(1))
        logits.div_(total[:, None])
        return peak, total

    def _locate(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        is_own = (self.rows.start <= labels) & (labels < self.rows.stop)
        return (labels - self.rows.start) * is_own, is_own
