"""The date that a chat template writes into a prompt. A run keeps its first, so that it can resume on another day."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

_CALL = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_fixed: list[datetime] = []


def now() -> datetime:
    return _fixed[-1] if _fixed else datetime.now().astimezone()


def written_into(template: str) -> str:
    """Replace a template's calls of `strftime_now` by their values, since transformers lets it take no function."""
    return _CALL.sub(lambda call: json.dumps(now().strftime(call["format"])), template)


@contextmanager
def fixed(stored: str | None) -> Iterator[None]:
    """Hold `now` at a moment that was stored in ISO format, or else at this one."""
    _fixed.append(datetime.fromisoformat(stored) if stored else now())
    try:
        yield
    finally:
        _fixed.pop()
