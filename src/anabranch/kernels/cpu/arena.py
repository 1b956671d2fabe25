"""Gives PyTorch the allocator of `arena.cpp`, with which a training step leaves no holes in memory."""

import ctypes
import resource
import sys
from functools import cache

from anabranch.core.progress import log
from anabranch.distributed.devices import user_tunes_malloc
from anabranch.kernels.cpu import build


@cache
def install() -> ctypes.CDLL | None:
    """From now on, all of the process's large tensors come from the arena, unless the user manages its memory."""
    addresses_are_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    if sys.platform != "linux" or user_tunes_malloc() or addresses_are_limited:
        return None
    try:
        library = build.arena().load()
    except OSError as error:
        log.warning(f"Going on with more memory, without the compiled allocator ({error}).")
        return None
    return library if library.install() else None


def release() -> None:
    """Give the system back the memory of the tensors that have been freed."""
    if library := install():
        library.release()
