"""A stage's weights, optimiser and reference policy on disk, in a form that loads on any number of ranks.

The learning rate, the position in the data and all random numbers follow from the recipe and the step.
"""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch.distributed import checkpoint

from anabranch.core.progress import log
from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError
from anabranch.model import saving
from anabranch.model.checkpoint_files import plain_errors, read_into, read_metadata
from anabranch.model.model import Model
from anabranch.storage import files
from anabranch.storage.checkpoints import VERSION, DamagedError, checksums_of, steps_in, verify
from anabranch.storage.outputs import CHECKPOINT_FILE
from anabranch.training.learner import Learner

_NEXT_ROLLOUTS = "next_rollouts.jsonl"


def save(folder: Path, step: int, learner: Learner, score: float | None) -> None:
    """The checkpoint gets its name only once every rank's files are on the disk. A higher `score` is better."""
    model = learner.model
    ranks = model.mesh.world
    path = folder / str(step)
    unfinished = ranks.on_first(lambda: files.temporary_name(path))
    try:
        with plain_errors("writing failed"):
            checkpoint.save(learner.state(), checkpoint_id=unfinished, **_among(model))
        for rank in range(ranks.size):  # A batch is too large to gather, so the ranks append in turn.
            with ranks.failing_together():
                if rank == ranks.rank and learner.next_rollouts:
                    with (unfinished / _NEXT_ROLLOUTS).open("ab") as file:
                        file.writelines(files.encode_line(trace.to_row()) for trace in learner.next_rollouts)
        saving.save_beside_checkpoint(model, unfinished)
        names = ranks.on_first(lambda: sorted(file.name for file in unfinished.iterdir()))
        shares = ranks.together(lambda: checksums_of(unfinished, names[ranks.rank :: ranks.size]))
        checksums = dict(sorted(item for share in shares for item in share.items()))
        manifest = {"version": VERSION, "step": step, "score": score, "ranks": ranks.size, "files": checksums}
        ranks.on_first(lambda: _publish(unfinished, path, manifest))
    except (AnabranchError, OSError) as error:
        raise AnabranchError(_why_unsaved(folder, step, error)) from None
    finally:
        if ranks.first:
            shutil.rmtree(unfinished, ignore_errors=True)


def restore(folder: Path, learner: Learner) -> int:
    """Load the newest checkpoint that is whole, and return its step, or 0 if the stage has none."""
    ranks = learner.model.mesh.world
    damaged: list[Path] = []
    for step in reversed(ranks.on_first(lambda: steps_in(folder))):
        try:
            load(folder / str(step), learner)
        except DamagedError as fault:
            log.warning(f"{fault} The run falls back to the one before it, if there is one.")
            damaged.append(folder / str(step))
        else:
            ranks.on_first(lambda: _set_aside(damaged))
            return step
    if damaged:
        raise AnabranchError(f"Every checkpoint in {folder} is damaged. Remove that folder to start the stage again.")
    return 0


def _publish(unfinished: Path, path: Path, manifest: dict[str, Any]) -> None:
    files.write_json(unfinished / CHECKPOINT_FILE, manifest)
    files.sync(unfinished)
    files.remove(path)
    files.sync(unfinished.replace(path))


def load(path: Path, learner: Learner) -> None:
    state = learner.state()
    ranks = learner.model.mesh.world
    has_checksums = ranks.on_first((path / CHECKPOINT_FILE).exists)
    if has_checksums:
        ranks.together(lambda: verify(path, lambda names: names[ranks.rank :: ranks.size]))
    else:  # The earliest folders' checkpoints also lack the reference, which is then the stage's first weights.
        del state["reference"]
    try:
        ranks.together(lambda: bool(read_metadata(path)))  # PyTorch would log a traceback, and hide the cause.
        read_into(state, path, **_among(learner.model))
    except (AnabranchError, OSError) as error:
        if has_checksums:  # The files are whole, so an earlier checkpoint would do no better.
            raise AnabranchError(str(error)) from None
        raise DamagedError(str(error)) from None
    learner.scaler.load_state_dict(state["scaler"])
    ahead = path / _NEXT_ROLLOUTS
    learner.next_rollouts = [*map(Trace.from_row, files.read_lines(ahead))] if ahead.exists() else []


def _among(model: Model) -> dict[str, Any]:
    """PyTorch would otherwise wait for the ranks that only sample."""
    return {"no_dist": model.shards is None, "process_group": model.mesh.world.group()}


def _set_aside(paths: Iterable[Path]) -> None:
    for path in paths:
        aside = path.with_suffix(".damaged")
        files.remove(aside)
        path.replace(aside)


def _why_unsaved(folder: Path, step: int, error: Exception) -> str:
    earlier = steps_in(folder)
    then = f"goes on from the checkpoint of step {earlier[-1]}" if earlier else "starts the stage again"
    return (
        f"Cannot save step {step} in {folder}: {str(error).rstrip('.')}. "
        f"Make room, or lower keep_checkpoints; running it again {then}."
    )
