"""How the ranks of a run meet, and how each notices that another has died."""

import atexit
import ipaddress
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache

import psutil
import torch
from torch import distributed
from torch.distributed.rendezvous import rendezvous

from anabranch.distributed.launch import launched_size
from anabranch.distributed.ranks import Group, Ranks
from anabranch.errors import AnabranchError

# One rank may sample for hours while another waits. The watchdog notices a rank that has died at once.
TIMEOUT = timedelta(days=30)


def take_device(device: torch.device) -> torch.device:
    """Choose this rank's device among those of the given kind, and make it the current one."""
    if device.type == "cpu":
        return device
    if device.type not in distributed.Backend.default_device_backend_map or device.type == "mps":
        raise AnabranchError(f"PyTorch cannot shard a model on {device.type}. Use one process, without offload.")
    if launched_size() > 1 and device.index is not None:
        raise AnabranchError(f"Each rank takes a device of its own, so model.device cannot be '{device}'.")
    index = device.index or int(os.environ.get("LOCAL_RANK", 0))
    count = torch.accelerator.device_count()
    if index >= count:
        raise AnabranchError(f"More ranks were started on this machine than its {count} devices.")
    torch.accelerator.set_device_index(index)
    return torch.device(device.type, index)


@contextmanager
def meeting(device_type: str) -> Iterator[Ranks]:
    """Yield all the ranks. Within the block, the death of any of them ends the others."""
    world, watchdog = _connect(device_type)
    watchdog.start()
    yield world
    world.gather(None)
    watchdog.stop()


def own_group(groups: Sequence[Sequence[int]]) -> Group:
    """Make a process group on the host for each list of ranks, and return the one that this rank is in.

    Only PyTorch keeps it alive, so that destroying it joins gloo's threads. One that still held a tensor while Python
    shut down would abort the process.
    """
    own = distributed.new_subgroups_by_enumeration(list(map(list, groups)), TIMEOUT, "gloo")[0]
    return weakref.ref(own) if own else lambda: None


@cache  # A launcher's rendezvous cannot be used twice.
def _connect(device_type: str) -> tuple[Ranks, "_Watchdog"]:
    initialised_by_caller = distributed.is_initialized()
    if not initialised_by_caller:
        native = distributed.Backend.default_device_backend_map[device_type]
        backend = "gloo" if device_type == "cpu" else f"cpu:gloo,{device_type}:{native}"
        store, rank, size = next(rendezvous("env://")) if launched_size() > 1 else (distributed.HashStore(), 0, 1)
        _choose_interface(store, rank, size)
        distributed.init_process_group(
            backend, store=distributed.PrefixStore("ranks", store), rank=rank, world_size=size
        )
    size = distributed.get_world_size()
    world = Ranks(distributed.get_rank(), size, own_group([range(size)]))
    watchdog = _Watchdog(world, own_group([range(size)]))
    if not initialised_by_caller:
        atexit.register(lambda: None if watchdog.thread else distributed.destroy_process_group())
    return world, watchdog


def _choose_interface(store: distributed.Store, rank: int, size: int) -> None:
    """Give gloo the network interface that leads to the first rank, or on the first machine to the last rank.

    Its own choice is that of the host's name, which is often the loopback.
    """
    own = _own_address_towards(os.environ["MASTER_ADDR"] if size > 1 else "127.0.0.1")
    if rank == size - 1:
        store.set("last address", own)
    if ipaddress.ip_address(own).is_loopback:
        own = _own_address_towards(store.get("last address").decode())
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _own_address_towards(host: str) -> str:
    """Connecting a datagram socket only looks up the route, and sends nothing. Any port will do."""
    # IPv4 comes first, since a name may also have an IPv6 address to which there is no route.
    family, kind, _, _, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


class _Watchdog:
    """Each rank waits in a thread for a last message from the next one. A broken connection ends that wait at once.

    The main thread would not notice, since it may be sampling or inside one of the accelerator's collective calls.
    """

    def __init__(self, world: Ranks, group: Group) -> None:
        self._world = world
        self._group = group
        self.thread: threading.Thread | None = None

    def start(self) -> None:
        if self._world.size > 1 and not self.thread:
            self.thread = threading.Thread(target=self._watch_next_rank, daemon=True)
            self.thread.start()
            threading.Thread(target=self._watch_launcher, args=(os.getppid(), self.thread), daemon=True).start()

    def stop(self) -> None:
        if self.thread:
            distributed.send(torch.zeros(1), (self._world.rank - 1) % self._world.size, self._group())
            self.thread.join()
            self.thread = None

    def _watch_next_rank(self) -> None:
        try:
            distributed.recv(torch.zeros(1), (self._world.rank + 1) % self._world.size, self._group())
        except RuntimeError:
            self._exit("Error: Another rank has ended")

    def _watch_launcher(self, launcher: int, rank_watcher: threading.Thread) -> None:
        """If the launcher died alone, its ranks would go on training unseen and keep the run's folder locked."""
        while rank_watcher.is_alive():
            if os.getppid() != launcher:
                self._exit("Error: The launcher has ended")
            time.sleep(1)

    def _exit(self, cause: str) -> None:
        try:
            if self._world.first:
                print(f"{cause}, so the run stops. Running it again resumes.", file=sys.stderr, flush=True)
        finally:
            os._exit(1)
