"""Demonstrations built from ordinary solutions, for teachers that cannot follow the parallel prompt."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from random import Random

from anabranch.coldstart.checks import screen
from anabranch.coldstart.solutions import Solution, read_solution
from anabranch.coldstart.summaries import summarise
from anabranch.core import markup
from anabranch.core.grammar import FormatError
from anabranch.core.problem import Problem
from anabranch.core.settings import Sampling
from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError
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
        raise AnabranchError("Stitched paths all solve the whole problem, so they have no plan. Use the prompt method.")
    if sampling.paths < 2:
        raise AnabranchError("Stitching needs at least 2 paths.")
    if samples < sampling.paths:
        raise AnabranchError(f"Stitching {sampling.paths} paths needs at least as many samples, not {samples}.")
    if sampling.temperature == 0 or sampling.top_k == 1:
        raise AnabranchError("Stitching needs solutions that differ, and temperature 0 or top_k 1 gives only one.")


def stitch(
    replies: Iterable[tuple[Problem, Sequence[Trace]]], grader: TraceGrader, *, paths: int, seed: int
) -> tuple[list[Problem], StitchReport]:
    """At most one demonstration for each problem, so that easy problems weigh no more than hard ones."""
    kept: list[Problem] = []
    rejected, skipped, verdicts, disagreeing = Counter[str](), Counter[str](), Counter[bool](), 0
    texts = Counter[str]()
    for problem, own in replies:
        # A problem has its own random numbers, whatever else is in the run. So does each repeat of its text.
        random = Random(f"{seed} {problem.text!a}{texts[problem.text] or ''}")
        texts[problem.text] += 1
        solutions = _distinct_solutions(own, problem, grader, rejected)
        verdicts.update(solution.correct for solution in solutions)
        if not any(solution.correct for solution in solutions):
            skipped["no right solution"] += 1
        elif len(solutions) < paths:
            skipped["too few different solutions"] += 1
        else:
            chosen = _choose(solutions, paths, random)
            written = Trace.of_text(_write(chosen, random), problem)
            asked = replace(problem, dialogue=None)  # Replies that the row came with are not to be imitated.
            # The gold is the user's text, and may break the format or not be read back as written.
            built, report = screen([(asked, written)], grader, need_block=True, check_answer=True)
            kept += built
            skipped.update(report.rejected)
            disagreeing += bool(built) and not all(path.correct for path in chosen)
    return kept, StitchReport(
        responses=verdicts.total() + rejected.total(),
        right=verdicts[True],
        wrong=verdicts[False],
        rejected=dict(rejected.most_common()),
        problems=texts.total(),
        usable=len(kept),
        usable_rate=len(kept) / texts.total(),
        disagreeing=disagreeing,
        skipped=dict(skipped.most_common()),
    )


def _distinct_solutions(
    replies: Sequence[Trace], problem: Problem, grader: TraceGrader, rejected: Counter[str]
) -> list[Solution]:
    found: dict[str, Solution] = {}
    for reply in replies:
        try:
            solution = read_solution(reply, problem, grader)
        except FormatError as fault:
            rejected[str(fault)] += 1
            continue
        if found.setdefault(" ".join(solution.working.split()), solution) is not solution:
            rejected["repeats another"] += 1
    return list(found.values())


def _choose(solutions: Sequence[Solution], paths: int, random: Random) -> list[Solution]:
    """Every possible number of right paths is as likely, or a weak teacher's blocks would hardly ever agree."""
    right = [solution for solution in solutions if solution.correct]
    wrong = [solution for solution in solutions if not solution.correct]
    count = random.randint(max(1, paths - len(wrong)), min(paths, len(right)))
    chosen = random.sample(right, count) + random.sample(wrong, paths - count)
    random.shuffle(chosen)
    return chosen


def _write(paths: Sequence[Solution], random: Random) -> str:
    block = markup.Block(tuple(path.working for path in paths), summarise(paths, random))
    result = next(path.result for path in paths if path.correct)
    return markup.render([block, f"\nFinal Answer: {result}"])
