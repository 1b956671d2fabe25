"""What a run needs from any kind of stage."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError
from anabranch.training.learner import Learner


class BeforeUpdate(AnabranchError):
    """Every rank failed while the weights were those of a whole step, so that step can be saved."""


@dataclass
class StepResult:
    """What one step did."""

    metrics: dict[str, float | None] = field(default_factory=dict)
    times: dict[str, float] = field(default_factory=dict)
    """Seconds, by what they were spent on."""
    rollouts: list[Trace] = field(default_factory=list)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.times[name] = self.times.get(name, 0.0) + time.perf_counter() - start


class Trainer(Protocol):
    learner: Learner

    def step(self, step: int) -> StepResult:
        """Train on one batch. Steps count from 1, and depend on nothing but the weights and the optimiser."""
