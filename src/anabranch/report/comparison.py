"""Scores groups of evaluations on the problems that all of them have, and against a baseline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from anabranch.errors import AnabranchError
from anabranch.evaluation import behaviour, statistics
from anabranch.evaluation.statistics import Estimate, Matrix
from anabranch.report import caveats, tables
from anabranch.report.groups import Groups, by_model, same_seeds
from anabranch.report.outcomes import Figures, means, shared_samples, votes
from anabranch.report.tables import Cell, TextTable
from anabranch.report.typeset import visible

VERSION = 1


@dataclass(frozen=True, kw_only=True)
class GroupScore:
    """One group's figures on one benchmark, or on their `average`. They are means over the group's seeds."""

    group: str
    data: str
    seeds: int
    """How many models the group has. Evaluations of the same weights count as more samples of one."""
    problems: int
    accuracy: Estimate | None
    by_seed: list[float]
    """The accuracy of each of the group's models, in the order of their seeds."""
    difference: Estimate | None
    """The accuracy less that of the baseline. It is None for the baseline itself."""
    reward: float | None
    """The earliest folders have no reward in their traces, so for them this covers all of their own problems."""
    reward_name: str | None = None
    reward_interval: Estimate | None = None
    reward_difference: Estimate | None = None
    """The mean reward less that of the baseline, if both are known to have the same reward."""
    width: float | None = None
    """The mean number of paths in a block."""
    parallel_ratio: float
    total_tokens: float | None
    """Both counts are None if an endpoint gave none."""
    critical_tokens: float | None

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


def score_groups(groups: Groups, baseline: str, vote: bool = False) -> Comparison:
    warnings = [*caveats.unlike_runs(groups), *caveats.unlike_protocols(groups), *caveats.unlike_rewards(groups)]
    benchmarks: dict[str, dict[str, Figures]] = {}
    unequal: list[str] = []
    for data, samples in shared_samples(groups, warnings).items():
        benchmarks[data] = figures = {name: means(own) for name, own in samples.items()}
        if vote and any(np.isnan(own["total_tokens"]).any() for own in figures.values()):
            raise AnabranchError("A vote on equal tokens needs their counts, and an endpoint gave none.")
        if vote:
            budget = figures[baseline]["total_tokens"].mean()
            figures |= {name: votes(own, budget) for name, own in samples.items() if name != baseline}
            unequal += caveats.unequal_tokens(data, figures, baseline)
        else:
            warnings += caveats.unlike_samples(data, figures)
    warnings += unequal
    scores = [_score(groups, name, baseline, data, {data: own}) for data, own in benchmarks.items() for name in groups]
    if len(benchmarks) > 1:
        scores += [_score(groups, name, baseline, "average", benchmarks) for name in groups]
    ungraded = dict.fromkeys(score.data for score in scores if not score.accuracy and not score.reward_interval)
    if ungraded:
        warnings.append(f"There is no accuracy or reward to pair by problem for {', '.join(ungraded)}.")
    covers = caveats.covers(groups, baseline)
    if vote:
        budget_kept = "but not all on" if unequal else "on"
        covers += f" The others answer by majority vote, {budget_kept} the tokens of one response of {baseline}."
    return Comparison(
        groups={name: [member.evaluation.path for member in members] for name, members in groups.items()},
        baseline=baseline,
        scores=scores,
        covers=visible(covers),
        warnings=list(map(visible, warnings)),
    )


def comparison_table(scores: Sequence[GroupScore], baseline: str) -> TextTable:
    rewards = dict.fromkeys((tables.reward_header(score.reward_name) for score in scores), "")
    rows: list[dict[str, Cell | str]] = [
        {
            "group": score.group,
            "data": score.data,
            "seeds": str(score.seeds),
            "problems": str(score.problems),
            "accuracy": tables.estimate(score.accuracy),
            "difference in points": points(score.difference),
            **rewards,
            tables.reward_header(score.reward_name): tables.reward(score.reward_interval or score.reward),
            "difference in reward": reward_difference(score.reward_difference),
            "parallel": tables.percent(score.parallel_ratio),
            "paths": tables.number(score.width, 1),
            "tokens": tables.number(score.total_tokens),
            "critical": tables.number(score.critical_tokens),
        }
        for score in scores
    ]
    for column in ("difference in points", "difference in reward"):
        if any(str(row[column]) for row in rows):
            rows = [row | {column: "baseline"} if row["group"] == baseline else row for row in rows]
    return tables.table(rows, labels=2)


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


def _score(
    groups: Groups, name: str, baseline: str, title: str, benchmarks: Mapping[str, Mapping[str, Figures]]
) -> GroupScore:
    members, own = groups[name], [benchmark[name] for benchmark in benchmarks.values()]
    stored = [score for member in members for data, score in member.scores.items() if data in benchmarks]
    reward_name = caveats.reward_of(members)
    has_one_reward = reward_name or len(members) == 1

    def known(figure: str, group: str, other: str) -> list[Matrix]:
        """A group's figure by benchmark, without the problems and benchmarks on which either group lacks it."""
        pairs = [(benchmark[group][figure], benchmark[other][figure]) for benchmark in benchmarks.values()]
        matrices = (pair[0][:, ~np.isnan(np.vstack(pair)).any(axis=0)] for pair in pairs)
        return [matrix for matrix in matrices if matrix.size]

    def paired(figure: str, estimator: Callable[..., Estimate], fewest_problems: int = 1) -> Estimate | None:
        ours, theirs = known(figure, name, baseline), known(figure, baseline, name)
        if name == baseline or not ours or min(matrix.shape[1] for matrix in ours) < fewest_problems:
            return None
        return estimator(ours, theirs, same_seeds=same_seeds(members, groups[baseline]))

    def tokens(figure: str) -> float | None:
        mean = fmean(figures[figure].mean() for figures in own)
        return None if np.isnan(mean) else mean

    shares = known("accuracy", name, name)
    rewards = known("reward", name, name) if has_one_reward else []
    stored_rewards = [score.reward for score in stored if has_one_reward and score.reward is not None]
    has_baselines_reward = reward_name and reward_name == caveats.reward_of(groups[baseline])
    responses = sum(int(figures["samples"].sum()) for figures in own)
    return GroupScore(
        group=name,
        data=title,
        seeds=len(by_model(members)),
        problems=sum(figures["samples"].shape[1] for figures in own),
        accuracy=statistics.share_over_seeds(shares, responses) if shares else None,
        by_seed=[fmean(map(fmean, seed)) for seed in zip(*shares, strict=True)],
        difference=paired("accuracy", statistics.difference),
        reward=behaviour.mean([fmean(matrix.flat) for matrix in rewards] or stored_rewards),
        reward_name=reward_name,
        reward_interval=statistics.mean_over_seeds(rewards) if rewards else None,
        reward_difference=paired("reward", statistics.mean_difference, 2) if has_baselines_reward else None,
        width=behaviour.mean(score.width for score in stored if score.width is not None),
        parallel_ratio=fmean(figures["parallel_ratio"].mean() for figures in own),
        total_tokens=tokens("total_tokens"),
        critical_tokens=tokens("critical_tokens"),
    )
