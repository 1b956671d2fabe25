"""`report.html`: one run or evaluation at a glance."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import tomli_w
from markupsafe import Markup

from anabranch.errors import AnabranchError
from anabranch.report import examples, tables
from anabranch.report.charts import colour
from anabranch.report.curves import StageLog, curves, read_logs
from anabranch.report.examples import Example
from anabranch.report.folders import Folder, read_folder
from anabranch.report.groups import short_names
from anabranch.report.page import check_page, templates, write_page
from anabranch.report.redaction import redacted
from anabranch.report.run_charts import CURVES, evaluation_charts, overall, training_charts
from anabranch.report.tables import counted

# plotly takes about 5 MB of the 10 that a page may have, and the curves less than one.
_TRACE_BYTES = 3_000_000
_ROLLOUT_BYTES = 1_000_000
_PROBLEMS = 60
_KINDS = {"sft": "SFT", "grpo": "GRPO", "offline": "offline RL"}


class _Tile(NamedTuple):
    title: str
    value: str
    note: str


def write_report(run_folder: str | Path, out: str | Path | None = None) -> Path:
    """Write the page of a run or an evaluation, by default as `report.html` in its folder, and return its path.

    It takes no lock, and shows whatever a run that is still going has written so far.
    """
    folder = read_folder(run_folder)
    out = Path(out or Path(run_folder).expanduser() / "report.html")
    check_page(out)
    logs = read_logs(folder.path)
    names = dict.fromkeys([*(stage["name"] for stage in folder.stages), *logs, *folder.results])
    colours = {name: colour(number) for number, name in enumerate(names)} | {"base": "quiet"}
    recipe = redacted(folder.recipe)
    try:
        problems, left_out = _browser(folder)
    except KeyError as error:
        raise AnabranchError(f"A trace in {run_folder} has no {error}.") from None
    merged = max((curve.merged for metric in CURVES for curve in curves(logs, metric, len)), default=1)
    return write_page(
        out,
        "report.html",
        title=short_names([folder.path])[folder.path],
        kind="run" if (folder.path / "run.json").exists() else "evaluation",
        description=recipe.get("description", ""),
        facts=_facts(recipe),
        stages=[_stage(folder, stage, logs.get(stage["name"], StageLog())) for stage in folder.stages],
        colours=colours,
        unfinished=_unfinished(folder),
        tiles=_tiles(folder, logs),
        results=tables.results_table(folder.results),
        evaluation_charts=evaluation_charts(folder.results, colours),
        training_charts=training_charts(logs, colours),
        merged=merged,
        problems=problems,
        left_out=left_out,
        recipe=tomli_w.dumps(recipe, multiline_strings=True)[:100_000],
    )


def _facts(recipe: dict[str, Any]) -> list[str]:
    if not (model := recipe.get("model")):
        return []
    return [model.get("name", "a model from scratch"), f"{model.get('join')} join", f"seed {recipe.get('seed')}"]


def _stage(folder: Folder, stage: dict[str, Any], log: StageLog) -> dict[str, str]:
    if folder.finished(stage["name"]):
        state, steps = "done", counted(log.steps, "step")
    elif log.steps:
        state, steps = "going", f"step {log.steps:,}" + (f" of {stage['steps']:,}" if "steps" in stage else "")
    else:
        state, steps = "waiting", "not begun"
    return {"name": stage["name"], "state": state, "note": f"{_KINDS.get(stage['kind'], stage['kind'])} · {steps}"}


def _unfinished(folder: Folder) -> str | None:
    if waiting := [name for name in folder.evaluations if name not in folder.results]:
        return f"The evaluation of {waiting[0]} has not finished."
    if waiting := [stage["name"] for stage in folder.stages if not folder.finished(stage["name"])]:
        return f"Stage {waiting[0]} has not finished."
    return None


def _tiles(folder: Folder, logs: dict[str, StageLog]) -> list[_Tile]:
    tiles = []
    if folder.results:
        stage, scores = list(folder.results.items())[-1]
        last = overall(scores)
        after = "" if not folder.stages else " before training" if stage == "base" else f" after {stage}"
        if last.accuracy:
            data = last.data if len(scores) == 1 else f"{len(scores)} benchmarks"
            cell = tables.estimate(last.accuracy)
            tiles.append(_Tile(f"Accuracy{after}", cell.text, f"{cell.aside} on {data}"))
        if last.reward is not None:
            tiles.append(_Tile(f"Reward{after}", tables.number(last.reward, 3), "mean over the evaluation"))
        tiles.append(_Tile("Parallel ratio", tables.percent(last.parallel_ratio), "of responses have a block"))
        total = f"of {tables.number(last.total_tokens)} tokens in a response"
        tiles.append(_Tile("Critical path", tables.number(last.critical_tokens), total))
    elif logs:
        stage, log = list(logs.items())[-1]
        for metric in ("reward", "accuracy", "parallel_ratio", "loss"):
            if recent := log.values(metric)[-10:]:
                mean = fmean(recent)
                value = tables.number(mean, 3) if metric in ("reward", "loss") else tables.percent(mean)
                tiles.append(_Tile(CURVES[metric][0], value, f"last {counted(len(recent), 'step')} of {stage}"))
    if gaps := [max(log.values("logprob_gap")) for log in logs.values() if log.values("logprob_gap")]:
        tiles.append(_Tile("Log-probability gap", f"{max(gaps):.1e}".replace("e-0", "e-"), "largest of any step"))
    if seconds := sum(sum(log.values("time_step")) for log in logs.values()):
        time = f"{seconds / 3600:.1f} h" if seconds >= 5400 else f"{seconds / 60:.1f} min"
        tiles.append(_Tile("Training time", time, counted(sum(log.steps for log in logs.values()), "step")))
    return tiles


def _browser(folder: Folder) -> tuple[list[Markup], str]:
    """The problems as HTML, and a sentence on what is left out."""
    paths = examples.rollout_files(folder)
    with examples.indexed_evaluations(folder) as index:
        trained = _within(examples.rollout_examples(paths), _ROLLOUT_BYTES if index.places else _TRACE_BYTES)
        room = _TRACE_BYTES - sum(len(html.encode()) for _, html in trained.values())
        evaluated = _within(enumerate(islice(index.examples(), _PROBLEMS)), room)
    shown = []
    if index.places:
        stored = sum(len(offsets) for places in index.places.values() for offsets in places.values())
        responses = sum(len(example.responses) for example, _ in evaluated.values())
        shown.append(
            f"{len(evaluated):,} of {counted(len(index.places), 'evaluated problem')}, picked blindly, with "
            f"{responses:,} of the {counted(stored, 'response')}"
            + f" in {len(index.files)} of the {len(folder.evaluations)} evaluations"
            * (len(index.files) < len(folder.evaluations))
        )
    if paths:
        shown.append(f"rollouts from {len({step for step, _ in trained})} of {counted(len(paths), 'training step')}")
    problems = [html for part in (evaluated, trained) for _, (_, html) in sorted(part.items())]
    return problems, f"This page holds {', and '.join(shown)}. The rest are in the folder's JSON Lines files."


def _within(found: Iterable[tuple[Any, Example]], room: int) -> dict[Any, tuple[Example, Markup]]:
    """As many examples as fit in `room` bytes, each with its HTML."""
    template, kept, too_large = templates().get_template("problem.html"), {}, 0
    for key, example in found:
        html = Markup(template.render(example=example))
        if (size := len(html.encode())) <= room:
            kept[key], room = (example, html), room - size
        elif (too_large := too_large + 1) == 3:
            break
    return kept
