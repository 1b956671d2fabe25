"""Time limits on users' code, which hold even where that code catches every exception or never returns."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

_T = TypeVar("_T")

_REPEAT_SECONDS = 0.25
_abandoned: list[object] = []
"""Calls that ran out of time. Collecting one as garbage would run it again."""


class Overdue(BaseException):
    """The time ran out. For several calls at once, the only argument is the index of one that is unfinished."""


def call_within(seconds: float, call: Callable[[], _T]) -> _T:
    """The call stays on the main thread where it can, since reward functions often use signals themselves."""
    if threading.current_thread() is not threading.main_thread():
        return wait_within(seconds, [start(call)])[0]
    from greenlet import getcurrent, greenlet

    caller, task, deadline = getcurrent(), greenlet(call), time.monotonic() + seconds

    def leave(*_: object) -> None:
        nonlocal deadline
        if getcurrent() is not caller and time.monotonic() >= deadline:
            deadline = time.monotonic() + _REPEAT_SECONDS
            _abandoned.append(getcurrent())
            caller.switch()

    with _signalled(leave, seconds):
        result = task.switch()
        if task.dead:
            return result
        overdue = Overdue()
        with suppress(Exception, SystemExit):  # The call has a moment to clean up, and is then left for good.
            task.throw(overdue)
    raise overdue


def start(work: Callable[[], _T] | Coroutine[Any, Any, _T]) -> futures.Future[_T]:
    """Begin work in the background. A plain call gets a thread of its own, so one that hangs holds up no other."""
    if isinstance(work, Coroutine):
        return asyncio.run_coroutine_threadsafe(work, _event_loop(os.getpid()))
    outcome: futures.Future[_T] = futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def wait_within(seconds: float | None, started: Sequence[futures.Future[_T]]) -> list[_T]:
    """The limit is on the wait for the next to finish, since they may queue for a server."""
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
    threading.Thread(target=loop.run_forever, daemon=True, name="async functions").start()
    return loop


@contextmanager
def _signalled(handler: Callable[..., None], seconds: float) -> Iterator[None]:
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
