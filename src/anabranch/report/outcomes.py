"""What one evaluation did on each problem: its samples, and their mean or their vote."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from math import ceil, floor
from statistics import fmean
from typing import NamedTuple

from anabranch.errors import AnabranchError
from anabranch.evaluation import statistics
from anabranch.grading import canonical
from anabranch.report.groups import Member
from anabranch.storage import files


class Sample(NamedTuple):
    number: int
    correct: bool | None
    extracted: str | None
    parallel: bool
    total_tokens: int
    critical_tokens: int


class Outcome(NamedTuple):
    """What answering one problem once is worth, and what it costs."""

    correct: float | None
    parallel_ratio: float
    total_tokens: float
    critical_tokens: float
    samples: int = 1


def read_samples(member: Member) -> dict[str, dict[bytes, list[Sample]]]:
    """By benchmark and problem. A problem is known by its text and its gold, since ids are often row numbers."""
    counts = {score.data: score.responses // score.problems for score in member.scores}
    found: dict[str, dict[bytes, list[Sample]]] = {data: defaultdict(list) for data in counts}
    try:
        for row in files.read_lines(member.traces):
            # An evaluation that was run again with fewer samples or benchmarks keeps its earlier traces.
            if row["sample"] < counts.get(row["benchmark"], 0):
                key = hashlib.blake2b(ascii((row["problem"], row["answer"])).encode(), digest_size=12).digest()
                correct = None if row["verdict"] is None else row["verdict"] == "correct"
                parallel = not set(row["grammar"]["tags"][:1]).isdisjoint(row["ids"])
                tokens = row["total_tokens"], row["critical_tokens"]
                found[row["benchmark"]][key].append(
                    Sample(row["sample"], correct, row.get("extracted"), parallel, *tokens)
                )
    except KeyError as error:
        raise AnabranchError(f"A trace in {member.traces} has no {error}.") from None
    return found


def mean_of(samples: Sequence[Sample]) -> Outcome:
    alone = [Outcome(each.correct, each.parallel, each.total_tokens, each.critical_tokens) for each in samples]
    return _mean(alone, [1.0] * len(samples), len(samples))


def vote_of(samples: Sequence[Sample], voters: float) -> Outcome:
    """The mean over votes of this many samples, which run side by side. 2.3 is 70% votes of two and 30% of three."""
    ordered = sorted(samples, key=lambda each: each.number)
    votes: list[Outcome] = []
    weights: list[float] = []
    for size, weight in ((floor(voters), 1 - voters % 1), (ceil(voters), voters % 1)):
        panels = [ordered[at : at + size] for at in range(0, len(ordered) - size + 1, size)]
        votes += map(_vote, panels)
        weights += [weight / len(panels)] * len(panels)
    return _mean(votes, weights, len(samples))


def _vote(panel: Sequence[Sample]) -> Outcome:
    ballots = [(canonical(each.extracted), bool(each.correct)) for each in panel if each.extracted is not None]
    return Outcome(
        None if panel[0].correct is None else statistics.vote(ballots),
        fmean(each.parallel for each in panel),
        sum(each.total_tokens for each in panel),
        max(each.critical_tokens for each in panel),
    )


def _mean(outcomes: Sequence[Outcome], weights: Sequence[float], samples: int) -> Outcome:
    verdicts, *others, _ = zip(*outcomes, strict=True)
    parallel, total, critical = (fmean(each, weights) for each in others)
    return Outcome(None if None in verdicts else fmean(verdicts, weights), parallel, total, critical, samples)
