"""Which first stages two runs have in common, so that they are trained once."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from anabranch import files
from anabranch.data import Data
from anabranch.graph import shared_length
from anabranch.model.sources import DEFAULTS_FILE
from anabranch.progress import log
from anabranch.recipes.folder import RunFolder
from anabranch.recipes.recipe import Recipe
from anabranch.settings import INCIDENTAL_KEYS, Settings
from anabranch.training.settings import Stage

_ABOUT_BLOCKS = {"join", "fork", "paths", "plan", "max_blocks"}
"""They make no difference to a model without tags, so arms with different joins share its training."""


class Trial(NamedTuple):
    """One arm with one seed."""

    arm: str
    values: dict[str, Any]
    recipe: Recipe
    folder: RunFolder
    at: str
    """The stage whose evaluation counts."""


class _Step(NamedTuple):
    """All that decides one step of a run, given the steps before it. The first is the model as it starts."""

    name: str
    training: Any
    evaluation: Any


def share(trial: Trial, finished: Iterable[Trial]) -> None:
    """Start a new run's folder with the longest beginning that one of the finished runs has in common with it."""
    if trial.folder.path.exists():
        return
    own, best = _steps(trial.recipe), None
    most = (1, 0)  # The model as it starts is all that is shared so far.
    for other in finished:
        theirs = _steps(other.recipe)
        count = shared_length([step.training for step in own], [step.training for step in theirs])
        scored = [step.name for step, same in zip(own[:count], theirs, strict=False) if step == same]
        scored = [name for name in scored if name in other.folder.results()]
        if trial.at not in scored:  # A run evaluates only from its last finished stage on.
            count = min(count, 1 + [step.name for step in own].index(trial.at))
            scored = [step.name for step in own[:count] if step.name in scored]
        if (count, len(scored)) > most:
            most, best = (count, len(scored)), (other, scored)
    if best is None:
        return
    (other, scored), stages = best, trial.recipe.stage[: most[0] - 1]
    names = [stage.name for stage in stages]
    log.info(f"It shares {', '.join(names) or 'the first evaluation'} with {other.arm}.")
    with files.atomic(trial.folder.path) as draft:
        folder = RunFolder(draft)
        folder.adopt(other.folder, names, scored)
        folder.begin(trial.recipe)
        for stage in stages:
            _own_defaults(folder, trial.recipe, stage)


def _steps(recipe: Recipe) -> list[_Step]:
    scratch = None if recipe.model.name else recipe.model.scratch
    held_out = recipe.evaluation.sources
    # Overrides count by the keys that they name, since one that names a default still replaces the model's value.
    overrides = recipe.eval.sampling_changes, recipe.eval.prompt and recipe.eval.prompt.given()
    evaluation = recipe.evaluation.model_dump(), overrides

    def reading(data: Data) -> Any:
        return data, data.decontaminate and held_out

    start = [recipe.seed, _essence(recipe.model, "join", "prompt"), recipe.engine.remote is None]
    if scratch:
        start += map(reading, scratch.data or map(recipe.training_data, recipe.stage))
    steps, untagged = [], scratch is not None
    for stage in (None, *recipe.stage):
        sampling = recipe.sampling_of(stage)
        untagged = untagged and (stage is None or sampling.fork == "never")
        asked = recipe.prompt_of(stage), sampling.model_dump(exclude=_ABOUT_BLOCKS if untagged else set())
        training = stage and (_essence(stage, "prompt", "sampling"), reading(recipe.training_data(stage)), asked)
        steps.append(_Step(stage.name if stage else "base", training or start, (evaluation, asked)))
    return steps


def _essence(settings: Settings, *elsewhere: str) -> dict[str, Any]:
    return {key: value for key, value in settings if key not in (*INCIDENTAL_KEYS, *elsewhere)}


def _own_defaults(folder: RunFolder, recipe: Recipe, stage: Stage) -> None:
    """The settings that could not matter to a model without tags are still stored with it."""
    path, sampling = folder.stage_model(stage.name) / DEFAULTS_FILE, recipe.sampling_of(stage)
    own = {"join": sampling.join, "sampling": sampling.model_dump(exclude={"join", "seed"})}
    files.write_json(path, files.read_json(path) | own)
