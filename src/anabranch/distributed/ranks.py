"""The processes of one run, and the few ways in which they agree. One process alone is the trivial case of each."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import distributed

from anabranch.distributed.devices import choose_device
from anabranch.errors import AnabranchError
from anabranch.storage import files

T = TypeVar("T")

# One rank may sample for hours while another waits. A rank that has died is noticed at once all the same.
_PATIENCE = timedelta(days=30)
_SECONDS_TO_GIVE_WAY = 10


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls of `gather`, `together` and `on_first`, in the same order."""

    rank: int = 0
    size: int = 1
    per_node: int = 1
    group: Any = None

    @property
    def first(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Each rank's value, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self.group)
        return values

    def together(self, work: Callable[[], T]) -> list[T]:
        """Each rank's result. If the work fails or is interrupted on any rank, all raise that error."""
        if self.size == 1:
            return [work()]
        outcome: tuple[Any, BaseException | None]
        outcomes: list[tuple[Any, BaseException | None]]
        try:
            outcome = work(), None
        except (AnabranchError, OSError, KeyboardInterrupt) as error:
            if self.all_raise(error):
                raise
            outcome = None, error
        outcomes = self.gather(outcome)
        for _, failure in outcomes:
            if failure is not None:
                vars(failure)["on_all_ranks"] = True
                raise failure from (outcome[1] and outcome[1].__cause__)
        return [result for result, _ in outcomes]

    def all_raise(self, error: BaseException) -> bool:
        """Whether the other ranks are known to be raising this error too, so that they can still act together."""
        return self.size == 1 or hasattr(error, "on_all_ranks")

    def on_first(self, work: Callable[[], T]) -> T:
        """The first rank does the work, and the others wait for its result."""
        results: list[Any] = self.together(work if self.first else lambda: None)
        return results[0]

    def share(
        self, items: Sequence[T], key: Callable[[T], Hashable], cost: Callable[[T], int] | None = None
    ) -> list[T]:
        """This rank's items. Those with one key stay together, and the dearest keys are dealt out first."""
        costs: dict[Hashable, int] = {}
        for item in items:
            costs[key(item)] = costs.get(key(item), 0) + (cost(item) if cost else 1)
        loads, owners = [0] * self.size, {}
        for each in sorted(costs, key=lambda each: -costs[each]):
            owners[each] = loads.index(min(loads))
            loads[owners[each]] += costs[each]
        return [item for item in items if owners[key(item)] == self.rank]

    def titled(self, title: str) -> str:
        """For the progress bar of shared work, which counts only the first rank's."""
        return title if self.size == 1 else f"{title} (1 of {self.size} shares)"

    @contextmanager
    def locked(self, folder: Path | None, file: str = "") -> Iterator[None]:
        """The first rank holds the lock for all."""
        with ExitStack() as stack:
            self.on_first(lambda: stack.enter_context(files.locked(folder, file)))
            yield


ALONE = Ranks()


def launched_size() -> int:
    """How many ranks `torchrun` or `--nproc` has started."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def launched_rank() -> int:
    return int(os.environ["RANK"]) if launched_size() > 1 else 0


@contextmanager
def giving_way() -> Iterator[None]:
    """Have one error shown, and not one for each rank: the first rank's end takes the others with it as they wait.

    A rank that has failed alone is still there afterwards, and shows its own.
    """
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if launched_rank():
            time.sleep(_SECONDS_TO_GIVE_WAY)
        elif launched_size() > 1 and isinstance(error, RuntimeError):
            time.sleep(1)  # It may only be a broken connection, which the watch says more plainly.
        raise


@contextmanager
def joined(device_name: str, *, even_alone: bool = False) -> Iterator[tuple[Ranks, torch.device]]:
    """Meet the other ranks, and take this one's device. Within the block, the death of any rank ends them all."""
    device = choose_device(device_name)
    if launched_size() == 1 and not even_alone:
        yield ALONE, device
        return
    device = _own(device)
    ranks, watch = _meet(device.type)
    watch.start()
    yield ranks, device
    ranks.gather(None)
    watch.finish()


def _own(device: torch.device) -> torch.device:
    if device.type == "cpu":
        return device
    if device.type not in distributed.Backend.default_device_backend_map or device.type == "mps":
        raise AnabranchError(f"PyTorch cannot shard a model on {device.type}. Use one process, without offload.")
    if launched_size() > 1 and device.index is not None:
        raise AnabranchError(f"Each rank takes a device of its own, so model.device cannot be '{device}'.")
    index = device.index or int(os.environ.get("LOCAL_RANK", 0))
    if index >= (count := torch.accelerator.device_count()):
        raise AnabranchError(f"More ranks were started on this machine than its {count} devices.")
    torch.accelerator.set_device_index(index)
    return torch.device(device.type, index)


@cache
def _meet(device_type: str) -> tuple[Ranks, "_Watch"]:
    """Once in a process, since a launcher's rendezvous cannot be used twice."""
    ours = not distributed.is_initialized()
    if ours:
        native = distributed.Backend.default_device_backend_map[device_type]
        backend = "gloo" if device_type == "cpu" else f"cpu:gloo,{device_type}:{native}"
        alone: dict[str, Any] = {"store": distributed.HashStore(), "rank": 0, "world_size": 1}
        distributed.init_process_group(backend, **alone if launched_size() == 1 else {})
    size = distributed.get_world_size()
    talk, ring = (distributed.new_group(backend="gloo", timeout=_PATIENCE) for _ in range(2))
    ranks = Ranks(distributed.get_rank(), size, int(os.environ.get("LOCAL_WORLD_SIZE", size)), talk)
    watch = _Watch(ranks, ring)
    if ours:
        atexit.register(lambda: None if watch.listening else distributed.destroy_process_group())
    return ranks, watch


class _Watch:
    """Each rank waits in a thread for the next one's goodbye, and a broken connection ends that wait at once.

    The main thread could not tell: it may be sampling, or inside a collective call of the accelerator's.
    """

    def __init__(self, ranks: Ranks, group: Any) -> None:
        self._ranks = ranks
        self._group = group
        self._thread: threading.Thread | None = None

    @property
    def listening(self) -> bool:
        return self._thread is not None

    def start(self) -> None:
        if self._ranks.size > 1 and not self.listening:
            self._thread = threading.Thread(target=self._listen, daemon=True)
            self._thread.start()
            threading.Thread(target=self._follow_launcher, args=(os.getppid(), self._thread), daemon=True).start()

    def finish(self) -> None:
        if self._thread:
            distributed.send(torch.zeros(1), (self._ranks.rank - 1) % self._ranks.size, self._group)
            self._thread.join()
            self._thread = None

    def _listen(self) -> None:
        try:
            distributed.recv(torch.zeros(1), (self._ranks.rank + 1) % self._ranks.size, self._group)
        except RuntimeError:
            self._leave("Another rank")

    def _follow_launcher(self, launcher: int, listener: threading.Thread) -> None:
        """Orphans would train on unseen, and hold the run's folder."""
        while listener.is_alive():
            if os.getppid() != launcher:
                self._leave("The launcher")
            time.sleep(1)

    def _leave(self, who: str) -> None:
        try:
            if self._ranks.first:
                print(
                    f"Error: {who} has ended, so the run stops. Running it again resumes.", file=sys.stderr, flush=True
                )
        finally:
            os._exit(1)
