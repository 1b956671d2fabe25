"""A grading process, which reads `[answer, gold]` lines and writes replies, within limits on CPU time and memory."""

import contextlib
import json
import math
import os
import resource
import signal
import sys
import time
from collections.abc import Iterator

import psutil

from anabranch.core.imports import uncollected
from anabranch.grading.rules import Undecided, matches

_MEMORY_BYTES = 1 << 30
_TICK_SECONDS = 0.05
_GRACE_SECONDS = 1


class _Expired(BaseException):
    """Time ran out. This is not an `Exception`, since SymPy and the parser would swallow one."""


def main(timeout: float) -> None:
    """A reply is a verdict, or "undecided" or "failed" with the error after it."""
    parent = os.getppid()
    replies = sys.stdout
    sys.stdout = sys.stderr
    try:
        with uncollected():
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
                reply = "correct" if matches(answer, gold, algebra.equal) else "wrong"
        except (_Expired, MemoryError):
            reply = "timeout"
        except Undecided as error:
            reply = f"undecided {error.__cause__!a:.300}"
        except Exception as error:
            reply = f"failed {error!a:.300}"
        print(reply, file=replies, flush=True)
        if reply not in ("correct", "wrong"):
            algebra.reset()


@contextlib.contextmanager
def _deadline(seconds: float, parent: int) -> Iterator[None]:
    """The limit is in CPU time, so that a busy machine gives the same verdicts as an idle one."""
    end = time.process_time() + seconds

    def tick(*_: object) -> None:
        nonlocal end
        if os.getppid() != parent:
            os._exit(1)
        if time.process_time() > end:
            # A second interruption must not land in the clean-up of the first.
            end = math.inf
            raise _Expired

    signal.signal(signal.SIGPROF, tick)
    signal.setitimer(signal.ITIMER_PROF, _TICK_SECONDS, _TICK_SECONDS)
    # This timer's signal has no handler, so it ends a process that is stuck in C code, where no tick can run.
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds + _GRACE_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _limit_memory() -> None:
    if sys.platform == "linux":
        limit = psutil.Process().memory_info().vms + _MEMORY_BYTES
        # A cluster may have set a lower limit already.
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


if __name__ == "__main__":
    main(float(sys.argv[1]))
