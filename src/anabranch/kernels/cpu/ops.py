"""The matrix products and the attention that the C kernels compute. They take fp32 on a CPU, and have no gradient."""

import ctypes
import math
import sys
import threading
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anabranch.core.graph import SegmentSlice
from anabranch.kernels import check
from anabranch.kernels.cpu import build
from anabranch.kernels.interface import Heads, Keys
from anabranch.kernels.kv_pool import AttentionMetadata, KVPool

LANES = 8
"""Widths of heads and layers must be multiples of this."""
_PANEL = 2 * LANES
_SCRATCH = 288 * 96 * _PANEL  # This is `DEPTH * BREADTH` in `products.c`.


@cache
def library() -> ctypes.CDLL:
    return build.load()


@cache
def available() -> bool:
    """The kernels run only on Linux, where they share PyTorch's OpenMP runtime, and so its threads."""
    return sys.platform == "linux" and check.passes("the compiled CPU kernels", _trial, torch.float32)


@torch.no_grad()
def _trial() -> check.Pairs:
    with torch.random.fork_rng(devices=[]):
        gate, up = nn.Linear(40, 27), nn.Linear(40, 27)
        states = torch.randn(101, 40)
    return [
        (PanelLinear(up)(states), up(states)),
        (PanelLinear(up, gate=gate)(states[:3]), F.silu(gate(states[:3])) * up(states[:3])),
        (product(states.T, states), states.T @ states),
        (product(states, states.T), states @ states.T),
        *check.pool_trial(CpuPagedAttention, Heads(6, 2, 64, torch.float32, torch.device("cpu"))),
    ]


def empty(*shape: int) -> Tensor:
    """An fp32 tensor from plain `malloc`, which fills the holes that PyTorch's tensors leave in the heap.

    PyTorch asks for aligned memory, for which glibc cannot reuse a freed block of the same size.
    """
    return torch.from_numpy(np.empty(shape, dtype=np.float32))


def product(left: Tensor, right: Tensor, out: Tensor | None = None, *, add: bool = False) -> Tensor:
    """`left @ right`, written or added to `out`."""
    rows, inner = left.shape
    columns = right.shape[1]
    out = empty(rows, columns) if out is None else out
    assert inner == len(right) > 0 and out.shape == (rows, columns) and out.is_contiguous()
    assert left.dtype == right.dtype == out.dtype == torch.float32
    left, right = (matrix if 1 in matrix.stride() else matrix.contiguous() for matrix in (left, right))
    inputs = left.data_ptr(), *left.stride(), right.data_ptr(), *right.stride()
    scratch = _scratch(threading.get_ident())
    library().product(*inputs, out.data_ptr(), scratch.data_ptr(), rows, inner, columns, add, torch.get_num_threads())
    return out


@lru_cache(maxsize=8)
def _scratch(thread: int) -> Tensor:
    return torch.empty(_SCRATCH)


class PanelLinear(nn.Module):
    """A copy of linear layers in the layout of `products.c`, which returns their outputs side by side.

    With `gate`, it computes `silu(gate(x)) * source(x)`.
    """

    def __init__(self, *sources: nn.Linear, gate: nn.Linear | None = None) -> None:
        super().__init__()
        self.weight = sources[0].weight.detach()
        sides = [sources] if gate is None else [[gate], sources]
        self.panels = _in_panels([[layer.weight.detach() for layer in side] for side in sides])
        self.biases = _in_panels([[_bias(layer)[:, None] for layer in side] for side in sides])
        self._inputs = self.weight.shape[1]
        self._outputs = sum(len(layer.weight) for layer in sources)
        self._gated = gate is not None

    def forward(self, states: Tensor) -> Tensor:
        *leading, inputs = states.shape
        assert inputs == self._inputs and states.dtype == torch.float32
        states = states.contiguous()
        output = states.new_empty((*leading, self._outputs))
        pointers = states.data_ptr(), self.panels.data_ptr(), self.biases.data_ptr(), output.data_ptr()
        rows = states.numel() // inputs
        library().linear(*pointers, rows, inputs, self._outputs, self._gated, torch.get_num_threads())
        return output


def _bias(layer: nn.Linear) -> Tensor:
    return torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias.detach()


def _in_panels(sides: Sequence[Sequence[Tensor]]) -> Tensor:
    """Weights as [panels, K, 16]. Each side lists the parts of one [N, K] matrix, and the sides split every panel."""
    matrices = [side[0] if len(side) == 1 else torch.cat(list(side)) for side in sides]
    outputs, inputs = matrices[0].shape
    width = _PANEL // len(sides)
    panels = torch.empty(math.ceil(outputs / width), inputs, len(sides), width)
    for side, matrix in enumerate(matrices):
        padded = F.pad(matrix, (0, 0, 0, -outputs % width)) if outputs % width else matrix
        panels[:, :, side] = padded.unflatten(0, (-1, width)).transpose(1, 2)
    return panels


class CpuPagedAttention:
    """A `PoolAttention` that reads the keys in place."""

    def __init__(self, slices: Sequence[SegmentSlice], keys: Keys, pool: KVPool) -> None:
        self._metadata = AttentionMetadata.of(slices, keys)
        self._pool = pool
        self.rows = len(self._metadata.written)

    def pointers(self, layer: int) -> list[int]:
        """The layer's keys and values, and the metadata, as the kernels take them."""
        return [
            *(states.data_ptr() for states in self._pool[layer]),
            *(values.buffer_info()[0] for values in self._metadata),
        ]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        heads, groups, width, *_ = self._pool.heads
        assert query.shape == (self.rows, heads, width) and key.shape == value.shape == (self.rows, groups, width)
        query, key, value = (states if states.stride(2) == 1 else states.contiguous() for states in (query, key, value))
        inputs: list[int] = []
        for states in (query, key, value):
            inputs += states.data_ptr(), *states.stride()[:2]
        output = query.new_empty(query.shape)
        shape = self.rows, groups, heads // groups, width
        scale = scale or width**-0.5
        library().attend(*inputs, *self.pointers(layer), output.data_ptr(), *shape, scale, torch.get_num_threads())
        return output
