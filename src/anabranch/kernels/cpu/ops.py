"""The matrix products that `products.c` computes. They take fp32 or bf16, return fp32, and have no gradient."""

import sys
import threading
from array import array
from functools import cache, lru_cache

import torch
from torch import Tensor, nn

from anabranch.kernels import check
from anabranch.kernels.cpu import native

_SCRATCH = 2**21  # Floats, for the weights that `product` packs at a time.


@cache
def available() -> bool:
    """The kernels run only on Linux, where they share PyTorch's OpenMP runtime, and so its threads."""
    return sys.platform == "linux" and check.passes("the compiled CPU kernels", _trial, torch.float32)


def multiplies_bf16() -> bool:
    """Whether the processor has instructions that make a product faster in bf16."""
    return available() and bool(native.call("multiplies_bf16"))


@torch.no_grad()
def _trial() -> check.Pairs:
    with torch.random.fork_rng(devices=[]):
        layer = nn.Linear(40, 27, device="cpu")
        states = torch.randn(101, 40, device="cpu")
    rounded = states.bfloat16().float()
    with torch.autocast("cpu", enabled=False):
        return [
            (PanelLinear([layer], torch.float32)(states), layer(states)),
            (product(states.T, states, torch.float32), states.T @ states),
            (product(states, states.T, torch.bfloat16), rounded @ rounded.T),
        ]


def product(
    left: Tensor, right: Tensor, precision: torch.dtype, out: Tensor | None = None, add: bool = False
) -> Tensor:
    """`left @ right`, written or added to `out`. In bf16, both factors are rounded first."""
    rows, inner = left.shape
    columns = right.shape[1]
    out = native.empty(rows, columns) if out is None else out
    assert inner == len(right) > 0 and out.shape == (rows, columns)
    assert out.is_contiguous() and out.dtype == torch.float32
    left, right = _with_a_unit_stride(left), _with_a_unit_stride(right.T)
    scratch = _scratch(threading.get_ident())
    in_bf16 = precision == torch.bfloat16
    native.call("product", _lines(left), _lines(right), out, scratch, _SCRATCH, rows, inner, columns, add, in_bf16)
    return out


def fits_bf16(weight: Tensor) -> bool:
    """Whether bf16 holds every value exactly, as it does for most published checkpoints."""
    if weight.dtype == torch.bfloat16:
        return True
    return not any((part.view(torch.int32) << 16).any() for part in weight.detach().flatten().split(2**16))


class PanelLinear(nn.Module):
    """A copy of linear layers in the layout of `products.c`, which returns their outputs side by side.

    The copy is in bf16 whenever that changes no result, since each token must read all of it.
    """

    def __init__(self, sources: list[nn.Linear], precision: torch.dtype) -> None:
        super().__init__()
        self.weight = sources[0].weight.detach()
        weight = self.weight if len(sources) == 1 else torch.cat([layer.weight.detach() for layer in sources])
        self.out_features, self.in_features = weight.shape
        self._in_bf16 = precision == torch.bfloat16
        self._bias = None
        if any(layer.bias is not None for layer in sources):
            self._bias = torch.cat([_bias(layer) for layer in sources])
        layout = self.in_features, self.out_features, self._in_bf16 or fits_bf16(weight)
        self.panels = native.empty(native.call("packed_bytes", *layout) // 4)
        self.struct = native.struct(self.panels, self._bias, *layout)
        weight = _with_a_unit_stride(weight)
        native.call("pack_weights", _lines(weight), self.struct)

    def forward(self, states: Tensor) -> Tensor:
        rows = _with_a_unit_stride(states.reshape(-1, self.in_features))
        output = native.empty(*states.shape[:-1], self.out_features)
        native.call("linear", _lines(rows), self.struct, output, self.out_features, len(rows), False, self._in_bf16)
        return output


def _bias(layer: nn.Linear) -> Tensor:
    return torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias.detach().float()


def _with_a_unit_stride(matrix: Tensor) -> Tensor:
    return matrix if 1 in matrix.stride() else matrix.clone(memory_format=torch.contiguous_format)


def _lines(matrix: Tensor) -> "array[int]":
    return native.struct(*native.numbers(matrix), *matrix.stride())


@lru_cache(maxsize=8)
def _scratch(thread: int) -> Tensor:
    return native.empty(_SCRATCH)
