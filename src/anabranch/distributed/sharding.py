"""A network whose weights are spread over the ranks by FSDP2, and whole copies of it for sampling and saving."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from anabranch.distributed.mesh import Mesh
from anabranch.errors import AnabranchError
from anabranch.model.network import Network


class Shards:
    """Shards a network in place, a layer at a time, so that weights which are mapped from disk never load whole."""

    def __init__(self, network: Network, mesh: Mesh) -> None:
        from torch.distributed import fsdp  # Slow to import, and one device never needs it.

        self.mesh = mesh
        self._network = network
        self._skeleton = rebuilt(network, {name: each.to("meta") for name, each in network.named_parameters()})
        devices = _device_mesh(mesh)
        self.replicas: int = mesh.world.size // devices.shape[-1]
        """How many ranks hold each shard."""
        options: dict[str, Any] = {"mesh": devices}
        if mesh.sharding.offload:
            options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=mesh.device.type != "cpu")
        # Layers travel in the compute precision. The embeddings do not, which keeps the residual stream in fp32.
        in_layers = fsdp.MixedPrecisionPolicy(network.precision, torch.float32, cast_forward_inputs=False)
        self._travelling: set[nn.Parameter] = set()
        for layer in network.layers:
            fsdp.fully_shard(_placed(layer, mesh.device, network.precision), mp_policy=in_layers, **options)
            self._travelling.update(layer.parameters())
        fsdp.fully_shard(_placed(network, mesh.device, network.precision), **options)
        self._parameters = dict(network.named_parameters())

    def inside(self, work: Callable[[], None]) -> None:
        """Run code that calls inner modules, which FSDP2 allows only within a call of the root."""
        from torch.distributed import fsdp

        vars(self._network)["inside"] = work
        fsdp.register_fsdp_forward_method(self._network, "inside")
        with torch.no_grad():
            vars(self._network).pop("inside")()
        self.settle()

    def settle(self) -> None:
        """After a pass with no backward, the root's modules still hold whole weights, which an update would miss."""
        self._network.reshard()  # type: ignore[operator]

    def whole(self, parameter: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """One weight from its shards, on every rank's device."""
        shard: Any = parameter.detach().to(self.mesh.device, dtype)
        return shard.full_tensor()

    def for_sampling(self) -> Network:
        """A plain copy on every rank, with each weight in the precision in which the trainer computes with it."""
        weights = {
            name: self.whole(each, self._network.precision if each in self._travelling else None)
            for name, each in self._parameters.items()
        }
        return rebuilt(self._skeleton, weights)

    def for_saving(self, *, only_trained: bool = False, dtype: torch.dtype | None = None) -> Network:
        """A plain copy in the first rank's host memory. On the others, and where not asked for, weights are empty."""
        weights = {}
        for name, each in self._parameters.items():
            if each.requires_grad or not only_trained:
                whole = self.whole(each, dtype)
                if self.mesh.world.first:
                    weights[name] = whole.cpu()
        return rebuilt(self._skeleton, weights)


def rebuilt(network: Network, weights: Mapping[str, Tensor]) -> Network:
    """A copy of the modules that holds these weights, and shares all others."""
    shared: dict[int, Any] = {id(each): each for each in (*network.buffers(), network.transformer.config)}
    for name, each in network.named_parameters():
        shared[id(each)] = nn.Parameter(weights[name].detach(), each.requires_grad) if name in weights else each
    return copy.deepcopy(network, shared)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, which is all of one that is not sharded."""
    return getattr(tensor.detach(), "to_local", tensor.detach)()


def _placed(module: nn.Module, device: torch.device, frozen: torch.dtype) -> Any:
    """With the weights that are not yet shards on the device, and those that train in fp32."""
    for parameter in module.parameters():
        if type(parameter) is nn.Parameter:
            parameter.data = parameter.data.to(device).to(torch.float32 if parameter.requires_grad else frozen)
    return module


def _device_mesh(mesh: Mesh) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    ranks = mesh.world
    if mesh.sharding.across == "all" or ranks.per_node == ranks.size:
        return init_device_mesh(mesh.device.type, (ranks.size,))
    if len(set(ranks.gather(ranks.per_node))) > 1:
        raise AnabranchError("sharding.across = 'node' needs the same number of ranks on every machine.")
    shape = (ranks.size // ranks.per_node, ranks.per_node)
    return init_device_mesh(mesh.device.type, shape, mesh_dim_names=("replicate", "shard"))
