"""Copies of a run's metrics for TensorBoard and Weights & Biases. `metrics.jsonl` stays the record."""

import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any, Self

from anabranch.core.progress import log
from anabranch.errors import AnabranchError
from anabranch.recipes.recipe import Recipe
from anabranch.recipes.toml import resolved
from anabranch.storage.run_folder import RunFolder


class _TensorBoard:
    def __init__(self, recipe: Recipe, folder: RunFolder) -> None:
        self._folder = folder.path / "tensorboard"
        self._writers: dict[str, Any] = {}

    def add(self, section: str, step: int, values: Mapping[str, float]) -> None:
        from torch.utils.tensorboard.writer import SummaryWriter

        if section not in self._writers:  # Purging hides the steps that a resumed run does again.
            self._writers[section] = SummaryWriter(str(self._folder / section), purge_step=step, flush_secs=10)
        for name, value in values.items():
            self._writers[section].add_scalar(name, value, step)

    def close(self, exit_code: int) -> None:
        for writer in self._writers.values():
            writer.close()


class _WeightsAndBiases:
    def __init__(self, recipe: Recipe, folder: RunFolder) -> None:
        import wandb

        stages = {stage["name"]: stage for stage in resolved(recipe)["stage"]}
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "anabranch"),
            name=os.environ.get("WANDB_NAME", folder.path.resolve().name),
            id=folder.remember("wandb", uuid.uuid4().hex[:12]),
            resume="allow",
            dir=str(folder.path),
            config=resolved(recipe.replace(engine={})) | {"stage": stages},
        )
        self._sections: set[str] = set()

    def add(self, section: str, step: int, values: Mapping[str, float]) -> None:
        if section not in self._sections:  # Its own counter only ever rises, and ours starts again in each stage.
            self._sections.add(section)
            self._run.define_metric(f"{section}/*", step_metric=f"{section}/step")
        self._run.log({f"{section}/{name}": value for name, value in {**values, "step": step}.items()})

    def close(self, exit_code: int) -> None:
        self._run.finish(exit_code=exit_code)


_Tracker = _TensorBoard | _WeightsAndBiases
_TRACKERS: dict[str, type[_Tracker]] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise AnabranchError(f"track = ['{name}'] needs its package: pip install {name}")


class Trackers:
    """One that fails is dropped with a warning, since a dashboard is not worth a run."""

    def __init__(self) -> None:
        self._open: dict[str, _Tracker] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """A run that failed or was stopped must not show as finished."""
        self._each(lambda tracker: tracker.close(exit_code=1 if error_type else 0))

    def open(self, recipe: Recipe, folder: RunFolder) -> None:
        for name in dict.fromkeys(recipe.track):
            try:
                self._open[name] = _TRACKERS[name](recipe, folder)
            except Exception as error:
                log.warning(f"The run goes on without {name}: {error}")

    def add(self, section: str, step: int, row: Mapping[str, Any]) -> None:
        """Only the row's numbers are sent."""
        values = {name: value for name, value in row.items() if name != "step" and isinstance(value, int | float)}
        self._each(lambda tracker: tracker.add(section, step, values))

    def _each(self, call: Callable[[_Tracker], None]) -> None:
        for name, tracker in list(self._open.items()):
            try:
                call(tracker)
            except Exception as error:
                log.warning(f"The run goes on without {name}: {error}")
                del self._open[name]
