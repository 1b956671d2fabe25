"""How much more of the host's memory this process may use. Containers and job schedulers allow less than is free."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from anabranch.distributed.launch import ranks_per_node

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# By the name of the hierarchy, which is empty in version 2: its limits, its usage, and the prefix of its statistics.
_CGROUP_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", ""),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


def free_host_bytes() -> int:
    """A machine's ranks share its memory and its cgroups equally, whereas each has a `ulimit` of its own."""
    shared: int = min([psutil.virtual_memory().available, *_room_in_cgroups()])
    return max(0, min([shared // ranks_per_node(), *_room_under_ulimits()]))


def _room_in_cgroups() -> Iterator[int]:
    """The limit of every enclosing cgroup counts. Its usage includes cached files, which the kernel can drop."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, hierarchy, own = line.split(":", 2)
        limits, usage, prefix = _CGROUP_FILES.get(hierarchy, ((), "", ""))
        for group in (Path(own), *Path(own).parents):
            folder = _CGROUP_ROOT / hierarchy / group.relative_to("/")
            for limit in limits:
                with suppress(OSError, ValueError, KeyError):  # A container hides the folder, or the limit is "max".
                    unused = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield unused + sum(int(statistics[f"{prefix}{age}_file"]) for age in ("active", "inactive"))


def _room_under_ulimits() -> Iterator[int]:
    if sys.platform == "linux":  # macOS does not enforce them.
        process = psutil.Process()
        used = process.memory_info()
        for resource, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken
