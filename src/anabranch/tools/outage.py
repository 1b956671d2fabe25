"""Stops a job whose tool does not work at all, which would otherwise look like a model that cannot do the task."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeVar

from anabranch.core.trace import Trace
from anabranch.functions.calling import FunctionError

_FEWEST_FAILURES = 8
_PATIENCE = 256

_Sampled = TypeVar("_Sampled", bound=tuple[object, object])


def watched(sampled: Iterable[_Sampled]) -> Iterator[_Sampled]:
    """Pass on what a sampler yields. A response is held back, and so not stored, while its tool has only failed."""
    working: set[str] = set()
    failures: Counter[str] = Counter()
    last_error: dict[str, str | None] = {}
    held: list[_Sampled] = []

    def check(fewest: int) -> None:
        for name, count in failures.items():
            if count >= fewest and name not in working:
                raise FunctionError(f"The tool {name} failed on all of its {count} calls. The last: {last_error[name]}")

    for each in sampled:
        calls = each[1].calls if isinstance(each[1], Trace) else []
        for call in calls:
            if call.fault is None:
                working.add(call.name)
            elif call.fault != "malformed":
                failures[call.name] += 1
                last_error[call.name] = call.error
        if any(call.name in failures and call.name not in working for call in calls):
            held.append(each)
        else:
            yield each
        check(_PATIENCE)
        while held and working.issuperset(failures):
            yield held.pop()
    check(_FEWEST_FAILURES)
    yield from held
