"""A network for sampling: the same weights, with the linear layers laid out for small batches."""

import copy
import time
from collections.abc import Callable, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anabranch.model.network import Network

Kernel = Literal["plain", "packed"]

_SMALLEST_PACKED = 2**16  # Below this many weights the call costs more than packing saves.
_TYPICAL_ROWS = 32
_TRIAL_WEIGHTS = 2**24  # More than a processor's cache holds.


class _Linear(nn.Module):
    """A copy of a linear layer in the compute precision, or in oneDNN's packed layout."""

    def __init__(self, source: nn.Linear, precision: torch.dtype, kernel: Kernel) -> None:
        super().__init__()
        self.weight = source.weight.detach().to(precision)
        self.bias = None if source.bias is None else source.bias.detach().to(precision)
        self._packed = None
        if kernel == "packed" and self.weight.numel() >= _SMALLEST_PACKED:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(self.weight, _TYPICAL_ROWS)

    def forward(self, states: Tensor) -> Tensor:
        if self._packed is None:
            return F.linear(states, self.weight, self.bias)
        return torch.ops.mkldnn._linear_pointwise(states, self._packed, self.bias, "none", [], "")


def freeze(network: Network, kernel: Kernel) -> Network:
    """A view of the network as it is now. An update of the weights makes it stale."""
    shared: dict[int, object] = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
    shared |= {id(layer): _Linear(layer, network.precision, kernel) for layer in _linears(network)}
    return copy.deepcopy(network, shared).eval()


def can_pack(network: Network) -> bool:
    return network.device.type == "cpu" and network.precision == torch.float32 and torch.backends.mkldnn.is_available()


@torch.no_grad()
def choose_kernel(network: Network) -> Kernel:
    """Time both on some of the network's own layers, since the winner differs between processors."""
    layers: list[nn.Linear] = []
    for layer in _linears(network):
        if layer.weight.numel() >= _SMALLEST_PACKED and sum(one.weight.numel() for one in layers) < _TRIAL_WEIGHTS:
            layers.append(layer)
    if not can_pack(network) or sum(layer.weight.numel() for layer in layers) < _TRIAL_WEIGHTS:
        return "plain"
    inputs = [torch.ones(8, layer.in_features) for layer in layers]
    try:
        packed = [_Linear(layer, network.precision, "packed") for layer in layers]
        agrees = torch.allclose(packed[0](inputs[0]), layers[0](inputs[0]), rtol=1e-3, atol=1e-3)
    except (AttributeError, RuntimeError):  # These operators are private, and not in every build.
        return "plain"
    return "packed" if agrees and _seconds(packed, inputs) < _seconds(layers, inputs) else "plain"


def _linears(network: Network) -> list[nn.Linear]:
    return [module for module in network.modules() if type(module) is nn.Linear]


def _seconds(layers: Sequence[Callable[[Tensor], Tensor]], inputs: Sequence[Tensor]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for layer, states in zip(layers, inputs, strict=True):
            layer(states)
        times.append(time.perf_counter() - start)
    return min(times)
