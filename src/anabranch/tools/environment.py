"""Environments in TRL's form: a class whose `reset(**row)` starts a task, and may pose its problem."""

import asyncio
import inspect
import pickle
import random
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from anabranch.core.problem import Problem
from anabranch.data import Data
from anabranch.data.cells import fold
from anabranch.data.columns import USUAL
from anabranch.data.reader import Reader
from anabranch.data.row import Row
from anabranch.data.sources import Purpose, open_source
from anabranch.errors import AnabranchError
from anabranch.functions import time_limits
from anabranch.functions.calling import FunctionError, UserFunction
from anabranch.functions.isolation import copied
from anabranch.storage.identity import digest
from anabranch.tools.toolbox import Start, Toolbox

_MOST_ROWS_ON_DEMAND = 100_000
_shared_random = threading.Lock()


def posed(data: Data, toolbox: Toolbox | None, purpose: Purpose) -> Data:
    """The data as problems that the environment has started once, so that their prompts are known."""
    if not (toolbox and toolbox.environment):
        return data
    split: Purpose = "train" if data.holdout else purpose
    rows, on_demand = open_source(data.source, data.named_columns.values(), split, limited=bool(data.limit))
    most = None if data.holdout else data.limit
    kept = list(islice(rows, most or (_MOST_ROWS_ON_DEMAND if on_demand else None)))
    problems = started(_problems(data, kept), [row.values for row in kept], toolbox, split)
    columns = {f"{role}_column": None for role in data.named_columns}
    return data.replace(source=problems, name=data.label, same_if="columns", **columns) if problems else data


def started(problems: list[Problem], rows: list[Mapping[str, Any]], toolbox: Toolbox, split: str) -> list[Problem]:
    """A row with no `seed` of its own gets one from its place. An environment that poses nothing is tried only once."""
    found: list[Problem] = []
    for number, (problem, row) in enumerate(zip(problems, rows, strict=True)):
        start = Start(row, row.get("seed", int(digest(split, number), 16) % 2**31), None)
        if found and problem.text and (first := found[0].toolbox.start).opening is None:
            start = first._replace(row=row, seed=start.seed)
        else:
            trial = UserFunction(partial(_try, toolbox, start), "reset", (), toolbox.timeout, "tool_timeout")
            start = trial.call(where=f"on problem {problem.id}")
        found.append(_opened(problem, toolbox._replace(start=start), start))
    return found


def new_instance(toolbox: Toolbox) -> Any:
    """An instance for one response."""
    assert toolbox.start is not None
    with _seeded(toolbox.start.seed) if toolbox.start.is_random else nullcontext():
        instance, opening = _reset(toolbox, toolbox.start)
    if opening != toolbox.start.opening:
        raise FunctionError(
            f"The environment's reset returned {toolbox.start.opening!r:.80} and then {opening!r:.80} for one row. "
            "A group's responses must share a task, so draw it from a `seed` argument, or from `random` or `np.random`."
        )
    return instance


def _opened(problem: Problem, toolbox: Toolbox, start: Start) -> Problem:
    """As in TRL, what `reset` returns goes on the end of the user's last turn. A seed that matters is a column."""
    opening, messages = start.opening or "", problem.messages
    if not problem.text + opening:
        raise AnabranchError(f"Problem {problem.id} has no prompt in its row, and reset returned none.")
    if messages:
        messages = (*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + opening})
    extra = {**problem.extra, **({"seed": start.seed} if start.is_random or start.takes_seed else {})}
    return replace(problem, text=problem.text + opening, messages=messages, extra=extra, toolbox=toolbox)


def _try(toolbox: Toolbox, start: Start) -> Start:
    with _seeded(start.seed):
        before = _random_state()
        instance, opening = _reset(toolbox, start)
        return start._replace(opening=opening, is_random=_random_state() != before, takes_seed=_takes_seed(instance))


def _takes_seed(instance: Any) -> bool:
    return "seed" in inspect.signature(instance.reset).parameters


def _reset(toolbox: Toolbox, start: Start) -> tuple[Any, str | None]:
    assert toolbox.environment is not None
    instance = toolbox.environment()
    seed = {"seed": start.seed} if _takes_seed(instance) else {}
    opening = instance.reset(**copied(dict(start.row)) | seed)
    if asyncio.iscoroutine(opening):
        opening = time_limits.start(opening).result()
    if not isinstance(opening, str | None):
        raise FunctionError(f"The environment's reset returned {opening!r:.80}; it must return a string or None.")
    return instance, opening


@contextmanager
def _seeded(seed: Any) -> Iterator[None]:
    with _shared_random:
        states = random.getstate(), np.random.get_state()
        random.seed(digest(seed))
        np.random.seed(int(digest(seed), 16) % 2**32)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def _random_state() -> Any:
    return random.getstate(), pickle.dumps(np.random.get_state())


def _problems(data: Data, rows: list[Row]) -> list[Problem]:
    """One for each row, with no text if the data has no column for it."""
    is_asked = has_problems(data, rows)
    values = [row.values if is_asked else {**row.values, "problem": "?"} for row in rows]
    entries = Reader(data.replace(source=values), strict_golds=False).every_row()
    return [entry.problem if is_asked else replace(entry.problem, text="") for entry in entries]


def has_problems(data: Data, rows: Iterable[Row]) -> bool:
    return "problem" in data.named_columns or any(fold(name) in USUAL["problem"] for row in rows for name in row.values)
