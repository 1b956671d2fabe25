"""What a run does beside training: it evaluates, and it passes its rows on to trackers and callbacks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from anabranch.core.progress import log
from anabranch.distributed.mesh import Mesh
from anabranch.errors import AnabranchError
from anabranch.evaluation.runner import Evaluator
from anabranch.evaluation.scores import Score
from anabranch.model.model import Model
from anabranch.recipes import resume
from anabranch.recipes.callbacks import Callbacks
from anabranch.recipes.inputs import Inputs
from anabranch.recipes.recipe import Recipe
from anabranch.recipes.tracking import Trackers
from anabranch.storage.run_folder import BASE, RunFolder, evaluation_name
from anabranch.training.samplers import Samplers
from anabranch.training.settings import Stage


@dataclass(frozen=True)
class Monitor:
    """Every rank makes the same calls. A `stage` of None stands for the model before any stage."""

    recipe: Recipe
    inputs: Inputs
    folder: RunFolder
    mesh: Mesh
    trackers: Trackers
    callbacks: Callbacks

    def lacks_evaluation(self, stage: Stage | None, step: int | None = None) -> bool:
        lacks = partial(resume.lacks_evaluation, self.folder, self.recipe, self.inputs, stage, step)
        return bool(self.inputs.benchmarks) and self.mesh.world.on_first(lacks)

    def evaluate(self, model: Model, samplers: Samplers, stage: Stage | None, step: int | None = None) -> bool:
        """Evaluate the model after a step of the stage or at its end, unless that is done.

        Return whether a callback ends the stage.
        """
        if not self.lacks_evaluation(stage, step):
            return False
        name = stage.name if stage else BASE
        prompt, sampling = self.recipe.evaluated_as(stage, model.tokenizer.grammar)
        folder, on_first = self.folder.evaluation(name, step), self.mesh.world.on_first
        if stage and step is None:  # The weights that the stage hands on may have been evaluated already.
            on_first(lambda: folder.copy_from(self.folder.evaluation(name, self._final_step(name))))
        with samplers.on(model) as (sampled, sampler):
            evaluator = Evaluator(sampled, self.inputs.benchmarks, self.inputs.scorer(stage), prompt, sampling)
            on_first(partial(folder.claim, evaluator.identity, replace=True))
            title = f"eval {name}" if step is None else f"eval {name}, step {step}"
            scores = evaluator.run(sampler, folder, title, self.mesh).scores
        return on_first(lambda: self._publish(stage, step, scores))

    def rescore(self) -> None:
        """Bring evaluations up to date where that needs no model, as it must for those that were made during stages."""
        stages = {BASE: None, **{stage.name: stage for stage in self.recipe.stage}}

        def rescore() -> None:
            for name, step in dict.fromkeys((row["stage"], row.get("step")) for row in self.folder.result_rows()):
                outdated = resume.outdated(self.folder, self.inputs, stages[name], step) if name in stages else []
                folder = self.folder.evaluation(name, step)
                if not outdated or (step is None and outdated != ["rules"]):
                    continue
                scorer = self.inputs.scorer(stages[name])
                if evaluation := scorer.rescore(folder, self.inputs.evaluation_problems):
                    self._store(stages[name], step, evaluation.scores)
                elif step:
                    log.warning(f"Step {step}'s scores are outdated and dropped, as {folder.path} lacks its traces.")
                    self.folder.set_results(name, [], step)

        self.mesh.world.on_first(rescore)

    def on_row(self, row: dict[str, Any]) -> bool:
        self.trackers.add(row["stage"], row["step"], row)
        return self.mesh.world.on_first(lambda: self.callbacks.notify([row]))

    def _publish(self, stage: Stage | None, step: int | None, scores: Sequence[Score]) -> bool:
        rows = self._store(stage, step, scores)
        figures = {f"{score.data}/{key}": value for score in scores for key, value in score.to_row().items()}
        self.trackers.add("evaluation", sum(self.folder.steps_logged().values()), figures)
        return self.callbacks.notify(rows)

    def _store(self, stage: Stage | None, step: int | None, scores: Sequence[Score]) -> list[dict[str, Any]]:
        self._check_rewards(stage, step, scores)
        name = stage.name if stage else BASE
        kept = {"kept_step": self.folder.noted("kept", name)} if stage and stage.keep == "best" and not step else {}
        rows = self.folder.set_results(name, [score.to_row() | kept for score in scores], step)
        resume.record_evaluation(self.folder, self.inputs, stage, step)
        return rows

    def _check_rewards(self, stage: Stage | None, step: int | None, scores: Sequence[Score]) -> None:
        """A stage's reward need not suit every benchmark. But where it has worked before, its failure is an outage."""
        reward, noted = self.inputs.evaluation_digests(stage).get("reward"), self.folder.state().get("evaluations", {})
        rewarded = {
            row["data"]
            for row in self.folder.result_rows()
            if row["reward"] is not None
            and noted.get(evaluation_name(row["stage"], row.get("step")), {}).get("reward") == reward
        }
        if reward and (failed := [each.data for each in scores if each.reward is None and each.data in rewarded]):
            raise AnabranchError(f"The reward failed on {', '.join(failed)}, which it has scored before.")
        has_figure = any(each.accuracy is not None or each.reward is not None for each in scores)
        if stage and stage.keep == "best" and step and not has_figure:
            raise AnabranchError(f"The evaluation of step {step} has no accuracy or reward for keep = 'best' to go by.")

    def _final_step(self, stage: str) -> int:
        return self.folder.noted("kept", stage) or self.folder.steps_logged().get(stage, 0)
