"""Step 3: give each response a reward of +1 or -1, or none where its verdict is unknown."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from anabranch.core.problem import Problem
from anabranch.core.trace import Trace
from anabranch.data import Data, Source
from anabranch.data.entry import PROBLEM_KEY
from anabranch.functions.calling import Function
from anabranch.grading.verdicts import TraceGrader, as_read
from anabranch.offline.judge import Case, judge
from anabranch.offline.rows import Candidate, Tally, read_candidates
from anabranch.offline.settings import Verification
from anabranch.storage import outputs


class _Graded(NamedTuple):
    """What is held of a row between reading it and writing it, since the rows themselves may not fit in memory."""

    verdict: str | None
    extracted: str | None
    case: Case | None
    """What the judge is asked about it, if anything."""


def verify(*data: Source, out: str | Path, settings: Verification | None = None, grader: Function = "math") -> Tally:
    """Write each row back with `reward` and `verdict`, and with `rules_verdict` and `judge_verdict` beside them.

    The rules are those of `grader`. The judge's replies are kept beside `out`. A row that neither can decide, for
    lack of a gold, keeps the reward that it has.
    """
    with TraceGrader(grader) as rules:
        return verify_with(rules, [Data.parse(each) for each in data], Path(out), settings or Verification())


def verify_with(
    grader: TraceGrader, sources: Sequence[Data], out: Path, settings: Verification, problems: Sequence[Problem] = ()
) -> Tally:
    """`problems` are those of `read_candidates`."""
    outputs.check_output(out, outputs.VERIFIED, *(each.source for each in sources))
    candidates = partial(read_candidates, sources, grader, problems)
    graded = grader.grade_stream(candidates(), lambda candidate: candidate.to_grade(grader))
    held = [_Graded(trace.verdict, trace.extracted, _case(trace, settings.method)) for _, trace in graded]
    cases = dict.fromkeys(each.case for each in held if each.case)
    judged = judge(cases, settings, out.with_name(f"{out.name}.replies"))
    tally = Tally("responses")
    tally.notes.update({"correct": 0, "wrong": 0})

    def rows() -> Iterator[dict[str, Any]]:
        # Not strict: a shard that is still being sampled has grown since the first pass.
        for each, candidate in zip(held, candidates(), strict=False):
            by_judge = judged[each.case] if each.case else None
            yield candidate.entry.row.values | _settle(candidate, each, by_judge, tally)

    outputs.VERIFIED.write(out, rows())
    return tally


def _case(trace: Trace, method: str) -> Case | None:
    is_settled = method == "rules" or (method == "both" and trace.correct)
    # An unfinished response has no final answer, however promising its last lines look.
    if is_settled or trace.answer is None or trace.finish == "length":
        return None
    case = Case.of(as_read(trace), trace.answer)
    return case if case.excerpt else None


def _settle(candidate: Candidate, rules: _Graded, judged: bool | str | None, tally: Tally) -> dict[str, Any]:
    outcome: bool | str = "the rules timed out" if rules.verdict == "timeout" else rules.verdict == "correct"
    if isinstance(outcome, bool) and isinstance(judged, bool):
        disagreement = "only the judge accepts" if judged else "only the rules accept"
        tally.notes["rules and judge agree" if judged == outcome else disagreement] += 1
    if judged is not None:
        outcome = judged
    elif rules.verdict is None:
        outcome = "no gold answer" if candidate.sign is None else candidate.sign > 0
    if isinstance(outcome, str):
        tally.dropped[f"unknown: {outcome}"] += 1
    else:
        tally.kept += 1
        tally.notes[_verdict(outcome)] += 1
    return {
        "reward": None if isinstance(outcome, str) else 1 if outcome else -1,
        "verdict": _verdict(outcome),
        "extracted": rules.verdict and rules.extracted,
        "rules_verdict": rules.verdict,
        "judge_verdict": None if judged is None else _verdict(judged),
        PROBLEM_KEY: candidate.group,
    }


def _verdict(outcome: bool | str) -> str:
    return "unknown" if isinstance(outcome, str) else "correct" if outcome else "wrong"
