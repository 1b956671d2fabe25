"""Give verdicts: at once where rules decide, and otherwise from worker processes that can be killed."""

import atexit
import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from multiprocessing import connection
from typing import Literal, NamedTuple, Self

from anabranch.errors import AnabranchError
from anabranch.grading.extraction import extract
from anabranch.grading.gold import read_gold
from anabranch.grading.rules import Undecided, matches

Verdict = Literal["correct", "wrong", "no_answer", "timeout"]

TIMEOUT = 2.0
# A worker limits its own CPU time. The clock only catches one that hangs, so it allows for a very busy machine.
_HANG_SECONDS = 120
_MAX_SLOWDOWN = 20

_log = logging.getLogger(__name__)


class Grade(NamedTuple):
    verdict: Verdict
    extracted: str | None


class Grader:
    """Grades in the background, for any number of threads. Workers start when an answer first needs algebra.

    `timeout` is the CPU time, in seconds, that one comparison may take.
    """

    def __init__(self, workers: int | None = None, timeout: float = TIMEOUT) -> None:
        workers = min(4, os.cpu_count() or 1) if workers is None else workers
        if workers < 1:
            raise AnabranchError(f"Grading needs at least 1 worker, not {workers}.")
        if not 0 < timeout <= 3600:
            raise AnabranchError(f"The grading timeout must be above 0 and at most 3600 seconds, not {timeout}.")
        self._workers = [_WorkerProcess(timeout) for _ in range(workers)]
        # Last in, first out: a warm worker is used again before a cold one is started.
        self._idle = list(self._workers)
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="grader")

    def submit(self, response: str, gold: str, problem: str | None = None) -> Future[Grade]:
        """Start grading and return at once. The gold may be a worked solution. An unreadable gold matches nothing."""
        answer = extract(response, problem)
        gold = read_gold(gold)
        verdict: Verdict = "no_answer"
        if answer is not None:
            try:
                verdict = "correct" if matches(answer, gold) else "wrong"
            except Undecided:
                return self._threads.submit(self._ask, answer, gold)
        done: Future[Grade] = Future()
        done.set_result(Grade(verdict, answer))
        return done

    def close(self, *, wait: bool = True) -> None:
        """End the workers, after what was submitted is graded unless `wait` is false."""
        try:
            self._threads.shutdown(wait=wait, cancel_futures=not wait)
        finally:
            self._threads.shutdown(wait=False, cancel_futures=True)
            for worker in self._workers:
                worker.kill()
            self._threads.shutdown()
            for worker in self._workers:
                worker.reap()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close(wait=error_type is None)

    def _ask(self, answer: str, gold: str) -> Grade:
        worker = self._idle.pop()  # There are as many workers as threads.
        try:
            return Grade(worker.ask(answer, gold), answer)
        finally:
            self._idle.append(worker)


def grade(response: str, gold: str, problem: str | None = None) -> Grade:
    """Grade one response to a problem, and wait for the verdict. Calls share workers, which end with the program."""
    return _shared(os.getpid()).submit(response, gold, problem).result()


@cache
def _shared(pid: int) -> Grader:
    """Each process has its own grader, since a forked child has its parent's pipes and none of its threads."""
    grader = Grader()
    atexit.register(lambda: grader.close(wait=False) if os.getpid() == pid else None)
    return grader


class _WorkerProcess:
    """Starts, asks and ends one process that runs `worker.py`. One thread uses it at a time."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._killed = False

    def ask(self, answer: str, gold: str) -> Verdict:
        # A process that is killed from outside, as when memory is short, shows nothing about the answer.
        reply = self._try(answer, gold) or self._try(answer, gold) or "undecided its worker died twice"
        outcome, _, error = reply.partition(" ")
        match outcome:
            case "correct" | "wrong" | "timeout":
                return outcome
            case "undecided":
                # Any model may write something that SymPy cannot handle, and that must not end a run.
                _log.warning("Could not compare %.80r with %.80r, which counts as a timeout: %s", answer, gold, error)
                return "timeout"
        raise AnabranchError(f"The grader failed to compare {answer!r:.80} with {gold!r:.80}: {error}")

    def kill(self) -> None:
        """Kill the process and let no other start. Any thread may call this."""
        self._killed = True
        if process := self._process:
            process.kill()

    def reap(self) -> None:
        """Kill the process, close its pipes and wait for it."""
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()
            process.wait()

    def _try(self, answer: str, gold: str) -> str:
        """Return the worker's reply, which is empty if the process was lost before its CPU time ran out."""
        if self._process is None or self._process.poll() is not None:
            self._start()
        process = self._process
        assert process and process.stdin
        with contextlib.suppress(OSError):
            process.stdin.write(json.dumps([answer, gold]).encode() + b"\n")
            process.stdin.flush()
        if reply := _next_line(process, _HANG_SECONDS + _MAX_SLOWDOWN * self._timeout):
            return reply
        self.reap()
        return "timeout" if process.returncode == -signal.SIGVTALRM else ""

    def _start(self) -> None:
        self.reap()
        # The parent's import path finds this package in a notebook or a checkout too.
        path = os.pathsep.join(filter(None, map(str, sys.path)))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "anabranch.grading.worker", str(self._timeout)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": path, "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"},
            start_new_session=True,
        )
        reply = "the grader was closed" if self._killed else _next_line(self._process, _HANG_SECONDS)
        if reply != "ready":
            self.reap()
            raise AnabranchError(f"A grading worker did not start under {sys.executable}: {reply or 'no reply'}")


def _next_line(process: subprocess.Popen[bytes], seconds: float) -> str:
    """It is empty if the process has died, or says nothing in time."""
    assert process.stdout
    has_spoken = connection.wait([process.stdout.fileno()], seconds)
    return process.stdout.readline().decode(errors="replace").strip() if has_spoken else ""
