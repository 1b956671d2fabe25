"""Scores groups of evaluations on the problems that all of them have, and against a baseline."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any

from anabranch.errors import AnabranchError
from anabranch.evaluation import behaviour, statistics
from anabranch.evaluation.statistics import Estimate
from anabranch.report import tables
from anabranch.report.groups import Member
from anabranch.report.outcomes import Outcome, Sample, mean_of, read_samples, vote_of
from anabranch.report.redaction import redacted
from anabranch.report.tables import Cell, Table
from anabranch.report.typeset import visible

VERSION = 1
_DIFFERENCE = "difference in points"
_VOTING = " Every other group answers by majority vote, on the tokens that {} spends on one response."
Groups = Mapping[str, Sequence[Member]]


@dataclass(frozen=True, kw_only=True)
class GroupScore:
    """One group on one benchmark, or on their `average`. Figures are means over its seeds, and shares run to 1."""

    group: str
    data: str
    seeds: int
    problems: int
    accuracy: Estimate | None
    by_seed: list[float]
    """The accuracy of each of the group's folders, in the order of their seeds."""
    difference: Estimate | None
    """In accuracy, from the baseline. None for the baseline itself."""
    reward: float | None
    """Over each evaluation's own problems, since its traces do not keep their rewards."""
    parallel_ratio: float
    total_tokens: float
    critical_tokens: float

    def to_row(self) -> dict[str, Any]:
        row = asdict(self)
        for name in ("accuracy", "difference"):
            parts = row.pop(name) or [None] * 4
            row |= dict(zip((name, f"{name}_low", f"{name}_high", f"{name}_error"), parts, strict=True))
        return row


@dataclass(frozen=True, kw_only=True)
class Comparison:
    groups: dict[str, list[Path]]
    """The evaluations' folders."""
    baseline: str
    scores: list[GroupScore]
    """Benchmark by benchmark, and then their average where there are several."""
    covers: str
    """What the intervals account for, in a sentence."""
    warnings: list[str]
    """Ways in which the evaluations were not alike."""
    page: Path | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "groups": {name: list(map(str, folders)) for name, folders in self.groups.items()},
            "baseline": self.baseline,
            "scores": [score.to_row() for score in self.scores],
            "covers": self.covers,
            "warnings": self.warnings,
            "page": self.page and str(self.page),
        }


_Outcomes = list[list[Outcome]]
"""One group on one benchmark, as [seeds, problems]."""


def score_groups(groups: Groups, baseline: str, vote: bool = False) -> Comparison:
    read = {name: [read_samples(member) for member in members] for name, members in groups.items()}
    everyone = [benchmarks for members in read.values() for benchmarks in members]
    warnings = [*_unlike_runs(groups), *_unlike_protocols(groups)]
    shared: dict[str, dict[str, _Outcomes]] = {}
    for data in dict.fromkeys(data for benchmarks in everyone for data in benchmarks):
        if lacking := [name for name, members in read.items() if any(data not in each for each in members)]:
            warnings.append(f"{data} is left out, because it is missing in {', '.join(lacking)}.")
            continue
        keys = [key for key in everyone[0][data] if all(key in each[data] for each in everyone)]
        if len(keys) < (most := len({key for each in everyone for key in each[data]})):
            warnings.append(f"Of the {most} problems of {data}, only the {len(keys)} that all have are compared.")
        if keys:
            samples = {name: [[each[data][key] for key in keys] for each in own] for name, own in read.items()}
            shared[data] = {name: [list(map(mean_of, run)) for run in runs] for name, runs in samples.items()}
            if vote:
                warnings += _let_vote(shared[data], samples, baseline, data)
            else:
                counts = {name: [len(run[0]) for run in runs] for name, runs in samples.items()}
                warnings += _differing(f"the number of samples on {data}", counts)
    if not shared:
        reasons = " ".join(warning for warning in warnings if "left out" in warning or "are compared" in warning)
        raise AnabranchError(visible(f"The evaluations have no problem in common. {reasons}"))
    parts = [(data, [data]) for data in shared] + [("average", list(shared))] * (len(shared) > 1)
    scores = [
        _score(groups, name, baseline, title, {data: shared[data] for data in among})
        for title, among in parts
        for name in groups
    ]
    if ungraded := list(dict.fromkeys(score.data for score in scores if score.accuracy is None)):
        warnings.append(f"There is no accuracy, and so no paired difference, for {', '.join(ungraded)}.")
    return Comparison(
        groups={name: [member.traces.parent for member in members] for name, members in groups.items()},
        baseline=baseline,
        scores=scores,
        covers=visible(_covers(groups, baseline) + _VOTING.format(baseline) * vote),
        warnings=list(map(visible, warnings)),
    )


def comparison_table(scores: Sequence[GroupScore], baseline: str, *, name_data: bool = True) -> Table:
    rows: list[dict[str, Cell | str]] = [
        {
            "group": score.group,
            "data": score.data * name_data,
            "seeds": str(score.seeds),
            "problems": str(score.problems) * name_data,
            "accuracy": tables.estimate(score.accuracy),
            _DIFFERENCE: points(score.difference) if score.difference else "",
            "reward": tables.number(score.reward, 3),
            "parallel": tables.percent(score.parallel_ratio),
            "tokens": tables.number(score.total_tokens),
            "critical": tables.number(score.critical_tokens),
        }
        for score in scores
    ]
    if any(row[_DIFFERENCE] for row in rows):
        rows = [row | {_DIFFERENCE: "baseline"} if row["group"] == baseline else row for row in rows]
    return tables.table(rows, labels=1 + name_data)


def points(difference: Estimate) -> Cell:
    """In percentage points, and coloured only where the interval leaves out zero."""
    value, low, high = (f"{100 * part:+.1f}" for part in difference[:3])
    return Cell(value, f"{low} to {high}", "good" if difference.low > 0 else "bad" if difference.high < 0 else "")


def _let_vote(
    outcomes: dict[str, _Outcomes], samples: Mapping[str, list[list[list[Sample]]]], baseline: str, data: str
) -> Iterator[str]:
    """Replace the other groups' outcomes by their votes, and yield a warning for each that has too few samples.

    The number of voters comes from mean lengths. A sample's own must not decide it, since length hints at being right.
    """
    budget = fmean(each.total_tokens for run in outcomes[baseline] for each in run)
    for name in filter(baseline.__ne__, samples):
        wanted = max(budget / fmean(each.total_tokens for run in outcomes[name] for each in run), 1)
        drawn = min(len(problem) for run in samples[name] for problem in run)
        outcomes[name] = [[vote_of(problem, min(wanted, drawn)) for problem in run] for run in samples[name]]
        if drawn < wanted:
            yield f"On {data}, {name} has {drawn} samples, and needs {ceil(wanted)} to spend as much as {baseline}."


def _score(
    groups: Groups, name: str, baseline: str, title: str, shared: Mapping[str, Mapping[str, _Outcomes]]
) -> GroupScore:
    members, paired = groups[name], _same_seeds(groups[name], groups[baseline])
    own = [outcomes[name] for outcomes in shared.values()]
    shares, theirs = _shares(own), _shares([outcomes[baseline] for outcomes in shared.values()])
    accuracy = None
    if shares:
        responses = sum(each.samples for runs in own for run in runs for each in run if each.correct is not None)
        accuracy = _accuracy(shares, responses)
    rewards = (score.reward for member in members for score in member.scores if score.data in shared)
    return GroupScore(
        group=name,
        data=title,
        seeds=len(members),
        problems=sum(len(runs[0]) for runs in own),
        accuracy=accuracy,
        by_seed=[fmean(map(fmean, runs)) for runs in zip(*shares, strict=True)],
        difference=statistics.difference(shares, theirs, same_seeds=paired) if shares and name != baseline else None,
        reward=behaviour.mean(reward for reward in rewards if reward is not None),
        **{
            figure: fmean(fmean(getattr(each, figure) for run in runs for each in run) for runs in own)
            for figure in ("parallel_ratio", "total_tokens", "critical_tokens")
        },
    )


def _shares(benchmarks: Sequence[_Outcomes]) -> list[list[list[float]]]:
    """Without the problems, and the benchmarks, that have no golds."""
    graded = ([[each.correct for each in run if each.correct is not None] for run in runs] for runs in benchmarks)
    return [runs for runs in graded if runs[0]]


def _accuracy(shares: Sequence[statistics.Runs], responses: int) -> Estimate:
    """With one seed it is the evaluation's own estimate."""
    if len(shares[0]) > 1:
        return statistics.share_over_seeds(shares, responses)
    problems = sum(len(runs[0]) for runs in shares)
    return statistics.average([statistics.share(runs[0]) for runs in shares], problems, responses)


def _same_seeds(members: Sequence[Member], others: Sequence[Member]) -> bool:
    seeds = [member.seed for member in members]
    return len(set(seeds)) == len(seeds) > 1 and seeds == [member.seed for member in others]


def _covers(groups: Groups, baseline: str) -> str:
    """Several evaluations of one model differ in the seed of sampling, which says nothing of that of training."""
    single = [name for name, members in groups.items() if len({m.header.get("model") for m in members}) == 1]
    text = "Intervals are 95%, and cover the choice of problems and samples"
    if len(single) == len(groups):
        text += ". They do not cover the training seed, which takes several runs in a group."
    else:
        text += f", and the training seed except for {', '.join(single)}." if single else ", and the training seed."
    others = [name for name in groups if name != baseline]
    if others:
        paired = [name for name in others if _same_seeds(groups[name], groups[baseline])]
        by_seed = " and by seed" if paired == others else f", and for {', '.join(paired)} by seed" if paired else ""
        text += f" Differences are paired by problem{by_seed}."
    return text


def _unlike_runs(groups: Groups) -> Iterator[str]:
    for name, members in groups.items():
        for member in members:
            last = member.folder.stages[-1]["name"] if member.folder.stages else member.stage
            if member.given == member.folder.path and last not in member.folder.results:
                yield f"{member.given.name} has not finished, and counts as it was at {member.stage}."
        if len(stages := {member.stage for member in members if member.folder.recipe}) > 1:
            yield f"The runs of {name} are at different stages: {', '.join(sorted(stages))}."
        seeds = [member.seed for member in members if member.folder.recipe]
        if len(set(seeds)) < len(seeds):
            yield f"Some runs of {name} share a seed, so its intervals may be too narrow."


def _unlike_protocols(groups: Groups) -> Iterator[str]:
    protocols = {name: [redacted(member.protocol) for member in members] for name, members in groups.items()}
    for key in dict.fromkeys(key for own in protocols.values() for protocol in own for key in protocol):
        yield from _differing(key, {name: [each.get(key) for each in own] for name, own in protocols.items()})


def _differing(what: str, values: Mapping[str, Sequence[Any]]) -> list[str]:
    holders: dict[str, dict[str, None]] = defaultdict(dict)
    for name, own in values.items():
        for value in own:
            holders[repr(value)][name] = None
    if len(holders) == 1:
        return []
    sides = (f"{text[:60]}{'…' * (len(text) > 60)} for {', '.join(names)}" for text, names in holders.items())
    return [f"The evaluations differ in {what}: {'; '.join(sides)}."]
