"""Which first stages two runs have in common, so that they are trained once."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from anabranch.core.graph import shared_length
from anabranch.core.progress import log
from anabranch.core.settings import INCIDENTAL_KEYS, Settings
from anabranch.data import Data
from anabranch.recipes.recipe import Recipe
from anabranch.recipes.toml import resolved
from anabranch.storage import files
from anabranch.storage.outputs import DEFAULTS_FILE
from anabranch.storage.run_folder import RunFolder
from anabranch.studies.study import Arm
from anabranch.training.settings import SftStage, Stage

_ABOUT_BLOCKS = {"join", "fork", "paths", "plan", "max_blocks"}
"""They make no difference to a model without tags, so arms with different joins share its training."""
_KEEPING = ("eval_every", "save_every", "keep_checkpoints", "keep_rollouts")


class Trial(NamedTuple):
    """One arm with one seed."""

    arm: Arm
    recipe: Recipe
    folder: RunFolder

    @property
    def stages(self) -> list[Stage]:
        return [] if self.arm.untrained else list(self.recipe.stage)

    @property
    def steps(self) -> list[str]:
        """The names of its evaluations."""
        return ["base", *(stage.name for stage in self.stages)]


class _Overlap(NamedTuple):
    """How many steps two runs begin with alike, the model as it starts being the first."""

    trained: int
    evaluated: int


def share(trial: Trial, finished: Iterable[Trial]) -> None:
    """Start a new run's folder with the longest beginning that one of the finished runs has in common with it."""
    overlaps = [(overlap(trial, _as_it_ran(other)), other) for other in finished]
    (trained, evaluated), other = max(overlaps, key=lambda pair: pair[0], default=((0, 0), trial))
    stages, names = trial.stages[: max(trained - 1, 0)], trial.steps[1:trained]
    evaluations = [name for name in trial.steps[:evaluated] if name in other.folder.results()]
    if trial.folder.path.exists() or not (stages or evaluations):
        return
    shared = ", ".join(names) or "the first evaluation"
    log.info(f"{trial.arm.name} with seed {trial.recipe.seed} shares {shared} with {other.arm.name}.")
    with files.atomic(trial.folder.path) as temporary:
        folder = RunFolder(temporary)
        folder.adopt(other.folder, names, evaluations)
        folder.begin(resolved(trial.recipe))
        for stage in stages:
            _own_defaults(folder, trial.recipe, stage)


def _as_it_ran(trial: Trial) -> Trial:
    """A study may have come to ask a finished run to keep more than it did."""
    stages = []
    for stage, stored in zip(trial.recipe.stage, trial.folder.recipe()["stage"], strict=False):
        fields = type(stage).model_fields
        stages.append(stage.replace(**{key: stored.get(key, fields[key].default) for key in fields.keys() & _KEEPING}))
    return trial._replace(recipe=trial.recipe.replace(stage=stages)) if trial.stages else trial


def overlap(one: Trial, other: Trial) -> _Overlap:
    (training, scoring), (their_training, their_scoring) = _causes(one), _causes(other)
    trained = shared_length(training, their_training)
    return _Overlap(trained, min(trained, shared_length(scoring, their_scoring)))


def _causes(trial: Trial) -> tuple[list[Any], list[Any]]:
    """For each step, all that decides its weights given the steps before it, and all that decides its evaluation."""
    recipe = trial.recipe
    scratch = None if recipe.model.name else recipe.model.scratch

    def reading(data: Data) -> Any:
        return data, data.decontaminate and recipe.evaluation.sources

    start = [recipe.seed, _essence(recipe.model, "join", "prompt"), recipe.engine.remote is None]
    if scratch:
        start += map(reading, scratch.data or map(recipe.training_data, recipe.stage))
    # Overrides count by the keys that they name, since one that names a default still replaces the model's value.
    overrides = recipe.eval.sampling_changes, recipe.eval.prompt and recipe.eval.prompt.given(), recipe.evaluation_tools
    training: list[Any] = [start]
    scoring, untagged = [], scratch is not None
    for stage in (None, *trial.stages):
        sampling = recipe.sampling_of(stage)
        untagged = untagged and (stage is None or sampling.fork == "never")
        asked = recipe.prompt_of(stage), sampling.model_dump(exclude=_ABOUT_BLOCKS if untagged else set())
        # An inherited reward is left out, since a run scores the traces that it adopts again under its own.
        scoring.append((recipe.evaluation.model_dump(), overrides, asked, recipe.scored_as(stage)[0].grader))
        if stage:
            own = (
                _essence(stage, "prompt", "sampling"),
                reading(recipe.training_data(stage)),
                asked,
                recipe.tools_of(stage),
            )
            grader = None if isinstance(stage, SftStage) and not stage.stitch else recipe.grader_of(stage)
            # The models of a stage's earlier steps are gone, so its curve can be shared but not made afterwards.
            curve = list(scoring) if stage.eval_every else None
            wants_checkpoints = stage.keep_checkpoints > Stage.model_fields["keep_checkpoints"].default
            kept = wants_checkpoints and (stage.keep_checkpoints, stage.save_every), getattr(stage, "keep_rollouts", 0)
            training.append((own, grader, curve, kept, recipe.scored_as(stage) if stage.keep == "best" else None))
    return training, scoring


def _essence(settings: Settings, *elsewhere: str) -> dict[str, Any]:
    return {key: value for key, value in settings if key not in (*INCIDENTAL_KEYS, *elsewhere)}


def _own_defaults(folder: RunFolder, recipe: Recipe, stage: Stage) -> None:
    """The settings that could not matter to a model without tags are still stored with it."""
    path, sampling = folder.stage_model(stage.name) / DEFAULTS_FILE, recipe.sampling_of(stage)
    own = {"join": sampling.join, "sampling": sampling.model_dump(exclude={"join", "seed"})}
    files.write_json(path, files.read_json(path) | own)
