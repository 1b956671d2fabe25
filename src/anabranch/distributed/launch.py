"""Starting the ranks of one machine for `--nproc`, and reading the environment that any launcher gives a rank.

`torchrun` sets the same variables. We do not call it, because it gives ranks half a minute to stop, which is too short
for saving a large model, and it buries a rank's one-line error under a traceback of its own.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from anabranch.errors import AnabranchError

_LOOPBACK = "127.0.0.1"
_SECONDS_TO_EXIT = 3
_SECONDS_TO_WAIT = 10


def launched_size() -> int:
    """How many ranks `torchrun` or `--nproc` has started."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def launched_rank() -> int:
    return int(os.environ["RANK"]) if launched_size() > 1 else 0


def ranks_per_node() -> int:
    """How many of the ranks are on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", launched_size())) if launched_size() > 1 else 1


def cores_per_rank(ranks: int) -> int:
    """A job scheduler may allow only some of the machine's cores."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(cores // ranks, 1)


@contextmanager
def first_rank_reports() -> Iterator[None]:
    """Show an error once, and not once for each rank.

    The other ranks wait, and end when the first does. A rank that failed alone outlasts the wait, and shows its error.
    """
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if launched_rank():
            time.sleep(_SECONDS_TO_WAIT)
        elif launched_size() > 1 and isinstance(error, RuntimeError):
            time.sleep(1)  # It may only be a broken connection, which the watchdog reports more plainly.
        raise


def launch(arguments: Sequence[str], count: int) -> int:
    """Run `anabranch ARGUMENTS` as `count` ranks, and return one exit code for them all."""
    if "RANK" in os.environ:
        raise AnabranchError("This process is already a rank of a launcher's, so leave out --nproc.")
    command = [sys.executable, "-m", "anabranch", *arguments]
    shared = _shared_environment(count)
    ranks: list[subprocess.Popen[bytes]] = []

    def forward(number: int, _: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    previous = {number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        for rank in range(count):
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            # In a session of its own, a rank gets each Ctrl-C once: from here, and not from the terminal too.
            ranks.append(subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True))
        return _wait(ranks)
    finally:
        for process in ranks:
            process.kill()
            process.wait()
        for number, handler in previous.items():
            signal.signal(number, handler)


def _shared_environment(count: int) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(cores_per_rank(count))}
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        address = {"MASTER_ADDR": _LOOPBACK, "MASTER_PORT": str(probe.getsockname()[1])}
    return {**defaults, **os.environ, **address, "WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}


def _wait(ranks: Sequence["subprocess.Popen[bytes]"]) -> int:
    """Ranks that have met notice each other's death themselves. The deadline is for those that have not met yet."""
    deadline = float("inf")
    codes = [rank.poll() for rank in ranks]
    while None in codes and time.monotonic() < deadline:
        if any(codes):
            deadline = min(deadline, time.monotonic() + _SECONDS_TO_EXIT)
        time.sleep(0.05)
        codes = [rank.poll() for rank in ranks]
    for rank, code in enumerate(codes):
        if code == -signal.SIGKILL:
            print(f"Rank {rank} was killed, perhaps for want of memory: see `run --dry-run`.", file=sys.stderr)
    # A rank that ends only because another did exits with 1, so the largest code is the one that tells the cause.
    return max(128 - code if code < 0 else code for code in codes if code is not None)
