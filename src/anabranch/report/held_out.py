"""The held-out curve: what the evaluations found along training, for runs that evaluate during their stages."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from anabranch.evaluation.scores import Score, with_average
from anabranch.evaluation.statistics import Estimate
from anabranch.report import tables
from anabranch.report.charts import FROM_ZERO, SHARE, Point, StepChart
from anabranch.report.curves import StageLog
from anabranch.report.folders import EvaluationView
from anabranch.storage.run_folder import BASE

_USAGE = "parallel ratio"


def held_out_charts(logs: Sequence[StageLog], *, by_group: bool) -> list[StepChart]:
    """Where several runs are in a series, a point is their mean, and is drawn only if all of them have it."""
    if not any(log.run.run.step_results() for log in logs):
        return []
    runs = Counter((log.series, log.name) for log in logs)
    readings: dict[tuple[str, str, str, int], list[Estimate]] = defaultdict(list)
    for log in logs:
        for step, figure, estimate in _readings(log):
            readings[figure, log.series, log.name, step].append(estimate)
    charts: dict[str, StepChart] = {}
    for (figure, series, panel, step), estimates in readings.items():
        if len(estimates) == runs[series, panel]:
            mean = Estimate(*map(fmean, zip(*estimates, strict=True)))
            axis, describe = (
                ({}, tables.reward) if figure.startswith("reward") else (SHARE | FROM_ZERO, tables.estimate)
            )
            caption, note = "With 95% intervals.", str(describe(mean))
            if figure == _USAGE:
                caption, note = "The share of responses that have a block.", tables.percent(mean.value)
            chart = charts.setdefault(figure, StepChart(f"Held-out {figure}", caption, values=axis))
            chart.points.append(Point(series, step, mean, note, panel=panel))
    usage = charts.pop(_USAGE, None)
    for chart in charts.values():
        for group in chart.legend({}) if by_group else [""]:
            peak = max((point for point in chart.points if group in ("", point.series)), key=lambda each: each.value)
            whose = f"Peak of {group}" if group else "Peak"
            chart.peaks[peak.series] = f"{whose}: {peak.note} at step {peak.place:,} of {peak.panel}"
    branches = usage and any(point.value != Estimate.exact(0) for point in usage.points)
    return [*charts.values(), usage] if usage and branches else list(charts.values())


def _readings(log: StageLog) -> Iterator[tuple[int, str, Estimate]]:
    """Each figure of a stage's evaluations, by step. Step 0 is the final evaluation of the stage before."""
    run, stage = log.run, log.name
    scores: dict[int, list[Score]] = defaultdict(list)
    for row in run.run.step_results():
        if row["stage"] == stage:
            scores[row["step"]].append(Score.from_row(row))
    rewards = {step: EvaluationView(run.run.evaluation(stage, step).path).reward for step in scores}
    before = next((name for name in reversed(run.stages_until(stage)) if name != stage), BASE)
    for step, name in {0: before, run.kept_steps.get(stage, log.steps): stage}.items():
        if name in run.results:
            scores[step], rewards[step] = run.results[name], run.rewards.get(name)
    for step in sorted(scores):
        every = with_average(scores[step])
        for score in every:
            if score.accuracy:
                yield step, f"accuracy: {score.data}", score.accuracy
            if score.reward is not None and rewards[step] and rewards[step] == rewards[max(scores)]:
                mean = score.reward_interval or Estimate.exact(score.reward)
                yield step, f"reward “{rewards[step]}”: {score.data}", mean
        yield step, _USAGE, Estimate.exact(every[-1].parallel_ratio or 0)
