"""Demonstrations built from ordinary solutions, as they were drawn, so that the join learns from real disagreements."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from anabranch.coldstart.checks import screen
from anabranch.coldstart.solutions import Solution, read_solution
from anabranch.core import markup
from anabranch.core.grammar import FormatError
from anabranch.core.problem import Problem
from anabranch.core.settings import Sampling
from anabranch.core.trace import Trace
from anabranch.core.wording import counted
from anabranch.errors import AnabranchError
from anabranch.grading import canonical
from anabranch.grading.verdicts import TraceGrader


@dataclass(frozen=True)
class StitchReport:
    responses: int
    right: int
    wrong: int
    rejected: dict[str, int]
    """The responses that can be neither a right path nor a wrong one."""
    problems: int
    usable: int
    """The problems that got a demonstration."""
    usable_rate: float
    disagreeing: int
    """The demonstrations with a wrong path."""
    skipped: dict[str, int]
    """The problems that got none."""


def check_stitching(sampling: Sampling, samples: int) -> None:
    if sampling.plan:
        raise AnabranchError("Stitched paths all solve the whole problem, so they have no plan. Use the guided method.")
    if sampling.paths < 2:
        raise AnabranchError("Stitching needs at least 2 paths.")
    if samples < sampling.paths:
        raise AnabranchError(f"Stitching {sampling.paths} paths needs at least as many samples, not {samples}.")
    if sampling.temperature == 0 or sampling.top_k == 1:
        raise AnabranchError("Stitching needs solutions that differ, and temperature 0 or top_k 1 gives only one.")


def stitch(
    replies: Iterable[tuple[Problem, Sequence[Trace]]], grader: TraceGrader, *, paths: int
) -> tuple[list[Problem], StitchReport]:
    """At most one demonstration for each problem, so that easy problems weigh no more than hard ones."""
    kept: list[Problem] = []
    rejected, skipped, verdicts, disagreeing = Counter[str](), Counter[str](), Counter[bool](), 0
    for problem, own in replies:
        solutions = _solutions(own, problem, grader, rejected)
        verdicts.update(solution.correct for solution in solutions)
        blocks = [solutions[stop - paths : stop] for stop in range(paths, len(solutions) + 1, paths)]
        chosen = next((block for block in blocks if any(path.correct for path in block)), None)
        if chosen is None:
            skipped["too few solutions" if any(each.correct for each in solutions) else "no right solution"] += 1
        else:
            written = Trace.of_text(_write(chosen), problem)
            asked = replace(problem, dialogue=None)  # Replies that the row came with are not to be imitated.
            # The gold is the user's text, and may break the format or not be read back as written.
            built, report = screen([(asked, written)], grader, need_block=True, check_answer=True)
            kept += built
            skipped.update(report.rejected)
            disagreeing += bool(built) and not all(path.correct for path in chosen)
    problems = len(kept) + skipped.total()
    return kept, StitchReport(
        responses=verdicts.total() + rejected.total(),
        right=verdicts[True],
        wrong=verdicts[False],
        rejected=dict(rejected.most_common()),
        problems=problems,
        usable=len(kept),
        usable_rate=len(kept) / problems,
        disagreeing=disagreeing,
        skipped=dict(skipped.most_common()),
    )


def _solutions(replies: Sequence[Trace], problem: Problem, grader: TraceGrader, faults: Counter[str]) -> list[Solution]:
    found = []
    for reply in replies:
        try:
            found.append(read_solution(reply, problem, grader))
        except FormatError as fault:
            faults[str(fault)] += 1
    return found


def _write(paths: Sequence[Solution]) -> str:
    """The summary is a tally. It ignores the order of the paths, which the model cannot see under `merge`."""
    right = min(path.result for path in paths if path.correct)
    spelling = {canonical(path.result): path.result for path in sorted(paths) if not path.correct}
    votes = Counter(sorted(right if path.correct else spelling[canonical(path.result)] for path in paths))
    tally = ", ".join(f"{result} ({counted(count, 'path')})" for result, count in votes.most_common())
    block = markup.Block(tuple(path.text for path in paths), f"Results: {tally}. I take {right}.")
    return markup.render([block, f"\nFinal Answer: {right}"])
