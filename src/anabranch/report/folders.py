"""One view of a run and of a lone evaluation, which a report or a comparison treats as a run without stages."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from anabranch.core.decision import DEFAULT_ROUNDS
from anabranch.core.settings import Prompt, Sampling
from anabranch.core.wording import counted
from anabranch.errors import AnabranchError
from anabranch.evaluation.scores import Score
from anabranch.storage.evaluation_folder import EvaluationFolder
from anabranch.storage.run_folder import BASE, RunFolder

_DIGEST = re.compile(r"\b([0-9a-f]{6})[0-9a-f]{10}\b(?::(\w+))?")


class EvaluationView(EvaluationFolder):
    """An evaluation's folder, with what made it in the words that a user knows."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        run = RunFolder(path.parent.parent)
        self.owner = run if run.exists() and run.evaluation(path.name).path == path else None
        noted = self.owner and self.owner.noted("evaluations", path.name)  # Release 0.1.0 named a reward only there.
        record = (noted or {}) | (self.header() if self.exists() else {})

        model, given = record.get("model"), record.get("sampling", {})
        self.is_earliest = not isinstance(model, Mapping)
        self.model: dict[str, Any] = {"weights": str(model)} if self.is_earliest else record["model"]
        """The digest of the weights, and what else decides their output, such as the precision and the server.

        An endpoint's model has only a name, and a digest of what the server lists about it.
        """
        self.model_name = f"{path.name}, of the run {run.path.name}" if self.owner else record.get("model_name")
        self.seed: int = given.get("seed", 0)
        self.grader = _function_name(record.get("grader") or "math")
        self.reward = reward_name(record)
        self.strategy: str | None = None
        if name := given.get("strategy"):
            rounds = f" in {counted(given.get('rounds', DEFAULT_ROUNDS), 'round')}" if name == "aggregate" else ""
            self.strategy = f"{name} over up to {counted(given['candidates'], 'candidate')}{rounds}"

        self.unknown = [] if "weights" in self.model else [key for key in Sampling.model_fields if key not in given]
        """The keys of the sampling that an endpoint was left to choose."""

        prompt = Prompt().model_dump() | record.get("prompt", {})
        sampling = {key: given.get(key, value) for key, value in Sampling() if key not in ("seed", *self.unknown)}
        judging = {"strategy": self.strategy, "grader": self.grader, "grader version": int(record.get("rules", 1))}
        self.protocol: dict[str, Any] = {"prompt": prompt.pop("template"), **prompt, **sampling, **judging}
        """The prompt, the sampling without its seed, and the grader, with the defaults that the header leaves out."""


@dataclass(frozen=True)
class RunView:
    run: RunFolder
    recipe: dict[str, Any]
    stages: list[dict[str, Any]]
    """The recipe's stages, or none for an arm of a study that only evaluates the model."""
    results: dict[str, list[Score]]
    """The scores of each finished evaluation, in order. Evaluations during a stage are not among them."""
    evaluations: dict[str, EvaluationView]
    """Each evaluation that has begun, in order."""

    @property
    def path(self) -> Path:
        return self.run.path

    def stages_until(self, last: str) -> dict[str, dict[str, Any]]:
        """The stages that made the model of stage `last`, by name."""
        names = [stage["name"] for stage in self.stages]
        count = names.index(last) + 1 if last in names else 0
        return {stage["name"]: stage for stage in self.stages[:count]}

    @cached_property
    def kept_steps(self) -> dict[str, int]:
        """For each stage that handed on its best model and not its last, the step of that model."""
        kept = {stage: rows[0].get("kept_step") for stage, rows in self.run.results().items()} if self.stages else {}
        return {stage: step for stage, step in kept.items() if step is not None}

    @property
    def rewards(self) -> dict[str, str | None]:
        return {name: evaluation.reward for name, evaluation in self.evaluations.items()}

    def finished(self, stage: str) -> bool:
        return self.run.is_trained(stage) or stage in self.results


def read_folder(given: str | Path) -> RunView:
    path = Path(given).expanduser().resolve()
    run, evaluation = RunFolder(path), EvaluationFolder(path)
    if not path.is_dir():
        raise AnabranchError(f"{given} is not a folder. Name the folder of a run or of an evaluation.")
    if not run.exists() and not evaluation.exists():
        raise AnabranchError(f"{given} holds neither a run nor an evaluation.")
    try:
        if run.exists():
            recipe, rows = run.recipe(), run.results()
            stages = [] if run.state().get("untrained") else recipe.get("stage", [])
            has_base = BASE in rows or recipe.get("eval", {}).get("base", True)  # A run may give it up halfway.
            names = [BASE] * has_base + [stage["name"] for stage in stages]
            views = {name: EvaluationView(run.evaluation(name).path) for name in names}
            evaluations = {name: view for name, view in views.items() if view.exists()}
        else:
            recipe, stages, rows = {}, [], {path.name: evaluation.results()}
            evaluations = {path.name: EvaluationView(path)}
        results = {name: list(map(Score.from_row, own)) for name, own in rows.items() if own}
    except (KeyError, TypeError, AttributeError) as error:
        raise AnabranchError(f"The recipe or the results in {given} are damaged: {error!r}") from None
    return RunView(run, recipe, stages, results, evaluations)


def reward_name(record: Mapping[str, Any]) -> str | None:
    """A name that no other reward has, or None if none is recorded. A reward may read its grader's verdict."""
    name, grader = record.get("reward"), record.get("grader") or "math"
    return name and _function_name(name) + ("" if grader == "math" else f" under {_function_name(grader)}")


def _function_name(digests: str) -> str:
    """A user's function keeps enough of its digest to tell two versions of it apart."""
    names = (_DIGEST.sub(lambda found: f"{found[2] or 'function'} ({found[1]})", each) for each in digests.split())
    return " and ".join(dict.fromkeys(names))
