"""Ctrl-C and SIGTERM stop a run at the first moment at which its weights are those of a whole step."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Literal

from anabranch.core.progress import log

_Mode = Literal["allowed", "deferred", "held"]


class Stopped(KeyboardInterrupt):
    """A signal asked the run to stop. The only argument is its number."""


class _SignalState(threading.local):
    mode: _Mode = "allowed"
    pending: int | None = None


_state = _SignalState()


@contextmanager
def handled() -> Iterator[None]:
    """Within the block, either signal raises `Stopped`. A second Ctrl-C raises `KeyboardInterrupt` at once."""
    can_handle = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if can_handle else ()
    previous = {number: signal.signal(number, _receive) for number in numbers}
    try:
        yield
    finally:
        _state.pending = None
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def check() -> None:
    """Raise `Stopped` if a signal is waiting."""
    if _state.pending is not None and _state.mode != "held":
        raise Stopped(_state.pending)


def deferred() -> AbstractContextManager[None]:
    """Within the block, a signal waits until `check` is called."""
    return _in_mode("deferred")


def held() -> AbstractContextManager[None]:
    """Within the block not even `check` raises, because the weights are partway through a step."""
    return _in_mode("held")


@contextmanager
def allowed() -> Iterator[None]:
    """Within the block, a signal raises at once. Use it for work that changes no weights and needs no other rank."""
    with _in_mode("allowed"):
        check()
        yield


@contextmanager
def _in_mode(mode: _Mode) -> Iterator[None]:
    previous = _state.mode
    try:
        _state.mode = mode
        yield
    finally:
        _state.mode = previous


def _receive(number: int, _: object) -> None:
    if _state.pending is None:
        _state.pending = number
        if _state.mode == "allowed":
            raise Stopped(number)
        if log.isEnabledFor(logging.INFO):  # The logger itself is not safe in a signal handler.
            os.write(2, b"\nSaving before the run stops. Another Ctrl-C stops it without that.\n")
    elif number == _state.pending == signal.SIGINT:  # Schedulers and launchers repeat SIGTERM without meaning more.
        raise KeyboardInterrupt
