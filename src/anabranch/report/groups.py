"""The things that a comparison puts side by side: groups of evaluations that differ only in seed."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from anabranch.core.settings import INCIDENTAL_KEYS, suggest
from anabranch.errors import AnabranchError
from anabranch.report.folders import EvaluationView, read_folder

Location = str | Path
_SEED_SUFFIX = re.compile(r"(?:[-_./ ]|\b)(?:seed|s)?[-_=]?\d*$")


class ComparedEvaluation:
    """One finished evaluation, with the run that it belongs to, if any."""

    def __init__(self, location: Location, stage: str | None) -> None:
        folder = read_folder(location)
        self.given = folder.path
        """The folder that the user named, which is the run's or the evaluation's."""
        if not folder.results:
            raise AnabranchError(f"{location} has no finished evaluation to compare.")
        owner = EvaluationView(self.given).owner
        if owner and self.given.name in owner.results():
            folder, stage = read_folder(owner.path), self.given.name
        elif stage is None or not folder.recipe:
            stage = list(folder.results)[-1]
        if stage not in folder.results:
            raise AnabranchError(f"{location} has no evaluation of a stage '{stage}'. {suggest(stage, folder.results)}")
        own = folder.evaluations.get(stage)
        if not own or not own.traces.path.exists() or not own.results():
            raise AnabranchError(f"A comparison needs the traces of '{stage}', and {location} has lost them.")

        self.folder, self.stage, self.evaluation = folder, stage, own
        self.scores = {score.data: score for score in folder.results[stage]}
        self.seed: int = folder.recipe.get("seed", own.seed)

    def settings(self, *, recorded: bool = False) -> dict[str, dict[str, Any]]:
        """The sections of the recipe that made the model, apart from the seed, under the keys that `--set` takes.

        What the evaluation itself has `recorded` is added on request, and stands for a recipe where there is none.
        """
        sections, own = {}, self.evaluation
        if self.folder.recipe:
            stages = self.folder.stages_until(self.stage)
            sections["recipe"] = {"stages": list(stages)} | _flat(self.folder.recipe | {"stage": {}})
            sections |= {f"stage.{name}": _flat(stage, f"stage.{name}.") for name, stage in stages.items()}
        if recorded or not sections:
            # The earliest folders name weights by another kind of digest.
            sections["earliest model" if own.is_earliest else "model"] = own.model
            sections |= {"protocol": own.protocol} | ({"reward": {"reward": own.reward}} if own.reward else {})
        return sections


Groups = Mapping[str, Sequence[ComparedEvaluation]]


def find_groups(runs: Iterable[Location] | Mapping[str, Iterable[Location] | Location], stage: str | None) -> Groups:
    if isinstance(runs, Mapping):
        groups = {name: _members(own, stage) for name, own in runs.items()}
    else:
        groups = _by_seed(_members(runs, stage))
    if not groups or not all(groups.values()):
        raise AnabranchError("Name at least one run or evaluation, and one in each group.")
    return {name: sorted(members, key=lambda member: member.seed) for name, members in groups.items()}


def find_baseline(groups: Groups, baseline: Location | None) -> str:
    if baseline is None:
        return next(iter(groups))
    if str(baseline) in groups:
        return str(baseline)
    for name, members in groups.items():
        if any(member.given == Path(baseline).expanduser().resolve() for member in members):
            return name
    raise AnabranchError(
        f"The baseline '{baseline}' is none of the groups or folders. {suggest(str(baseline), groups)}"
    )


def by_model(members: Iterable[ComparedEvaluation]) -> list[list[ComparedEvaluation]]:
    """Evaluations of the same weights are more samples of one model, and say nothing of the training seed."""
    models: dict[str, list[ComparedEvaluation]] = {}
    for member in members:
        model = member.evaluation.model
        models.setdefault(model.get("weights") or str(model), []).append(member)
    return list(models.values())


def same_seeds(members: Iterable[ComparedEvaluation], others: Iterable[ComparedEvaluation]) -> bool:
    """Whether two groups' models can be paired by the seeds that trained them."""
    ours, theirs = ([model[0].seed for model in by_model(group)] for group in (members, others))
    return len(set(ours)) == len(ours) > 1 and ours == theirs


def _members(locations: Iterable[Location] | Location, stage: str | None) -> list[ComparedEvaluation]:
    if isinstance(locations, Location):
        locations = [locations]
    members = [ComparedEvaluation(location, stage) for location in locations]
    return list({member.evaluation.path: member for member in members}.values())


def _by_seed(members: Sequence[ComparedEvaluation]) -> dict[str, list[ComparedEvaluation]]:
    """Group the evaluations that differ only in seed. A repeat of a seed starts a group of its own."""
    groups: list[list[ComparedEvaluation]] = []
    for member in members:
        for group in groups:
            if group[0].settings() == member.settings() and all(other.seed != member.seed for other in group):
                group.append(member)
                break
        else:
            groups.append([member])
    return _named(groups)


def _named(groups: Sequence[list[ComparedEvaluation]]) -> dict[str, list[ComparedEvaluation]]:
    """A group gets a brief name, such as `kl` for `kl-seed0` and `kl-seed1`, unless another would get the same."""
    paths = [member.folder.path for group in groups for member in group]
    short = short_names(paths)
    briefs, fulls = [], []
    for group in groups:
        runs = [short[member.folder.path] for member in group]
        stems = {_SEED_SUFFIX.sub("", run) for run in runs}
        stage = f" at {group[0].stage}" if group[0].folder.recipe and len(set(paths)) < len(paths) else ""
        full = runs[0] if len(runs) == 1 else f"{runs[0]} +{len(runs) - 1}"
        brief = stems.pop() if len(stems) == 1 and len(runs) > 1 else full
        briefs.append(brief + stage)
        fulls.append(full + stage)
    names = [brief if briefs.count(brief) == 1 else full for brief, full in zip(briefs, fulls, strict=True)]
    return dict(zip(names, groups, strict=True))


def short_names(paths: Sequence[Path]) -> dict[Path, str]:
    """The shortest ending of each path that no other has, and that is more than a seed's number."""
    names = {}
    for path in paths:
        for length in range(1, len(path.parts) + 1):
            ending = path.parts[-length:]
            names[path] = "/".join(ending)
            shared = any(other != path and other.parts[-length:] == ending for other in paths)
            if not shared and _SEED_SUFFIX.sub("", names[path]):
                break
    return names


def _flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The settings that affect results, under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if key not in (*INCIDENTAL_KEYS, "seed"):
            flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat
