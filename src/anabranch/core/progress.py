"""Notes, warnings and progress bars, all on standard error. Raise the `anabranch` logger's level to silence them."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from time import monotonic
from typing import Protocol

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table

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


class _Bar:
    def __init__(self, title: str, total: int, done: int, *, live: bool, counts_tokens: bool) -> None:
        self.title, self.total, self.done = title, total, done
        self.counts_tokens = counts_tokens
        self._live = live
        self._done_before = done
        self._started = self._advanced = monotonic()
        self._next_line = self._started + _SECONDS_TO_FIRST_LINE
        self._tokens = 0
        self._at_once = 0
        self._note = ""

    def advance(self, note: str = "") -> None:
        self.done += 1
        self._advanced, self._note = monotonic(), note
        self._log_if_due()

    def add_tokens(self, tokens: int, at_once: int) -> None:
        self._tokens += tokens
        self._at_once = max(self._at_once, at_once)
        self._log_if_due()

    def status(self) -> str:
        finished = self.done >= self.total
        elapsed = (self._advanced if finished else monotonic()) - self._started
        left = self._seconds_left()
        if finished:
            clock = f"took {_clock(elapsed)}"
        else:
            clock = f"{_clock(elapsed)} so far" if left is None else f"{_clock(left)} left"
        tokens = f"{self._tokens:,} tokens  {self._tokens / elapsed:,.0f}/s" if self._tokens and elapsed else ""
        return "  ".join(filter(None, [f"{self.done}/{self.total}", clock, tokens, self._note]))

    def _seconds_left(self) -> float | None:
        """Responses that start together end close together, so the pace is unknown until a whole batch has ended."""
        done, remaining = self.done - self._done_before, self.total - self.done
        if done < max(self._at_once, 1):
            return None
        begun = min(self._at_once, remaining) / 2  # On average, those in progress are half written.
        return (self._advanced - self._started) * (remaining - begun) / (done + begun)

    def _log_if_due(self) -> None:
        if not self._live and (self.done == self.total or monotonic() >= self._next_line):
            self._next_line = monotonic() + _SECONDS_BETWEEN_LINES
            log.info(f"{self.title}  {self.status()}")


_open_bars: list[_Bar] = []
"""The outermost bar comes first."""


@contextmanager
def bar(title: str, total: int, done: int = 0, *, counts_tokens: bool = False) -> Iterator[Advance]:
    """Show progress: a live bar on a terminal, and a line now and then in a log file.

    A bar that is opened inside another is drawn below it until it ends. With `counts_tokens`, the units are responses,
    and the bar also shows what samplers report through `count_tokens`.
    """
    live = (console.is_terminal or console.is_jupyter) and log.isEnabledFor(logging.INFO)
    outermost = not _open_bars
    opened = _Bar(title, total, done, live=live, counts_tokens=counts_tokens)
    _open_bars.append(opened)
    try:
        with Live(console=console, get_renderable=_draw_bars) if live and outermost else nullcontext():
            yield opened.advance
    finally:
        _open_bars.remove(opened)


def count_tokens(tokens: int, at_once: int) -> None:
    """Tell the innermost bar about newly sampled tokens, and how many responses are being written at once."""
    if _open_bars and _open_bars[-1].counts_tokens:
        _open_bars[-1].add_tokens(tokens, at_once)


def _draw_bars() -> Table:
    table = Table.grid(Column(no_wrap=True), Column(), Column(no_wrap=True), padding=(0, 1))
    for each in _open_bars.copy():  # Another thread draws them.
        table.add_row(each.title, ProgressBar(each.total, each.done, width=20), each.status())
    return table


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
