"""Step 1: keep the problems that are hard, by the length and the correctness of responses to them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, repeat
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
    tokens: int = 0
    signs: list[int | None] = field(default_factory=list)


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
    count_tokens = token_counter(tokenizer)
    records: dict[str, _Record] = {}
    for candidate, sign in zip(candidates, repeat(1)) if attempts else _signed(candidates, rules, regrade):
        entry = candidate.entry
        problem = replace(entry.problem, answer=None, response=None, dialogue=None, extra=entry.problem_columns)
        record = records.setdefault(candidate.group, _Record(problem))
        record.problem = replace(record.problem, answer=candidate.gold(rules) or record.problem.answer)
        record.signs.append(sign)
        record.tokens += count_tokens(candidate) if min_mean_tokens else 0
    reasons = {group: _why_not(record, rules, min_mean_tokens, attempts) for group, record in records.items()}
    kept = [row_of(records[group].problem) for group, reason in reasons.items() if not reason]
    outputs.PROBLEMS.write(out, kept)
    notes = Counter({"responses read": sum(len(record.signs) for record in records.values())})
    return Tally("problems", len(kept), Counter(filter(None, reasons.values())), notes)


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


def _why_not(record: _Record, grader: TraceGrader, min_mean_tokens: int, attempts: int | None) -> str | None:
    if grader.needs_gold and record.problem.answer is None:
        return "no gold answer to verify against"
    if min_mean_tokens and record.tokens <= min_mean_tokens * len(record.signs):
        return f"responses of at most {min_mean_tokens:,} tokens on average"
    always_solved = len(record.signs) % attempts == 0 if attempts else 1 in record.signs and -1 not in record.signs
    return "every candidate is correct" if always_solved else None
