"""What each use takes from a data set. Whatever is left out is counted in the log."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.data.overlap import Overlap
from anabranch.data.reader import Located, Reader, conflict, fingerprint
from anabranch.data.row import counted, some, warn_of
from anabranch.data.settings import Data
from anabranch.data.sources import Purpose, Source
from anabranch.errors import AnabranchError
from anabranch.grading import gold_fault
from anabranch.storage.files import check_output, write_lines


def read_problems(data: Data | Source) -> Iterator[Problem]:
    """Stream every row, repeats too, up to `limit`."""
    reader = Reader(data)
    yield from (problem for problem, _ in islice(reader, reader.data.limit))
    reader.finish()


def load_problems(
    data: Data | Source, *, purpose: Purpose = "eval", need_answer: bool = True, avoid: Sequence[Problem] = ()
) -> list[Problem]:
    """Each distinct problem of each benchmark once, with unique ids: what sampling, GRPO and evaluation use.

    `avoid` holds the evaluation problems. Near-duplicates of them draw a warning, or go under `decontaminate`.
    """
    return _distinct(Reader(data, purpose), need_answer, avoid)


def load_demonstrations(data: Data | Source, *, avoid: Sequence[Problem] = ()) -> list[Problem]:
    """Every row that has a response, repeats too, from the training side."""
    return list(stream_demonstrations(data, avoid=avoid))


def stream_demonstrations(data: Data | Source, *, avoid: Sequence[Problem] = ()) -> Iterator[Problem]:
    """The same, one at a time: what SFT and offline RL use."""
    reader = Reader(data, "train")
    screen = _Screen(reader.data, avoid)
    kept = 0
    without_response = []
    for problem, where in reader:
        if problem.response is None:
            without_response.append(where)
        elif not screen.removes(problem, where):
            screen.note(problem, where)
            yield problem
            kept += 1
            if kept == reader.data.limit:
                break
    reader.finish()
    if without_response and not kept and not screen.removed:
        raise reader.lacks("response", "a response")
    warn_of(without_response, f"{reader.data.label}: left out", "row", "with no response")
    screen.report()
    _check_any_left(reader, kept)


def convert(data: Data | Source, out: str | os.PathLike[str], *, distinct: bool = False) -> int:
    """Write JSON Lines of `id`, `problem`, `answer`, and any `response` and `data_source`. Return how many rows.

    With `distinct`, each problem is written once and those with conflicting golds are left out.
    """
    reader, out = Reader(data), Path(out)
    check_output(out, reader.data.source)
    written = 0

    def rows() -> Iterator[dict[str, Any]]:
        nonlocal written
        for problem in _distinct(reader, False, ()) if distinct else _noting_golds(reader):
            written += 1
            row = {"id": problem.id, "problem": problem.text, "answer": problem.answer}
            optional = {"response": problem.response, "data_source": problem.benchmark}
            yield row | {key: value for key, value in optional.items() if value is not None}

    write_lines(out, rows())
    return written


def _noting_golds(reader: Reader) -> Iterator[Problem]:
    golds = _Golds()
    for problem, where in islice(reader, reader.data.limit):
        golds.accept(problem, where)
        yield problem
    reader.finish()
    golds.report(f"{reader.data.label} has")


def _distinct(reader: Reader, need_answer: bool, avoid: Sequence[Problem]) -> list[Problem]:
    label, limit = reader.data.label, reader.data.limit
    screen, golds = _Screen(reader.data, avoid), _Golds()
    # None stands for a problem that was seen and then left out.
    seen: dict[tuple[str | None, bytes], Located | None] = {}
    conflicts: list[str] = []
    repeats = 0
    for problem, where in reader:
        if need_answer and not golds.accept(problem, where):
            continue
        key = problem.benchmark, fingerprint(problem.text)
        if key not in seen:
            seen[key] = None if screen.removes(problem, where) else (problem, where)
            if reader.costly and len(seen) - len(conflicts) - len(screen.removed) == limit:
                break
            continue
        repeats += 1
        if (first := seen[key]) and conflict(first[0].answer, problem.answer):
            conflicts.append(f"{where} has {problem.answer!r:.40} after {first[0].answer!r:.40}")
            seen[key] = None
        elif first and first[0].answer is None and problem.answer is not None:
            seen[key] = problem, where
    reader.finish()
    if golds.missing and not seen and not golds.unreadable:
        raise reader.lacks("answer", "a gold answer that is a single value")
    if repeats:
        log.info(f"{label}: {reader.count:,} rows hold {counted(len(seen), 'distinct problem')}; each is used once.")
    golds.report(f"{label}: left out")
    warn_of(conflicts, f"{label}: left out", "problem", "with conflicting golds")
    kept = list(islice(filter(None, seen.values()), limit))
    for problem, where in kept:
        screen.note(problem, where)
    screen.report()
    _check_any_left(reader, len(kept))
    return _with_unique_ids([problem for problem, _ in kept])


class _Golds:
    """Notes the rows that cannot be graded."""

    def __init__(self) -> None:
        self.missing: list[str] = []
        self.unreadable: list[str] = []

    def accept(self, problem: Problem, where: str) -> bool:
        if problem.answer is None:
            self.missing.append(where)
        elif fault := gold_fault(problem.answer):
            self.unreadable.append(f"{where} has {problem.answer!r:.40} ({fault})")
        else:
            return True
        return False

    def report(self, opening: str) -> None:
        warn_of(self.missing, opening, "row", "with no gold answer")
        warn_of(self.unreadable, opening, "row", "with an unreadable gold")


class _Screen:
    """Keeps watch for the evaluation problems."""

    def __init__(self, data: Data, avoid: Sequence[Problem]) -> None:
        self.data = data
        self.overlap = Overlap([problem.text for problem in avoid]) if avoid else None
        self.removed: list[str] = []
        self.found: list[str] = []

    def removes(self, problem: Problem, where: str) -> bool:
        if self.overlap and self.data.decontaminate and self.overlap.matches(problem.text):
            self.removed.append(where)
            return True
        return False

    def note(self, kept: Problem, where: str) -> None:
        if self.overlap and not self.data.decontaminate and self.overlap.matches(kept.text):
            self.found.append(where)

    def report(self) -> None:
        label = self.data.label
        if self.removed:
            count = counted(len(self.removed), "near-duplicate")
            log.info(f"{label}: removed {count} of evaluation problems: {some(self.removed)}")
        elif self.found:
            log.warning(
                f"{label} holds {counted(len(self.found), 'near-duplicate')} of evaluation problems, which "
                f"`decontaminate = true` removes: {some(self.found)}"
            )


def _check_any_left(reader: Reader, kept: int) -> None:
    if not kept:
        side = f" on the {reader.purpose} side of holdout = {reader.data.holdout}" if reader.other_side else ""
        raise AnabranchError(f"{reader.data.label}: none of its {counted(reader.count, 'row')} is left{side}.")


def _with_unique_ids(problems: list[Problem]) -> list[Problem]:
    taken = {problem.id for problem in problems}
    uses: dict[str, int] = {}
    for index, problem in enumerate(problems):
        use = uses.get(problem.id, 0) + 1
        if use > 1:
            while f"{problem.id}-{use}" in taken:
                use += 1
            problems[index] = replace(problem, id=f"{problem.id}-{use}")
            taken.add(problems[index].id)
        uses[problem.id] = use
    return problems
