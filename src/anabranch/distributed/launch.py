"""`--nproc N`: the ranks of one machine, started as `torchrun` would start them.

`torchrun` itself gives ranks half a minute to stop, which is too short for saving a large model, and it buries a
rank's one-line error under a traceback of its own.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from anabranch.errors import AnabranchError

_LOOPBACK = "127.0.0.1"
_LOOPBACK_INTERFACES = {"linux": "lo", "darwin": "lo0"}
_SECONDS_TO_FOLLOW = 3


def launch(arguments: Sequence[str], count: int) -> int:
    """Run `anabranch ARGUMENTS` as `count` ranks, and return the exit code for them all."""
    if "RANK" in os.environ:
        raise AnabranchError("This process is already a rank of a launcher's, so leave out --nproc.")
    shared = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // count, 1))}
    if sys.platform in _LOOPBACK_INTERFACES:  # Otherwise gloo listens on the machine's public address.
        shared["GLOO_SOCKET_IFNAME"] = _LOOPBACK_INTERFACES[sys.platform]
    shared |= {**os.environ, "MASTER_ADDR": _LOOPBACK, "MASTER_PORT": str(_free_port())}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    ranks: list[subprocess.Popen[bytes]] = []

    def forward(number: int, _: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    previous = {number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        for rank in map(str, range(count)):
            # In a session of its own, a rank gets each Ctrl-C once: from here, and not from the terminal too.
            command, own = [sys.executable, "-m", "anabranch", *arguments], {"RANK": rank, "LOCAL_RANK": rank}
            ranks.append(subprocess.Popen(command, env=shared | own, stdin=subprocess.DEVNULL, start_new_session=True))
        return _wait(ranks)
    finally:
        for process in ranks:
            process.kill()
            process.wait()
        for number, handler in previous.items():
            signal.signal(number, handler)


def _wait(ranks: Sequence["subprocess.Popen[bytes]"]) -> int:
    """Ranks that have met notice each other's death themselves. The deadline is for those that have not."""
    deadline = float("inf")
    while None in (codes := [rank.poll() for rank in ranks]) and time.monotonic() < deadline:
        if any(codes):
            deadline = min(deadline, time.monotonic() + _SECONDS_TO_FOLLOW)
        time.sleep(0.05)
    for rank, code in enumerate(codes):
        if code == -signal.SIGKILL:
            print(f"Rank {rank} was killed, perhaps for want of memory: see `run --dry-run`.", file=sys.stderr)
    # A rank that only follows another's end exits with 1.
    return max(128 - code if code < 0 else code for code in codes if code is not None)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return probe.getsockname()[1]
