"""A stage's steps, from its last checkpoint to its end."""

import time
from typing import Any, Protocol

from anabranch.core import progress
from anabranch.distributed import interrupts
from anabranch.errors import AnabranchError
from anabranch.storage.run_folder import RunFolder
from anabranch.training import memory
from anabranch.training.settings import Stage
from anabranch.training.stage_checkpoints import StageCheckpoints
from anabranch.training.step import BeforeUpdate, StepResult, Trainer

_SHOWN = ("reward", "accuracy", "parallel_ratio", "g_positive", "g_negative")


class Monitor(Protocol):
    """What a run does between the steps of a stage. Every rank makes the same calls.

    Each returns whether a callback has ended the stage.
    """

    def on_row(self, row: dict[str, Any]) -> bool:
        """Pass on a step's row, which has been logged."""

    def evaluate(self, step: int) -> bool:
        """Evaluate the weights after this step, unless that is done."""


def train(trainer: Trainer, stage: Stage, folder: RunFolder, monitor: Monitor) -> None:
    """Leave the model with the weights that the stage hands on. If it fails between two steps, it saves first."""
    learner = trainer.learner
    checkpoints = StageCheckpoints(stage, learner, folder)
    step = checkpoints.resume()

    def evaluate_if_due() -> None:
        if step and stage.eval_every and step % stage.eval_every == 0 and monitor.evaluate(step):
            checkpoints.end_stage(step)

    with interrupts.deferred(), progress.bar(stage.name, learner.steps, step) as advance:
        try:
            evaluate_if_due()  # The run may have been stopped during that evaluation.
            checkpoints.rank_by_evaluations()
            while step < learner.steps and not checkpoints.has_ended:
                row, result = _take_step(trainer, stage, step + 1)
                step += 1
                checkpoints.log(row, result.rollouts)
                if monitor.on_row(row):
                    checkpoints.end_stage(step)
                evaluate_if_due()
                checkpoints.save_if_due(step)
                advance(_note(result.metrics))
            if stage.keep == "best":
                monitor.evaluate(step)
        except interrupts.Stopped:
            checkpoints.save(step)
            raise
        except BeforeUpdate as error:
            checkpoints.save(step)
            raise AnabranchError(_with_advice(error, step + 1)) from error
        checkpoints.save(step)
        checkpoints.load_best()
    learner.release()
    interrupts.check()


def _take_step(trainer: Trainer, stage: Stage, step: int) -> tuple[dict[str, Any], StepResult]:
    """Return the step's row of `metrics.jsonl` too."""
    started = time.perf_counter()
    with memory.advising(f"training stage {stage.name}", _advice(stage)):
        result = trainer.step(step)
    times = {f"time_{name}": seconds for name, seconds in result.times.items()}
    times["time_step"] = time.perf_counter() - started
    return {"stage": stage.name, "kind": stage.kind, "step": step, **result.metrics, **times}, result


def _with_advice(error: BeforeUpdate, next_step: int) -> str:
    separator = "\n" if "\n" in str(error) else " "  # A message of several lines ends with a line of the user's code.
    return f"{error}{separator}The run is saved; running it again goes on from step {next_step}."


def _note(metrics: dict[str, float | None]) -> str:
    shown = {name: value for name in _SHOWN if (value := metrics.get(name)) is not None}
    return "  ".join(f"{name} {value:.3f}" for name, value in (shown or {"loss": metrics["loss"] or 0.0}).items())


def _advice(stage: Stage) -> str:
    recompute = "" if stage.checkpoint_activations else f" or set stage.{stage.name}.checkpoint_activations = true"
    return (
        f"Lower stage.{stage.name}.micro_batch_tokens from {stage.micro_batch_tokens}{recompute}, and run it again to "
        f"resume. If that is not enough, {memory.TO_HOLD_THE_MODEL}."
    )
