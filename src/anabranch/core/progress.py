"""Notes, warnings and progress bars, all on standard error. Raise the `anabranch` logger's level to silence them."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 20

console = Console(stderr=True, highlight=False, markup=False, emoji=False)


class _AboveTheBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            console.print(f"Warning: {record.getMessage()}", style="yellow", soft_wrap=True)
        else:
            console.print(record.getMessage(), soft_wrap=True)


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


class Advance(Protocol):
    def __call__(self, note: str = "") -> None:
        """Count one more unit as done, and show `note` beside the bar."""


@contextmanager
def bar(title: str, total: int, done: int = 0) -> Iterator[Advance]:
    """Show progress with the time left: a live bar on a terminal, and a line now and then in a log file."""
    if not (console.is_terminal or console.is_jupyter) or not log.isEnabledFor(logging.INFO):
        yield _lines(title, total, done)
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
    )
    # An RL step can take minutes, and rich's default estimate forgets after 30 seconds.
    with Progress(*columns, console=console, speed_estimate_period=3600, refresh_per_second=4) as bars:
        task = bars.add_task(title, total=total, completed=done, note="")
        yield lambda note="": bars.update(task, advance=1, note=note)


def _lines(title: str, total: int, first: int) -> Advance:
    started = shown = time.monotonic()
    done = first

    def advance(note: str = "") -> None:
        nonlocal done, shown
        done += 1
        now = time.monotonic()
        if done == total:
            clock = f"took {timedelta(seconds=round(now - started))}"
        elif now - shown >= _SECONDS_BETWEEN_LINES:
            clock = f"{timedelta(seconds=round((now - started) / (done - first) * (total - done)))} left"
        else:
            return
        shown = now
        log.info(f"{title}  {done}/{total}  {clock}  {note}".rstrip())

    return advance
