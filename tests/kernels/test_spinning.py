import ctypes
import sys
import threading
from itertools import count
from types import SimpleNamespace

import pytest

from anabranch.kernels.cpu import spinning

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only GNU OpenMP is told")


@pytest.mark.parametrize(
    ("percents", "own", "threads", "is_crowded"),
    [
        ([100, 100, 100], 2, 2, False),  # The third core is not ours.
        ([100, 100, 0], 1, 2, True),
        ([100, 100, 0], 1, 1, False),  # Another rank has the other core.
        ([100, 10, 0], 1, 2, False),
    ],
)
def test_the_cores_are_crowded_when_others_take_one_that_our_threads_need(
    percents, own, threads, is_crowded, monkeypatch
):
    clocks = {}

    def process_time():  # The thread that really watches may call it too.
        return next(clocks.setdefault(threading.get_ident(), count(step=own * spinning._SECONDS)))

    monkeypatch.setattr(spinning, "time", SimpleNamespace(process_time=process_time))
    monkeypatch.setattr(spinning, "os", SimpleNamespace(sched_getaffinity=lambda _: {0, 1}))
    monkeypatch.setattr(spinning, "psutil", SimpleNamespace(cpu_percent=lambda *_, **__: percents))
    assert spinning._is_crowded(threads) == is_crowded


def test_pytorch_shares_the_openmp_that_is_told():
    assert hasattr(ctypes.CDLL(None), "GOMP_parallel")
