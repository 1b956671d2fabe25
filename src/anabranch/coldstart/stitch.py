"""Demonstrations built from whole, ordinary solutions, so that the join learns from real disagreements."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from random import Random

from anabranch.coldstart.checks import screen
from anabranch.coldstart.solutions import Solution, read_solution
from anabranch.core import markup
from anabranch.core.grammar import FormatError
from anabranch.core.problem import Problem
from anabranch.core.settings import Sampling
from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError
from anabranch.grading import canonical
from anabranch.grading.verdicts import TraceGrader

_DRAWS_PER_JOIN = 50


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
    """Those of them whose demonstration has a wrong path."""
    skipped: dict[str, int]
    """The problems that got none."""


def check_stitching(sampling: Sampling, samples: int, joins: int = 0) -> None:
    if sampling.plan:
        raise AnabranchError("Stitched paths all solve the whole problem, so they have no plan. Use the guided method.")
    if sampling.paths < 2:
        raise AnabranchError("Stitching needs at least 2 paths.")
    if samples < sampling.paths:
        raise AnabranchError(f"Stitching {sampling.paths} paths needs at least as many samples, not {samples}.")
    if sampling.temperature == 0 or sampling.top_k == 1:
        raise AnabranchError("Stitching needs solutions that differ, and temperature 0 or top_k 1 gives only one.")
    if joins > 1 and sampling.join == "reencode":
        raise AnabranchError("Under reencode, joins cannot share their paths. Use the merge join, or set joins = 1.")


def stitch(
    replies: Iterable[tuple[Problem, Sequence[Trace]]], grader: TraceGrader, *, paths: int, joins: int = 0
) -> tuple[list[Problem], StitchReport]:
    """Each problem gives one demonstration at most, or with `joins` up to that many whose paths disagree."""
    kept: list[Problem] = []
    rejected, skipped, verdicts, usable, disagreeing = Counter[str](), Counter[str](), Counter[bool](), 0, 0
    for problem, own in replies:
        solutions = _solutions(own, problem, grader, rejected)
        verdicts.update(solution.correct for solution in solutions)
        blocks = _disputes(solutions, paths, joins, Random(problem.id)) if joins else _as_drawn(solutions, paths)
        asked = replace(problem, dialogue=None)  # Replies that the row came with are not to be imitated.
        written = [(asked, Trace.of_text(_write(block), problem)) for block in blocks]
        # The gold is the user's text, and may break the format or not be read back as written.
        built, report = screen(written, grader, need_block=True, check_answer=True)
        if built:
            kept += built
            usable += 1
            disagreeing += not all(path.correct for path in blocks[0])
        else:
            skipped[next(iter(report.rejected), None) or _why_no_block(solutions, paths)] += 1
    problems = usable + skipped.total()
    return kept, StitchReport(
        responses=verdicts.total() + rejected.total(),
        right=verdicts[True],
        wrong=verdicts[False],
        rejected=dict(rejected.most_common()),
        problems=problems,
        usable=usable,
        usable_rate=usable / problems,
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


def _as_drawn(solutions: list[Solution], paths: int) -> list[list[Solution]]:
    blocks = (solutions[stop - paths : stop] for stop in range(paths, len(solutions) + 1, paths))
    return [block for block in blocks if _right_leads(block)][:1]


def _disputes(solutions: list[Solution], paths: int, joins: int, random: Random) -> list[list[Solution]]:
    """Different choices of the solutions, each with a wrong one. There may be too many choices to list them all."""
    draws = _DRAWS_PER_JOIN * joins if len(solutions) >= paths else 0
    choices = dict.fromkeys(tuple(sorted(random.sample(range(len(solutions)), paths))) for _ in range(draws))
    blocks = ([solutions[index] for index in choice] for choice in choices)
    return [block for block in blocks if _right_leads(block) and not all(path.correct for path in block)][:joins]


def _right_leads(block: Sequence[Solution]) -> bool:
    """Or ties for the lead. A join that was shown to overrule a majority would do so at random, and lose to a vote."""
    wrong = Counter(canonical(path.result) for path in block if not path.correct)
    return sum(path.correct for path in block) >= max(wrong.values(), default=1)


def _why_no_block(solutions: Sequence[Solution], paths: int) -> str:
    right = sum(solution.correct for solution in solutions)
    if not right:
        return "no right solution"
    if len(solutions) < paths:
        return "too few solutions"
    return "no wrong solution" if right == len(solutions) else "too few right solutions"


def _write(paths: Sequence[Solution]) -> str:
    """The summary ignores the order of the paths, which the model cannot see under `merge`."""
    right = min(path.result for path in paths if path.correct)
    block = markup.Block(tuple(path.text for path in paths), f"The best-supported result is {right}.")
    return markup.render([block, f"\nFinal Answer: {right}"])
