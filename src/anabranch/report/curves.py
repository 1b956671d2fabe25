"""The metrics of a run's steps, thinned to as many points as a chart can show."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

POINTS = 400
"""The most points in one metric's curve, over all its stages."""


@dataclass
class StageLog:
    steps: int = 0
    metrics: dict[str, dict[int, float]] = field(default_factory=dict)
    """Each metric by step, at the steps where it was a finite number."""

    def values(self, metric: str) -> list[float]:
        return list(self.metrics.get(metric, {}).values())


class Curve(NamedTuple):
    """One metric in one stage."""

    stage: str
    before: int
    """The steps of the earlier stages that have this metric, so that stages follow one another on a chart."""
    steps: list[int]
    values: list[float]
    merged: int
    """How many steps each point stands for."""
    scale: float = 1
    """The width of a step on the chart."""


def stage_logs(rows: Iterable[Mapping[str, Any]]) -> dict[str, StageLog]:
    logs: dict[str, StageLog] = defaultdict(StageLog)
    for row in rows:
        log = logs[row["stage"]]
        log.steps = row["step"]
        for metric, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value):
                log.metrics.setdefault(metric, {})[log.steps] = value
    return dict(logs)


def curves(
    logs: Mapping[str, StageLog], metric: str, merge: Callable[[Sequence[float]], float] = fmean, points: int = POINTS
) -> list[Curve]:
    """A curve for each stage that has the metric. `merge` makes one point of several steps."""
    logs = {stage: log for stage, log in logs.items() if metric in log.metrics}
    found = []
    before = 0
    for stage, log in logs.items():
        steps, values = list(log.metrics[metric]), log.values(metric)
        merged = math.ceil(len(steps) * len(logs) / points)
        bins = [slice(start, start + merged) for start in range(0, len(steps), merged)]
        last_steps = [steps[each][-1] for each in bins]
        found.append(Curve(stage, before, last_steps, [merge(values[each]) for each in bins], merged))
        before += log.steps
    return found


def moving_mean(values: Sequence[float]) -> list[float]:
    """The window is centred, and narrows towards the ends, where it would otherwise flatten a steep start."""
    means = []
    for i in range(len(values)):
        radius = min(len(values) // 10, 6, i + 1, len(values) - i)
        means.append(fmean(values[max(i - radius, 0) : i + radius + 1]))
    return means
