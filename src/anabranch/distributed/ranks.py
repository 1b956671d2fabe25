"""A group of ranks, and the collective calls by which they agree. Each call also works for one process alone."""

import socket
import time
import uuid
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from torch import distributed

from anabranch.errors import AnabranchError
from anabranch.storage import files

T = TypeVar("T")
Group = Callable[[], distributed.ProcessGroup | None]
"""A weak reference to a process group."""

_SECONDS_TO_SEE_A_FILE = 70  # NFS may remember for a minute that a folder did not exist.


@dataclass(frozen=True)
class Ranks:
    """Every rank of the group must make the same calls of the methods that communicate, in the same order."""

    rank: int = 0
    """This process's place within the group."""
    size: int = 1
    group: Group = lambda: None
    is_member: bool = True
    """A process that stands outside the group gets no share of its work."""

    @property
    def first(self) -> bool:
        return self.is_member and self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Return each rank's value, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self.group())
        return values

    def scatter(self, values: Sequence[T]) -> T:
        """Return this rank's one of the first rank's values, which are in the order of the ranks."""
        received: list[Any] = list(values[:1]) or [None]
        if self.size > 1:
            distributed.scatter_object_list(received, list(values), group=self.group(), group_src=0)
        return received[0]

    def together(self, work: Callable[[], T]) -> list[T]:
        """Return each rank's result. If the work fails or is interrupted on any rank, all raise that error."""
        with self.failing_together() as results:
            results.append(work())
        return results

    @contextmanager
    def failing_together(self) -> Iterator[list[Any]]:
        """If the block fails or is interrupted on any rank, all ranks raise that error at its end.

        Otherwise the list that it yields then holds what each rank has put into its own.
        """
        results: list[Any] = []
        own_error = None
        try:
            yield results
        except (AnabranchError, OSError, KeyboardInterrupt) as error:
            if self.all_raise(error):
                raise
            own_error = error
        outcomes = self.gather((results, own_error))
        for _, failure in outcomes:
            if failure is not None:
                vars(failure)["on_all_ranks"] = True
                raise failure from (own_error.__cause__ if own_error else None)  # Pickling has dropped the cause.
        results[:] = [result for of_rank, _ in outcomes for result in of_rank]

    def all_raise(self, error: BaseException) -> bool:
        """Whether the other ranks are known to be raising this error too, so that they can still act together."""
        return self.size == 1 or hasattr(error, "on_all_ranks")

    def on_first(self, work: Callable[[], T]) -> T:
        """The first rank does the work, and the others wait for its result."""
        results: list[Any] = self.together(work if self.first else lambda: None)
        return results[0]

    def share(
        self, items: Sequence[T], key: Callable[[T], Hashable], cost: Callable[[T], int] = lambda _: 1
    ) -> list[T]:
        """Return this rank's items. Those with one key stay together, and the costliest keys are assigned first."""
        costs: Counter[Hashable] = Counter()
        for item in items:
            costs[key(item)] += cost(item)
        loads = [0] * self.size
        owners = {}
        for each, total in costs.most_common():
            owners[each] = loads.index(min(loads))
            loads[owners[each]] += total
        return [item for item in items if self.is_member and owners[key(item)] == self.rank]

    def titled(self, title: str) -> str:
        """The title for a progress bar of shared work, which counts only the first rank's share."""
        return title if self.size == 1 else f"{title} (1 of {self.size} shares)"

    @contextmanager
    def locked(self, folder: Path | None, file: str = "") -> Iterator[None]:
        """The first rank holds the lock for all, who must see the same folder."""
        with ExitStack() as stack:
            self.on_first(lambda: stack.enter_context(files.locked(folder, file)))
            if folder and self.size > 1:
                self._check_shared(folder)
            yield

    def _check_shared(self, folder: Path) -> None:
        mark = folder / self.on_first(lambda: files.temporary_name(folder / uuid.uuid4().hex).name)

        def wait_for_mark() -> None:
            deadline = time.monotonic() + _SECONDS_TO_SEE_A_FILE
            while not mark.exists():
                if time.monotonic() > deadline:
                    raise AnabranchError(
                        f"Rank {self.rank}, on {socket.gethostname()}, does not see what the first rank writes in "
                        f"{folder.absolute()}. Choose an --out that all the machines share."
                    )
                time.sleep(0.1)

        self.on_first(mark.touch)
        try:
            self.together(wait_for_mark)
        finally:
            if self.first:
                mark.unlink()


ALONE = Ranks()
