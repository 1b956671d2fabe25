"""What one evaluation did on each problem: its samples, and their mean or their vote."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

from anabranch import files
from anabranch.errors import AnabranchError
from anabranch.evaluation import statistics
from anabranch.grading import canonical
from anabranch.report.groups import Member


class Sample(NamedTuple):
    number: int
    correct: bool | None
    extracted: str | None
    parallel: bool
    total_tokens: int
    critical_tokens: int


class Outcome(NamedTuple):
    """What answering one problem once is worth, and what it costs."""

    samples: int
    correct: float | None
    parallel_ratio: float
    total_tokens: float
    critical_tokens: float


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
    _, verdicts, _, *others = zip(*samples, strict=True)
    return Outcome(len(samples), None if None in verdicts else fmean(verdicts), *map(fmean, others))


def vote_of(samples: Sequence[Sample], tokens: float) -> Outcome:
    """The vote of the first samples, as many as come nearest to this many tokens. They run side by side."""
    ordered = sorted(samples, key=lambda each: each.number)
    spent = list(accumulate(each.total_tokens for each in ordered))
    voters = ordered[: 1 + spent.index(min(spent, key=lambda total: abs(total - tokens)))]
    ballots = [(canonical(each.extracted), bool(each.correct)) for each in voters if each.extracted is not None]
    return Outcome(
        1,
        None if voters[0].correct is None else statistics.vote(ballots),
        fmean(each.parallel for each in voters),
        spent[len(voters) - 1],
        max(each.critical_tokens for each in voters),
    )
