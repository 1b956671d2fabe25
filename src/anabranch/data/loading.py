"""What each use takes from a data set. Whatever is left out is counted in the log."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.wording import counted
from anabranch.data.overlap import NearDuplicateIndex
from anabranch.data.reader import Reader, fingerprint, golds_conflict
from anabranch.data.settings import Data, Source
from anabranch.data.sources import Purpose
from anabranch.errors import AnabranchError
from anabranch.grading import gold_fault
from anabranch.storage import outputs

_NO_RESPONSE = "{data}: left out {rows} with no response"
_NO_GOLD = "{data}: left out {rows} with no gold answer"
_UNREADABLE_GOLD = "{data}: left out {rows} with an unreadable gold"
_CONFLICTING_GOLDS = "{data}: left out {problems} with conflicting golds"
_OVERLAP_REMOVED = "{data}: removed {near-duplicates} of evaluation problems"
_OVERLAP_KEPT = "{data} holds {near-duplicates} of evaluation problems, which `decontaminate = true` removes"


def read_problems(data: Data | Source) -> Iterator[Problem]:
    """Stream every row, repeats too, up to `limit`."""
    reader = Reader(data)
    yield from (problem for problem, _ in islice(reader, reader.data.limit))
    reader.finish()


def load_problems(
    data: Data | Source, *, purpose: Purpose = "eval", need_answer: bool = True, avoid: Sequence[Problem] = ()
) -> list[Problem]:
    """Load each distinct problem of each benchmark once, with unique ids, for sampling, GRPO or evaluation.

    `avoid` holds the evaluation problems. Near-duplicates of them draw a warning, or go under `decontaminate`.
    """
    reader = Reader(data, purpose, strict_golds=need_answer)
    return _distinct(reader, need_answer, avoid)


def load_demonstrations(data: Data | Source, *, avoid: Sequence[Problem] = ()) -> list[Problem]:
    """Load every training row that has a response, repeats too."""
    return list(stream_demonstrations(data, avoid=avoid))


def stream_demonstrations(data: Data | Source, *, avoid: Sequence[Problem] = ()) -> Iterator[Problem]:
    """Yield every training row that has a response, repeats too, for SFT or offline RL."""
    reader = Reader(data, "train")
    evaluation = NearDuplicateIndex([problem.text for problem in avoid])
    kept = 0
    for problem, where in reader:
        if problem.response is None:
            reader.warnings[_NO_RESPONSE].append(where)
            continue
        if evaluation.matches(problem.text):
            if reader.data.decontaminate:
                reader.warnings[_OVERLAP_REMOVED].append(where)
                continue
            reader.warnings[_OVERLAP_KEPT].append(where)
        yield problem
        kept += 1
        if kept == reader.data.limit:
            break
    if reader.warnings[_NO_RESPONSE] and not kept and not reader.warnings[_OVERLAP_REMOVED]:
        del reader.warnings[_NO_RESPONSE]
        raise reader.lacks("response", "a response")
    _finish(reader, kept)


def convert(data: Data | Source, out: str | os.PathLike[str], *, distinct: bool = False) -> int:
    """Write JSON Lines of `id`, `problem`, `answer`, and any `response`, `data_source` and `messages`.

    Return the number of rows. With `distinct`, each problem is written once and conflicting ones are left out.
    """
    reader = Reader(data)
    outputs.check_output(Path(out), outputs.PROBLEMS, reader.data.source)
    written = 0

    def rows() -> Iterator[dict[str, Any]]:
        nonlocal written
        for problem in _distinct(reader, need_answer=False) if distinct else _every_problem(reader):
            written += 1
            row = {"id": problem.id, "problem": problem.text, "answer": problem.answer}
            optional: dict[str, Any] = {"response": problem.response, "data_source": problem.benchmark}
            # An instruction around the problem is dropped, but other turns are a part of what is asked.
            if len(problem.messages or ()) > 1:
                optional["messages"] = problem.messages
            yield row | {key: value for key, value in optional.items() if value is not None}

    outputs.PROBLEMS.write(Path(out), rows())
    return written


def _every_problem(reader: Reader) -> Iterator[Problem]:
    for problem, where in islice(reader, reader.data.limit):
        if problem.answer is None:
            reader.warnings["{data} has {rows} with no gold answer"].append(where)
        elif fault := _gold_fault(problem.answer, where):
            reader.warnings["{data} has {rows} with an unreadable gold"].append(fault)
        yield problem
    reader.finish()


def _distinct(reader: Reader, need_answer: bool, avoid: Sequence[Problem] = ()) -> list[Problem]:
    data, warnings = reader.data, reader.warnings
    evaluation = NearDuplicateIndex([problem.text for problem in avoid])
    seen: set[tuple[str | None, bytes]] = set()
    kept: dict[tuple[str | None, bytes], tuple[Problem, str]] = {}
    any_repeat = False
    for problem, where in _gradable(reader) if need_answer else reader:
        key = problem.benchmark, fingerprint(problem.text)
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
            if data.decontaminate and evaluation.matches(problem.text):
                warnings[_OVERLAP_REMOVED].append(where)
            else:
                kept[key] = problem, where
        if reader.on_demand and len(kept) == data.limit:
            break
    if warnings[_NO_GOLD] and not seen and not warnings[_UNREADABLE_GOLD]:
        del warnings[_NO_GOLD]
        raise reader.lacks("answer", "a gold answer that is a single value")
    if any_repeat:
        log.info(
            f"{data.label}: {reader.count:,} rows hold {counted(len(seen), 'distinct problem')}; each is used once."
        )
    chosen = list(kept.values())[: data.limit]
    if not data.decontaminate:
        warnings[_OVERLAP_KEPT] = [where for problem, where in chosen if evaluation.matches(problem.text)]
    _finish(reader, len(chosen))
    return _with_unique_ids([problem for problem, _ in chosen])


def _gradable(reader: Reader) -> Iterator[tuple[Problem, str]]:
    for problem, where in reader:
        if problem.answer is None:
            reader.warnings[_NO_GOLD].append(where)
        elif fault := _gold_fault(problem.answer, where):
            reader.warnings[_UNREADABLE_GOLD].append(fault)
        else:
            yield problem, where


def _gold_fault(gold: str, where: str) -> str | None:
    fault = gold_fault(gold)
    return fault and f"{where} has {gold!r:.40} ({fault})"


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
