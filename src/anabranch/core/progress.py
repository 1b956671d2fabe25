"""Notes, warnings and progress bars, all on standard error. Raise the `anabranch` logger's level to silence them."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_SECONDS_TO_FIRST_LINE = 5
_SECONDS_BETWEEN_LINES = 20

console = Console(stderr=True, highlight=False, markup=False, emoji=False)


class _AboveTheBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if _shown_by_the_root_logger(record):
            return
        if record.levelno >= logging.WARNING:
            console.print(f"Warning: {record.getMessage()}", style="yellow", soft_wrap=True)
        else:
            console.print(record.getMessage(), soft_wrap=True)


def _shown_by_the_root_logger(record: logging.LogRecord) -> bool:
    """`logging.basicConfig` prints our records too, and any library calls it by a plain `logging.warning`."""
    screens = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    handlers = [each for each in logging.root.handlers if isinstance(each, logging.StreamHandler)]
    return log.propagate and any(each.stream in screens and each.level <= record.levelno for each in handlers)


log = logging.getLogger("anabranch")
log.addHandler(_AboveTheBars())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


@contextmanager
def quiet() -> Iterator[None]:
    """Show no notes or warnings within the block."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


@contextmanager
def no_repeats() -> Iterator[None]:
    """Show each note or warning only once within the block. A run may read one file for several stages, for example."""
    shown: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        repeated = record.getMessage() in shown and record.levelno < logging.ERROR
        shown.add(record.getMessage())
        return not repeated

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


class Advance(Protocol):
    def __call__(self, note: str = "") -> None:
        """Count one more unit as done, and show `note` beside the bar."""


class _Status:
    """The text beside a bar. It becomes a string only when it is shown, so counting costs little."""

    def __init__(self, title: str, total: int, done: int, *, live: bool, counts_tokens: bool) -> None:
        self.title, self.total, self.done, self.counts_tokens = title, total, done, counts_tokens
        self.tokens = self.at_once = 0
        self._live = live
        self._done_before = done
        self._started = self._advanced = monotonic()
        self._next_line = self._started + _SECONDS_TO_FIRST_LINE
        self._note = ""

    def advance(self, note: str) -> None:
        self.done += 1
        self._advanced, self._note = monotonic(), note
        self.log_if_due()

    def log_if_due(self) -> None:
        if not self._live and (self.done == self.total or monotonic() >= self._next_line):
            self._next_line = monotonic() + _SECONDS_BETWEEN_LINES
            log.info(f"{self.title}  {self}")

    def __str__(self) -> str:
        elapsed = (self._advanced if self.done >= self.total else monotonic()) - self._started
        tokens = f"{self.tokens:,} tokens  {self.tokens / elapsed:,.0f}/s" if self.tokens and elapsed else ""
        return "  ".join(filter(None, [f"{self.done}/{self.total}", self._time(elapsed), tokens, self._note]))

    def _time(self, elapsed: float) -> str:
        """Rich's own estimate would be far out, because responses that start together end close together."""
        done, remaining = self.done - self._done_before, self.total - self.done
        if remaining <= 0:
            return f"took {timedelta(seconds=round(elapsed))}"
        if done < max(self.at_once, 1):  # The pace is unknown until a whole batch has ended.
            return f"{timedelta(seconds=round(elapsed))} so far"
        begun = min(self.at_once, remaining) / 2  # On average, those in progress are half written.
        left = (self._advanced - self._started) * (remaining - begun) / (done + begun)
        return f"{timedelta(seconds=round(left))} left"


_open_bars: list[_Status] = []
"""The outermost bar comes first."""


@contextmanager
def bar(title: str, total: int, done: int = 0, *, counts_tokens: bool = False) -> Iterator[Advance]:
    """Show progress: a live bar on a terminal, and a line now and then in a log file.

    A bar that is opened inside another is drawn below it until it ends. With `counts_tokens`, the units are responses,
    and the bar also shows what samplers report through `count_tokens`.
    """
    live = (console.is_terminal or console.is_jupyter) and log.isEnabledFor(logging.INFO)
    status = _Status(title, total, done, live=live, counts_tokens=counts_tokens)
    name, text = (TextColumn(each, markup=False) for each in ("{task.description}", "{task.fields[status]}"))
    display = Progress(name, BarColumn(20), text, console=console, transient=bool(_open_bars), disable=not live)
    task = display.add_task(title, total=total, completed=done, status=status)

    def advance(note: str = "") -> None:
        display.advance(task)
        status.advance(note)

    _open_bars.append(status)
    try:
        with display:
            yield advance
    finally:
        _open_bars.remove(status)


def count_tokens(tokens: int, at_once: int) -> None:
    """Tell the innermost bar about newly sampled tokens, and how many responses are being written at once."""
    if _open_bars and (status := _open_bars[-1]).counts_tokens:
        status.tokens += tokens
        status.at_once = max(status.at_once, at_once)
        status.log_if_due()
