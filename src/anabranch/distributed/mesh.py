"""The device mesh: the processes of a run, arranged along named dimensions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from anabranch.distributed import ranks
from anabranch.distributed.ranks import Ranks
from anabranch.distributed.settings import Sharding


@dataclass(frozen=True)
class Mesh:
    """One rank's view of the mesh. By default it is a process that works alone."""

    device: torch.device
    world: Ranks = field(default_factory=Ranks)
    """Every process. They agree on errors and interrupts, and the first of them writes files."""
    data: Ranks = field(default_factory=Ranks)
    """The ranks that work on different examples. Work is shared out, and sums are taken, along this dimension."""
    sharding: Sharding = field(default_factory=Sharding)

    @property
    def sharded(self) -> bool:
        return self.world.size > 1 or self.sharding.offload


@contextmanager
def joined(device: str, sharding: Sharding | None = None) -> Iterator[Mesh]:
    """Meet the other ranks, and take this one's device. Within the block, the death of any rank ends them all."""
    sharding = sharding or Sharding()
    with ranks.joined(device, even_alone=sharding.offload) as (world, own):
        yield Mesh(own, world, world, sharding)
