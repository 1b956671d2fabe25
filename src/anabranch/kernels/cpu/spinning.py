"""Lets PyTorch's idle threads sleep while other work competes for the cores.

They spin for milliseconds by default, which is fastest on a quiet machine. Beside a busy process it uses up their
turns, and all then wait for the one that has lost its core. GNU OpenMP has no call that changes this, but it hardly
spins while it has more threads than there are cores. So we give it some more, which only sleep.
"""

import ctypes
import os
import sys
import threading
import time
from functools import cache

import psutil
import torch

_SECONDS = 0.5
_SLACK = 0.4  # Of a core.


@cache
def stop_when_crowded() -> None:
    if sys.platform == "linux" and hasattr(ctypes.CDLL(None), "GOMP_parallel"):
        threading.Thread(target=_watch, args=[torch.get_num_threads()], daemon=True).start()


def _watch(threads: int) -> None:
    while True:
        if _is_crowded(threads):
            holder = threading.Thread(target=_hold_spare_threads, args=[threads], daemon=True)
            holder.start()
            holder.join()


def _hold_spare_threads(threads: int) -> None:
    """They end with the thread that calls this."""
    process = ctypes.CDLL(None)
    process.GOMP_parallel(process.getpid, None, 1 + len(os.sched_getaffinity(0)), 0)
    while _is_crowded(threads):
        pass


def _is_crowded(threads: int) -> bool:
    """Watch for a moment whether other processes leave fewer cores than we have threads."""
    cores, before = os.sched_getaffinity(0), time.process_time()
    busy = sum(each for core, each in enumerate(psutil.cpu_percent(_SECONDS, percpu=True)) if core in cores) / 100
    own = (time.process_time() - before) / _SECONDS
    return busy - own > max(len(cores) - threads, 0) + _SLACK
