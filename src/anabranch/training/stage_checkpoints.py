"""When a stage is saved, which of its checkpoints is the best, and which weights it hands on."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from anabranch.core.progress import log
from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError
from anabranch.storage import checkpoints as stored
from anabranch.storage import files
from anabranch.storage.run_folder import RunFolder
from anabranch.training import checkpoints
from anabranch.training.learner import Learner
from anabranch.training.settings import Stage


class StageCheckpoints:
    """It also keeps the stage's log, which must agree with the checkpoints. Every rank makes the same calls.

    Under `keep = "best"`, the best checkpoint is the one with the best evaluation. Otherwise it is the one with the
    highest mean reward, or the lowest mean loss, over the steps that led to it.
    """

    def __init__(self, stage: Stage, learner: Learner, folder: RunFolder) -> None:
        self._stage = stage
        self._learner = learner
        self._folder = folder
        self._path = folder.checkpoints(stage.name)
        self._on_first = learner.model.mesh.world.on_first
        self._rows: list[dict[str, Any]] = []
        self._saved = 0
        self.has_ended = False
        """Whether a callback has ended the stage before its last step."""

    def resume(self) -> int:
        """Load the latest checkpoint, forget what was logged after it, and return its step, or else 0."""
        self._saved = checkpoints.restore(self._path, self._learner)
        if self._saved:
            log.info(f"Resuming stage {self._stage.name} after step {self._saved}.")
        self._rows = self._on_first(lambda: self._folder.rewind(self._stage.name, self._saved))
        self.has_ended = self._on_first(lambda: self._folder.noted("stopped", self._stage.name)) is not None
        return self._saved

    def end_stage(self, step: int) -> None:
        self.has_ended = True
        self._on_first(lambda: self._folder.note("stopped", self._stage.name, step))

    def log(self, row: dict[str, Any], rollouts: Sequence[Trace]) -> None:
        self._rows.append(row)
        self._on_first(lambda: self._folder.log_step(row, rollouts))

    def save_if_due(self, step: int) -> None:
        scores = self._evaluation_scores()
        is_best = step in scores and scores[step] == max(scores.values())
        if is_best or step % self._stage.save_every == 0:
            self.save(step)

    def save(self, step: int) -> None:
        if step > self._saved:
            self._on_first(lambda: files.sync(self._folder.metrics.path))  # A checkpoint must not outlive its rows.
            checkpoints.save(self._path, step, self._learner, self._score(step))
            self._on_first(lambda: stored.prune(self._path, self._stage.keep_checkpoints))
            self._saved = step

    def rank_by_evaluations(self) -> None:
        """Evaluations may have been finished or scored again since their checkpoints were saved.

        If the best step then has no checkpoint, the run stops, and does not hand on a worse model in its place.
        """
        scores = self._evaluation_scores()
        if scores:
            self._on_first(lambda: stored.set_scores(self._path, scores))
            best, left = max(reversed(scores), key=scores.__getitem__), self._best_saved()
            if left is None or scores[left] < scores[best]:
                with self._learner.model.mesh.world.failing_together():
                    raise self._lost(best, f"Its checkpoint is no longer in {self._path}.")

    def load_best(self) -> None:
        """Under `keep = "best"`, load the checkpoint with the best evaluation."""
        if self._stage.keep != "best":
            return
        self.rank_by_evaluations()
        step = self._best_saved() or self._saved
        if step != self._saved:
            with self._learner.model.mesh.world.failing_together():
                try:
                    checkpoints.load(self._path / str(step), self._learner)
                except AnabranchError as error:
                    raise self._lost(step, str(error)) from None
        self._on_first(lambda: self._folder.note("kept", self._stage.name, step))
        log.info(f"Stage {self._stage.name} hands on the model of step {step}.")

    def _best_saved(self) -> int | None:
        return self._on_first(lambda: stored.best_step(self._path))

    def _lost(self, step: int, cause: str) -> AnabranchError:
        return AnabranchError(
            f"Step {step} has the best evaluation of stage {self._stage.name}. {cause} Restore that checkpoint, or "
            f"remove {self._path} to train the stage again, or set its keep = 'last' to go on with the latest model."
        )

    def _score(self, step: int) -> float | None:
        if self._stage.keep == "best":
            return self._evaluation_scores().get(step)
        recent = self._rows[-self._stage.save_every :]
        return fmean(row["reward"] if row.get("reward") is not None else -row["loss"] for row in recent)

    def _evaluation_scores(self) -> dict[int, float]:
        """For each evaluated step, the benchmarks' mean accuracy, or their mean reward where there are no verdicts."""
        if self._stage.keep != "best":
            return {}
        rows = [row for row in self._on_first(self._folder.step_results) if row["stage"] == self._stage.name]
        figure = "accuracy" if any(row["accuracy"] is not None for row in rows) else "reward"
        by_step = defaultdict(list)
        for row in rows:
            if row[figure] is not None:
                by_step[row["step"]].append(row[figure])
        return {step: fmean(values) for step, values in by_step.items()}
