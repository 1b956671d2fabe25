"""The held-out curve: what the evaluations found along training, for runs that evaluate during their stages."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from anabranch.evaluation.scores import Score, with_average
from anabranch.evaluation.statistics import Estimate
from anabranch.report import tables
from anabranch.report.charts import SHARE_FROM_ZERO, WHOLE_SHARE, StepChart, label, rounded
from anabranch.report.curves import Curve, StageLog
from anabranch.report.folders import RunView
from anabranch.report.tables import Cell
from anabranch.storage.run_folder import BASE

_BAND = {"fill": "toself", "mode": "none", "hoverinfo": "skip"}
_STAR = {"mode": "markers", "hoverinfo": "skip", "cliponaxis": False}


class HeldOutPoint(NamedTuple):
    """One evaluation, at its place in training."""

    stage: StageLog
    step: int
    scores: dict[str, Score]
    """By benchmark, and then their average where there are several."""
    note: str = ""
    same_reward: bool = True
    """False for the start of a stage that was evaluated under the reward of the stage before."""


class _PointEstimate(NamedTuple):
    point: HeldOutPoint
    estimate: Estimate


_Figure = Callable[[HeldOutPoint], Estimate | None]


def held_out_points(folder: RunView, logs: Mapping[str, StageLog]) -> list[HeldOutPoint]:
    """A stage starts at step 0 from the final evaluation of the stage before, and ends with its own."""
    stepped: dict[str, dict[int, list[Score]]] = defaultdict(lambda: defaultdict(list))
    for row in folder.run.step_results():
        stepped[row["stage"]][row["step"]].append(Score.from_row(row))
    points = []
    before = BASE
    for name, stage in logs.items():
        own = {step: HeldOutPoint(stage, step, _by_benchmark(scores)) for step, scores in stepped[name].items()}
        if before in folder.results:
            note = "before training" if before == BASE else f"as evaluated after {before}"
            same_reward = before == BASE or folder.reward_of(before) == folder.reward_of(name)
            own[0] = HeldOutPoint(stage, 0, _by_benchmark(folder.results[before]), note, same_reward)
        if name in folder.results:
            step = folder.kept_steps.get(name, stage.steps)
            note = "the model that was kept" if name in folder.kept_steps else ""
            own[step] = HeldOutPoint(stage, step, _by_benchmark(folder.results[name]), note)
        points += [own[step] for step in sorted(own)]
        before = name
    return points


def held_out_charts(
    groups: Mapping[str, Sequence[Sequence[HeldOutPoint]]], colours: Mapping[str, str]
) -> list[StepChart]:
    """Each group has the points of each of its runs. The one run of a report has no name, and its stages' colours."""
    points = [point for runs in groups.values() for run in runs for point in run]
    charts = []
    for data in dict.fromkeys(data for point in points for data in point.scores):
        accuracy = StepChart(f"Held-out accuracy: {data}", "The band is the 95% interval.", y=SHARE_FROM_ZERO)
        reward = StepChart(f"Held-out reward: {data}", "Stages may use different rewards.")
        for name, runs in groups.items():
            _add_group(accuracy, name, colours, _mean_over_runs(runs, _accuracy_on(data)), tables.estimate)
            _add_group(reward, name, colours, _mean_over_runs(runs, _reward_on(data)), tables.reward)
        charts += [accuracy, reward]
    usage = StepChart("Held-out parallel ratio", "The share of the responses that have a block.", y=WHOLE_SHARE)
    if any(score.parallel_ratio for point in points for score in point.scores.values()):
        for name, runs in groups.items():
            for own in _by_stage(_mean_over_runs(runs, _parallel_ratio)):
                curve = _curve(own)
                usage.add_curve(name or curve.stage.name, colours[name or curve.stage.name], curve)
    return [chart for chart in (*charts, usage) if chart.data]


def _by_benchmark(scores: Sequence[Score]) -> dict[str, Score]:
    return {score.data: score for score in with_average(scores)}


def _accuracy_on(data: str) -> _Figure:
    return lambda point: point.scores[data].accuracy if data in point.scores else None


def _reward_on(data: str) -> _Figure:
    def read(point: HeldOutPoint) -> Estimate | None:
        score = point.scores.get(data)
        if not score or not point.same_reward:
            return None
        return score.reward_interval or _without_interval(score.reward)

    return read


def _parallel_ratio(point: HeldOutPoint) -> Estimate | None:
    return _without_interval(list(point.scores.values())[-1].parallel_ratio)


def _without_interval(value: float | None) -> Estimate | None:
    return None if value is None else Estimate(value, value, value, 0.0)


def _mean_over_runs(runs: Sequence[Sequence[HeldOutPoint]], read: _Figure) -> list[_PointEstimate]:
    """The means of the runs' values and of their intervals' ends, at the steps where every run has one."""
    estimates: dict[tuple[str, int], list[Estimate]] = defaultdict(list)
    for run in runs:
        for point in run:
            estimate = read(point)
            if estimate:
                estimates[point.stage.name, point.step].append(estimate)
    readings = []
    for point in runs[0]:
        own = estimates[point.stage.name, point.step]
        if len(own) == len(runs):
            shown = point if len(runs) == 1 else point._replace(note=f"mean of {len(runs)} runs")
            readings.append(_PointEstimate(shown, Estimate(*map(fmean, zip(*own, strict=True)))))
    return readings


def _by_stage(readings: Sequence[_PointEstimate]) -> list[list[_PointEstimate]]:
    return [list(own) for _, own in groupby(readings, lambda reading: reading.point.stage.name)]


def _curve(readings: Sequence[_PointEstimate]) -> Curve:
    steps = [each.point.step for each in readings]
    return Curve(readings[0].point.stage, steps, [each.estimate.value for each in readings])


def _add_group(
    chart: StepChart,
    group: str,
    colours: Mapping[str, str],
    readings: Sequence[_PointEstimate],
    describe: Callable[[Estimate], Cell],
) -> None:
    """Draw a curve with its band in each stage, and mark the highest point of them all."""
    if not readings:
        return
    for own in _by_stage(readings):
        curve = _curve(own)
        name = group or curve.stage.name
        outline = [each.estimate.high for each in own] + [each.estimate.low for each in reversed(own)]
        band = {"x": curve.steps + curve.steps[::-1], "y": rounded(outline), "fillcolor": colours[name]}
        chart.data.append(band | _BAND | {"xaxis": chart.axis_of(curve.stage)})
        texts = ["<br>".join(filter(None, [str(describe(each.estimate)), label(each.point.note)])) for each in own]
        chart.add_curve(name, colours[name], curve, "%{customdata}", customdata=texts, mode="lines+markers")
    point, peak = max(readings, key=lambda each: each.estimate.value)
    colour = colours[group or point.stage.name]
    star = {"x": [point.step], "y": rounded([peak.value]), "marker": {"color": colour, "size": 15, "symbol": "star"}}
    chart.data.append(star | _STAR | {"xaxis": chart.axis_of(point.stage)})
    whose = f"Peak of {group}" if group else "Peak"
    chart.peaks[f"{whose}: {describe(peak)} at step {point.step:,} of {point.stage.name}"] = colour
