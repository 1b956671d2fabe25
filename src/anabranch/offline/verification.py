"""Step 3: give each response a reward of +1 or -1, or none where its verdict is unknown."""

from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anabranch.data import Data, Source
from anabranch.grading import Grade, Grader
from anabranch.offline.judge import Case, judge
from anabranch.offline.rows import Candidate, Tally, read_candidates
from anabranch.offline.settings import Verification
from anabranch.storage import files, outputs


@dataclass(slots=True)
class _Entry:
    """What is held of a row between reading it and writing it, since the rows themselves may not fit in memory."""

    rules: Future[Grade] | None
    case: Case | None


def verify(*data: Source, out: str | Path, settings: Verification | None = None) -> Tally:
    """Write each row back with `reward` and `verdict`, and with `rules_verdict` and `judge_verdict` beside them.

    The judge's replies are kept beside `out`. A row without a gold keeps the reward that it has.
    """
    sources, out, settings = [Data.parse(each) for each in data], Path(out), settings or Verification()
    outputs.check_output(out, outputs.VERIFIED, *(each.source for each in sources))
    with Grader() as grader:
        entries = [_begin(candidate, grader, settings.method != "rules") for candidate in read_candidates(sources)]
        for entry in entries:
            if entry.rules and entry.rules.result().verdict == "correct" and settings.method == "both":
                entry.case = None
    cases = dict.fromkeys(entry.case for entry in entries if entry.case)
    judged = judge(cases, settings, out.with_name(f"{out.name}.replies"))
    tally = Tally("responses")
    tally.notes.update({"correct": 0, "wrong": 0})

    def rows() -> Iterator[dict[str, Any]]:
        # Not strict: a shard that is still being sampled has grown since the first pass.
        for entry, candidate in zip(entries, read_candidates(sources), strict=False):
            grade = entry.rules.result() if entry.rules else None
            yield candidate.row.values | _settle(candidate, grade, judged[entry.case] if entry.case else None, tally)

    files.write_lines(out, rows())
    return tally


def _begin(candidate: Candidate, grader: Grader, for_judge: bool) -> _Entry:
    if (gold := candidate.gold) is None:
        return _Entry(None, None)
    text = candidate.text
    case = Case.of(text, gold) if for_judge else None
    # An unfinished response has no final answer, however promising its last lines look.
    unfinished = candidate.row.values.get("finish") == "length" or (case and not case.excerpt)
    return _Entry(grader.submit(text, gold), None if unfinished else case)


def _settle(candidate: Candidate, grade: Grade | None, judged: bool | str | None, tally: Tally) -> dict[str, Any]:
    outcome: bool | str
    if grade is None:
        outcome = "no gold answer" if candidate.sign is None else candidate.sign > 0
    elif judged is None:
        outcome = "the rules timed out" if grade.verdict == "timeout" else grade.verdict == "correct"
    else:
        outcome = judged
        if isinstance(judged, bool) and grade.verdict != "timeout":
            by_rules = grade.verdict == "correct"
            tally.notes[
                "rules and judge agree"
                if judged == by_rules
                else f"only the {'judge accepts' if judged else 'rules accept'}"
            ] += 1
    if isinstance(outcome, str):
        tally.dropped[f"unknown: {outcome}"] += 1
    else:
        tally.kept += 1
        tally.notes[_verdict(outcome)] += 1
    return {
        "reward": None if isinstance(outcome, str) else 1 if outcome else -1,
        "verdict": _verdict(outcome),
        "extracted": grade and grade.extracted,
        "rules_verdict": grade and grade.verdict,
        "judge_verdict": None if judged is None else _verdict(judged),
    }


def _verdict(outcome: bool | str) -> str:
    return "unknown" if isinstance(outcome, str) else "correct" if outcome else "wrong"
