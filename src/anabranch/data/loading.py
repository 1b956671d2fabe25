"""What each use takes from a data set. Whatever is left out is counted in the log."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from anabranch.data.columns import Columns
from anabranch.data.overlap import Overlap
from anabranch.data.row import counted, some
from anabranch.data.settings import Data
from anabranch.data.sources import Purpose, Source, open_source
from anabranch.errors import AnabranchError
from anabranch.files import write_lines
from anabranch.grading import canonical, gold_fault
from anabranch.problem import Problem
from anabranch.progress import log

Located = tuple[Problem, str]


class Reader:
    """One pass over a data set: each row's problem, and where the row is."""

    def __init__(self, data: Data | Source, purpose: Purpose | None = None) -> None:
        self.data = data = Data.parse(data)
        self.purpose = purpose
        self.columns = Columns(
            {role: getattr(data, f"{role}_column") for role in ("problem", "answer", "response", "id")}
        )
        # Both sides of a holdout come from the same split.
        self.rows, self.costly = open_source(
            data.source,
            "train" if data.holdout else purpose,
            limited=data.limit is not None,
            columns=list(self.columns.named.values()),
        )
        self.count = 0
        self.empty: list[str] = []
        self.other_side = 0

    def __iter__(self) -> Iterator[Located]:
        for row in self.rows:
            problem = self.columns.problem(row, self.count)
            self.count += 1
            if not problem.text:
                self.empty.append(row.where)
            elif self._on_this_side(problem):
                yield problem, row.where
            else:
                self.other_side += 1

    def finish(self) -> None:
        """Say what only the end of the pass can tell."""
        label = self.data.label
        if not self.count:
            raise AnabranchError(
                f"{self.data.source if isinstance(self.data.source, str) else 'The list'} has no rows."
            )
        self.columns.check_named(label)
        if self.empty:
            log.warning(
                f"{label}: left out {counted(len(self.empty), 'row')} with an empty problem: {some(self.empty)}"
            )
        if len(self.empty) == self.count:
            raise AnabranchError(f"{label}: the problem is empty in every row.")
        if self.other_side:
            log.info(f"{label}: {counted(self.other_side, 'row')} of {self.count:,} on the other side of the holdout.")

    def lacks(self, role: str, what: str) -> AnabranchError:
        found = f" Its columns: {', '.join(self.columns.found)}." if self.columns.found else ""
        return AnabranchError(
            f"{self.data.label}: no row has {what}.{found} Name one with --{role}-column ({role}_column in a recipe)."
        )

    def _on_this_side(self, problem: Problem) -> bool:
        if not (self.data.holdout and self.purpose):
            return True
        held_out = int.from_bytes(fingerprint(problem.text)[:8]) < self.data.holdout * 2**64
        return held_out == (self.purpose == "eval")


def fingerprint(text: str) -> bytes:
    """Equal for two texts that are the same problem. Changing it would move problems across every holdout."""
    return hashlib.blake2b(" ".join(text.split()).encode("utf-8", "surrogatepass"), digest_size=16).digest()


def conflict(one: str | None, other: str | None) -> bool:
    return one is not None and other is not None and one != other and canonical(one) != canonical(other)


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
    reader = Reader(data, purpose)
    label, limit = reader.data.label, reader.data.limit
    screen = _Screen(reader.data, avoid)
    distinct: dict[tuple[str | None, bytes], Located] = {}
    conflicts: dict[tuple[str | None, bytes], str] = {}
    without_gold: list[str] = []
    unreadable: list[str] = []
    repeats = 0
    seen = set()
    for problem, where in reader:
        key = problem.benchmark, fingerprint(problem.text)
        if need_answer and problem.answer is None:
            without_gold.append(where)
        elif key in seen:
            repeats += 1
            if key in distinct and conflict((first := distinct[key][0]).answer, problem.answer):
                conflicts[key] = f"{where} has {problem.answer!r:.40} after {first.answer!r:.40}"
                del distinct[key]
        elif need_answer and problem.answer is not None and (fault := gold_fault(problem.answer)):
            unreadable.append(f"{where} ({problem.answer!r:.40}: {fault})")
        else:
            seen.add(key)
            if not screen.removes(problem, where):
                distinct[key] = problem, where
            if reader.costly and len(distinct) == limit:
                break
    reader.finish()
    if without_gold and not seen and not unreadable:
        raise reader.lacks("answer", "a gold answer that is one value")
    if repeats:
        log.info(f"{label}: {reader.count:,} rows hold {counted(len(seen), 'distinct problem')}; each is used once.")
    _warn_of(label, "row", "with no gold answer", without_gold)
    _warn_of(label, "row", "with an unreadable gold", unreadable)
    _warn_of(label, "problem", "with conflicting golds", list(conflicts.values()))
    kept = list(islice(distinct.values(), limit))
    screen.report(kept)
    return _with_unique_ids(_any_left(reader, kept))


def load_demonstrations(data: Data | Source, *, avoid: Sequence[Problem] = ()) -> list[Problem]:
    """Every row that has a response, repeats too, from the training side: what SFT uses."""
    reader = Reader(data, "train")
    screen = _Screen(reader.data, avoid)
    kept: list[Located] = []
    without_response = []
    for problem, where in reader:
        if problem.response is None:
            without_response.append(where)
        elif not screen.removes(problem, where):
            kept.append((problem, where))
            if len(kept) == reader.data.limit:
                break
    reader.finish()
    if without_response and not kept and not screen.removed:
        raise reader.lacks("response", "a response")
    _warn_of(reader.data.label, "row", "with no response", without_response)
    screen.report(kept)
    return _any_left(reader, kept)


def convert(data: Data | Source, out: str | os.PathLike[str], *, distinct: bool = False) -> int:
    """Write JSON Lines of `id`, `problem`, `answer`, and any `response` and `data_source`. Return how many rows.

    With `distinct`, each problem is written once and those with conflicting golds are left out.
    """
    written = 0

    def plain(problems: Iterable[Problem]) -> Iterator[dict[str, Any]]:
        nonlocal written
        for problem in problems:
            written += 1
            optional = {"response": problem.response, "data_source": problem.benchmark}
            row = {"id": problem.id, "problem": problem.text, "answer": problem.answer}
            yield row | {key: value for key, value in optional.items() if value is not None}

    write_lines(
        Path(out), plain(load_problems(data, purpose="train", need_answer=False) if distinct else read_problems(data))
    )
    return written


class _Screen:
    """Keeps watch for the evaluation problems."""

    def __init__(self, data: Data, avoid: Sequence[Problem]) -> None:
        self.data = data
        self.overlap = Overlap([problem.text for problem in avoid]) if avoid else None
        self.removed: list[str] = []

    def removes(self, problem: Problem, where: str) -> bool:
        if self.overlap and self.data.decontaminate and self.overlap.matches(problem.text):
            self.removed.append(where)
            return True
        return False

    def report(self, kept: Sequence[Located]) -> None:
        label = self.data.label
        if self.removed:
            count = counted(len(self.removed), "near-duplicate")
            log.info(f"{label}: removed {count} of evaluation problems: {some(self.removed)}")
        elif self.overlap and not self.data.decontaminate:
            found = [where for problem, where in kept if self.overlap.matches(problem.text)]
            if found:
                log.warning(
                    f"{label} holds {counted(len(found), 'near-duplicate')} of evaluation problems, which "
                    f"`decontaminate = true` removes: {some(found)}"
                )


def _warn_of(label: str, noun: str, cause: str, places: Sequence[str]) -> None:
    if places:
        log.warning(f"{label}: left out {counted(len(places), noun)} {cause}: {some(places)}")


def _any_left(reader: Reader, kept: Sequence[Located]) -> list[Problem]:
    if not kept:
        side = f" on the {reader.purpose} side of holdout = {reader.data.holdout}" if reader.other_side else ""
        raise AnabranchError(f"{reader.data.label}: none of its {counted(reader.count, 'row')} is left{side}.")
    return [problem for problem, _ in kept]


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
