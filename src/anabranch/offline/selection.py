"""Step 1: keep the problems that are hard, by the length and the correctness of responses to them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from anabranch.core.problem import Problem
from anabranch.data import Data, Source
from anabranch.errors import AnabranchError
from anabranch.grading import Grader
from anabranch.offline.rows import SIGNS, Candidate, Tally, read_candidates, token_counter
from anabranch.storage import files, outputs


@dataclass(slots=True)
class _Record:
    problem: Problem
    responses: int = 0
    tokens: int = 0
    correct: int = 0
    wrong: int = 0


def select(
    *data: Source,
    out: str | Path,
    min_mean_tokens: int = 0,
    attempts: int | None = None,
    tokenizer: str | Path | None = None,
) -> Tally:
    """Write the problems whose responses are longer than `min_mean_tokens` on average, and not all correct.

    `attempts` is for a source that kept only the correct responses out of that many: a problem with that many rows,
    or a multiple of it, was always solved.
    """
    sources, out = [Data.parse(each) for each in data], Path(out)
    outputs.check_output(out, outputs.PROBLEMS, *(each.source for each in sources))
    if attempts is not None and attempts < 1:
        raise AnabranchError(f"attempts must be at least 1, not {attempts}.")
    count = token_counter(tokenizer)
    records: dict[bytes, _Record] = {}
    with Grader() as grader:
        for candidate in read_candidates(sources):
            record = records.setdefault(candidate.group, _Record(replace(candidate.problem, response=None, extra={})))
            if record.problem.answer is None or candidate.gold:
                record.problem = replace(record.problem, answer=candidate.gold)
            sign = 1 if attempts else _sign(candidate, grader)
            record.responses += 1
            record.tokens += count(candidate) if min_mean_tokens else 0
            record.correct += sign == 1
            record.wrong += sign == -1
    tally, kept = Tally("problems"), []
    for record in records.values():
        if reason := _why_not(record, min_mean_tokens, attempts):
            tally.dropped[reason] += 1
        else:
            kept.append(_row(record.problem))
    files.write_lines(out, kept)
    tally.kept, tally.notes["responses read"] = len(kept), sum(record.responses for record in records.values())
    return tally


def _sign(candidate: Candidate, grader: Grader) -> int | None:
    if (sign := candidate.sign) is not None or candidate.gold is None:
        return sign
    return SIGNS.get(grader.submit(candidate.text, candidate.gold).result().verdict)


def _why_not(record: _Record, min_mean_tokens: int, attempts: int | None) -> str | None:
    if record.problem.answer is None:
        return "no gold answer to verify against"
    if min_mean_tokens and record.tokens <= min_mean_tokens * record.responses:
        return f"responses of at most {min_mean_tokens:,} tokens on average"
    if record.correct % attempts == 0 if attempts else record.correct and not record.wrong:
        return "every candidate is correct"
    return None


def _row(problem: Problem) -> dict[str, Any]:
    own_prompt = {"messages": [dict(message) for message in problem.messages]} if problem.messages else {}
    return {"id": problem.id, "problem": problem.text, "answer": problem.answer, **own_prompt}
