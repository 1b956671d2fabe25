"""A stage's steps, from its last checkpoint to its end."""

import time
from collections.abc import Callable
from typing import Any

from anabranch.core import progress
from anabranch.distributed import interrupts
from anabranch.errors import AnabranchError
from anabranch.storage.run_folder import RunFolder
from anabranch.training import memory
from anabranch.training.settings import Stage
from anabranch.training.stage_checkpoints import StageCheckpoints
from anabranch.training.step import BeforeUpdate, StepResult, Trainer

_SHOWN = ("reward", "accuracy", "parallel_ratio", "g_positive", "g_negative")


def train(
    trainer: Trainer,
    stage: Stage,
    folder: RunFolder,
    on_row: Callable[[dict[str, Any]], bool],
    evaluate: Callable[[int], bool],
) -> None:
    """Leave the model with the weights that the stage hands on. If it fails between two steps, it saves first.

    `on_row` gets each step's logged row, and `evaluate` a step's number. Either returns true to end the stage.
    """
    learner = trainer.learner
    learner.model.scoring = stage.scoring
    checkpoints = StageCheckpoints(stage, learner, folder)
    step = checkpoints.resume()

    def between_steps(call: Callable[[Any], bool], argument: object) -> None:
        try:
            if call(argument):
                checkpoints.end_stage(step)
        except AnabranchError as error:
            if learner.model.mesh.world.all_raise(error):
                raise BeforeUpdate(str(error)) from error
            raise

    def evaluate_if_due() -> None:
        has_ended = step == learner.steps or checkpoints.has_ended
        if step and stage.eval_every and (step % stage.eval_every == 0 or (has_ended and stage.keep == "best")):
            between_steps(evaluate, step)

    with interrupts.deferred(), progress.bar(stage.name, learner.steps, step) as advance:
        try:
            evaluate_if_due()  # The run may have been stopped during that evaluation.
            checkpoints.rank_by_evaluations()
            while step < learner.steps and not checkpoints.has_ended:
                row, result = _take_step(trainer, stage, step + 1)
                step += 1
                checkpoints.log(row, result.rollouts)
                between_steps(on_row, row)
                evaluate_if_due()
                checkpoints.save_if_due(step)
                advance(_note(result.metrics))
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
