"""Spreads a module's weights over the data ranks with FSDP2, and gathers them again for sampling and saving."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anabranch.distributed.mesh import DATA_DIMENSIONS, Mesh


class Shards:
    """Shards `root` in place, a layer at a time, so that weights which are mapped from disk never load all at once.

    `split` is first given each layer, and then the root, to spread along the mesh's `tensor` dimension.
    """

    def __init__(
        self,
        root: nn.Module,
        layers: Sequence[nn.Module],
        precision: torch.dtype,
        mesh: Mesh,
        split: Callable[[nn.Module], None],
    ) -> None:
        from torch.distributed import fsdp  # It is slow to import, and one device never needs it.

        assert mesh.device_mesh is not None
        self.mesh = mesh
        has_replicas = mesh.device_mesh["replicate"].size() > 1
        self._root: Any = root
        self._precision = precision
        # Given a dimension with a single replica, FSDP2 would still reduce the gradients along it.
        options: dict[str, Any] = {"mesh": mesh.device_mesh[DATA_DIMENSIONS if has_replicas else "shard"]}
        if mesh.sharding.offload:
            options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=mesh.device.type != "cpu")
        # Layers are gathered in the compute precision. The embeddings are not, which keeps the residual stream in fp32.
        mixed_precision = fsdp.MixedPrecisionPolicy(precision, torch.float32, cast_forward_inputs=False)
        self._in_layers: set[nn.Parameter] = set()
        for layer in layers:
            self._place(layer)
            split(layer)
            fsdp.fully_shard(layer, mp_policy=mixed_precision, **options)
            self._in_layers.update(layer.parameters())
        self._place(root)
        split(root)
        fsdp.fully_shard(root, **options)
        self._parameters = dict(root.named_parameters())

    def as_forward(self, work: Callable[[], None]) -> None:
        """Run code that calls inner modules, which FSDP2 allows only within a forward pass of the root."""
        from torch.distributed import fsdp

        vars(self._root)["work"] = lambda _: work()  # On a GPU, FSDP2 fails on a call that has no arguments.
        fsdp.register_fsdp_forward_method(self._root, "work")
        with torch.no_grad():
            vars(self._root).pop("work")(None)
        self.reshard()

    def reshard(self) -> None:
        """After a forward pass with no backward, the root still holds gathered weights, which an update would miss."""
        self._root.reshard()

    def whole(self, parameter: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Gather one weight from its shards, on every rank's device."""
        shard: Any = parameter.detach().to(self.mesh.device, dtype)
        return shard.full_tensor()

    def for_sampling(self) -> Iterator[tuple[str, Tensor]]:
        """Gather the weights on every rank, one at a time."""
        for name, parameter in self._parameters.items():
            yield name, self.whole(parameter, self.computed_in(parameter))

    def computed_in(self, parameter: Tensor) -> torch.dtype:
        return self._precision if parameter in self._in_layers else parameter.dtype

    def for_saving(self, *, only_trained: bool, dtype: torch.dtype | None) -> dict[str, Tensor]:
        """Gather the weights in the host memory of the rank that writes files. The other ranks get none."""
        weights = {}
        for name, parameter in self._parameters.items():
            if parameter.requires_grad or not only_trained:
                weight = self.whole(parameter, dtype)
                if self.mesh.world.first:
                    weights[name] = weight.cpu()
        return weights

    def _place(self, module: nn.Module) -> None:
        """Move the weights that are not yet sharded to the device. Those that train become fp32."""
        for parameter in module.parameters():
            if type(parameter) is nn.Parameter:
                dtype = torch.float32 if parameter.requires_grad else self._precision
                parameter.data = parameter.data.to(self.mesh.device).to(dtype)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor. For a tensor that is not sharded, that is all of it."""
    detached: Any = tensor.detach()
    return detached.to_local() if hasattr(detached, "to_local") else detached


def copies(tensor: Any) -> int:
    """How many ranks hold the same part of a tensor as this one."""
    placements = enumerate(getattr(tensor, "placements", ()))
    return math.prod(tensor.device_mesh.size(dimension) for dimension, each in placements if each.is_replicate())
