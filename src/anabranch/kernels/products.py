"""The matrix products of training, on any device, by whichever routine is fastest there."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from anabranch.kernels.cpu import native, ops

_MIN_MULTIPLICATIONS = 2**24
_ACCUMULATING = ContextVar("accumulating", default=False)


def is_mixed(device: torch.device, precision: torch.dtype) -> bool:
    """Whether `product` takes any mix of fp32 and bf16 here, and returns fp32. Otherwise factors are in `precision`."""
    return device.type == "cpu" and precision in native.PRECISIONS and ops.available()


def product(
    left: Tensor, right: Tensor, precision: torch.dtype, out: Tensor | None = None, add: bool = False
) -> Tensor:
    """`left @ right` in `precision`, written or added to `out`. It has no gradient."""
    if not is_mixed(left.device, precision):
        return _torch_product(left, right, out, add)
    is_large = left.numel() * right.shape[1] >= _MIN_MULTIPLICATIONS
    if left.dtype == right.dtype == precision == torch.float32 and not (is_large and _outruns_blas()):
        return _torch_product(left, right, out, add)
    if precision == torch.bfloat16 and is_large and has_matrix_units():
        result = left.to(precision) @ right.to(precision)
        return result.float() if out is None else out.add_(result) if add else out.copy_(result)
    return ops.product(left, right, precision, out, add)


@contextmanager
def accumulating() -> Iterator[None]:
    """Let backward passes add straight to the gradients that weights already have, which autograd then never sees."""
    token = _ACCUMULATING.set(True)
    try:
        yield
    finally:
        _ACCUMULATING.reset(token)


def accumulator(weight: Tensor) -> Tensor | None:
    """The gradient that a backward pass may add to in place of returning its own."""
    return weight.grad if _ACCUMULATING.get() and weight.is_leaf else None


def _torch_product(left: Tensor, right: Tensor, out: Tensor | None, add: bool) -> Tensor:
    if add and out is not None and out.dtype != left.dtype:
        if left.is_cuda:  # It sums in fp32 anyway, and need not round the result and then read it again.
            return torch.addmm(out, left, right, out.dtype, out=out)
        return out.add_(left @ right)
    return out.addmm_(left, right) if add and out is not None else torch.mm(left, right, out=out)


# These two are rules and not timings, so that a resumed run rounds the same way.


def _outruns_blas() -> bool:
    """MKL is slow on AMD's processors."""
    return "AuthenticAMD" in _processor() and torch.backends.mkl.is_available()


def has_matrix_units() -> bool:
    """oneDNN can use Intel's AMX and Arm's bf16 instructions, and `products.c` cannot."""
    return not _processor().isdisjoint({"amx_bf16", "bf16"}) and torch.backends.mkldnn.is_available()


@cache
def _processor() -> set[str]:
    """The words that describe the first core."""
    try:
        return set(Path("/proc/cpuinfo").read_text().partition("\n\n")[0].split())
    except OSError:
        return set()
