"""The device mesh: the ranks of a run, arranged along named dimensions.

Weights are split along `shard` and copied along `replicate`. Together those two make the `data` dimension, whose ranks
work on different examples. Along `tensor`, ranks work on parts of the same ones. Ranks that only sample stand outside
the mesh. Only `_arrange` knows which rank goes where.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch.distributed.device_mesh import DeviceMesh

from anabranch.distributed import rendezvous
from anabranch.distributed.devices import choose_device
from anabranch.distributed.launch import cores_per_rank, launched_size, ranks_per_node
from anabranch.distributed.link import Link
from anabranch.distributed.ranks import ALONE, Ranks
from anabranch.distributed.settings import Layout, Sharding
from anabranch.errors import AnabranchError

DATA_DIMENSIONS = ("replicate", "shard")


@dataclass(frozen=True)
class Mesh:
    """One rank's view of the mesh. By default it is a process that works alone."""

    device: torch.device
    world: Ranks = ALONE
    """Every process that trains. They agree on errors and interrupts, and the first of them writes files."""
    data: Ranks = ALONE
    """The ranks that work on different examples. Work is shared out, and sums are taken, along this dimension."""
    sharding: Sharding = field(default_factory=Sharding)
    device_mesh: DeviceMesh | None = None
    """PyTorch's mesh, over which tensors are spread. One process needs it only to offload."""
    tensor: Ranks = ALONE
    """The ranks that work on the same examples as this one."""
    link: Link | None = None
    """The way to the ranks that only sample, where there are any."""

    @property
    def sharded(self) -> bool:
        return self.device_mesh is not None

    @property
    def requesting(self) -> Ranks:
        """The ranks that share out what is to be sampled. Only the first can ask the sampling ranks."""
        return Ranks(size=1, is_member=self.world.first) if self.link else self.world


@contextmanager
def joined(device: str, sharding: Sharding | None = None) -> Iterator[Mesh]:
    """Meet the other ranks, and take this one's device. Within the block, the death of any rank ends them all."""
    sharding = sharding or Sharding()
    chosen = choose_device(device)
    if launched_size() == 1 and not sharding.offload:
        sharding.layout(1, 1)
        yield Mesh(chosen, sharding=sharding)
        return
    if sharding.offload and torch.distributed.is_torchelastic_launched() and torch.get_num_threads() == 1:
        torch.set_num_threads(cores_per_rank(ranks_per_node()))  # AdamW runs on the host, and torchrun gives it one.
    own = rendezvous.take_device(chosen)
    with rendezvous.meeting(own.type) as everyone:
        sizes = everyone.gather(ranks_per_node())
        if sharding.across == "node" and len(set(sizes)) > 1:
            raise AnabranchError("sharding.across = 'node' needs the same number of ranks on every machine.")
        mesh = replace(_arrange(everyone, own, sharding.layout(everyone.size, sizes[0])), sharding=sharding)
        yield mesh if mesh.world.size > 1 or sharding.offload else replace(mesh, device_mesh=None)


@cache  # Process groups are never freed, and a study joins once for each of its runs.
def _arrange(everyone: Ranks, device: torch.device, layout: Layout) -> Mesh:
    places = torch.arange(layout.replicate * layout.shard * layout.tensor).view(layout)
    trainers = places.numel()
    world = _among([range(trainers)], everyone)

    def along(groups: torch.Tensor) -> Ranks:
        if groups.shape[1] == 1:
            return ALONE
        # In one process group, an error raised in `world.together` also reaches a nested call.
        return world if len(groups) == 1 else _among(groups.tolist(), everyone)

    data, tensor = along(places.flatten(0, 1).T), along(places.flatten(0, 1))
    device_mesh = DeviceMesh(device.type, places, mesh_dim_names=layout._fields)
    link = Link(range(trainers, everyone.size)) if trainers < everyone.size else None
    return Mesh(device, world, data, device_mesh=device_mesh, tensor=tensor, link=link)


def _among(groups: Sequence[Sequence[int]], everyone: Ranks) -> Ranks:
    """The group that this rank is in. Every rank must call it."""
    if len(groups[0]) == everyone.size:
        return everyone
    group = rendezvous.own_group(groups)
    members = next((each for each in groups if everyone.rank in each), [everyone.rank])
    return Ranks(members.index(everyone.rank), len(members), group)
