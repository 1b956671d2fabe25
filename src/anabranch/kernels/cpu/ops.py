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
            (Panels(layer.weight, torch.float32).multiply(states, torch.float32), states @ layer.weight.T),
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


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[N, K] -> the values in int8 and their scales, [N]."""
    weight = weight.contiguous()
    values, scales = torch.empty_like(weight, dtype=torch.int8), native.empty(len(weight))
    native.call("quantize", native.struct(*native.numbers(weight)), *weight.shape, values, scales)
    return values, scales


class Panels:
    """A copy of a matrix [N, K] in the layout of `products.c`. Each row may have a scale, as one in int8 does.

    Other values are kept in bf16 whenever that changes no result in `precision`, since each token must read them all.
    """

    def __init__(self, matrix: Tensor, precision: torch.dtype, scales: Tensor | None = None) -> None:
        self.shape = matrix.shape
        self.dtype = matrix.dtype
        if self.dtype != torch.int8 and (precision == torch.bfloat16 or fits_bf16(matrix)):
            self.dtype = torch.bfloat16
        self._scales = scales
        self.words = native.empty(0)
        self.words = native.empty(native.call("packed_bytes", self.struct()) // 4)
        matrix = _with_a_unit_stride(matrix)
        native.call("pack_weights", _lines(matrix), self.struct())

    def struct(self, bias: Tensor | None = None, down: native.Field = None, up: native.Field = None) -> "array[int]":
        """A `Weights`."""
        return native.struct(self.words, *self.shape, native.KINDS.index(self.dtype), self._scales, bias, down, up)

    def multiply(self, states: Tensor, precision: torch.dtype, out: Tensor | None = None) -> Tensor:
        """[M, K] -> [M, N]."""
        rows, columns = len(states), self.shape[0]
        out = native.empty(rows, columns) if out is None else out
        assert states.shape[1] == self.shape[1] and out.shape == (rows, columns) and out.is_contiguous()
        states, in_bf16 = _with_a_unit_stride(states), precision == torch.bfloat16
        assert out.dtype == torch.float32 and not (in_bf16 and self.dtype == torch.float32)
        native.call("linear", _lines(states), self.struct(), out, columns, rows, False, in_bf16)
        return out

    def unpack(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """[R] -> those rows of the matrix, [R, K]."""
        rows = torch.arange(self.shape[0], device="cpu").index_select(0, rows)  # This checks that they exist.
        out = torch.empty(len(rows), self.shape[1], dtype=dtype, device="cpu")
        native.call("unpack_weights", self.struct(), rows, len(rows), native.struct(*native.numbers(out)))
        return out


def _with_a_unit_stride(matrix: Tensor) -> Tensor:
    return matrix if 1 in matrix.stride() else matrix.clone(memory_format=torch.contiguous_format)


def _lines(matrix: Tensor) -> "array[int]":
    return native.struct(*native.numbers(matrix), *matrix.stride())


@lru_cache(maxsize=8)
def _scratch(thread: int) -> Tensor:
    return native.empty(_SCRATCH)
