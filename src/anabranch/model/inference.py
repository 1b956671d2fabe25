"""A network for sampling: the same weights, with the layers laid out for small batches."""

from functools import cache, partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anabranch.core.progress import log
from anabranch.distributed.devices import describe_device, free_bytes, precision_name
from anabranch.kernels import check, products
from anabranch.kernels.cpu import decoder, native, ops, paged_attention, training_layers
from anabranch.kernels.frozen import FrozenWeight
from anabranch.model import freezing
from anabranch.model.network import Network

Kernel = Literal["plain", "packed", "compiled"]

_SMALLEST_PACKED = 2**16  # With fewer weights, the call costs more than packing saves.
_TYPICAL_ROWS = 32
_MEMORY_MARGIN = 1.25  # Packing copies the weights, and the KV pool must fit beside the copy.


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


class _PanelLinear(nn.Module):
    """A copy of a linear layer in the layout of our CPU kernels."""

    def __init__(self, source: nn.Linear, precision: torch.dtype) -> None:
        super().__init__()
        self.weight = source.weight.detach()
        self.bias = None if source.bias is None else source.bias.detach()
        self._multiply = partial(ops.Panels(self.weight, precision).multiply, precision=precision)

    def forward(self, states: Tensor) -> Tensor:
        output = self._multiply(states.reshape(-1, states.shape[-1])).view(*states.shape[:-1], len(self.weight))
        return output if self.bias is None else output.add_(self.bias)


def prepare_for_inference(network: Network, kernel: Kernel) -> Network:
    """A copy of the network for sampling, which shares the tensors that it can. It is stale once they are updated."""
    compiled = kernel == "compiled" and network.device.type == "cpu"
    backbone = network.transformer.base_model
    fused = decoder.fused(backbone, network.heads) if compiled else None
    replacements = {backbone: fused} if fused else {}
    replaced = set(backbone.modules() if fused else ())
    for layer in _copied_layers(network):
        if layer in replaced:
            continue
        if compiled:
            replacements[layer] = _PanelLinear(layer, network.precision)
        elif kernel != "plain" or layer.weight.itemsize >= network.precision.itemsize:  # Plain widens no weights.
            replacements[layer] = _InferenceLinear(layer, network.precision, packed=kernel == "packed")
    return network.replacing(replacements).eval()


def _copied_layers(network: Network) -> list[nn.Linear]:
    """Frozen weights are ready for sampling as they are."""
    linears = (each for each in network.modules() if type(each) is nn.Linear)
    return [each for each in linears if not isinstance(each.weight, FrozenWeight)]


def can_pack(network: Network) -> bool:
    return network.device.type == "cpu" and network.precision in native.PRECISIONS


def announce(network: Network, device: torch.device, *, chosen_for_user: bool, always: bool = True) -> None:
    """Say where and how the model computes, and tell a user who left the precision to us if bf16 would be faster.

    Without `always`, it is silent where the CPU computes in fp32 and there is nothing to add.
    """
    is_usual = device.type == "cpu" and network.precision == torch.float32
    message = f"Computing on {describe_device(device)} in {precision_name(network.precision)}."
    if is_usual and chosen_for_user and training_layers.suits(network.transformer.config) and ops.multiplies_bf16():
        log.info(f"{message} This processor is faster with the precision bf16, which changes results a little.")
    elif always or not is_usual:
        log.info(message)


def copied_bytes(network: Network) -> int:
    """How much more memory the weights take once they are prepared for sampling."""
    packs = has_room_to_pack(network)
    weights = [layer.weight for layer in _copied_layers(network)]
    return network.precision.itemsize * sum(
        each.numel() for each in weights if packs or each.dtype != network.precision
    )


def has_room_to_pack(network: Network) -> bool:
    weight_bytes = sum(layer.weight.nbytes for layer in _copied_layers(network))
    return can_pack(network) and free_bytes(network.device) > _MEMORY_MARGIN * weight_bytes


def compiles(network: Network) -> bool:
    """Whether the compiled CPU kernels can run this network."""
    return all(map(paged_attention.available, network.heads.values()))


def usable(network: Network, kernel: Kernel) -> Kernel:
    """The kernel itself, or the plain one where it cannot run, as when a run resumes on another machine."""
    if kernel == "compiled" and (network.device.type == "cuda" or compiles(network)):
        return kernel
    return kernel if kernel == "packed" and can_pack(network) and _has_onednn(network.precision) else "plain"


def choose_kernel(network: Network) -> Kernel:
    """The fastest kernel that has room. oneDNN beats PyTorch, and loses to our C unless it can use matrix units."""
    if can_pack(network) and not has_room_to_pack(network):
        return "plain"
    ours = usable(network, "compiled")
    has_units = network.precision == torch.bfloat16 and products.has_matrix_units()
    onednn_wins = ours == "plain" or (has_units and not freezing.is_quantized(network))
    if onednn_wins and training_layers.suits(network.transformer.config) and usable(network, "packed") == "packed":
        return "packed"
    return ours


@cache
def _has_onednn(precision: torch.dtype) -> bool:
    @torch.no_grad()
    def trial() -> check.Pairs:  # The operators are private, and not in every build.
        with torch.random.fork_rng(devices=[]):
            layer, states = nn.Linear(256, 256, device="cpu"), torch.randn(5, 256, device="cpu")
        return [(_InferenceLinear(layer, precision, packed=True)(states), layer(states))]

    is_built = torch.backends.mkldnn.is_available()
    multiplies = is_built and (precision == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return multiplies and check.passes("oneDNN's packed weights", trial, precision)
