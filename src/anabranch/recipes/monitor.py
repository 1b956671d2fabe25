"""What a run does beside training: it evaluates, and it passes its rows on to trackers and callbacks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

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
from anabranch.storage.run_folder import BASE, RunFolder
from anabranch.training.samplers import Samplers
from anabranch.training.settings import Stage
from anabranch.training.step import BeforeUpdate


@dataclass(frozen=True)
class RunMonitor:
    """Every rank makes the same calls. A `stage` of None stands for the model before any stage."""

    recipe: Recipe
    inputs: Inputs
    folder: RunFolder
    mesh: Mesh
    trackers: Trackers
    callbacks: Callbacks

    def lacks_evaluation(self, stage: Stage | None, step: int | None = None) -> bool:
        is_evaluated = partial(resume.is_evaluated, self.folder, self.inputs, stage, step)
        return bool(self.inputs.benchmarks) and not self.mesh.world.on_first(is_evaluated)

    def evaluate(self, model: Model, samplers: Samplers, stage: Stage | None, step: int | None = None) -> None:
        """Evaluate the model as it is after a step of the stage, or else at its end."""
        name = stage.name if stage else BASE
        prompt, sampling = self.recipe.evaluated_as(stage, model.tokenizer.grammar)
        folder, on_first = self.folder.evaluation(name, step), self.mesh.world.on_first
        if stage and step is None:  # The weights that the stage hands on may have been evaluated already.
            on_first(lambda: folder.copy_from(self.folder.evaluation(name, self._step_handed_on(name))))
        with samplers.on(model) as (sampled, sampler):
            evaluator = Evaluator(sampled, self.inputs.benchmarks, self.inputs.scorer(stage), prompt, sampling)
            on_first(partial(folder.claim, evaluator.identity, replace=True))
            title = f"eval {name}" if step is None else f"eval {name}, step {step}"
            scores = evaluator.run(sampler, folder, title, self.mesh).scores
        on_first(lambda: self._publish(stage, step, scores))

    def rescore_steps(self) -> None:
        """Bring the evaluations that were made during stages up to date with the golds and the users' functions."""
        stages = {stage.name: stage for stage in self.recipe.stage}

        def rescore() -> None:
            for name, step in dict.fromkeys((row["stage"], row["step"]) for row in self.folder.step_results()):
                stage = stages.get(name)
                if stage and not resume.is_evaluated(self.folder, self.inputs, stage, step):
                    scorer = self.inputs.scorer(stage)
                    evaluation = scorer.rescore(self.folder.evaluation(name, step), self.inputs.evaluation_problems)
                    self._store(stage, step, evaluation.scores)

        self.mesh.world.on_first(rescore)

    def on_row(self, row: dict[str, Any]) -> None:
        self.trackers.add(row["stage"], row["step"], row)
        self.mesh.world.on_first(lambda: self._notify([row]))

    def _publish(self, stage: Stage | None, step: int | None, scores: Sequence[Score]) -> None:
        rows = self._store(stage, step, scores)
        figures = {f"{score.data}/{key}": value for score in scores for key, value in score.to_row().items()}
        self.trackers.add("evaluation", sum(self.folder.steps_logged().values()), figures)
        self._notify(rows)

    def _store(self, stage: Stage | None, step: int | None, scores: Sequence[Score]) -> list[dict[str, Any]]:
        name = stage.name if stage else BASE
        kept = {"kept_step": self.folder.noted("kept", name)} if stage and stage.keep == "best" and not step else {}
        rows = self.folder.set_results(name, [score.to_row() | kept for score in scores], step)
        resume.record_evaluation(self.folder, self.inputs, stage, step)
        return rows

    def _notify(self, rows: Sequence[dict[str, Any]]) -> None:
        if self.callbacks.notify(rows) and "step" in rows[0]:  # At any other row, no stage is training.
            self.folder.note("stopped", rows[0]["stage"], rows[0]["step"])

    def _step_handed_on(self, stage: str) -> int:
        return self.folder.noted("kept", stage) or self.folder.steps_logged().get(stage, 0)


@dataclass(frozen=True)
class StageMonitor:
    """The run's monitor, as the training loop of one stage calls it."""

    run: RunMonitor
    stage: Stage
    model: Model
    samplers: Samplers

    def on_row(self, row: dict[str, Any]) -> None:
        with self._between_steps():
            self.run.on_row(row)

    def evaluate_if_due(self, step: int) -> None:
        every = self.stage.eval_every
        if step and every and step % every == 0 and self.run.lacks_evaluation(self.stage, step):
            with self._between_steps():
                self.run.evaluate(self.model, self.samplers, self.stage, step)

    def has_stopped(self) -> bool:
        return self.run.mesh.world.on_first(lambda: self.run.folder.noted("stopped", self.stage.name)) is not None

    @contextmanager
    def _between_steps(self) -> Iterator[None]:
        try:
            yield
        except AnabranchError as error:
            if self.run.mesh.world.all_raise(error):
                raise BeforeUpdate(str(error)) from error
            raise
