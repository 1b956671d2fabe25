"""Which checkpoints a stage has, which are whole, and which are kept. Each is a folder that is named after its step."""

import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from anabranch.errors import AnabranchError, check_version
from anabranch.storage import files, outputs
from anabranch.storage.outputs import CHECKPOINT_FILE

VERSION = 1
_READ_BYTES = 2**24
_OWN_FILES = re.compile(
    rf"{outputs.MODEL_FILES.pattern}|checkpoint\.json|next_rollouts\.jsonl|\.metadata|__\d+_\d+\.distcp"
)


class DamagedError(AnabranchError):
    """The checkpoint cannot be loaded, but an earlier one may be."""


def checksums_of(folder: Path, names: Iterable[str]) -> dict[str, Any]:
    sums = {}
    for name in names:
        checksum = 0
        with (folder / name).open("rb") as file:
            while block := file.read(_READ_BYTES):
                checksum = zlib.crc32(block, checksum)
            sums[name] = {"bytes": file.tell(), "crc32": checksum}
    return sums


def verify(path: Path, choose: Callable[[list[str]], list[str]]) -> None:
    """Check the chosen ones of a checkpoint's files, since a tensor with flipped bits would load without complaint."""
    try:
        manifest = files.read_json(path / CHECKPOINT_FILE)
        version, expected = manifest["version"], manifest["files"]
        found = checksums_of(path, choose(list(expected.keys())))
    except (AnabranchError, AttributeError, FileNotFoundError, KeyError, TypeError) as error:
        raise DamagedError(f"The checkpoint {path} is damaged ({error}).") from None
    check_version(version, VERSION, path)
    for name in found:
        if found[name] != expected[name]:
            raise DamagedError(f"The checkpoint {path} is damaged ({name} has changed since it was written).")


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
