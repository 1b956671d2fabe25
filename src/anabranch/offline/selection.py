"""Step 1: keep the problems that are hard, by the length and the correctness of responses to them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from anabranch.core.problem import Problem
from anabranch.data import Data, Source
from anabranch.data.problems import row_of
from anabranch.errors import AnabranchError
from anabranch.functions.calling import Function
from anabranch.grading.verdicts import TraceGrader
from anabranch.offline.rows import SIGNS, Candidate, Tally, read_candidates, token_counter
from anabranch.storage import outputs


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
    grader: Function | None = None,
) -> Tally:
    """Write the problems whose responses are longer than `min_mean_tokens` on average, and not all correct.

    `attempts` is for a source that kept only the correct responses out of that many: a problem with that many rows,
    or a multiple of it, was always solved. A row's own verdict or reward counts, unless a `grader` is given.
    """
    if attempts is not None and attempts < 1:
        raise AnabranchError(f"attempts must be at least 1, not {attempts}.")
    sources = [Data.parse(each) for each in data]
    with TraceGrader(grader or "math") as rules:
        return select_with(rules, sources, Path(out), min_mean_tokens, attempts, tokenizer, regrade=grader is not None)


def select_with(
    rules: TraceGrader,
    sources: Sequence[Data],
    out: Path,
    min_mean_tokens: int,
    attempts: int | None = None,
    tokenizer: str | Path | None = None,
    *,
    regrade: bool = False,
    problems: Sequence[Problem] = (),
) -> Tally:
    """`problems` are those of `read_candidates`."""
    outputs.check_output(out, outputs.PROBLEMS, *(each.source for each in sources))
    candidates = read_candidates(sources, rules, problems)
    signed = ((each, 1) for each in candidates) if attempts else _signed(candidates, rules, regrade)
    records = _records(signed, rules, token_counter(tokenizer) if min_mean_tokens else lambda _: 0)
    tally, kept = Tally("problems"), []
    for record in records:
        if rules.needs_gold and record.problem.answer is None:
            tally.dropped["no gold answer to verify against"] += 1
        elif reason := _why_not(record, min_mean_tokens, attempts):
            tally.dropped[reason] += 1
        else:
            kept.append(row_of(record.problem))
    outputs.PROBLEMS.write(out, kept)
    tally.kept, tally.notes["responses read"] = len(kept), sum(record.responses for record in records)
    return tally


def _signed(
    candidates: Iterable[Candidate], grader: TraceGrader, regrade: bool
) -> Iterator[tuple[Candidate, int | None]]:
    """Each response with +1 or -1, or None where that is unknown."""
    for is_known, some in groupby(candidates, lambda candidate: not regrade and candidate.sign is not None):
        if is_known:
            yield from ((candidate, candidate.sign) for candidate in some)
        else:
            graded = grader.grade_stream(some, lambda candidate: candidate.to_grade(grader))
            yield from ((candidate, SIGNS.get(trace.verdict or "")) for candidate, trace in graded)


def _records(
    signed: Iterable[tuple[Candidate, int | None]], grader: TraceGrader, count_tokens: Callable[[Candidate], int]
) -> list[_Record]:
    records: dict[str, _Record] = {}
    for candidate, sign in signed:
        entry = candidate.entry
        problem = replace(entry.problem, answer=None, response=None, dialogue=None, extra=entry.problem_columns)
        record = records.setdefault(candidate.group, _Record(problem))
        record.problem = replace(record.problem, answer=candidate.gold(grader) or record.problem.answer)
        record.responses += 1
        record.tokens += count_tokens(candidate)
        record.correct += sign == 1
        record.wrong += sign == -1
    return list(records.values())


def _why_not(record: _Record, min_mean_tokens: int, attempts: int | None) -> str | None:
    if min_mean_tokens and record.tokens <= min_mean_tokens * record.responses:
        return f"responses of at most {min_mean_tokens:,} tokens on average"
    always_solved = record.correct % attempts == 0 if attempts else record.correct and not record.wrong
    return "every candidate is correct" if always_solved else None
