"""The metrics of a run's steps, thinned to as many points as a chart can show."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

POINTS = 400
"""The most points in one metric's curve, over all its stages."""


@dataclass
class StageLog:
    name: str
    kind: str
    position: int
    """How many stages of the run come before it."""
    position_in_kind: int
    """How many of those have its kind. A comparison draws the first GRPO stage of every run together, and so on."""
    steps: int = 0
    metrics: dict[str, dict[int, float]] = field(default_factory=dict)
    """Each metric by step, at the steps where it was a finite number."""

    def values(self, metric: str) -> list[float]:
        return list(self.metrics.get(metric, {}).values())


class Curve(NamedTuple):
    """One figure along one stage."""

    stage: StageLog
    steps: list[int]
    values: list[float]
    merged: int = 1
    """How many steps each point stands for."""


def stage_logs(rows: Iterable[Mapping[str, Any]]) -> dict[str, StageLog]:
    logs: dict[str, StageLog] = {}
    for row in rows:
        if row["stage"] not in logs:
            of_its_kind = sum(log.kind == row["kind"] for log in logs.values())
            logs[row["stage"]] = StageLog(row["stage"], row["kind"], len(logs), of_its_kind)
        log = logs[row["stage"]]
        log.steps = row["step"]
        for metric, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value):
                log.metrics.setdefault(metric, {})[log.steps] = value
    return logs


def curves(
    logs: Mapping[str, StageLog], metric: str, merge: Callable[[Sequence[float]], float] = fmean, points: int = POINTS
) -> list[Curve]:
    """A curve for each stage that has the metric. `merge` makes one point of several steps."""
    having = [log for log in logs.values() if metric in log.metrics]
    found = []
    for log in having:
        steps, values = list(log.metrics[metric]), log.values(metric)
        merged = math.ceil(len(steps) * len(having) / points)
        bins = [slice(start, start + merged) for start in range(0, len(steps), merged)]
        found.append(Curve(log, [steps[each][-1] for each in bins], [merge(values[each]) for each in bins], merged))
    return found


def moving_mean(values: Sequence[float]) -> list[float]:
    """The window is centred, and narrows towards the ends, where it would otherwise flatten a steep start."""
    means = []
    for i in range(len(values)):
        radius = min(len(values) // 10, 6, i + 1, len(values) - i)
        means.append(fmean(values[max(i - radius, 0) : i + radius + 1]))
    return means
