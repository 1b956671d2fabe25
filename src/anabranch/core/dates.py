"""The date that a chat template writes into a prompt. A run keeps its first, so that it can resume on another day."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

_fixed: list[datetime] = []


def now() -> datetime:
    return _fixed[-1] if _fixed else datetime.now().astimezone()


@contextmanager
def fixed(stored: str | None) -> Iterator[None]:
    """Hold `now` at a moment that was stored in ISO format, or else at this one."""
    _fixed.append(datetime.fromisoformat(stored) if stored else now())
    try:
        yield
    finally:
        _fixed.pop()
