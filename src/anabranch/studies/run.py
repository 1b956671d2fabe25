"""Runs a study: each arm with each seed, and then the comparisons. Running it again resumes."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

from anabranch import files
from anabranch.data import Data, read_problems
from anabranch.errors import AnabranchError
from anabranch.model.ranks import joined
from anabranch.progress import log
from anabranch.recipes.folder import RunFolder
from anabranch.recipes.run import complete_recipe, run
from anabranch.report.comparison import Comparison, score_groups
from anabranch.report.comparison_page import write_comparison
from anabranch.report.groups import find_groups
from anabranch.studies.sharing import Trial, share
from anabranch.studies.study import EVERY_ARM, Arm, Design, load_study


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
    chosen = design.chosen(arms)
    trials = [
        _trial(design, arm, seed, folder)
        for seed in dict.fromkeys(seeds or design.study.seeds)
        for arm in design.study.arm
    ]
    wanted = [trial for trial in trials if trial.arm in chosen]
    device = wanted[0].recipe.model.device
    with joined(device) as (ranks, _):
        done = ranks.on_first(lambda: [_is_finished(trial, trial.arm in chosen) for trial in trials])
    finished = list(compress(trials, done))
    waiting = [trial for trial, over in zip(trials, done, strict=True) if trial.arm in chosen and not over]
    _check_data(waiting)
    for number, trial in enumerate(waiting, 1):
        log.info(f"Run {number} of {len(waiting)}: {trial.arm} with seed {trial.recipe.seed}.")
        with joined(device) as (ranks, _):
            ranks.on_first(partial(share, trial, finished))
        run(trial.values, out=trial.folder.path)
        finished.append(trial)
    with joined(device) as (ranks, _):
        return Findings(folder, ranks.on_first(lambda: _compare(design, wanted, folder)))


def _trial(design: Design, arm: Arm, seed: int, folder: Path) -> Trial:
    values = design.recipes[arm.name] | {"seed": seed}
    recipe = complete_recipe(values, None)
    return Trial(
        arm.name, values, recipe, RunFolder(folder / f"seed-{seed}" / arm.name), arm.at or recipe.stage[-1].name
    )


def _is_finished(trial: Trial, chosen: bool) -> bool:
    """An arm that was not chosen can only lend its stages, so it is no fault if its folder holds something else."""
    with nullcontext() if chosen else suppress(AnabranchError):
        return trial.folder.is_finished(trial.recipe)
    return False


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
        places.setdefault(trial.arm, []).append(trial.folder.evaluation(trial.at))
    everyone, comparisons = find_groups(places, None), {}
    questions = [(EVERY_ARM, list(places), False), *((q.name, q.arms, q.vote) for q in design.study.question)]
    for name, arms, vote in questions:
        if set(arms) <= everyone.keys():
            groups = {arm: everyone[arm] for arm in arms}
            found = score_groups(groups, arms[0], vote)
            comparisons[name] = replace(found, page=write_comparison(found, groups, folder / f"{name}.html", name))
    files.write_json(folder / "comparisons.json", {name: each.to_json() for name, each in comparisons.items()})
    return comparisons
