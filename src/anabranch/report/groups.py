"""The things that a comparison puts side by side: groups of evaluations that differ only in seed."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anabranch.core.settings import INCIDENTAL_KEYS, Prompt, Sampling, suggest
from anabranch.errors import AnabranchError
from anabranch.evaluation.scores import Score
from anabranch.report.folders import Folder, read_folder
from anabranch.storage import files

Location = str | Path
_SEED_SUFFIX = re.compile(r"(?:[-_./ ]|\b)(?:seed|s)?[-_=]?\d*$")


@dataclass(frozen=True)
class Member:
    """One finished evaluation, with the run that it belongs to, if any."""

    given: Path
    folder: Folder
    stage: str
    header: dict[str, Any]

    @property
    def scores(self) -> list[Score]:
        return self.folder.results[self.stage]

    @property
    def traces(self) -> Path:
        return self.folder.evaluations[self.stage] / "traces.jsonl"

    @property
    def seed(self) -> int:
        return self.folder.recipe.get("seed", self.header.get("sampling", {}).get("seed", 0))

    @property
    def protocol(self) -> dict[str, Any]:
        """How it was sampled. The header leaves defaults out."""
        prompt = Prompt().model_dump() | self.header.get("prompt", {})
        sampling = Sampling().model_dump() | self.header.get("sampling", {})
        del sampling["seed"]
        return sampling | {f"prompt.{key}": value for key, value in prompt.items()}

    @property
    def stages(self) -> list[dict[str, Any]]:
        """Those that made the model."""
        names = [stage["name"] for stage in self.folder.stages]
        return self.folder.stages[: names.index(self.stage) + 1] if self.stage in names else []

    @property
    def settings(self) -> dict[str, Any]:
        """What made this result, apart from the seed, under the keys that `--set` takes."""
        if not self.folder.recipe:
            return {"weights": self.header.get("model"), **self.protocol}
        stages = {stage["name"]: stage for stage in self.stages}
        return {"stages": list(stages)} | _flat(self.folder.recipe | {"stage": stages})


def find_groups(
    runs: Iterable[Location] | Mapping[str, Iterable[Location] | Location], stage: str | None
) -> dict[str, list[Member]]:
    if isinstance(runs, Mapping):
        groups = {name: _members(own, stage) for name, own in runs.items()}
    else:
        groups = _by_seed(_members(runs, stage))
    if not groups or not all(groups.values()):
        raise AnabranchError("Name at least one run or evaluation, and one in each group.")
    return {name: sorted(members, key=lambda member: member.seed) for name, members in groups.items()}


def find_baseline(groups: Mapping[str, Sequence[Member]], baseline: Location | None) -> str:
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


def _members(locations: Iterable[Location] | Location, stage: str | None) -> list[Member]:
    members = (_member(each, stage) for each in ([locations] if isinstance(locations, Location) else locations))
    return list({member.traces: member for member in members}.values())


def _member(location: Location, stage: str | None) -> Member:
    folder = read_folder(location)
    given = folder.path
    if not folder.results:
        raise AnabranchError(f"{location} has no finished evaluation to compare.")
    if given.parent.name == "evals" and (given.parent.parent / "run.json").exists():
        folder, stage = read_folder(given.parent.parent), given.name
    elif stage is None or not folder.recipe:
        stage = list(folder.results)[-1]
    if stage not in folder.results:
        raise AnabranchError(f"{location} has no evaluation of a stage '{stage}'. {suggest(stage, folder.results)}")
    if stage not in folder.evaluations or not (folder.evaluations[stage] / "traces.jsonl").exists():
        raise AnabranchError(f"{location} has lost the traces of its evaluation '{stage}', which a comparison needs.")
    return Member(given, folder, stage, files.read_json(folder.evaluations[stage] / "evaluation.json"))


def _by_seed(members: Sequence[Member]) -> dict[str, list[Member]]:
    """A repeat of a seed is not a further seed, so it starts a group of its own."""
    groups: list[list[Member]] = []
    for member in members:
        for group in groups:
            if group[0].settings == member.settings and all(other.seed != member.seed for other in group):
                group.append(member)
                break
        else:
            groups.append([member])
    paths = [member.folder.path for member in members]
    short = short_names(paths)
    names = [
        _names([short[member.folder.path] for member in group], group[0].stage, len(set(paths)) < len(paths))
        for group in groups
    ]
    briefs = [brief for brief, _ in names]
    return {brief if briefs.count(brief) == 1 else full: g for (brief, full), g in zip(names, groups, strict=True)}


def short_names(paths: Sequence[Path]) -> dict[Path, str]:
    """The shortest ending of each path that no other has, and that is more than a seed's number."""
    names = {}
    for path in paths:
        for length in range(1, len(path.parts) + 1):
            ending = path.parts[-length:]
            names[path] = "/".join(ending)
            if _SEED_SUFFIX.sub("", names[path]) and not any(p != path and p.parts[-length:] == ending for p in paths):
                break
    return names


def _names(runs: Sequence[str], stage: str, with_stage: bool) -> tuple[str, str]:
    """A brief name for a group, such as `kl` for `kl-seed0` and `kl-seed1`, and one that no other group can have."""
    stems = {_SEED_SUFFIX.sub("", run) for run in runs}
    full = runs[0] if len(runs) == 1 else f"{runs[0]} +{len(runs) - 1}"
    brief = stems.pop() if len(stems) == 1 < len(runs) else full
    return (f"{brief} at {stage}", f"{full} at {stage}") if with_stage else (brief, full)


def _flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if key not in (*INCIDENTAL_KEYS, "seed") or prefix == "stage.":
            flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat
