"""What a stored result belongs to. Digests stand for its inputs, so that a change in any of them can be named."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self

from anabranch.core.problem import Problem
from anabranch.core.settings import differences
from anabranch.errors import AnabranchError

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class Identifiable(Protocol):
    """A model, wherever its weights are."""

    def identity(self) -> dict[str, str]: ...

    def fingerprint(self) -> str: ...


@dataclass(frozen=True)
class Identity:
    """All that decides what a model writes, apart from the problem."""

    values: dict[str, Any]
    fingerprint: Callable[[], str] | None = None
    """Digests a sample of the weights, which stood for the whole model in the earliest folders."""

    @classmethod
    def of(cls, model: Identifiable, **settings: Any) -> Self:
        """On a sharded model, every rank must call this."""
        return cls({"model": model.identity(), **settings}, model.fingerprint)

    @cached_property
    def earliest(self) -> dict[str, Any]:
        """The values as the earliest folders hold them. On a sharded model, every rank must read this together."""
        return self.values | {"model": self.fingerprint()} if self.fingerprint else self.values

    def differences(self, stored: Mapping[str, Any]) -> list[str]:
        current = self.earliest if isinstance(stored.get("model"), str) else self.values
        return differences({key: stored.get(key) for key in current}, current)

    def check(self, stored: Mapping[str, Any], holds: str, advice: str) -> None:
        """Refuse what other inputs made. The message begins with `holds`, and names what differs."""
        if changed := self.differences(stored):
            raise AnabranchError(f"{holds} with another {', '.join(changed)}. {advice}")


def digest(*values: Any) -> str:
    """A short name for plain values, which is the same in every process."""
    return digest_stream(values)


def digest_stream(values: Iterable[Any]) -> str:
    state = hashlib.blake2b(digest_size=8)
    for value in values:
        state.update(json.dumps(value, default=_as_json, skipkeys=True).encode() + b"\n")
    return state.hexdigest()


def digest_problems(problems: Iterable[Problem]) -> str:
    """The content of a data set, whatever format it was stored in. A user's function may read any column."""
    return digest_stream(map(_content, problems))


def _content(problem: Problem) -> tuple[Any, ...]:
    """Stored runs hold digests of this, so a field that most problems lack is added only where it is set."""
    asked = (problem.id, problem.text, problem.answer, problem.response, problem.messages)
    return (*asked, problem.benchmark, problem.extra, *(problem.dialogue or ()))


def _as_json(value: Any) -> Any:
    """Rows in memory may hold any object."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    return _ADDRESS.sub("", repr(value))
