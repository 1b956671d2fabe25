"""`compare`, and the page that it writes."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from anabranch.core.progress import log
from anabranch.report import tables
from anabranch.report.charts import SHARE, Chart, colour, label, named_axis, titled
from anabranch.report.comparison import Comparison, GroupScore, comparison_table, points, score_groups
from anabranch.report.curves import POINTS, curves, stage_logs
from anabranch.report.groups import Groups, Location, find_baseline, find_groups
from anabranch.report.page import write_page
from anabranch.report.redaction import redacted
from anabranch.report.run_charts import curve_chart
from anabranch.report.tables import Cell, TextTable
from anabranch.report.typeset import shortened
from anabranch.storage.outputs import check_page

_METRICS = ("reward", "accuracy", "parallel_ratio", "block_position", "total_tokens", "loss")
_COSTS = {
    "total_tokens": ("Accuracy against tokens", "The work of a response: all of its paths count."),
    "critical_tokens": ("Accuracy against critical path", "Its latency: only a block's longest path counts."),
}
_ALL_POINTS = 12_000
"""The most points in a chart that has a curve for every run."""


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
    charts = [
        _accuracies(overall, colours),
        _differences(comparison, colours),
        *(_against_cost(overall, colours, cost) for cost in _COSTS),
    ]
    return write_page(
        out,
        "comparison.html",
        title=title,
        kind="comparison",
        comparison=comparison,
        colours=colours,
        overall=[(score, tables.estimate(score.accuracy), points(score.difference)) for score in overall],
        results=comparison_table(comparison.scores, comparison.baseline),
        charts=[chart for chart in charts if chart.data],
        training_charts=_training(groups, colours),
        settings=_settings(groups),
    )


def _accuracies(overall: Sequence[GroupScore], colours: Mapping[str, str]) -> Chart:
    axis = named_axis([score.group for score in overall]) | {"range": [len(overall) - 0.5, -0.5]}
    chart = Chart("Accuracy", "With 95% intervals. Small rings are single seeds.", SHARE, axis, rows=len(overall))
    for place, score in enumerate(overall):
        if score.accuracy:
            chart.add_estimates(score.group, colours[score.group], [place], [score.accuracy], across=True)
        if len(score.by_seed) > 1:
            ring = {"color": colours[score.group], "size": 6, "symbol": "circle-open"}
            seeds = {"x": score.by_seed, "y": [place + 0.2] * score.seeds, "name": label(score.group)}
            chart.data.append(seeds | {"mode": "markers", "marker": ring, "hoverinfo": "x+name"})
    return chart


def _differences(comparison: Comparison, colours: Mapping[str, str]) -> Chart:
    found = [(score, score.difference) for score in comparison.scores if score.difference]
    benchmarks = list(dict.fromkeys(score.data for score, _ in found))
    others = list(dict.fromkeys(score.group for score, _ in found))
    rows = benchmarks if len(benchmarks) > 1 else others
    chart = Chart(
        f"Difference from {comparison.baseline}",
        "Paired, with 95% intervals. One that crosses the line leaves the sign open.",
        {"tickformat": ".3~%", "hoverformat": "+.1%", "rangemode": "tozero"},
        named_axis(rows) | {"range": [len(rows) - 0.5, -0.5]},
        rules={0},
        rows=len(found),
    )
    for score, difference in found:
        place: float = others.index(score.group)
        if len(benchmarks) > 1:  # The groups then share their benchmark's row.
            place = benchmarks.index(score.data) + 0.7 * ((place + 0.5) / len(others) - 0.5)
        chart.add_estimates(score.group, colours[score.group], [place], [difference], across=True, hoverinfo="x+name")
    return chart


def _against_cost(overall: Sequence[GroupScore], colours: Mapping[str, str], cost: str) -> Chart:
    # Both charts span the same tokens, so that what the paths save shows as a move to the left.
    tokens = titled("mean tokens", range=[0, 1.1 * max(score.total_tokens for score in overall)], hoverformat=",.0f")
    chart = Chart(*_COSTS[cost], tokens, SHARE)
    for score in overall:
        if score.accuracy:
            chart.add_estimates(score.group, colours[score.group], [getattr(score, cost)], [score.accuracy])
    return chart


def _training(groups: Groups, colours: Mapping[str, str]) -> list[Chart]:
    charts = {metric: curve_chart(metric) for metric in _METRICS}
    runs = sum(map(len, groups.values()))
    points_in_a_run = min(POINTS, max(_ALL_POINTS // runs, 20))
    for name, members in groups.items():
        for member in members:
            stages = member.folder.stages_until(member.stage)
            logs = stage_logs(row for row in member.folder.run.metrics if row["stage"] in stages)
            for metric, chart in charts.items():
                for curve in curves(logs, metric, points=points_in_a_run):
                    chart.add_trend(name, colours[name], curve)
    return [chart for chart in charts.values() if chart.data]


def _settings(groups: Groups) -> TextTable:
    """The keys in which the groups differ. A stage's key counts only among the groups that have the stage."""
    settings = {name: redacted(members[0].settings) for name, members in groups.items()}
    rows = []
    for key in dict.fromkeys(key for own in settings.values() for key in own):
        stage = key.split(".")[1] if key.startswith("stage.") else None
        concerned = {
            name: _text(own.get(key)) for name, own in settings.items() if stage in (None, *own.get("stages", ()))
        }
        if len(set(concerned.values())) > 1:
            rows.append([Cell(key), *(Cell(concerned.get(name, "")) for name in groups)])
    return TextTable(["setting", *groups], rows, len(groups) + 1)


def _text(value: Any) -> str:
    if value is None:
        return "–"
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        value = ", ".join(value)
    return shortened(value if isinstance(value, str) else json.dumps(value, default=str), 300)
