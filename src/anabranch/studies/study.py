"""A study's file: arms, seeds and questions, and the recipe that each arm comes to."""

import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import Field, model_validator

from anabranch.core.settings import Settings, suggest
from anabranch.errors import AnabranchError
from anabranch.recipes.recipe import Recipe
from anabranch.recipes.toml import BuiltIn, read_recipe, with_changes
from anabranch.storage.files import read_toml

STUDIES = BuiltIn("anabranch.studies", "study")
EVERY_ARM = "all"
_NAME = r"^[A-Za-z0-9][\w-]*$"


class Arm(Settings):
    """One way of training, which is run once for each seed."""

    name: str = Field(pattern=_NAME)
    """Letters, digits, `-` and `_`."""
    like: str | None = None
    """An earlier arm, whose `recipe`, `stages` and `set` this one starts from."""
    recipe: str | Path | dict[str, Any] | None = None
    """Replaces the study's recipe."""
    stages: list[str | dict[str, Any]] | None = Field(default=None, min_length=1)
    """Which of the recipe's stages to run, in order. A table is a new stage."""
    set: dict[str, Any] = Field(default_factory=dict)
    """Changes to the recipe, under the keys that `--set` takes."""
    untrained: bool = False
    """Only evaluate the model that the recipe starts from."""


class Question(Settings):
    """Arms to compare."""

    name: str = Field(pattern=_NAME)
    """It also names the page."""
    arms: list[str] = Field(min_length=2)
    """The first is the baseline."""
    vote: bool = False
    """The others answer by majority vote, on the tokens of one response of the baseline."""


class Study(Settings):
    """A whole study."""

    description: str = ""
    """One line, for `anabranch studies`."""
    seeds: list[int] = Field(default_factory=lambda: [0, 1, 2], min_length=1)
    """Every arm runs with each; by default 0, 1 and 2."""
    recipe: str | Path | dict[str, Any] | None = None
    """The recipe of the arms that name none: a built-in name, a file, or a table."""
    set: dict[str, Any] = Field(default_factory=dict)
    """Changes to every arm's recipe, before its own."""
    arm: list[Arm] = Field(min_length=1)
    question: list[Question] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = [arm.name for arm in self.arm]
        questions = [EVERY_ARM, *(question.name for question in self.question)]
        for kind, own in (("seed", self.seeds), ("arm", names), ("question", questions)):
            if repeated := [each for each in own if own.count(each) > 1]:  # type: ignore[arg-type]
                raise ValueError(f"the {kind} {repeated[0]!r} is already taken")
        for number, arm in enumerate(self.arm):
            if arm.like is not None and arm.like not in names[:number]:
                raise ValueError(f"arm {arm.name}: '{arm.like}' is not an earlier arm. {suggest(arm.like, names)}")
        for question in self.question:
            for name in question.arms:
                if name not in names:
                    raise ValueError(f"question {question.name}: no arm is called '{name}'. {suggest(name, names)}")
        return self


class Design(NamedTuple):
    """A study, with each arm's recipe as checked values that lack only the seed."""

    study: Study
    recipes: dict[str, dict[str, Any]]

    def chosen(self, arms: Iterable[str] | None) -> list[str]:
        """These arms, or else all, in the study's order."""
        names = list(arms or self.recipes)
        for name in names:
            if name not in self.recipes:
                raise AnabranchError(f"The study has no arm '{name}'. {suggest(name, self.recipes)}")
        return [name for name in self.recipes if name in names]


def load_study(source: str | Path | Mapping[str, Any], changes: Mapping[str, Any] | None = None) -> Design:
    """`changes` go to every arm, after all that the file says. Paths in a file are relative to it."""
    here, changes = Path.cwd(), changes or {}
    if isinstance(source, Mapping):
        study, folder = Study.parse(source), here
    elif Path(source).is_file():
        study, folder = Study.parse(read_toml(Path(source))), Path(source).absolute().parent
    else:
        study, folder = Study.parse(tomllib.loads(STUDIES.text(str(source)))), here
    if any("seed" in each for each in (changes, study.set, *(arm.set for arm in study.arm))):
        raise AnabranchError("A study sets each run's seed itself. List them in `seeds`, or choose some with --seed.")
    recipes = {}
    for arm in study.arm:
        try:
            values = _recipe_of(study, arm, folder)
            recipes[arm.name] = with_changes(values, _that_apply(changes, values), (here, folder))
            if not Recipe.parse(recipes[arm.name]).evaluation.data:
                raise AnabranchError("its recipe has no [eval], so there would be nothing to compare.")
        except AnabranchError as error:
            raise AnabranchError(f"Arm {arm.name}: {error}") from None
    for key in (*dict(_dotted(study.set)), *changes):
        if not any(_that_apply({key: None}, values) for values in recipes.values()):
            raise AnabranchError(f"Cannot set {key}: no arm has that stage.")
    return Design(study, recipes)


def _recipe_of(study: Study, arm: Arm, folder: Path) -> dict[str, Any]:
    lineage = [arm]
    while lineage[0].like:
        lineage.insert(0, next(each for each in study.arm if each.name == lineage[0].like))
    source = next((each.recipe for each in reversed(lineage) if each.recipe), study.recipe)
    if source is None:
        raise AnabranchError("it has no recipe, and neither has the study.")
    values, _ = read_recipe(source, folder)
    if stages := next((each.stages for each in reversed(lineage) if each.stages), None):
        tables = [stage for each in lineage for stage in each.stages or () if not isinstance(stage, str)]
        known = {_name(stage): stage for stage in (*_stages(values), *tables)}
        values["stage"] = [_stage(known, stage) if isinstance(stage, str) else stage for stage in stages]
    for inherited in (study.set, *(each.set for each in lineage[:-1])):
        values = with_changes(values, _that_apply(dict(_dotted(inherited)), values), [folder])
    return with_changes(values, dict(_dotted(arm.set)), [folder])


def _stages(values: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
    """Whatever is malformed is left for the recipe's own checks to describe."""
    stages = values.get("stage")
    return [each for each in stages if isinstance(each, Mapping)] if isinstance(stages, list) else []


def _name(stage: Mapping[str, Any]) -> str:
    return str(stage.get("name", stage.get("kind")))


def _stage(known: Mapping[str, Mapping[str, Any]], name: str) -> Mapping[str, Any]:
    if name not in known:
        raise AnabranchError(f"its recipe has no stage '{name}'. {suggest(name, known)}")
    return known[name]


def _that_apply(changes: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Without the changes to stages that this recipe lacks."""
    own = tuple(f"stage.{_name(stage)}." for stage in _stages(values))
    return {key: value for key, value in changes.items() if not key.startswith("stage.") or key.startswith(own)}


def _dotted(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads `stage.hard.lr = 1` as tables within tables."""
    for key, value in table.items():
        if isinstance(value, Mapping) and value:
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
