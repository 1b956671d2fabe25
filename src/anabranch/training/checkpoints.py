"""A stage's weights and optimiser state on disk. All else follows from the recipe and the step."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from anabranch.errors import AnabranchError
from anabranch.files import atomic
from anabranch.training.learner import Learner


def last_step(folder: Path) -> int:
    """The step of the newest checkpoint, or 0."""
    return max((int(path.name) for path in folder.glob("*") if path.name.isdigit()), default=0)


def save(folder: Path, step: int, learner: Learner) -> None:
    """Write a checkpoint, and only then remove the older ones."""
    from torch.distributed import checkpoint  # Slow to import, and short stages never need it.

    with atomic(folder / str(step)) as draft, _reporting(f"Cannot write a checkpoint in {folder}"):
        checkpoint.save(_state(learner), checkpoint_id=draft, no_dist=True)
    for older in folder.iterdir():
        if older.name != str(step):
            shutil.rmtree(older)


def load(folder: Path, step: int, learner: Learner) -> None:
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import set_state_dict

    state, path = _state(learner), folder / str(step)
    with _reporting(f"Cannot read the checkpoint {path}; remove it to start the stage again"):
        checkpoint.load(state, checkpoint_id=path, no_dist=True)
    set_state_dict(
        learner.network, learner.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    learner.scaler.load_state_dict(state["scaler"])


def _state(learner: Learner) -> dict[str, Any]:
    from torch.distributed.checkpoint.state_dict import get_state_dict

    weights, optimizer = get_state_dict(learner.network, learner.optimizer)
    return {"model": weights, "optimizer": optimizer, "scaler": learner.scaler.state_dict()}


@contextmanager
def _reporting(failure: str) -> Iterator[None]:
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise AnabranchError(f"{failure} ({cause!r}).") from None
