"""Which checkpoints a stage has, and which are kept. Each is a folder that is named after its step."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from anabranch.errors import AnabranchError
from anabranch.storage import files, outputs
from anabranch.storage.outputs import CHECKPOINT_FILE

_OWN_FILES = re.compile(
    rf"{outputs.MODEL_FILES.pattern}|checkpoint\.json|next_rollouts\.jsonl|\.metadata|__\d+_\d+\.distcp"
)


def steps_in(folder: Path) -> list[int]:
    """The steps that have a checkpoint, oldest first."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def best_step(folder: Path) -> int | None:
    """The checkpoint with the highest score, and of equals the latest."""
    scores = {}
    for step in steps_in(folder):
        try:
            scores[step] = float(files.read_json(folder / str(step) / CHECKPOINT_FILE)["score"])
        except (AnabranchError, OSError, KeyError, TypeError):
            continue
    return max(reversed(scores), key=scores.__getitem__, default=None)


def set_scores(folder: Path, scores: Mapping[int, float]) -> None:
    """Replace the checkpoints' scores. One whose step is not among `scores` can then not be the best."""
    for step in steps_in(folder):
        path = folder / str(step) / CHECKPOINT_FILE
        with suppress(AnabranchError, OSError):  # A damaged checkpoint is dealt with when it is loaded.
            files.write_json(path, files.read_json(path) | {"score": scores.get(step)})


def prune(folder: Path, keep: int) -> None:
    """Leave the last `keep` checkpoints and the best one."""
    steps, best = steps_in(folder), best_step(folder)
    for step in steps[: max(len(steps) - keep, 0)]:
        if step != best:
            outputs.remove_own(folder / str(step), _OWN_FILES)
