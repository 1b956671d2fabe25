"""A stage's steps, from its last checkpoint to its end."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from anabranch.core import progress
from anabranch.core.trace import Trace
from anabranch.distributed import interrupts
from anabranch.errors import AnabranchError
from anabranch.evaluation.behaviour import mean
from anabranch.storage import files
from anabranch.storage.checkpoints import prune
from anabranch.storage.run_folder import RunFolder
from anabranch.training import checkpoints, memory
from anabranch.training.settings import Stage
from anabranch.training.step import BeforeUpdate, Trainer

_SHOWN = ("reward", "accuracy", "parallel_ratio", "g_positive", "g_negative")


def train(trainer: Trainer, stage: Stage, folder: RunFolder, on_row: Callable[[dict[str, Any]], None]) -> None:
    learner, saves = trainer.learner, folder.checkpoints(stage.name)
    ranks = learner.model.mesh.world
    if saved := checkpoints.restore(saves, learner):
        progress.log.info(f"Resuming stage {stage.name} after step {saved}.")
    rows = ranks.on_first(lambda: folder.rewind(stage.name, saved))

    def save(step: int) -> None:
        nonlocal saved
        if step > saved:
            ranks.on_first(lambda: files.sync(folder.metrics.path))  # A checkpoint must not outlive its rows.
            checkpoints.save(saves, step, learner, _score(rows[-stage.save_every :]))
            ranks.on_first(lambda: prune(saves, stage.keep_checkpoints))
            saved = step

    def record(row: dict[str, Any], rollouts: Sequence[Trace]) -> None:
        rows.append(row)
        ranks.on_first(lambda: folder.log_step(row, rollouts))
        on_row(row)

    with interrupts.deferred(), progress.bar(stage.name, learner.steps, saved) as advance:
        for step in range(saved + 1, learner.steps + 1):
            started = time.perf_counter()
            try:
                with memory.advising(f"training stage {stage.name}", _advice(stage)):
                    report = trainer.step(step)
            except interrupts.Stopped:
                save(step - 1)
                raise
            except BeforeUpdate as error:
                save(step - 1)
                raise AnabranchError(f"{error} The run is saved; running it again goes on from step {step}.") from error
            times = {f"time_{name}": each for name, each in report.times.items()}
            times["time_step"] = time.perf_counter() - started
            record({"stage": stage.name, "kind": stage.kind, "step": step, **report.metrics, **times}, report.rollouts)
            if step % stage.save_every == 0 or step == learner.steps:
                save(step)
            advance(_note(report.metrics))
    learner.release()
    interrupts.check()


def _score(rows: Sequence[dict[str, Any]]) -> float | None:
    """What makes a checkpoint the best: the mean reward of the steps that led to it, or else the lowest loss."""
    return mean(row["reward"] if "reward" in row else -row["loss"] for row in rows)


def _note(metrics: dict[str, float | None]) -> str:
    shown = {name: value for name in _SHOWN if (value := metrics.get(name)) is not None}
    return "  ".join(f"{name} {value:.3f}" for name, value in (shown or {"loss": metrics["loss"] or 0.0}).items())


def _advice(stage: Stage) -> str:
    recompute = "" if stage.checkpoint_activations else f" or set stage.{stage.name}.checkpoint_activations = true"
    return (
        f"Lower stage.{stage.name}.micro_batch_tokens from {stage.micro_batch_tokens}{recompute}, and run it again to "
        f"resume. If that is not enough, {memory.TO_HOLD_THE_MODEL}."
    )
