"""What a run needs from any kind of stage."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol, TypeVar

from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError
from anabranch.training.learner import Learner

_Item = TypeVar("_Item")


class BeforeUpdate(AnabranchError):
    """Every rank failed while the weights were those of a whole step, so that step can be saved."""


@dataclass
class StepResult:
    """What one step did."""

    metrics: dict[str, float | None] = field(default_factory=dict)
    times: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Seconds, by what they were spent on."""
    rollouts: list[Trace] = field(default_factory=list)
    _timed: list[str] = field(default_factory=list)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Time within a nested block counts only for that block."""
        start = time.perf_counter()
        self._timed.append(name)
        try:
            yield
        finally:
            elapsed = time.perf_counter() - start
            self.times[self._timed.pop()] += elapsed
            if self._timed:
                self.times[self._timed[-1]] -= elapsed

    def timing_each(self, name: str, items: Iterable[_Item]) -> Iterator[_Item]:
        """Time the making of each item, and not what the caller does with it."""
        remaining = iter(items)
        while True:
            with self.timing(name):
                made = list(islice(remaining, 1))
            if not made:
                return
            yield from made


class Trainer(Protocol):
    learner: Learner

    def step(self, step: int) -> StepResult:
        """Train on one batch. Steps count from 1, and depend on nothing but the weights and the optimiser."""
