"""The connection between the first rank and the ranks that only sample. The first asks, and all the others answer."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, distributed

from anabranch.distributed import rendezvous

_FIRST = 0


class Link:
    """Every rank of the run must make it."""

    def __init__(self, samplers: Sequence[int]) -> None:
        self.samplers = len(samplers)
        self.is_sampler = distributed.get_rank() in samplers
        self._objects = rendezvous.own_group([[_FIRST, *samplers]])
        self._tensors = distributed.new_group([_FIRST, *samplers], rendezvous.TIMEOUT)  # It is on the ranks' devices.

    def ask(self, questions: Sequence[Any]) -> None:
        """Send each sampling rank its own question."""
        distributed.scatter_object_list([None], [None, *questions], _FIRST, self._objects())

    def question(self) -> Any:
        received = [None]
        distributed.scatter_object_list(received, None, _FIRST, self._objects())
        return received[0]

    def answer(self, value: Any) -> None:
        distributed.gather_object(value, None, _FIRST, self._objects())

    def answers(self) -> list[Any]:
        received = [None] * (1 + self.samplers)
        distributed.gather_object(None, received, _FIRST, self._objects())
        return received[1:]

    def broadcast(self, tensor: Tensor) -> None:
        """The first rank's tensor overwrites the others'."""
        distributed.broadcast(tensor, _FIRST, self._tensors)
