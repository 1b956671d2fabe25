"""A grading process, which reads `[answer, gold]` lines and writes verdicts, within limits on time and memory."""

import contextlib
import faulthandler
import json
import math
import os
import resource
import signal
import sys
import time
from collections.abc import Iterator

import psutil

from anabranch.grading.rules import matches

_MEMORY_BYTES = 1 << 30
_TICK_SECONDS = 0.05


class _Expired(BaseException):
    """Time ran out. This is not an `Exception`, since SymPy and math-verify would swallow one."""


def main(timeout: float) -> None:
    parent = os.getppid()
    replies = sys.stdout
    sys.stdout = sys.stderr
    try:
        from anabranch.grading import algebra

        algebra.prepare()
    except Exception as error:
        print(repr(error), file=replies, flush=True)
        return
    _limit_memory()
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        answer, gold = json.loads(line)
        try:
            with _deadline(timeout, parent):
                verdict = "correct" if matches(answer, gold, algebra.equal) else "wrong"
        except (_Expired, MemoryError):
            verdict = "timeout"
        print(verdict, file=replies, flush=True)
        if verdict == "timeout":
            algebra.reset()


@contextlib.contextmanager
def _deadline(seconds: float, parent: int) -> Iterator[None]:
    end = time.monotonic() + seconds

    def tick(*_: object) -> None:
        nonlocal end
        if os.getppid() != parent:
            os._exit(1)
        if time.monotonic() > end:
            # A second interruption must not land in the clean-up of the first.
            end = math.inf
            raise _Expired

    # This watchdog needs no interpreter lock, so it ends an orphan that is stuck in C code.
    faulthandler.dump_traceback_later(seconds + 2, exit=True)
    signal.signal(signal.SIGALRM, tick)
    signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        faulthandler.cancel_dump_traceback_later()


def _limit_memory() -> None:
    if sys.platform == "linux":
        limit = psutil.Process().memory_info().vms + _MEMORY_BYTES
        # A cluster may have set a lower limit already.
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


if __name__ == "__main__":
    main(float(sys.argv[1]))
