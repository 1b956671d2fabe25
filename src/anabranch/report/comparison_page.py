"""`compare`, and the page that it writes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from anabranch.core.progress import log
from anabranch.evaluation.statistics import Estimate
from anabranch.report import tables
from anabranch.report.charts import SHARE, Chart, Point, colour
from anabranch.report.comparison import Comparison, comparison_table, points, reward_difference, score_groups
from anabranch.report.curves import StageLog, stage_logs, training_charts
from anabranch.report.groups import Groups, Location, find_baseline, find_groups
from anabranch.report.held_out import held_out_charts
from anabranch.report.page import write_page
from anabranch.report.redaction import redacted
from anabranch.report.tables import Cell, TextTable
from anabranch.storage.outputs import check_page

_METRICS = ("reward", "accuracy", "parallel_ratio", "block_position", "total_tokens", "loss", "teacher_kl")
_COSTS = {
    "total_tokens": ("Accuracy against tokens", "The work of a response: all of its paths count."),
    "critical_tokens": ("Accuracy against critical path", "Its latency: only a block's longest path counts."),
}
_AROUND_ZERO = {"rangemode": "tozero", "zeroline": True}
_DIFFERENCE_OF_SHARES = SHARE | _AROUND_ZERO | {"minallowed": -1.04}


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
    logs = _logs(groups)
    return write_page(
        out,
        "comparison.html",
        title=title,
        kind="comparison",
        comparison=comparison,
        colours={name: colour(number) for number, name in enumerate(groups)},
        overall=comparison.scores[-len(groups) :],
        points=points,
        reward_difference=reward_difference,
        results=comparison_table(comparison.scores, comparison.baseline),
        charts=_charts(comparison),
        held_out_charts=held_out_charts(logs, by_group=True),
        training_charts=training_charts(logs, _METRICS, detailed=False),
        settings=_settings(groups),
    )


def _charts(comparison: Comparison) -> list[Chart]:
    overall = comparison.scores[-len(comparison.groups) :]

    def across(
        title: str, caption: str, axis: Mapping[str, Any], figure: str, text: Callable[[Estimate], Cell]
    ) -> Chart:
        """Differences are drawn for each benchmark, and other figures only for the average."""
        by_benchmark = figure.endswith("difference") and len(comparison.scores) > len(overall)
        chart = Chart(title, caption, values=axis, across=True)
        for score in comparison.scores if by_benchmark else overall:
            if estimate := getattr(score, figure):
                place = score.data if by_benchmark else score.group
                chart.points.append(Point(score.group, place, estimate, str(text(estimate))))
        return chart

    accuracy = across("Accuracy", "With 95% intervals. Rings are single seeds.", SHARE, "accuracy", tables.estimate)
    for score in overall:
        for share in score.by_seed if score.seeds > 1 else ():
            accuracy.points.append(Point(score.group, score.group, share, f"one seed: {share:.1%}", "circle-open"))
    paired = "Paired, with 95% intervals. One that crosses the line leaves the sign open."
    against = f"from {comparison.baseline}"
    charts = [accuracy, across(f"Difference {against}", paired, _DIFFERENCE_OF_SHARES, "difference", points)]
    rewards = across("", "With 95% intervals.", {}, "reward_interval", tables.reward)
    names = {score.group: score.reward_name for score in overall}
    for name in filter(None, dict.fromkeys(names.values())):
        own = [point for point in rewards.points if names[point.series] == name]
        charts.append(replace(rewards, title=f"Mean reward: {name}", points=own))
    charts.append(
        across(f"Difference in reward {against}", paired, _AROUND_ZERO, "reward_difference", reward_difference)
    )
    # Both charts span the same tokens, so that what the paths save shows as a move to the left.
    tokens = {"title": "mean tokens", "range": [0, 1.1 * max(score.total_tokens or 0 for score in overall)]}
    for cost, (title, caption) in _COSTS.items():
        costs = {score.group: getattr(score, cost) for score in overall}
        drawn = (point for point in accuracy.points if point.symbol == "circle" and costs[point.series])
        own = [point._replace(place=costs[point.series]) for point in drawn]
        charts.append(Chart(title, caption, own, SHARE, tokens))
    return [chart for chart in charts if chart.points]


def _logs(groups: Groups) -> list[StageLog]:
    """The stages that made each compared model, in an order that puts the charts' panels in that of training."""
    logs = [
        own
        for name, members in groups.items()
        for member in members
        for own in stage_logs(member.folder, name).values()
        if own.name in member.folder.stages_until(member.stage)
    ]
    latest = {own.name: own.position for own in sorted(logs, key=lambda own: own.position)}
    return sorted(logs, key=lambda own: latest[own.name])


def _settings(groups: Groups) -> TextTable:
    """The settings in which the groups differ. Each counts only among the groups that have its section.

    A lone evaluation has no recipe, so it is compared with runs by what their evaluations record.
    """
    any_lone = not all(members[0].folder.recipe for members in groups.values())
    sections: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
    for name, members in groups.items():
        for section, values in members[0].settings(recorded=any_lone).items():
            sections[section][name] = redacted(values)
    rows = []
    for by_group in sections.values():
        for key in dict.fromkeys(key for values in by_group.values() for key in values):
            values = {name: own.get(key) for name, own in by_group.items()}
            if any(value != next(iter(values.values())) for value in values.values()):
                texts = [tables.setting(values[name]) if name in values else "" for name in groups]
                rows.append(list(map(Cell, [key, *texts])))
    return TextTable(["setting", *groups], rows, len(groups) + 1)
