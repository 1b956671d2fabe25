"""Chooses gloo's network interface. Its own choice is that of the host's name, which is often the loopback."""

import ipaddress
import os
import socket

import psutil
from torch import distributed

_KEY = "anabranch/address of the last rank"


def choose_interface(store: distributed.Store, rank: int, size: int) -> None:
    """Take the one that leads to the first rank, or on the first machine the one that leads to the last rank."""
    own = _own_address_towards(os.environ["MASTER_ADDR"] if size > 1 else "127.0.0.1")
    if rank == size - 1:
        store.set(_KEY, own)
    if ipaddress.ip_address(own).is_loopback:
        own = _own_address_towards(store.get(_KEY).decode())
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
