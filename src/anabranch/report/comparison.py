"""Scores groups of evaluations on the problems that all of them have, and against a baseline."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from anabranch.errors import AnabranchError
from anabranch.evaluation import behaviour, statistics
from anabranch.evaluation.statistics import Estimate, Matrix
from anabranch.report import tables
from anabranch.report.groups import ComparedEvaluation, Groups
from anabranch.report.outcomes import Outcome, ScoredSample, mean_of, read_samples, vote_of
from anabranch.report.redaction import redacted
from anabranch.report.tables import Cell, TextTable
from anabranch.report.typeset import shortened, visible

VERSION = 1


@dataclass(frozen=True, kw_only=True)
class GroupScore:
    """One group's figures on one benchmark, or on their `average`. They are means over the group's seeds."""

    group: str
    data: str
    seeds: int
    problems: int
    accuracy: Estimate | None
    by_seed: list[float]
    """The accuracy of each of the group's folders, in the order of their seeds."""
    difference: Estimate | None
    """The accuracy less that of the baseline. It is None for the baseline itself."""
    reward: float | None
    """Version 0.1 stored no reward in its traces, so for its evaluations this covers all of their own problems."""
    reward_interval: Estimate | None = None
    reward_difference: Estimate | None = None
    """The mean reward less that of the baseline."""
    width: float | None = None
    """The mean number of paths in a block."""
    parallel_ratio: float
    total_tokens: float
    critical_tokens: float

    def to_row(self) -> dict[str, Any]:
        row = dict(vars(self))
        for name in ("accuracy", "difference", "reward_difference"):
            row |= statistics.to_columns(name, row.pop(name))
        row |= statistics.to_columns("reward", row.pop("reward_interval"))
        return row | {"reward": self.reward}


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
        paths = {name: list(map(str, folders)) for name, folders in self.groups.items()}
        rows = [score.to_row() for score in self.scores]
        return {"version": VERSION, **vars(self), "groups": paths, "scores": rows, "page": self.page and str(self.page)}


@dataclass
class _GroupOnBenchmark:
    """One group's samples of a benchmark's shared problems, and their outcomes, both as [seeds, problems]."""

    samples: list[list[list[ScoredSample]]]
    outcomes: list[list[Outcome]]

    def matrix(self, figure: str) -> Matrix:
        return np.array([[getattr(outcome, figure) for outcome in seed] for seed in self.outcomes])


_Benchmark = dict[str, _GroupOnBenchmark]


def score_groups(groups: Groups, baseline: str, vote: bool = False) -> Comparison:
    warnings = [*_unlike_runs(groups), *_unlike_protocols(groups)]
    benchmarks = _shared_problems(groups, warnings)
    scores = []
    for data, benchmark in benchmarks.items():
        if vote:
            warnings += _let_vote(groups, benchmark, baseline, data)
        else:
            counts = {name: [len(seed[0]) for seed in group.samples] for name, group in benchmark.items()}
            warnings += _differing(f"the number of samples on {data}", counts)
        scores += [_score(groups, name, baseline, data, {data: benchmark}) for name in groups]
    if len(benchmarks) > 1:
        scores += [_score(groups, name, baseline, "average", benchmarks) for name in groups]
    ungraded = dict.fromkeys(score.data for score in scores if not score.accuracy and not score.reward_interval)
    if ungraded:
        warnings.append(f"There is no accuracy or reward to pair by problem for {', '.join(ungraded)}.")
    covers = _covers(groups, baseline)
    if vote:
        covers += f" Every other group answers by majority vote, on the tokens that {baseline} spends on one response."
    return Comparison(
        groups={name: [member.evaluation.path for member in members] for name, members in groups.items()},
        baseline=baseline,
        scores=scores,
        covers=visible(covers),
        warnings=list(map(visible, warnings)),
    )


def comparison_table(scores: Sequence[GroupScore], baseline: str, *, brief: bool = False) -> TextTable:
    """A `brief` table is for one benchmark in a terminal, and leaves out what would make it too wide."""
    rows: list[dict[str, Cell | str]] = [
        {
            "group": score.group,
            "data": "" if brief else score.data,
            "seeds": str(score.seeds),
            "problems": "" if brief else str(score.problems),
            "accuracy": tables.estimate(score.accuracy),
            "difference in points": points(score.difference),
            "reward": tables.reward(score.reward_interval or score.reward),
            "difference in reward": reward_difference(score.reward_difference),
            "parallel": tables.percent(score.parallel_ratio),
            "paths": "" if brief else tables.number(score.width, 1),
            "tokens": tables.number(score.total_tokens),
            "critical": tables.number(score.critical_tokens),
        }
        for score in scores
    ]
    for column in ("difference in points", "difference in reward"):
        if any(str(row[column]) for row in rows):
            rows = [row | {column: "baseline"} if row["group"] == baseline else row for row in rows]
    return tables.table(rows, labels=1 if brief else 2)


def points(difference: Estimate | None) -> Cell:
    """A difference of shares, in percentage points."""
    return _signed(difference, lambda part: f"{100 * part:+.1f}")


def reward_difference(difference: Estimate | None) -> Cell:
    return _signed(difference, lambda part: f"{part:+,.3f}")


def _signed(difference: Estimate | None, text: Callable[[float], str]) -> Cell:
    """A difference is coloured only where its interval leaves out zero."""
    if difference is None:
        return Cell("")
    tone = "good" if difference.low > 0 else "bad" if difference.high < 0 else ""
    return Cell(text(difference.value), f"{text(difference.low)} to {text(difference.high)}", tone)


def _shared_problems(groups: Groups, warnings: list[str]) -> dict[str, _Benchmark]:
    """The problems that every evaluation has, by benchmark. It adds a warning for whatever it leaves out."""
    read = {name: [read_samples(member.evaluation) for member in members] for name, members in groups.items()}
    evaluations = [evaluation for group in read.values() for evaluation in group]
    benchmarks: dict[str, _Benchmark] = defaultdict(dict)
    left_out = []
    for data in dict.fromkeys(data for evaluation in evaluations for data in evaluation):
        lacking = [name for name, group in read.items() if any(data not in evaluation for evaluation in group)]
        if lacking:
            left_out.append(f"{data} is left out, because it is missing in {', '.join(lacking)}.")
            continue
        every = dict.fromkeys(key for evaluation in evaluations for key in evaluation[data])
        shared = [key for key in every if all(key in evaluation[data] for evaluation in evaluations)]
        if len(shared) < len(every):
            left_out.append(
                f"Of the {len(every)} problems of {data}, only the {len(shared)} that all have are compared."
            )
        if shared:
            for name, group in read.items():
                samples = [[evaluation[data][key] for key in shared] for evaluation in group]
                benchmarks[data][name] = _GroupOnBenchmark(samples, [list(map(mean_of, seed)) for seed in samples])
    if not benchmarks:
        raise AnabranchError(visible(f"The evaluations have no problem in common. {' '.join(left_out)}"))
    warnings += left_out
    return benchmarks


def _let_vote(groups: Groups, benchmark: _Benchmark, baseline: str, data: str) -> Iterator[str]:
    """Replace the other groups' outcomes by their votes, and yield a warning for each that has too few samples.

    The number of voters comes from mean lengths. A sample's own length must not decide it, since that hints at
    whether the sample is right.
    """
    budget = benchmark[baseline].matrix("total_tokens").mean()
    for name, group in benchmark.items():
        if name == baseline:
            continue
        wanted = max(budget / group.matrix("total_tokens").mean(), 1)
        available = min(len(problem) for seed in group.samples for problem in seed)
        group.outcomes = [
            [vote_of(problem, min(wanted, available), member.answer_key) for problem in seed]
            for member, seed in zip(groups[name], group.samples, strict=True)
        ]
        if available < wanted:
            yield f"On {data}, {name} has {available} samples, and needs {ceil(wanted)} to spend as much as {baseline}."


def _score(groups: Groups, name: str, baseline: str, title: str, benchmarks: Mapping[str, _Benchmark]) -> GroupScore:
    own = [benchmark[name] for benchmark in benchmarks.values()]
    responses = sum(len(problem) for group in own for seed in group.samples for problem in seed)
    (shares,) = _known("accuracy", benchmarks, name)
    (rewards,) = _known("reward", benchmarks, name)
    stored = [score for member in groups[name] for score in member.scores if score.data in benchmarks]
    stored_rewards = [score.reward for score in stored if score.reward is not None]

    def paired(figure: str, estimator: Callable[..., Estimate], fewest_problems: int = 1) -> Estimate | None:
        ours, theirs = _known(figure, benchmarks, name, baseline)
        if name == baseline or not ours or min(matrix.shape[1] for matrix in ours) < fewest_problems:
            return None
        return estimator(ours, theirs, same_seeds=_same_seeds(groups[name], groups[baseline]))

    return GroupScore(
        group=name,
        data=title,
        seeds=len(groups[name]),
        problems=sum(len(group.samples[0]) for group in own),
        accuracy=statistics.share_over_seeds(shares, responses) if shares else None,
        by_seed=[fmean(map(fmean, seed)) for seed in zip(*shares, strict=True)],
        difference=paired("accuracy", statistics.difference),
        reward=behaviour.mean([fmean(matrix.flat) for matrix in rewards] or stored_rewards),
        reward_interval=statistics.mean_over_seeds(rewards) if rewards else None,
        reward_difference=paired("reward", statistics.mean_difference, fewest_problems=2),
        width=behaviour.mean(score.width for score in stored if score.width is not None),
        parallel_ratio=fmean(group.matrix("parallel_ratio").mean() for group in own),
        total_tokens=fmean(group.matrix("total_tokens").mean() for group in own),
        critical_tokens=fmean(group.matrix("critical_tokens").mean() for group in own),
    )


def _known(figure: str, benchmarks: Mapping[str, _Benchmark], *names: str) -> list[list[Matrix]]:
    """Each named group's figure by benchmark, without the problems and benchmarks on which any of them lacks it."""
    found: list[list[Matrix]] = [[] for _ in names]
    for benchmark in benchmarks.values():
        matrices = [benchmark[name].matrix(figure) for name in names]
        known = ~np.isnan(np.vstack(matrices)).any(axis=0)
        if known.any():
            for own, matrix in zip(found, matrices, strict=True):
                own.append(matrix[:, known])
    return found


def _same_seeds(members: Sequence[ComparedEvaluation], others: Sequence[ComparedEvaluation]) -> bool:
    seeds = [member.seed for member in members]
    return len(set(seeds)) == len(seeds) > 1 and seeds == [member.seed for member in others]


def _covers(groups: Groups, baseline: str) -> str:
    # Several evaluations of one model differ in the seed of sampling, which says nothing about the seed of training.
    single = [name for name, members in groups.items() if len({str(each.header["model"]) for each in members}) == 1]
    text = "Intervals are 95%, and cover the choice of problems and samples"
    if len(single) == len(groups):
        text += ". They do not cover the training seed, which takes several runs in a group."
    else:
        text += f", and the training seed except for {', '.join(single)}." if single else ", and the training seed."
    others = [name for name in groups if name != baseline]
    paired = [name for name in others if _same_seeds(groups[name], groups[baseline])]
    if not paired:
        return f"{text} Differences are paired by problem." if others else text
    by_seed = " and by seed" if paired == others else f", and for {', '.join(paired)} by seed"
    return f"{text} Differences are paired by problem{by_seed}."


def _unlike_runs(groups: Groups) -> Iterator[str]:
    for name, members in groups.items():
        for member in members:
            last = member.folder.stages[-1]["name"] if member.folder.stages else member.stage
            if member.given == member.folder.path and last not in member.folder.results:
                yield f"{member.given.name} has not finished, and counts as it was at {member.stage}."
        stages = {member.stage for member in members if member.folder.recipe}
        if len(stages) > 1:
            yield f"The runs of {name} are at different stages: {', '.join(sorted(stages))}."
        seeds = [member.seed for member in members if member.folder.recipe]
        if len(set(seeds)) < len(seeds):
            yield f"Some runs of {name} share a seed, so its intervals may be too narrow."


def _unlike_protocols(groups: Groups) -> Iterator[str]:
    protocols = {name: [redacted(member.protocol) for member in members] for name, members in groups.items()}
    for key in dict.fromkeys(key for own in protocols.values() for protocol in own for key in protocol):
        yield from _differing(key, {name: [each.get(key) for each in own] for name, own in protocols.items()})
    rewards: dict[str, list[Any]] = defaultdict(list)
    for name, members in groups.items():
        for member in members:
            setting = member.folder.reward_of(member.stage)
            if setting and any(score.reward is not None for score in member.scores):
                rewards[name].append(redacted(setting))
    yield from _differing("reward", rewards)


def _differing(what: str, values: Mapping[str, Sequence[Any]]) -> list[str]:
    """A warning that says which groups have which value, unless all have the same."""
    holders: dict[str, dict[str, None]] = defaultdict(dict)
    for name, own in values.items():
        for value in own:
            holders[repr(value)][name] = None
    if len(holders) <= 1:
        return []
    sides = (f"{shortened(text, 60)} for {', '.join(names)}" for text, names in holders.items())
    return [f"The evaluations differ in {what}: {'; '.join(sides)}."]
