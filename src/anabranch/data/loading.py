"""What each use takes from a data set. Whatever is left out is counted in the log."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.wording import counted, first_few
from anabranch.data.chats import is_reply
from anabranch.data.entry import Entry
from anabranch.data.overlap import NearDuplicateIndex
from anabranch.data.problems import row_of
from anabranch.data.reader import EMPTY, Reader
from anabranch.data.settings import Data, Source
from anabranch.data.sources import Purpose
from anabranch.errors import AnabranchError
from anabranch.grading import canonical, gold_fault
from anabranch.storage import outputs

_NO_RESPONSE = "{data}: left out {rows} with no response"
_EMPTY_RESPONSE = "{data} has {rows} whose response is empty"
_NO_GOLD = "{data}: left out {rows} with no gold answer"
_UNREADABLE_GOLD = "{data}: left out {rows} with an unreadable gold"
_CONFLICTING_GOLDS = "{data}: left out {problems} with conflicting golds"
_OVERLAP_REMOVED = "{data}: removed {near-duplicates} of evaluation problems"
_OVERLAP_KEPT = "{data} holds {near-duplicates} of evaluation problems, which `decontaminate = true` removes"
_IN_THE_PROBLEM = ("id", "problem", "text", outputs.KIND)


def read_problems(data: Data | Source) -> Iterator[Problem]:
    """Stream every row, repeats too, up to `limit`."""
    yield from (entry.problem for entry in Reader(data).up_to_limit())


def load_problems(
    data: Data | Source, *, purpose: Purpose = "eval", need_answer: bool = True, avoid: Sequence[Problem] = ()
) -> list[Problem]:
    """Load each distinct problem of each benchmark once, with unique ids, for sampling, GRPO or evaluation.

    `avoid` holds the evaluation problems. Near-duplicates of them draw a warning, or go under `decontaminate`.
    """
    return _distinct(Reader(data, purpose, strict_golds=need_answer), need_answer, avoid)


def load_prompts(data: Data) -> list[Problem]:
    """Load a problem for every row, for a caller that pairs them with its own. Repeats go only if it says so."""
    reader = Reader(data.replace(distinct=data.given().get("distinct", False)), "eval", strict_golds=False)
    return _distinct(reader, need_answer=False, allow_empty=False)


def load_demonstrations(data: Data | Source, *, avoid: Sequence[Problem] = ()) -> list[Problem]:
    """Load every training row that has a response, repeats too."""
    return list(stream_demonstrations(data, avoid=avoid))


def stream_demonstrations(data: Data | Source, *, avoid: Sequence[Problem] = ()) -> Iterator[Problem]:
    """Yield every training row that has a response, repeats too.

    The `extra` of a stored trace holds its other fields, so that a run notices when its ids or its verdict change.
    """
    for entry in demonstration_entries(data, avoid):
        if entry.trace:
            extra = {key: value for key, value in entry.row.values.items() if key not in _IN_THE_PROBLEM}
            yield replace(entry.problem, benchmark=None, extra=extra)
        else:
            yield entry.problem


def demonstration_entries(data: Data | Source, avoid: Sequence[Problem]) -> Iterator[Entry]:
    reader = Reader(data, "train")
    evaluation = NearDuplicateIndex(list(map(_asked, avoid)))
    kept = 0
    for entry in reader:
        problem, where = entry.problem, entry.row.where
        if problem.response is None and not any(map(is_reply, problem.dialogue or ())):
            reader.warnings[_NO_RESPONSE].append(where)
            continue
        if evaluation.matches(_asked(problem)):
            reader.warnings[_OVERLAP_REMOVED if reader.data.decontaminate else _OVERLAP_KEPT].append(where)
            if reader.data.decontaminate:
                continue
        if problem.response == "" and not problem.dialogue:
            reader.warnings[_EMPTY_RESPONSE].append(where)
        yield entry
        kept += 1
        if kept == reader.data.limit:
            break
    if reader.warnings[_NO_RESPONSE] and not kept and not reader.warnings[_OVERLAP_REMOVED]:
        del reader.warnings[_NO_RESPONSE]
        raise reader.lacks("response", "a response to train on")
    _finish(reader, kept)


def convert(data: Data | Source, out: str | os.PathLike[str], *, distinct: bool = False) -> int:
    """Write JSON Lines of `id`, `problem`, `answer`, and whatever else the rows hold.

    Return the number of rows. With `distinct`, each problem is written once and conflicting ones are left out.
    """
    reader = Reader(data)
    outputs.check_output(Path(out), outputs.PROBLEMS, reader.data.source)
    written = 0

    def rows() -> Iterator[dict[str, Any]]:
        nonlocal written
        for problem in _distinct(reader, need_answer=False) if distinct else _every_problem(reader):
            written += 1
            # An instruction around the problem is dropped, but other turns are a part of what is asked.
            yield row_of(problem if len(problem.messages or ()) > 1 else replace(problem, messages=None))

    outputs.PROBLEMS.write(Path(out), rows())
    return written


def golds_conflict(one: str | None, other: str | None) -> bool:
    return one is not None and other is not None and one != other and canonical(one) != canonical(other)


def _every_problem(reader: Reader) -> Iterator[Problem]:
    for entry in reader.up_to_limit():
        _has_gold(entry, reader, "{data} has {rows} with no gold answer", "{data} has {rows} with an unreadable gold")
        yield entry.problem


def _distinct(
    reader: Reader, need_answer: bool, avoid: Sequence[Problem] = (), *, allow_empty: bool = True
) -> list[Problem]:
    data, warnings = reader.data, reader.warnings
    evaluation = NearDuplicateIndex(list(map(_asked, avoid)))
    seen: set[object] = set()
    kept: dict[object, tuple[Problem, str]] = {}
    any_repeat = False
    for entry in reader:
        if need_answer and not _has_gold(entry, reader, _NO_GOLD, _UNREADABLE_GOLD):
            continue
        problem, where = entry.problem, entry.row.where
        # A user's function may take a column such as `output` for the expected result, and not for a demonstration.
        seen_response = problem.response if data.same_if == "columns" and not entry.trace else None
        # Under the maths grader, rows that differ only in their golds are in conflict.
        same = problem.benchmark, seen_response, entry.key(data.same_if, with_gold=not need_answer)
        key = same if data.distinct else reader.count
        any_repeat |= key in seen
        if key in kept:
            gold = kept[key][0].answer
            if golds_conflict(gold, problem.answer):
                warnings[_CONFLICTING_GOLDS].append(f"{where} has {problem.answer!r:.40} after {gold!r:.40}")
                del kept[key]
            elif gold is None and problem.answer is not None:
                kept[key] = problem, where
        elif key not in seen:
            seen.add(key)
            if data.decontaminate and evaluation.matches(_asked(problem)):
                warnings[_OVERLAP_REMOVED].append(where)
            else:
                kept[key] = problem, where
        if len(kept) == data.limit and (reader.on_demand or not data.distinct):
            break
    if warnings[EMPTY] and not allow_empty:
        raise AnabranchError(f"{first_few(warnings[EMPTY])}: the prompt is empty.")
    if warnings[_NO_GOLD] and not seen and not warnings[_UNREADABLE_GOLD]:
        del warnings[_NO_GOLD]
        raise reader.lacks("answer", "a gold answer that is a single value")
    if any_repeat:
        log.info(
            f"{data.label}: {reader.count:,} rows hold {counted(len(seen), 'distinct problem')}; each is used once."
        )
    chosen = list(kept.values())[: data.limit]
    if not data.decontaminate:
        warnings[_OVERLAP_KEPT] = [where for problem, where in chosen if evaluation.matches(_asked(problem))]
    _finish(reader, len(chosen))
    return _with_unique_ids([problem for problem, _ in chosen])


def _has_gold(entry: Entry, reader: Reader, missing: str, unreadable: str) -> bool:
    """Note a row that has none under one of the two warnings."""
    gold = entry.problem.answer
    if gold is None:
        reader.warnings[missing].append(entry.row.where)
    elif fault := gold_fault(gold):
        reader.warnings[unreadable].append(f"{entry.row.where} has {gold!r:.40} ({fault})")
    return gold is not None and not fault


def _asked(problem: Problem) -> str:
    """A dialogue's last turn alone, such as "Go on.", says nothing of what it is about."""
    earlier = [turn["content"] for turn in (problem.messages or ())[:-1] if turn["role"] == "user"]
    return "\n".join([*earlier, problem.text])


def _finish(reader: Reader, kept: int) -> None:
    reader.finish()
    if not kept:
        side = f" on the {reader.purpose} side of holdout = {reader.data.holdout}" if reader.other_side else ""
        raise AnabranchError(f"{reader.data.label}: none of its {counted(reader.count, 'row')} is left{side}.")


def _with_unique_ids(problems: list[Problem]) -> list[Problem]:
    """Give each repeat of an id the first free suffix, as in `7-2`."""
    taken = {problem.id for problem in problems}
    uses: Counter[str] = Counter()
    for index, problem in enumerate(problems):
        uses[problem.id] += 1
        if uses[problem.id] > 1:
            while f"{problem.id}-{uses[problem.id]}" in taken:
                uses[problem.id] += 1
            problems[index] = replace(problem, id=f"{problem.id}-{uses[problem.id]}")
            taken.add(problems[index].id)
    return problems
