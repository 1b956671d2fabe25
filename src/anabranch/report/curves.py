"""The metrics of a run's steps, thinned to as many points as a chart can show."""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from anabranch.storage import files

POINTS = 400
"""Most points in one metric's curve, over all its stages."""


@dataclass
class StageLog:
    steps: int = 0
    columns: dict[str, tuple["array[int]", "array[float]"]] = field(default_factory=dict)
    """For each metric, the steps at which it was a finite number, and those numbers."""

    def values(self, metric: str) -> Sequence[float]:
        return self.columns[metric][1] if metric in self.columns else ()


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


def read_logs(folder: Path) -> dict[str, StageLog]:
    logs: dict[str, StageLog] = {}
    for row in files.read_lines(path) if (path := folder / "metrics.jsonl").exists() else ():
        if (stage := row.get("stage")) not in logs:
            logs[str(stage)] = StageLog()
        log = logs[str(stage)]
        log.steps = int(row.pop("step", log.steps + 1))
        for metric, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value):
                if metric not in log.columns:
                    log.columns[metric] = array("q"), array("d")
                log.columns[metric][0].append(log.steps)
                log.columns[metric][1].append(value)
    return logs


def curves(
    logs: dict[str, StageLog], metric: str, merge: Callable[[Sequence[float]], float] = fmean, points: int = POINTS
) -> list[Curve]:
    having = {stage: log for stage, log in logs.items() if metric in log.columns}
    found, before = [], 0
    for stage, log in having.items():
        steps, values = log.columns[metric]
        width = math.ceil(len(steps) * len(having) / points)
        starts = range(0, len(steps), width)
        ends = [steps[min(start + width, len(steps)) - 1] for start in starts]
        found.append(Curve(stage, before, ends, [merge(values[start : start + width]) for start in starts], width))
        before += log.steps
    return found


def trend(values: Sequence[float]) -> list[float]:
    """A centred moving mean. Its window narrows towards the ends, which would otherwise flatten a steep start."""
    most = min(len(values) // 10, 6)
    reaches = (min(most, i + 1, len(values) - i) for i in range(len(values)))
    return [fmean(values[max(i - reach, 0) : i + reach + 1]) for i, reach in enumerate(reaches)]
