"""Changes how the whole process allocates memory, so that work on a CPU meets few page faults and leaves no holes."""

import ctypes
import mmap
import os
import platform
import resource
import sys
import weakref
from functools import cache

from torch import Tensor

from anabranch.core.progress import log
from anabranch.kernels.cpu import build

_M_TRIM_THRESHOLD = -1  # These two are mallopt's constants.
_M_MMAP_THRESHOLD = -3
_MOST_MAPPED = 2**25  # Left to itself, glibc raises its threshold for mapping a block apart as far as this.

_owners: set[int] = set()


def tune(owner: object, *, with_arena: bool) -> None:
    """Keep freed blocks while any owner lives. By default glibc returns each large one, and the next faults anew."""
    if id(owner) not in _owners:
        _owners.add(id(owner))
        weakref.finalize(owner, _untune, id(owner)).atexit = False
    _set_thresholds(mapped=2**27, trimmed=2**31 - 1)
    if with_arena and (arena := _arena()):
        arena.keep(True)


def _untune(owner: int) -> None:
    _owners.remove(owner)
    if not _owners:
        _set_thresholds(mapped=_MOST_MAPPED, trimmed=2 * _MOST_MAPPED)
        if arena := _installed_arena():
            arena.keep(False)
        release()


def _set_thresholds(*, mapped: int, trimmed: int) -> None:
    if (libc := _glibc()) and not _user_tunes_malloc():
        if not libc.mallopt(_M_MMAP_THRESHOLD, mapped):
            libc.mallopt(_M_MMAP_THRESHOLD, _MOST_MAPPED)  # Older versions allow no more.
        libc.mallopt(_M_TRIM_THRESHOLD, trimmed)


def release() -> None:
    """Give the system back the memory of freed tensors."""
    if libc := _glibc():
        libc.malloc_trim(0)
    if arena := _installed_arena():
        arena.release()


def erase(tensor: Tensor) -> None:
    """Give back a tensor's memory, and lose its values. One that is mapped from a file stays resident otherwise."""
    if tensor.is_cpu and tensor.is_contiguous() and (libc := _glibc()):
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        size = max(tensor.data_ptr() + tensor.nbytes - start, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def _installed_arena() -> ctypes.CDLL | None:
    return _arena() if _arena.cache_info().currsize else None


@cache
def _arena() -> ctypes.CDLL | None:
    """While it is told to `keep`, PyTorch's large tensors come from `arena.cpp`, unless the user manages the memory."""
    addresses_are_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    if sys.platform != "linux" or _user_tunes_malloc() or addresses_are_limited:
        return None
    try:
        library = build.arena().load()
    except OSError as error:
        log.warning(f"Going on with more memory, without the compiled allocator ({error}).")
        return None
    return library if library.install() else None


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _user_tunes_malloc() -> bool:
    return "MALLOC_MMAP_THRESHOLD_" in os.environ or "MALLOC_TRIM_THRESHOLD_" in os.environ
