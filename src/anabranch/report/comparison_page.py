"""`compare`, and the page that it writes."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from anabranch.core.progress import log
from anabranch.report import tables
from anabranch.report.charts import SHARE, Chart, StepChart, colour, named_axis, titled
from anabranch.report.comparison import (
    Comparison,
    GroupScore,
    comparison_table,
    points,
    reward_difference,
    score_groups,
)
from anabranch.report.curves import POINTS, StageLog, curves, stage_logs
from anabranch.report.groups import ComparedEvaluation, Groups, Location, find_baseline, find_groups
from anabranch.report.held_out import held_out_charts, held_out_points
from anabranch.report.page import write_page
from anabranch.report.redaction import redacted
from anabranch.report.run_charts import curve_chart, reward_parts
from anabranch.report.tables import Cell, TextTable
from anabranch.report.typeset import shortened
from anabranch.storage.outputs import check_page

_METRICS = ("reward", "accuracy", "parallel_ratio", "block_position", "total_tokens", "loss", "teacher_kl")
_COSTS = {
    "total_tokens": ("Accuracy against tokens", "The work of a response: all of its paths count."),
    "critical_tokens": ("Accuracy against critical path", "Its latency: only a block's longest path counts."),
}
_DIFFERENCES = {
    "difference": ("Difference", SHARE, points),
    "reward_difference": ("Difference in reward", {}, reward_difference),
}
_ALL_POINTS = 12_000
"""The most points in a chart that has a curve for every run."""

_Logs = Mapping[str, Sequence[dict[str, StageLog]]]
"""For each group, the stages' logs of each of its runs."""


def compare(
    runs: Iterable[Location] | Mapping[str, Iterable[Location] | Location],
    *,
    baseline: Location | None = None,
    stage: str | None = None,
    vote: bool = False,
    out: str | Path | None = None,
) -> Comparison:
    """Compare folders of runs or evaluations, on the problems that all of them have.

    In a list, those that differ only in seed form a group; a mapping names its own groups. `baseline` is a group's
    name or one of its folders, and by default the first. A run counts by its evaluation after `stage`, or else by its
    last. With `vote`, every group but the baseline answers each problem by a majority of as many samples as cost what
    one response of the baseline does. Given `out`, a page is written there.
    """
    if out is not None:
        check_page(Path(out))  # A bad name should fail before the traces are read.
    groups = find_groups(runs, stage)
    comparison = score_groups(groups, find_baseline(groups, baseline), vote)
    for warning in comparison.warnings:
        log.warning(warning)
    return comparison if out is None else replace(comparison, page=write_comparison(comparison, groups, Path(out)))


def write_comparison(comparison: Comparison, groups: Groups, out: Path, title: str = "Comparison") -> Path:
    colours = {name: colour(number) for number, name in enumerate(groups)}
    overall = comparison.scores[-len(groups) :]
    logs = {name: list(map(_logs, members)) for name, members in groups.items()}
    charts = [
        _accuracies(overall, colours),
        _differences(comparison, colours, "difference"),
        _rewards(overall, colours),
        _differences(comparison, colours, "reward_difference"),
        *(_against_cost(overall, colours, cost) for cost in _COSTS),
    ]
    return write_page(
        out,
        "comparison.html",
        title=title,
        kind="comparison",
        comparison=comparison,
        colours=colours,
        overall=overall,
        points=points,
        reward_difference=reward_difference,
        results=comparison_table(comparison.scores, comparison.baseline),
        charts=[chart for chart in charts if chart.data],
        held_out_charts=_held_out(groups, logs, colours),
        training_charts=_training(logs, colours),
        settings=_settings(groups),
    )


def _rows_axis(names: Sequence[str]) -> dict[str, Any]:
    return named_axis(names) | {"range": [len(names) - 0.5, -0.5]}


def _accuracies(overall: Sequence[GroupScore], colours: Mapping[str, str]) -> Chart:
    axis = _rows_axis([score.group for score in overall])
    chart = Chart("Accuracy", "With 95% intervals. Small rings are single seeds.", SHARE, axis, rows=len(overall))
    for place, score in enumerate(overall):
        own = colours[score.group]
        if score.accuracy:
            chart.add_estimates(score.group, own, [place], [score.accuracy], across=True)
        if len(score.by_seed) > 1:
            ring = {"color": own, "size": 6, "symbol": "circle-open"}
            places = [place + 0.2] * score.seeds
            chart.add(score.group, own, "one seed: %{x}", x=score.by_seed, y=places, mode="markers", marker=ring)
    return chart


def _rewards(overall: Sequence[GroupScore], colours: Mapping[str, str]) -> Chart:
    axis = _rows_axis([score.group for score in overall])
    chart = Chart("Mean reward", "With 95% intervals.", y=axis, rows=len(overall))
    for place, score in enumerate(overall):
        if score.reward_interval:
            intervals = [score.reward_interval]
            chart.add_estimates(
                score.group, colours[score.group], [place], intervals, across=True, describe=tables.reward
            )
    return chart


def _differences(comparison: Comparison, colours: Mapping[str, str], figure: str) -> Chart:
    title, axis, describe = _DIFFERENCES[figure]
    found = [score for score in comparison.scores if getattr(score, figure)]
    benchmarks = list(dict.fromkeys(score.data for score in found))
    others = list(dict.fromkeys(score.group for score in found))
    chart = Chart(
        f"{title} from {comparison.baseline}",
        "Paired, with 95% intervals. One that crosses the line leaves the sign open.",
        axis | {"rangemode": "tozero", "zeroline": True},
        _rows_axis(benchmarks if len(benchmarks) > 1 else others),
        rows=len(found),
    )
    for score in found:
        place: float = others.index(score.group)
        if len(benchmarks) > 1:  # The groups then share their benchmark's row.
            place = benchmarks.index(score.data) + 0.7 * ((place + 0.5) / len(others) - 0.5)
        differences = [getattr(score, figure)]
        chart.add_estimates(score.group, colours[score.group], [place], differences, across=True, describe=describe)
    return chart


def _against_cost(overall: Sequence[GroupScore], colours: Mapping[str, str], cost: str) -> Chart:
    # Both charts span the same tokens, so that what the paths save shows as a move to the left.
    tokens = titled("mean tokens", range=[0, 1.1 * max(score.total_tokens for score in overall)], hoverformat=",.0f")
    chart = Chart(*_COSTS[cost], tokens, SHARE)
    for score in overall:
        if score.accuracy:
            chart.add_estimates(score.group, colours[score.group], [getattr(score, cost)], [score.accuracy])
    return chart


def _logs(member: ComparedEvaluation) -> dict[str, StageLog]:
    stages = member.folder.stages_until(member.stage)
    return stage_logs(row for row in member.folder.run.metrics if row["stage"] in stages)


def _held_out(groups: Groups, logs: _Logs, colours: Mapping[str, str]) -> list[StepChart]:
    runs = [member.folder for members in groups.values() for member in members if member.folder.stages]
    if not any(run.run.step_results() for run in runs):
        return []
    found = {
        name: [held_out_points(member.folder, own) for member, own in zip(members, logs[name], strict=True)]
        for name, members in groups.items()
    }
    return held_out_charts(found, colours)


def _training(logs: _Logs, colours: Mapping[str, str]) -> list[StepChart]:
    runs = [(name, run) for name, own in logs.items() for run in own]
    parts = reward_parts(stage for _, run in runs for stage in run.values())
    charts = {metric: curve_chart(metric) for metric in (*_METRICS, *parts)}
    points_in_a_run = min(POINTS, max(_ALL_POINTS // len(runs), 20))
    for metric, chart in charts.items():
        for name, run in runs:
            for curve in curves(run, metric, points=points_in_a_run):
                chart.add_trend(name, colours[name], curve)
    return [chart for chart in charts.values() if chart.data]


def _settings(groups: Groups) -> TextTable:
    """The settings in which the groups differ. Each counts only among the groups that have its section.

    A lone evaluation has no recipe, so it is compared with runs by what their evaluations record.
    """
    firsts = {name: members[0] for name, members in groups.items()}
    any_lone = not all(member.recipe_settings for member in firsts.values())
    sections: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
    for name, member in firsts.items():
        own = member.recipe_settings | (member.evaluation_settings if any_lone else {})
        for section, values in own.items():
            sections[section][name] = redacted(values)
    rows = []
    for by_group in sections.values():
        for key in dict.fromkeys(key for values in by_group.values() for key in values):
            values = {name: own.get(key) for name, own in by_group.items()}
            if any(value != next(iter(values.values())) for value in values.values()):
                rows.append([Cell(key), *(Cell(_text(values[name]) if name in values else "") for name in groups)])
    return TextTable(["setting", *groups], rows, len(groups) + 1)


def _text(value: Any) -> str:
    if value is None:
        return "–"
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        value = ", ".join(value)
    return shortened(value if isinstance(value, str) else json.dumps(value, default=str), 300)
