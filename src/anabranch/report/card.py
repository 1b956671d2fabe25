"""The model card of an exported model: what it is, how to run it, what it scored, and the recipe that made it."""

import json
import re
from dataclasses import dataclass
from typing import Any

import tomli_w
from huggingface_hub import EvalResult, ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from anabranch.core.settings import Prompt, Sampling
from anabranch.report import tables
from anabranch.report.curves import read_logs
from anabranch.report.folders import Folder
from anabranch.report.redaction import redacted
from anabranch.report.tables import Cell, Table
from anabranch.report.typeset import visible

_HUB_ID = re.compile(r"\w[\w.-]*(?:/\w[\w.-]*)?")


@dataclass(frozen=True, kw_only=True)
class Exported:
    """What the card needs to know of the model itself."""

    name: str
    stage: str
    parameters: int
    precision: str
    branches: bool
    sampling: Sampling
    messages: list[dict[str, str]]
    """What the model is sent, with `{problem}` for the problem."""
    templated: bool
    prompt: Prompt


def model_card(folder: Folder, model: Exported) -> str:
    names = [stage["name"] for stage in folder.stages]
    made_it = names[: names.index(model.stage) + 1]
    recipe = redacted(folder.recipe | {"stage": folder.stages[: len(made_it)]})
    source = folder.recipe["model"].get("name", "")
    base = source if _HUB_ID.fullmatch(source) else None
    results = {stage: scores for stage, scores in folder.results.items() if stage in ("base", *made_it)}
    environment = Environment(
        loader=PackageLoader("anabranch.report"), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"markdown": _markdown, "plain": _plain, "fenced": _fenced}
    card = environment.get_template("card.md").render(
        front_matter=_front_matter(folder, model, base),
        model=model,
        recipe=recipe,
        base=base,
        chat_arguments=json.dumps(redacted(model.prompt.chat_arguments)) if model.prompt.chat_arguments else None,
        messages=[message | {"content": redacted(message["content"], "template")} for message in model.messages],
        cold_start=any(stage["kind"] == "sft" for stage in recipe["stage"]),
        results=tables.results_table(results),
        evaluated=model.stage in results,
        stages=_stages(folder, recipe["stage"]),
        toml=tomli_w.dumps(recipe, multiline_strings=True),
    )
    return visible(card) + "\n"


def _front_matter(folder: Folder, model: Exported, base: str | None) -> str:
    results = [
        EvalResult("text-generation", score.data, score.data, "accuracy", round(100 * score.accuracy.value, 2))
        for score in folder.results.get(model.stage, ())
        if score.accuracy
    ]
    return ModelCardData(
        model_name=model.name if results else None,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["anabranch", *["parallel-reasoning"] * model.branches],
        base_model=base,
        eval_results=results or None,
    ).to_yaml()


def _stages(folder: Folder, stages: list[dict[str, Any]]) -> Table:
    logs = read_logs(folder.path)
    rows: list[dict[str, Cell | str]] = [
        {
            "stage": stage["name"],
            "kind": stage["kind"],
            "data": stage["data"]["source"],
            "reward": reward if isinstance(reward := stage.get("reward", ""), str) else "a schedule",
            "steps": tables.number(logs[stage["name"]].steps) if stage["name"] in logs else "",
            "batch": str(stage.get("batch", "")),
            "learning rate": str(stage.get("lr", "")),
        }
        for stage in stages
    ]
    return tables.table(rows, labels=4)


def _markdown(table: Table) -> str:
    rule = ["---" if column < table.labels else "--:" for column in range(len(table.headers))]
    rows = [map(_plain, table.headers), rule, *(map(_plain, row) for row in table.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _plain(text: object) -> str:
    """On one line, and with no meaning in Markdown."""
    return re.sub(r"[\\`*_\[\]<>|#&$]", r"\\\g<0>", " ".join(str(text).split()))


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
