"""The figures of one benchmark, from its graded traces."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import accumulate
from statistics import fmean
from typing import Any, Self

from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError, check_version
from anabranch.evaluation import behaviour, statistics
from anabranch.evaluation.statistics import Estimate
from anabranch.grading import canonical

VERSION = 1
_ESTIMATES = ("accuracy", "pass_at_k", "majority")
_OF_TOOLS = ("calls", "failed_calls", "call_rounds", "timed_out")


@dataclass(frozen=True, kw_only=True)
class Score:
    """The figures of one benchmark.

    Shares run from 0 to 1. A figure is None where nothing defines it, such as accuracy without golds.
    """

    data: str
    problems: int
    responses: int
    too_long: int = 0
    """How many further problems were not scored, because their prompts left no room for a response."""
    k: int | None = None
    accuracy: Estimate | None = None
    """The mean over each problem's samples, then over problems."""
    pass_at_k: Estimate | None = None
    majority: Estimate | None = None
    votes: float | None = None
    """The mean number of samples that were let into a vote."""
    reward: float | None = None
    reward_interval: Estimate | None = None
    """The mean reward with its interval. It is None with a single problem, and in the earliest folders."""
    parallel_ratio: float | None = None
    width: float | None = None
    """The mean number of paths in a block."""
    block_position: float | None = None
    path_disagreement: float | None = None
    path_similarity: float | None = None
    no_answer: float | None = None
    timeout: float | None = None
    truncated: float | None = None
    cut_paths: float | None = None
    """The mean number of paths in a response that the runtime closed for lack of room."""
    total_tokens: float | None = None
    critical_tokens: float | None = None
    calls: float | None = None
    """The mean number of calls in a response. This and the next three are None where there were no tools."""
    failed_calls: float | None = None
    call_rounds: float | None = None
    """The mean number of waits for tools on a response's critical path."""
    timed_out: float | None = None
    """The share of responses in which a call took too long."""
    seconds: float = 0.0
    by_length: list[dict[str, Any]] = field(default_factory=list)
    """Accuracy among the responses of `from` to `to` tokens."""

    def to_row(self) -> dict[str, Any]:
        row: dict[str, Any] = {"version": VERSION}
        for name, value in vars(self).items():
            if name in _ESTIMATES:
                row |= statistics.to_columns(name, value)
            elif name == "reward_interval":
                row |= statistics.to_columns("reward", value) | {"reward": self.reward}
            elif value is not None or name not in _OF_TOOLS:
                row[name] = value
        return row

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        check_version(row.get("version"), VERSION, "A result")
        values = {each.name: row[each.name] for each in fields(cls) if row.get(each.name) is not None}
        for name in _ESTIMATES:
            values[name] = statistics.from_columns(name, row)
        return cls(**values, reward_interval=statistics.from_columns("reward", row))


def score(
    name: str,
    traces: Sequence[Trace],
    *,
    k: int | None = None,
    vote_tokens: int | None = None,
    seconds: float = 0.0,
    answer_key: Callable[[str], str] = canonical,
) -> Score:
    """Score a benchmark in which every problem has the same number of samples.

    `vote_tokens` caps the tokens that a problem's vote may spend. A vote counts the answers that have the same
    `answer_key` as one.
    """
    problems: dict[str, list[Trace]] = defaultdict(list)
    for trace in sorted(traces, key=lambda trace: trace.sample):
        problems[trace.id].append(trace)
    samples = len(traces) // len(problems)
    graded = [trace for trace in traces if trace.verdict is not None]
    figures: dict[str, Any] = behaviour.shape(traces)
    is_counted = figures["total_tokens"] is not None
    if vote_tokens and not is_counted:
        raise AnabranchError("vote_tokens needs counts of tokens, and the endpoint gave none.")
    groups = [group for group in problems.values() if group[0].verdict is not None]
    if groups:
        k = k or samples
        correct = [sum(trace.correct for trace in group) for group in groups]
        voters = [_within_budget(group, vote_tokens) for group in groups]
        figures |= {
            "k": k,
            "accuracy": statistics.share([count / samples for count in correct], samples),
            "pass_at_k": statistics.share([statistics.pass_at(k, samples, count) for count in correct], samples),
            "majority": statistics.share([statistics.vote(_ballots(group, answer_key)) for group in voters]),
            "votes": behaviour.mean(map(len, voters)),
        }
    rewards = [[trace.reward for trace in group if trace.reward is not None] for group in problems.values()]
    per_problem = [fmean(own) for own in rewards if own]
    if per_problem:
        figures |= {"reward": fmean(per_problem), "reward_interval": statistics.mean_over_seeds([[per_problem]])}
    return Score(
        data=name,
        problems=len(problems),
        responses=len(traces),
        path_disagreement=behaviour.path_disagreement(traces),
        path_similarity=behaviour.path_similarity(traces),
        no_answer=behaviour.mean(trace.verdict == "no_answer" for trace in graded),
        timeout=behaviour.mean(trace.verdict == "timeout" for trace in graded),
        seconds=seconds,
        by_length=_by_length(graded) if is_counted else [],
        **figures,
    )


def average(scores: Sequence[Score]) -> Score:
    """The mean over benchmarks, which weigh equally as in the papers."""
    problems = sum(each.problems for each in scores)
    responses = sum(each.responses for each in scores)
    figures: dict[str, Any] = {"k": scores[0].k if len({each.k for each in scores}) == 1 else None}
    means = [each.name for each in fields(Score) if each.type == float | None]
    for name in (*_ESTIMATES, *means):
        known = [getattr(each, name) for each in scores if getattr(each, name) is not None]
        if known and name in _ESTIMATES:
            figures[name] = statistics.average(known, problems, responses)
        else:
            figures[name] = behaviour.mean(known)
    intervals = [each.reward_interval for each in scores if each.reward is not None]
    if intervals and all(intervals):
        figures["reward_interval"] = statistics.average_of_means(list(filter(None, intervals)))
    seconds = sum(each.seconds for each in scores)
    figures["too_long"] = sum(each.too_long for each in scores)
    return Score(data="average", problems=problems, responses=responses, seconds=seconds, **figures)


def with_average(scores: Sequence[Score]) -> list[Score]:
    """The scores, followed by their average where there are several. So the last one always stands for them all."""
    return [*scores, average(scores)] if len(scores) > 1 else list(scores)


def _within_budget(group: list[Trace], tokens: int | None) -> list[Trace]:
    """The first samples of a problem that together have at most this many tokens."""
    spent = accumulate(trace.total_tokens for trace in group)
    return [trace for trace, total in zip(group, spent, strict=True) if tokens is None or total <= tokens]


def _ballots(group: list[Trace], answer_key: Callable[[str], str]) -> list[tuple[str | None, bool]]:
    """The verdict plays no part in which answers count as the same."""
    return [(trace.extracted and answer_key(trace.extracted), trace.correct) for trace in group]


def _by_length(traces: Sequence[Trace]) -> list[dict[str, Any]]:
    """Accuracy in buckets of length, each from a power of two up to the next."""
    buckets: dict[int, list[bool]] = defaultdict(list)
    for trace in traces:
        buckets[trace.total_tokens.bit_length()].append(trace.correct)
    return [
        {"from": 2 ** (bits - 1), "to": 2**bits - 1, "responses": len(correct), "accuracy": behaviour.mean(correct)}
        for bits, correct in sorted(buckets.items())
    ]
