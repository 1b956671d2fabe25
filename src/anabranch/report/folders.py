"""One view of a run and of a lone evaluation, which a report or a comparison treats as a run without stages."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from anabranch.errors import AnabranchError
from anabranch.evaluation.scores import Score
from anabranch.storage.evaluation_folder import EvaluationFolder
from anabranch.storage.run_folder import BASE, RunFolder


@dataclass(frozen=True)
class RunView:
    run: RunFolder
    recipe: dict[str, Any]
    stages: list[dict[str, Any]]
    """The recipe's stages, or none for an arm of a study that only evaluates the model."""
    results: dict[str, list[Score]]
    """The scores of each finished evaluation, in order. Evaluations during a stage are not among them."""
    evaluations: dict[str, EvaluationFolder]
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

    def reward_of(self, stage: str) -> Any:
        """The setting of the reward that a stage's evaluations report, if the recipe has one."""
        own = self.stages_until(stage).get(stage, {})
        return self.recipe.get("eval", {}).get("reward") or own.get("reward")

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
            run.check_own()
            recipe, rows = run.recipe(), run.results()
            stages = [] if run.state().get("untrained") else recipe.get("stage", [])
            names = [BASE, *(stage["name"] for stage in stages)]
            evaluations = {name: run.evaluation(name) for name in names if run.evaluation(name).exists()}
        else:
            evaluation.header()  # This refuses a later release's format.
            recipe, stages, rows, evaluations = {}, [], {path.name: evaluation.results()}, {path.name: evaluation}
        results = {name: list(map(Score.from_row, own)) for name, own in rows.items() if own}
    except (KeyError, TypeError, AttributeError) as error:
        raise AnabranchError(f"The recipe or the results in {given} are damaged: {error!r}") from None
    return RunView(run, recipe, stages, results, evaluations)
