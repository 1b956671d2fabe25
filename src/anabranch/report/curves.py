"""The metrics of a run's steps, and their charts."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

from anabranch.report.charts import FROM_ZERO, MOVING_MEAN, SHARE, UNSMOOTHED, Point, StepChart
from anabranch.report.folders import RunView, reward_name

POINTS = 200
"""The most points in a stage's curve."""
_POINTS_IN_A_CHART = 6_000
_MOST_REWARD_PARTS = 12


class Metric(NamedTuple):
    title: str
    caption: str
    axis: Mapping[str, Any] = FROM_ZERO
    dotted: tuple[str, str] | None = None
    """Another metric that a report draws beside it, and what that means."""


METRICS = {
    "reward": Metric("Reward", "The mean over a step.", {}),
    "accuracy": Metric("Training accuracy", "The share that is correct.", SHARE, ("parallel_ratio", "parallel ratio")),
    "parallel_ratio": Metric("Parallel ratio", "The share of a step's responses that have a block.", SHARE),
    "width": Metric("Paths in a block", "The mean over a step's blocks."),
    "cut_paths": Metric("Cut paths", "Paths in a response that ran out of room."),
    "block_position": Metric("Block position", "How far into a response its blocks open.", SHARE | FROM_ZERO),
    "total_tokens": Metric("Length", "Mean tokens in a response.", dotted=("critical_tokens", "on the critical path")),
    "calls": Metric("Calls", "Mean calls in a response.", dotted=("call_rounds", "rounds on the critical path")),
    "failed_calls": Metric("Failed calls", "Calls in a response that were malformed, raised or timed out."),
    "logprob_gap": Metric("Log-probability gap", "Sampler against trainer. Only rounding should show."),
    "g_positive": Metric("Likelihood of the samples", "Per token, if correct.", {}, ("g_negative", "if wrong")),
    "loss": Metric("Loss", "Each kind of stage has a loss of its own.", {}),
    "entropy": Metric("Entropy", "The mean surprise of a sampled token, in nats.", {}),
    "no_signal": Metric("Groups without a signal", "Their rewards are all equal, so they teach nothing.", SHARE),
    "kl": Metric("KL divergence", "From the stage's first weights."),
    "teacher_kl": Metric("KL from the teacher", "Per sampled token. Distillation lowers it."),
    "grad_norm": Metric("Gradient norm", "Before clipping."),
    "time_step": Metric("Time of a step", "In seconds.", dotted=("time_sample", "spent on sampling")),
}


@dataclass
class StageLog:
    """One stage of one run, and the series that charts draw it in: its run's group, or in a report its own name."""

    run: RunView
    name: str
    series: str
    position: int
    """How many stages of the run come before it."""
    steps: int = 0
    metrics: dict[str, dict[int, float]] = field(default_factory=dict)
    """Each metric by step, at the steps where it was a finite number."""

    def values(self, metric: str) -> list[float]:
        return list(self.metrics.get(metric, {}).values())


def stage_logs(run: RunView, group: str = "") -> dict[str, StageLog]:
    logs: dict[str, StageLog] = {}
    for row in run.run.metrics:
        name = row["stage"]
        if name not in logs:
            logs[name] = StageLog(run, name, group or name, position=len(logs))
        logs[name].steps = row["step"]
        for metric, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value):
                logs[name].metrics.setdefault(metric, {})[row["step"]] = value
    return logs


def training_charts(logs: Sequence[StageLog], metrics: Iterable[str], *, detailed: bool) -> list[StepChart]:
    """Charts of the metrics, and of the rewards' parts. Without `detailed`, they hold only moving means."""
    parts = dict.fromkeys(key for log in logs for key in log.metrics if key.startswith("reward_"))
    keys = dict.fromkeys(["reward", *list(parts)[:_MOST_REWARD_PARTS], *metrics])
    most = min(POINTS, max(_POINTS_IN_A_CHART // max(len(logs), 1), 20))
    charts: dict[str, StepChart] = {}
    for key, (number, log) in product(keys, enumerate(logs)):
        if key not in log.metrics:
            continue
        metric = METRICS.get(key) or Metric(f"Part “{key.removeprefix('reward_')}” of the reward", "Its mean.", {})
        title = f"{metric.title}{_of_reward(log)}" if key.startswith("reward") else metric.title
        chart = charts.setdefault(title, StepChart(title, metric.caption, values=metric.axis))
        lines = {"": key} if key == "logprob_gap" else {MOVING_MEAN: key} | ({UNSMOOTHED: key} if detailed else {})
        if detailed and metric.dotted and metric.dotted[0] in log.metrics:
            lines[metric.dotted[1]] = metric.dotted[0]
            chart.caption = f"{metric.caption} Dotted: {metric.dotted[1]}."
        for line, own in lines.items():
            curve = _curve(log, own, most, smooth=line not in ("", UNSMOOTHED))
            chart.points += [Point(log.series, *each, panel=log.name, line=line, run=number) for each in curve]
    return list(charts.values())


def _of_reward(log: StageLog) -> str:
    """The end of a title that names the stage's reward, so that each reward has charts of its own."""
    name = reward_name(log.run.run.noted("stages", log.name) or {})
    return f": {name}" if name else f" in {log.name} of {log.run.path.name}"


def _curve(log: StageLog, metric: str, most: int, *, smooth: bool) -> Iterator[tuple[int, float]]:
    """The steps and values of at most so many points."""
    merge = max if metric == "logprob_gap" else fmean  # One bad step matters there, and a mean would hide it.
    steps, values = list(log.metrics[metric]), log.values(metric)
    size = math.ceil(len(steps) / most)
    bins = [slice(start, start + size) for start in range(0, len(steps), size)]
    merged = [merge(values[each]) for each in bins]
    for i, each in enumerate(bins):
        # The window narrows towards the ends, where it would otherwise flatten a steep start.
        radius = min(len(bins) // 10, 6, i + 1, len(bins) - i) if smooth else 0
        yield steps[each][-1], fmean(merged[max(i - radius, 0) : i + radius + 1])
