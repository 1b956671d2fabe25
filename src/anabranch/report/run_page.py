"""`report.html`: one run or evaluation at a glance."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import tomli_w

from anabranch.core.wording import counted
from anabranch.report import tables
from anabranch.report.charts import colour
from anabranch.report.curves import StageLog, curves, stage_logs
from anabranch.report.folders import RunView, read_folder
from anabranch.report.groups import short_names
from anabranch.report.held_out import held_out_charts, held_out_points
from anabranch.report.page import write_page
from anabranch.report.redaction import redacted
from anabranch.report.responses import shown_problems
from anabranch.report.run_charts import CURVES, evaluation_charts, training_charts
from anabranch.storage.run_folder import BASE


def write_report(run_folder: str | Path, out: str | Path | None = None) -> Path:
    """Write the page of a run or an evaluation, by default as `report.html` in its folder, and return its path.

    It takes no lock, and shows whatever a run that is still going has written so far.
    """
    folder = read_folder(run_folder)
    out = Path(out or Path(run_folder).expanduser() / "report.html")
    logs = stage_logs(folder.run.metrics)
    names = dict.fromkeys([*(stage["name"] for stage in folder.stages), *logs, *folder.results])
    colours = {name: colour(number) for number, name in enumerate(names)} | {BASE: "quiet"}
    recipe = redacted(folder.recipe)
    problems, left_out = shown_problems(folder)
    held_out = held_out_points(folder, logs) if folder.stages and folder.run.step_results() else []
    merged = max((curve.merged for metric in CURVES for curve in curves(logs, metric, len)), default=1)
    return write_page(
        out,
        "report.html",
        title=short_names([folder.path])[folder.path],
        kind="run" if folder.run.exists() else "evaluation",
        folder=folder,
        logs=logs,
        settings=recipe,
        colours=colours,
        unfinished=_unfinished(folder),
        recent=_recent_means(logs),
        gaps=[gap for log in logs.values() for gap in log.values("logprob_gap")],
        seconds=sum(sum(log.values("time_step")) for log in logs.values()),
        results=tables.results_table(folder.results),
        evaluation_charts=evaluation_charts(folder.results, colours),
        held_out_charts=held_out_charts({"": [held_out]}, colours),
        training_charts=training_charts(logs, colours),
        merged=merged,
        problems=problems,
        left_out=left_out,
        recipe=tomli_w.dumps(recipe, multiline_strings=True)[:100_000],
    )


def _unfinished(folder: RunView) -> list[str]:
    evaluations = [f"The evaluation of {name}" for name in folder.evaluations if name not in folder.results]
    return evaluations + [f"Stage {stage['name']}" for stage in folder.stages if not folder.finished(stage["name"])]


def _recent_means(logs: dict[str, StageLog]) -> Iterator[tuple[str, str, str]]:
    """The title, value and note of each headline figure, for a run that has no evaluation."""
    for stage in list(logs)[-1:]:
        for metric in ("reward", "accuracy", "parallel_ratio", "loss"):
            recent = logs[stage].values(metric)[-10:]
            if recent:
                mean = fmean(recent)
                value = tables.number(mean, 3) if metric in ("reward", "loss") else tables.percent(mean)
                yield CURVES[metric][0], value, f"last {counted(len(recent), 'step')} of {stage}"
