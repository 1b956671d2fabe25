"""Runs a study: each arm with each seed, and then the comparisons. Running it again resumes."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from anabranch.core.progress import log
from anabranch.data import Data, read_problems
from anabranch.distributed.mesh import joined
from anabranch.errors import AnabranchError
from anabranch.recipes.inputs import Inputs
from anabranch.recipes.resume import Resume
from anabranch.recipes.run import complete_recipe, run_in
from anabranch.report.comparison import Comparison, score_groups
from anabranch.report.comparison_page import write_comparison
from anabranch.report.groups import find_groups
from anabranch.storage import files
from anabranch.storage.run_folder import RunFolder
from anabranch.studies.sharing import Trial, share
from anabranch.studies.study import EVERY_ARM, Arm, Design, load_study

_T = TypeVar("_T")


@dataclass(frozen=True)
class Findings:
    """A study's runs, and what they show."""

    folder: Path
    comparisons: dict[str, Comparison]
    """`all` has every arm that ran, against the first. The others are the questions whose arms all ran."""


def run_study(
    study: str | Path | Mapping[str, Any],
    *,
    out: str | Path | None = None,
    changes: Mapping[str, Any] | None = None,
    arms: Iterable[str] | None = None,
    seeds: Iterable[int] | None = None,
) -> Findings:
    """Run a built-in study, a TOML file, or the same settings as a dict. `out` defaults to `runs/` and its name.

    `changes` go to every arm's recipe. `arms` chooses some of the study's, and `seeds` replaces its own. Processes
    with different seeds may share a folder, and a last call with all of them compares what they did.
    """
    design = load_study(study, changes)
    folder = Path(out or Path("runs", "study" if isinstance(study, Mapping) else Path(study).stem))
    chosen, seeds = design.chosen(arms), list(dict.fromkeys(seeds or design.study.seeds))
    wanted = [_trial(design, folder, arm, seed) for seed in seeds for arm in design.study.arm if arm.name in chosen]
    first = partial(_on_first_rank, wanted[0].recipe.model.device)
    cache: dict[str, Any] = {}
    done = first(lambda: [_is_finished(trial, cache) for trial in wanted])
    waiting = [trial for trial, over in zip(wanted, done, strict=True) if not over]
    _check_data(waiting)

    def begin(trial: Trial, held: ExitStack) -> None:
        seed_folder, name = trial.folder.path.parent, trial.arm.name
        held.enter_context(files.locked(seed_folder, name))
        for unfinished in seed_folder.glob(f".{name}.[0-9]*.tmp"):
            shutil.rmtree(unfinished)
        share(trial, _finished(design, folder, trial.recipe.seed, cache))

    for number, trial in enumerate(waiting, 1):
        log.info(f"Run {number} of {len(waiting)}: {trial.arm.name} with seed {trial.recipe.seed}.")
        with ExitStack() as held:
            first(partial(begin, trial, held))
            run_in(trial.folder, trial.recipe, untrained=trial.arm.untrained, cache=cache)
    afresh: dict[str, Any] = {}
    if waiting and len(wanted) > 1 and not first(lambda: all(_is_finished(trial, afresh) for trial in wanted)):
        raise AnabranchError(
            "What the study evaluates with has changed while it ran. Run it again to update its scores."
        )
    whole = len(chosen) == len(design.recipes) and set(seeds) == set(design.study.seeds)
    return Findings(folder, first(lambda: _compare(design, wanted, folder if whole else folder / "partial")))


def _on_first_rank(device: str, work: Callable[[], _T]) -> _T:
    with joined(device) as mesh:
        return mesh.world.on_first(work)


def _trial(design: Design, folder: Path, arm: Arm, seed: int) -> Trial:
    run = RunFolder(folder / f"seed-{seed}" / arm.name)
    changes = {"seed": seed} | ({"eval.base": True} if arm.untrained else {})  # That is all that such an arm does.
    return Trial(arm, complete_recipe(design.recipes[arm.name], changes, run), run)


def _is_finished(trial: Trial, cache: dict[str, Any]) -> bool:
    resume = Resume(trial.folder, trial.recipe)
    if not trial.folder.exists():
        return False
    return resume.has_reached(trial.steps[-1], Inputs(trial.recipe, cache))


def _finished(design: Design, folder: Path, seed: int, cache: dict[str, Any]) -> Iterator[Trial]:
    """The trials that can lend their stages. A fault of one that was not chosen is no concern of this call's."""
    for arm in design.study.arm:
        if (folder / f"seed-{seed}" / arm.name).exists():
            with suppress(AnabranchError):
                trial = _trial(design, folder, arm, seed)
                has_models = all(trial.folder.stage_model(stage.name).exists() for stage in trial.stages)
                if has_models and _is_finished(trial, cache):
                    yield trial


def _check_data(trials: Sequence[Trial]) -> None:
    """So that a missing file shows now, and not after days of training the other arms."""
    checked: list[Data] = []
    for trial in trials:
        for data in (*(stage.data for stage in trial.recipe.stage), *trial.recipe.evaluation.sources):
            if data not in checked:
                next(read_problems(data))
                checked.append(data)


def _compare(design: Design, trials: Sequence[Trial], folder: Path) -> dict[str, Comparison]:
    places: dict[str, list[Path]] = {}
    for trial in trials:
        places.setdefault(trial.arm.name, []).append(trial.folder.evaluation(trial.steps[-1]).path)
    everyone, comparisons = find_groups(places, None), {}
    questions = [(EVERY_ARM, list(places), False), *((q.name, q.arms, q.vote) for q in design.study.question)]
    for name, arms, vote in questions:
        if set(arms) <= everyone.keys():
            groups = {arm: everyone[arm] for arm in arms}
            found = score_groups(groups, arms[0], vote)
            comparisons[name] = replace(found, page=write_comparison(found, groups, folder / f"{name}.html", name))
    for warning in dict.fromkeys(warning for each in comparisons.values() for warning in each.warnings):
        log.warning(warning)
    _check_summary(folder / "comparisons.json")
    files.write_json(folder / "comparisons.json", {name: each.to_json() for name, each in comparisons.items()})
    return comparisons


def _check_summary(path: Path) -> None:
    if path.exists():
        stored = files.read_json(path)
        if not isinstance(stored, dict) or EVERY_ARM not in stored:
            raise AnabranchError(f"{path} exists, and does not hold a study's comparisons. Move it, and run again.")
