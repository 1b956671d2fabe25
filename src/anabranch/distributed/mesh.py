"""The device mesh: the ranks of a run, arranged along named dimensions.

Weights are split along `shard` and copied along `replicate`. Together those two make the `data` dimension, whose ranks
work on different examples. Only `_arrange` knows which rank goes where.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from anabranch.distributed import rendezvous
from anabranch.distributed.devices import choose_device
from anabranch.distributed.launch import launched_size
from anabranch.distributed.ranks import ALONE, Ranks
from anabranch.distributed.settings import Sharding
from anabranch.errors import AnabranchError

DATA_DIMENSIONS = ("replicate", "shard")


@dataclass(frozen=True)
class Mesh:
    """One rank's view of the mesh. By default it is a process that works alone."""

    device: torch.device
    world: Ranks = ALONE
    """Every process. They agree on errors and interrupts, and the first of them writes files."""
    data: Ranks = ALONE
    """The ranks that work on different examples. Work is shared out, and sums are taken, along this dimension."""
    sharding: Sharding = field(default_factory=Sharding)
    device_mesh: DeviceMesh | None = None
    """PyTorch's mesh, over which tensors are spread. One process needs it only to offload."""

    @property
    def sharded(self) -> bool:
        return self.device_mesh is not None


@contextmanager
def joined(device: str, sharding: Sharding | None = None) -> Iterator[Mesh]:
    """Meet the other ranks, and take this one's device. Within the block, the death of any rank ends them all."""
    sharding = sharding or Sharding()
    chosen = choose_device(device)
    if launched_size() == 1 and not sharding.offload:
        yield Mesh(chosen, sharding=sharding)
        return
    own = rendezvous.take_device(chosen)
    with rendezvous.meeting(own.type) as world:
        device_mesh, data = _arrange(world, own.type, sharding.across)
        yield Mesh(own, world, data, sharding, device_mesh)


@cache  # Process groups are never freed, and a study joins once for each of its runs.
def _arrange(world: Ranks, device_type: str, across: str) -> tuple[DeviceMesh, Ranks]:
    shards = world.size
    if across == "node":
        if len(set(world.gather(world.per_node))) > 1:
            raise AnabranchError("sharding.across = 'node' needs the same number of ranks on every machine.")
        shards = world.per_node
    sizes = {"replicate": world.size // shards, "shard": shards}
    device_mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return device_mesh, ranks_along(device_mesh, DATA_DIMENSIONS, world)


def ranks_along(device_mesh: DeviceMesh, dimensions: Sequence[str], world: Ranks) -> Ranks:
    """The ranks whose place in the mesh differs from this one's only in `dimensions`. Every rank must call it."""
    members = device_mesh[tuple(dimensions)].mesh.flatten().tolist()
    if len(members) == world.size:
        return world  # In one process group, an error raised in `world.together` also reaches a nested call.
    groups = sorted(set(world.gather(tuple(members))))
    node = world.rank // world.per_node
    on_this_node = [member for member in members if member // world.per_node == node]
    return Ranks(members.index(world.rank), len(members), len(on_this_node), rendezvous.own_group(groups))
