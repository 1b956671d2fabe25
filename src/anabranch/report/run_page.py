"""`report.html`: one run or evaluation at a glance."""

from pathlib import Path

import tomli_w

from anabranch.report import tables
from anabranch.report.charts import colour
from anabranch.report.curves import METRICS, POINTS, stage_logs, training_charts
from anabranch.report.evaluation_charts import evaluation_charts
from anabranch.report.folders import EvaluationView, read_folder
from anabranch.report.groups import short_names
from anabranch.report.held_out import held_out_charts
from anabranch.report.page import write_page
from anabranch.report.redaction import redacted
from anabranch.report.responses import shown_problems
from anabranch.storage.run_folder import BASE


def write_report(run_folder: str | Path, out: str | Path | None = None) -> Path:
    """Write the page of a run or an evaluation, by default as `report.html` in its folder, and return its path.

    It takes no lock, and shows whatever a run that is still going has written so far.
    """
    folder = read_folder(run_folder)
    out = Path(out or Path(run_folder).expanduser() / "report.html")
    logs = stage_logs(folder)
    names = dict.fromkeys([*(stage["name"] for stage in folder.stages), *logs, *folder.results])
    colours = {name: colour(number) for number, name in enumerate(names)} | {BASE: "quiet"}
    recipe = redacted(folder.recipe)
    problems, left_out = shown_problems(folder)
    last = next(reversed(folder.evaluations.values()), None)
    unfinished = [f"The evaluation of {name}" for name in folder.evaluations if name not in folder.results]
    unfinished += [f"Stage {stage['name']}" for stage in folder.stages if not folder.finished(stage["name"])]
    return write_page(
        out,
        "report.html",
        title=short_names([folder.path])[folder.path],
        kind="run" if folder.run.exists() else "evaluation",
        folder=folder,
        logs=logs,
        settings=recipe,
        strategy=last and last.strategy,
        lone=_settings(last) if last and not folder.run.exists() else None,
        colours=colours,
        unfinished=unfinished,
        gaps=[gap for log in logs.values() for gap in log.values("logprob_gap")],
        seconds=sum(sum(log.values("time_step")) for log in logs.values()),
        results=tables.results_table(folder.results, folder.rewards),
        evaluation_charts=evaluation_charts(folder.results),
        held_out_charts=held_out_charts(list(logs.values()), by_group=False),
        training_charts=training_charts(list(logs.values()), METRICS, detailed=True),
        most_points=POINTS,
        problems=problems,
        left_out=left_out,
        recipe=tomli_w.dumps(recipe, multiline_strings=True)[:100_000],
    )


def _settings(evaluation: EvaluationView) -> dict[str, str]:
    """What made an evaluation that has no recipe to say so."""
    settings = (
        evaluation.model | evaluation.protocol | ({} if "seed" in evaluation.unknown else {"seed": evaluation.seed})
    )
    if evaluation.model_name:
        settings = {"model": evaluation.model_name} | settings
    return {key: tables.setting(value, 4000) for key, value in redacted(settings).items()}
