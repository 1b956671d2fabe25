"""Time limits on users' code, which hold even where that code catches every exception or never returns."""

import asyncio
import ctypes
import inspect
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

_T = TypeVar("_T")

_REPEAT_SECONDS = 0.25
_one_loop = threading.Lock()
_abandoned: list[object] = []
"""Calls that ran out of time. Collecting one as garbage would run it again."""


class Overdue(BaseException):
    """The time ran out. For several calls at once, the only argument is the index of one that is unfinished."""


class Job:
    """A plain or async call in the background, with a time limit. Its owner asks `is_over`, and never blocks.

    `then` is applied to the result in the background too.
    """

    def __init__(self, work: Callable[[], Any], limit: float, then: Callable[[Any], Any] = lambda same: same) -> None:
        self.seconds = 0.0
        self._started = time.monotonic()
        self._limit = limit
        self._outcome: futures.Future[Any] = futures.Future()
        self._awaiting: futures.Future[Any] | None = None
        self._thread = threading.Thread(target=self._run, args=(work, then), daemon=True)
        self._thread.start()

    def is_over(self) -> bool:
        if not self._outcome.done() and time.monotonic() - self._started > self._limit:
            self._settle(self._outcome.set_exception, Overdue())
            self._interrupt()
        return self._outcome.done()

    def result(self) -> Any:
        """Raises what the call raised, or `Overdue`."""
        return self._outcome.result()

    def _run(self, work: Callable[[], Any], then: Callable[[Any], Any]) -> None:
        with suppress(Overdue):
            try:
                if inspect.isawaitable(result := work()):
                    self._awaiting = start(_without_exit(result))
                    result = self._awaiting.result()
                self._settle(self._outcome.set_result, then(result))
            except BaseException as error:
                stray = not isinstance(error, Exception | Overdue)
                self._settle(self._outcome.set_exception, RuntimeError(repr(error)) if stray else error)

    def _settle(self, settle: Callable[[Any], None], value: Any) -> None:
        """A call that returns late is overdue, however seldom its owner asks."""
        self.seconds = self.seconds or time.monotonic() - self._started
        with suppress(futures.InvalidStateError):
            self._outcome.set_exception(Overdue()) if self.seconds > self._limit else settle(value)

    def _interrupt(self) -> None:
        """A loop that never ends would go on taking the GIL, and a coroutine that blocks would hold up all others."""
        if self._awaiting:
            self._awaiting.cancel()
            threading.Timer(_REPEAT_SECONDS, _replace_loop_unless, [start(asyncio.sleep(0))]).start()
        elif self._thread.is_alive():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(Overdue)
            )


def _replace_loop_unless(answered: futures.Future[None]) -> None:
    if not answered.done():
        _event_loop.cache_clear()


async def _without_exit(result: Awaitable[_T]) -> _T:
    """`sys.exit` in a coroutine would stop the loop that all of them share."""
    try:
        return await result
    except SystemExit as error:
        raise RuntimeError(repr(error)) from None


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
        with _one_loop:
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
