"""Time limits on users' code, which hold even where that code catches every exception or never returns."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any, TypeVar

_T = TypeVar("_T")

_REPEAT_SECONDS = 0.25
_abandoned: list[object] = []
"""Calls that would not end. Collecting one as garbage would run it again."""


class Overdue(BaseException):
    """The time ran out. For several calls at once, the only argument is the index of one that is unfinished."""


def call_within(seconds: float, call: Callable[[], _T]) -> _T:
    """The call stays on the main thread where it can, since reward functions often use signals themselves."""
    if threading.current_thread() is threading.main_thread():
        return _call_on_main_thread(seconds, call)
    outcome: futures.Future[_T] = futures.Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    if not futures.wait([outcome], seconds).done:
        raise Overdue
    return outcome.result()


def await_within(seconds: float | None, coroutines: Sequence[Coroutine[Any, Any, _T]]) -> list[_T]:
    """Run all at once. The limit is on the wait for the next to finish, since they may queue for a server."""
    started = [asyncio.run_coroutine_threadsafe(each, _event_loop(os.getpid())) for each in coroutines]
    unfinished = set(started)
    try:
        while unfinished:
            done, unfinished = futures.wait(unfinished, seconds, futures.FIRST_COMPLETED)
            if not done:
                _event_loop.cache_clear()  # A coroutine that never yields would block this loop for good.
                raise Overdue(min(map(started.index, unfinished)))
            for each in done:
                each.result()
    finally:
        for each in unfinished:
            each.cancel()
    return [each.result() for each in started]


@cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """One loop serves every step, because a user's clients and semaphores belong to the loop that first used them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True, name="async rewards").start()
    return loop


def _call_on_main_thread(seconds: float, call: Callable[[], _T]) -> _T:
    """At the deadline, `Overdue` is raised inside the call. If the call still goes on, its stack is left behind."""
    from greenlet import getcurrent, greenlet

    caller, task = getcurrent(), greenlet(call)
    deadline = time.monotonic() + seconds
    overdue = Overdue()
    raised_at: float | None = None

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal raised_at
        now = time.monotonic()
        if getcurrent() is caller or now < deadline:
            return
        if raised_at is None:
            raised_at = now
            raise overdue
        if now > raised_at + _REPEAT_SECONDS:
            _abandoned.append(getcurrent())
            caller.switch()

    try:
        with _signalled(interrupt, seconds):
            result = task.switch()
    except (Exception, SystemExit):
        if raised_at is None:
            raise
    if raised_at is not None:
        raise overdue
    return result


@contextmanager
def _signalled(handler: Callable[[int, FrameType | None], None], seconds: float) -> Iterator[None]:
    """Call the handler again and again after some seconds. SIGALRM is left free for the user's code.

    A thread sends the signal to code that waits, and the kernel's CPU timer to code that never releases the GIL.
    """
    finished = threading.Event()
    main_thread = threading.get_ident()

    def watch() -> None:
        wait = seconds
        while not finished.wait(wait):
            signal.pthread_kill(main_thread, signal.SIGVTALRM)
            wait = _REPEAT_SECONDS

    watchdog = threading.Thread(target=watch, daemon=True)
    previous = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _REPEAT_SECONDS)
    watchdog.start()
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        finished.set()
        watchdog.join()
        signal.signal(signal.SIGVTALRM, previous or signal.SIG_IGN)
