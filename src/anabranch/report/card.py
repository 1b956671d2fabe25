"""The model card of an exported model: what it is, how to run it, what it scored, and the recipe that made it."""

import json
import re
from dataclasses import dataclass

import tomli_w
from huggingface_hub import EvalResult, ModelCardData

from anabranch.core.settings import Prompt, Sampling
from anabranch.evaluation.scores import Score
from anabranch.report import tables
from anabranch.report.folders import RunView
from anabranch.report.page import templates
from anabranch.report.redaction import redacted
from anabranch.report.tables import TextTable
from anabranch.report.typeset import visible
from anabranch.storage.run_folder import BASE

_HUB_ID = re.compile(r"\w[\w.-]*(?:/\w[\w.-]*)?")


@dataclass(frozen=True, kw_only=True)
class Exported:
    """What the card needs to know of the model itself."""

    name: str
    stage: str
    step: int | None = None
    """That of the checkpoint, if the model is not the one that its stage handed on."""
    parameters: int
    precision: str
    branches: bool
    flat: bool = False
    """Whether it was trained on flat text."""
    calls: bool = False
    """Whether it calls tools by tags."""
    sampling: Sampling
    messages: list[dict[str, str]]
    """What the model is sent, with `{problem}` for the problem."""
    templated: bool
    prompt: Prompt


def model_card(folder: RunView, model: Exported) -> str:
    stages = folder.stages_until(model.stage)
    recipe = redacted(folder.recipe | {"stage": list(stages.values())})
    source = folder.recipe.get("model", {}).get("name", "")
    base = source if _HUB_ID.fullmatch(source) else None
    results = {stage: scores for stage, scores in folder.results.items() if stage in (BASE, *stages)}
    steps = folder.run.steps_logged() if stages else {}
    if model.step is not None:  # The stage's results are those of other weights.
        results.pop(model.stage, None)
        steps[model.stage] = model.step
    strategy = next((each.strategy for each in folder.evaluations.values()), None)
    templates().filters |= {"markdown": _markdown, "plain": _plain, "fenced": _fenced}
    template = templates().get_template("card.md")
    card = template.render(
        front_matter=_front_matter(results.get(model.stage, []), model, base, strategy),
        model=model,
        recipe=recipe,
        base=base,
        chat_arguments=json.dumps(redacted(model.prompt.chat_arguments)) if model.prompt.chat_arguments else None,
        messages=[message | {"content": redacted(message["content"], "template")} for message in model.messages],
        results=tables.results_table(results, folder.rewards),
        strategy=strategy,
        evaluated=model.stage in results,
        steps=steps,
        toml=tomli_w.dumps(recipe, multiline_strings=True),
    )
    return visible(card) + "\n"


def _front_matter(scores: list[Score], model: Exported, base: str | None, strategy: str | None) -> str:
    metric = f"accuracy by {strategy}" if strategy else "accuracy"
    tags = ["anabranch", "parallel-reasoning"] if model.branches else ["anabranch"]
    results = [
        EvalResult("text-generation", score.data, score.data, metric, round(100 * score.accuracy.value, 2))
        for score in scores
        if score.accuracy
    ]
    return ModelCardData(
        model_name=model.name if results else None,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=tags,
        base_model=base,
        eval_results=results or None,
    ).to_yaml()


def _markdown(table: TextTable) -> str:
    rule = ["---" if column < table.labels else "--:" for column in range(len(table.headers))]
    rows = [map(_plain, table.headers), rule, *(map(_plain, row) for row in table.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _plain(text: object) -> str:
    """The text on one line, with whatever has a meaning in Markdown escaped."""
    return re.sub(r"[\\`*_\[\]<>|#&$]", r"\\\g<0>", " ".join(str(text).split()))


def _fenced(text: str, language: str) -> str:
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
