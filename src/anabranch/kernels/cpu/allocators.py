"""Changes how the whole process allocates memory, so that work on a CPU meets few page faults and leaves no holes."""

import ctypes
import os
import platform
import resource
import sys
from functools import cache

from anabranch.core.progress import log
from anabranch.kernels.cpu import build

_M_TRIM_THRESHOLD = -1  # These two are mallopt's constants.
_M_MMAP_THRESHOLD = -3


def tune(*, with_arena: bool) -> None:
    """Make glibc keep freed blocks. By default it returns each large one, and the next tensor faults on every page."""
    if (libc := _glibc()) and not _user_tunes_malloc():
        if not libc.mallopt(_M_MMAP_THRESHOLD, 2**27):
            libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # Older versions allow no more.
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    if with_arena:
        _arena()


def release() -> None:
    """Give the system back the memory of freed tensors. It is for a process that was tuned with the arena."""
    if libc := _glibc():
        libc.malloc_trim(0)
    if arena := _arena():
        arena.release()


@cache
def _arena() -> ctypes.CDLL | None:
    """From the first call on, PyTorch's large tensors come from `arena.cpp`, unless the user manages the memory."""
    addresses_are_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    if sys.platform != "linux" or _user_tunes_malloc() or addresses_are_limited:
        return None
    try:
        library = build.arena().load()
    except OSError as error:
        log.warning(f"Going on with more memory, without the compiled allocator ({error}).")
        return None
    return library if library.install() else None


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _user_tunes_malloc() -> bool:
    return "MALLOC_MMAP_THRESHOLD_" in os.environ or "MALLOC_TRIM_THRESHOLD_" in os.environ
