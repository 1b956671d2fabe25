"""A network for sampling: the same weights, with the layers laid out for small batches."""

import copy
import time
from collections.abc import Callable, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anabranch.core.progress import log
from anabranch.distributed.devices import describe_device, free_bytes, precision_name
from anabranch.kernels.cpu import decoder, native, ops, paged_attention, training_layers
from anabranch.model.network import Network

Kernel = Literal["plain", "packed", "compiled"]

_SMALLEST_PACKED = 2**16  # With fewer weights, the call costs more than packing saves.
_TYPICAL_ROWS = 32
_TRIAL_ROWS = 16
_TRIAL_WEIGHTS = 2**24  # This is more than a processor's cache holds.
_MEMORY_MARGIN = 1.25  # Packing copies the weights, and the KV pool must fit beside the copy.
_FUSION_GAIN = 1.25  # Timing single layers shows none of what the compiled kernels save by fusing them.


class _InferenceLinear(nn.Module):
    """A copy of a linear layer in the compute precision, or in oneDNN's packed layout."""

    def __init__(self, source: nn.Linear, precision: torch.dtype, packed: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(source.weight.detach().to(precision), requires_grad=False)
        self.bias = None if source.bias is None else nn.Parameter(source.bias.detach().to(precision), False)
        self._packed = None
        if packed and self.weight.numel() >= _SMALLEST_PACKED:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(self.weight, _TYPICAL_ROWS)

    def forward(self, states: Tensor) -> Tensor:
        states = states.to(self.weight.dtype)
        if self._packed is None:
            return F.linear(states, self.weight, self.bias)
        return torch.ops.mkldnn._linear_pointwise(states, self._packed, self.bias, "none", [], "")


def prepare_for_inference(network: Network, kernel: Kernel) -> Network:
    """A copy of the network for sampling, which shares the tensors that it can. It is stale once they are updated."""
    shared: dict[int, object] = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
    unvisited: list[nn.Module] = [network]
    while unvisited:
        module = unvisited.pop()
        replacement = _inference_module(module, network, kernel)
        if replacement is None:
            unvisited += module.children()
        else:
            shared[id(module)] = replacement
    return copy.deepcopy(network, shared).eval()


def _inference_module(module: nn.Module, network: Network, kernel: Kernel) -> nn.Module | None:
    """What takes the module's place in the copy, or None if the module stays."""
    compiled = kernel == "compiled" and network.device.type == "cpu"
    if compiled and module is network.transformer.base_model:
        return decoder.fused(module, network.heads)
    if type(module) is not nn.Linear:
        return None
    if compiled:
        return ops.PanelLinear([module], network.precision)
    if kernel == "plain" and module.weight.itemsize < network.precision.itemsize:
        return None  # The plain kernel is the way to sample with no second copy of the weights.
    return _InferenceLinear(module, network.precision, kernel == "packed")


def can_pack(network: Network) -> bool:
    return network.device.type == "cpu" and network.precision in native.PRECISIONS


def announce(network: Network, device: torch.device, *, chosen_for_user: bool, always: bool = True) -> None:
    """Say where and how the model computes, and tell a user who left the precision to us if bf16 would be faster.

    Without `always`, it is silent where the CPU computes in fp32 and there is nothing to add.
    """
    is_usual = device.type == "cpu" and network.precision == torch.float32
    message = f"Computing on {describe_device(device)} in {precision_name(network.precision)}."
    if is_usual and chosen_for_user and training_layers.suits(network.transformer) and ops.multiplies_bf16():
        log.info(f"{message} This processor is faster with the precision bf16, which changes results a little.")
    elif always or not is_usual:
        log.info(message)


def copied_bytes(network: Network) -> int:
    """How much more memory the weights take once they are prepared for sampling."""
    packs = has_room_to_pack(network)
    weights = [module.weight for module in network.modules() if type(module) is nn.Linear]
    return network.precision.itemsize * sum(
        each.numel() for each in weights if packs or each.dtype != network.precision
    )


def has_room_to_pack(network: Network) -> bool:
    weight_bytes = sum(parameter.nbytes for parameter in network.parameters())
    return can_pack(network) and free_bytes(network.device) > _MEMORY_MARGIN * weight_bytes


def compiles(network: Network) -> bool:
    """Whether the compiled CPU kernels can run this network."""
    return all(map(paged_attention.available, network.heads.values()))


def usable(network: Network, kernel: Kernel) -> Kernel:
    """The kernel itself, or the plain one where it cannot run, as when a run resumes on another machine."""
    if kernel == "compiled" and (network.device.type == "cuda" or compiles(network)):
        return kernel
    if kernel == "packed" and can_pack(network) and torch.backends.mkldnn.is_available():
        return kernel if network.precision == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported() else "plain"
    return "plain"


@torch.no_grad()
def choose_kernel(network: Network) -> Kernel:
    """The fastest kernel. On a CPU that differs between processors, so they are timed on the network's layers."""
    if can_pack(network) and not has_room_to_pack(network):
        return "plain"
    best = usable(network, "compiled")
    trial = _trial_layers(network)
    if not trial or usable(network, "packed") == "plain":
        return best
    inputs = [torch.ones(_TRIAL_ROWS, layer.in_features) for layer in trial]
    plain = [_InferenceLinear(layer, network.precision, packed=False) for layer in trial]
    try:
        packed = [_InferenceLinear(layer, network.precision, packed=True) for layer in trial]
        agrees = torch.allclose(packed[0](inputs[0]), plain[0](inputs[0]), rtol=1e-2, atol=1e-2)
    except (AttributeError, RuntimeError):  # These operators are private, and not in every build.
        return best
    if best == "compiled":
        to_beat = _seconds([ops.PanelLinear([layer], network.precision) for layer in trial], inputs) / _FUSION_GAIN
    else:
        to_beat = _seconds(plain, inputs)
    return "packed" if agrees and _seconds(packed, inputs) < to_beat else best


def _trial_layers(network: Network) -> list[nn.Linear]:
    """Enough large linear layers to overflow the processor's cache, or none if the network is too small for that."""
    layers = []
    weights = 0
    for module in network.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _SMALLEST_PACKED:
            layers.append(module)
            weights += module.weight.numel()
            if weights >= _TRIAL_WEIGHTS:
                return layers
    return []


def _seconds(trial: Sequence[Callable[[Tensor], Tensor]], inputs: Sequence[Tensor]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for layer, states in zip(trial, inputs, strict=True):
            layer(states)
        times.append(time.perf_counter() - start)
    return min(times)
