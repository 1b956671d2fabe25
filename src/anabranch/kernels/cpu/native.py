"""Calls the C kernels. Every integer that they take or return has 64 bits, and every real number is a double."""

import ctypes
from array import array
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import Tensor

from anabranch.kernels.cpu import build
from anabranch.kernels.interface import Variant

PRECISIONS = (torch.float32, torch.bfloat16)
KINDS = (*PRECISIONS, torch.int8)
HEAD_WIDTH_STEP = 8
"""The width of an attention head must be a multiple of this."""

Field: TypeAlias = "Tensor | array[int] | float | None"


@cache
def library() -> ctypes.CDLL:
    return build.kernels().load()


def call(name: str, *arguments: Field) -> int:
    """A tensor or an array is passed as its address, and the number of threads is added as the last argument."""
    function = getattr(library(), name)
    function.restype = ctypes.c_int64
    passed = [ctypes.c_double(each) if isinstance(each, float) else ctypes.c_int64(_word(each)) for each in arguments]
    return function(*passed, ctypes.c_int64(torch.get_num_threads()))


def struct(*fields: Field) -> "array[int]":
    """One of the structs in `kernels.h`, or several in a row. It does not keep alive what it points to."""
    return array("q", map(_word, fields))


def numbers(tensor: Tensor) -> tuple[Tensor, int]:
    """The fields of a `Numbers`."""
    return tensor, KINDS.index(tensor.dtype)


def variant_fields(variant: Variant) -> tuple[Field, ...]:
    """The fields of a `Variant`. Its sinks must be in fp32."""
    return float(variant.scale), float(variant.softcap or 0), variant.window, variant.sinks


def empty(*shape: int) -> Tensor:
    """Room for a kernel's results, whatever PyTorch's default dtype and device are."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def _word(field: Any) -> int:
    if isinstance(field, int):
        return field
    if isinstance(field, float):
        return ctypes.c_int64.from_buffer(ctypes.c_double(field)).value
    if isinstance(field, array):
        return field.buffer_info()[0]
    return 0 if field is None else field.data_ptr()
