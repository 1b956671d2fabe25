"""Spreads a network's weights over the mesh with FSDP2, and gathers them again for sampling and saving."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import fsdp

from anabranch.distributed.mesh import DATA_DIMENSIONS, Mesh
from anabranch.model import splitting
from anabranch.model.network import Network


class Shards:
    """Shards a network in place, a layer at a time, so that weights which are mapped from disk never load at once."""

    def __init__(self, network: Network, mesh: Mesh) -> None:
        assert mesh.device_mesh is not None
        self.mesh = mesh
        self._network: Any = network
        # FSDP2 changes the modules, so plain copies start from this.
        self._skeleton = network.with_weights({name: each.to("meta") for name, each in network.named_parameters()})
        has_replicas = mesh.device_mesh["replicate"].size() > 1
        # Given a dimension with a single replica, FSDP2 would still reduce the gradients along it.
        options: dict[str, Any] = {"mesh": mesh.device_mesh[DATA_DIMENSIONS if has_replicas else "shard"]}
        if mesh.sharding.offload:
            options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=mesh.device.type != "cpu")
        # Layers are gathered in the compute precision. The embeddings are not, which keeps the residual stream in fp32.
        mixed_precision = fsdp.MixedPrecisionPolicy(network.precision, torch.float32, cast_forward_inputs=False)
        parallel = splitting.tensor_parallel(network, mesh.device_mesh["tensor"]) if mesh.tensor.size > 1 else None
        layers = network.layers
        for layer in layers:
            self._place(layer)
            if parallel:
                parallel.split_layer(layer)
            fsdp.fully_shard(layer, mp_policy=mixed_precision, **options)
        self._place(network)
        if parallel:
            parallel.split_rest(network, layers, network.transformer.get_input_embeddings(), network.output)
        network.tensor_parallel = parallel
        fsdp.fully_shard(network, **options)
        self._in_layers = {parameter for layer in layers for parameter in layer.parameters()}
        self._parameters = dict(network.named_parameters())

    def as_forward(self, work: Callable[[], None]) -> None:
        """Run code that calls inner modules, which FSDP2 allows only within a forward pass of the root."""
        vars(self._network)["work"] = lambda _: work()  # On a GPU, FSDP2 fails on a call that has no arguments.
        fsdp.register_fsdp_forward_method(self._network, "work")
        with torch.no_grad():
            vars(self._network).pop("work")(None)
        self.reshard()

    def reshard(self) -> None:
        """After a forward pass with no backward, the root still holds gathered weights, which an update would miss."""
        self._network.reshard()
        if self.mesh.sharding.offload:  # The device may still be copying shards that the host is about to overwrite.
            torch.get_device_module(self.mesh.device).synchronize()

    def whole(self, parameter: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Gather one weight from its shards, on every rank's device."""
        shard: Any = parameter.detach().to(self.mesh.device, dtype)
        return shard.full_tensor()

    def gathered(self, *, for_sampling: bool) -> Iterator[tuple[str, Tensor]]:
        """Every weight in turn. For sampling, those of the layers come in the compute precision."""
        for name, parameter in self._parameters.items():
            is_rounded = for_sampling and parameter in self._in_layers
            yield name, self.whole(parameter, self._network.precision if is_rounded else None)

    def for_saving(self, *, only_trained: bool, dtype: torch.dtype | None) -> Network:
        """A plain network with its weights in the host's memory. Only the rank that writes files gets them."""
        weights = {}
        for name, parameter in self._parameters.items():
            if parameter.requires_grad or not only_trained:
                weight = self.whole(parameter, dtype)
                if self.mesh.world.first:
                    weights[name] = weight.cpu()
        return self.unsharded(weights)

    def unsharded(self, weights: Mapping[str, Tensor]) -> Network:
        network = self._skeleton.with_weights(weights)
        network.shapes = self._network.shapes
        return network

    def _place(self, module: nn.Module) -> None:
        """Move the weights that are not yet sharded to the device. Those that train become fp32."""
        for parameter in module.parameters():
            if type(parameter) is nn.Parameter:
                dtype = torch.float32 if parameter.requires_grad else self._network.precision
                parameter.data = parameter.data.to(self.mesh.device).to(dtype)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor. For a tensor that is not sharded, that is all of it."""
    detached: Any = tensor.detach()
    return detached.to_local() if hasattr(detached, "to_local") else detached


def copies(tensor: Any) -> int:
    """How many ranks hold the same part of a tensor as this one."""
    placements = enumerate(getattr(tensor, "placements", ()))
    return math.prod(tensor.device_mesh.size(dimension) for dimension, each in placements if each.is_replicate())
