"""The matrix products and the attention that the C kernels compute. They take fp32 on a CPU, and have no gradient."""

import ctypes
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
from anabranch.kernels.attention import Heads
from anabranch.kernels.cpu import build
from anabranch.kernels.kv_pool import AttentionMetadata, KVPool
from anabranch.kernels.tiles import Keys

LANES = 8
"""Widths of heads and layers must be multiples of this."""
_PANEL = 2 * LANES
_SCRATCH = 288 * 96 * _PANEL  # `DEPTH * BREADTH`


@cache
def library() -> ctypes.CDLL:
    return build.load()


@cache
def available() -> bool:
    """Only on Linux, where PyTorch and the compiler share one OpenMP runtime, and so one set of threads."""
    return sys.platform == "linux" and check.passes("the compiled CPU kernels", _trial, torch.float32)


@torch.no_grad()
def _trial() -> check.Pairs:
    with torch.random.fork_rng(devices=[]):
        gate, up, states = nn.Linear(40, 27), nn.Linear(40, 27), torch.randn(101, 40)
    return [
        (Linear(up)(states), up(states)),
        (Linear(up, gate=gate)(states[:3]), F.silu(gate(states[:3])) * up(states[:3])),
        (product(states.T, states), states.T @ states),
        (product(states, states.T), states @ states.T),
        *check.pool_trial(CpuPagedAttention, Heads(6, 2, 64, torch.float32, torch.device("cpu"))),
    ]


def empty(*shape: int) -> Tensor:
    """From plain `malloc`. PyTorch asks for aligned memory, for which glibc cannot reuse a freed block of the same
    size, so a forward pass leaves the heap full of holes. These tensors fill them."""
    return torch.from_numpy(np.empty(shape, dtype=np.float32))


def product(left: Tensor, right: Tensor, out: Tensor | None = None, *, add: bool = False) -> Tensor:
    """`left @ right`, written or added to `out`."""
    (rows, inner), columns = left.shape, right.shape[1]
    out = empty(rows, columns) if out is None else out
    assert inner == len(right) > 0 and out.shape == (rows, columns) and out.is_contiguous()
    assert left.dtype == right.dtype == out.dtype == torch.float32
    given = [each if 1 in each.stride() else each.contiguous() for each in (left, right)]
    scratch = _scratch(threading.get_ident())
    library().product(
        *[part for each in given for part in (each.data_ptr(), *each.stride())],
        *(out.data_ptr(), scratch.data_ptr(), rows, inner, columns, add, torch.get_num_threads()),
    )
    return out


@lru_cache(maxsize=8)
def _scratch(thread: int) -> Tensor:
    return torch.empty(_SCRATCH)


class Linear(nn.Module):
    """A copy in panels of linear layers, whose outputs it joins; with `gate`, of `silu(gate(x)) * source(x)`."""

    def __init__(self, *sources: nn.Linear, gate: nn.Linear | None = None) -> None:
        super().__init__()
        self.weight = sources[0].weight.detach()
        sides = [sources] if gate is None else [[gate], sources]
        self.panels = _in_panels([[each.weight.detach() for each in side] for side in sides])
        self.biases = _in_panels([[_bias(each)[:, None] for each in side] for side in sides])
        self._shape = (self.weight.shape[1], sum(len(each.weight) for each in sources), gate is not None)

    def forward(self, states: Tensor) -> Tensor:
        (*rows, inputs), states = states.shape, states.contiguous()
        assert inputs == self._shape[0] and states.dtype == torch.float32
        output = states.new_empty((*rows, self._shape[1]))
        pointers = states.data_ptr(), self.panels.data_ptr(), self.biases.data_ptr(), output.data_ptr()
        library().linear(*pointers, states.numel() // inputs, *self._shape, torch.get_num_threads())
        return output


def _bias(layer: nn.Linear) -> Tensor:
    return torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias.detach()


def _in_panels(sides: Sequence[Sequence[Tensor]]) -> Tensor:
    """[panels, K, 16]. Each side is the parts of one matrix, [N, K], and takes an equal share of every panel."""
    matrices = [side[0] if len(side) == 1 else torch.cat(list(side)) for side in sides]
    (outputs, inputs), width = matrices[0].shape, _PANEL // len(sides)
    panels = torch.empty(-(-outputs // width), inputs, len(sides), width)
    for side, matrix in enumerate(matrices):
        padded = F.pad(matrix, (0, 0, 0, -outputs % width)) if outputs % width else matrix
        panels[:, :, side] = padded.unflatten(0, (-1, width)).transpose(1, 2)
    return panels


class CpuPagedAttention:
    """An `PoolAttention` that reads keys where they lie."""

    def __init__(self, slices: Sequence[SegmentSlice], keys: Keys, pool: KVPool) -> None:
        self._reach, self._pool = AttentionMetadata.of(slices, keys), pool
        self.rows = len(self._reach.written)

    def pointers(self, layer: int) -> list[int]:
        """The layer's keys and values, and the reach, as the kernels take them."""
        return [
            *(states.data_ptr() for states in self._pool[layer]),
            *(values.buffer_info()[0] for values in self._reach),
        ]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        heads, groups, width, *_ = self._pool.heads
        assert query.shape == (self.rows, heads, width) and key.shape == value.shape == (self.rows, groups, width)
        given = [states if states.stride(2) == 1 else states.contiguous() for states in (query, key, value)]
        output = query.new_empty(query.shape)
        library().attend(
            *[part for states in given for part in (states.data_ptr(), *states.stride()[:2])],
            *self.pointers(layer),
            output.data_ptr(),
            *(self.rows, groups, heads // groups, width, scale or width**-0.5, torch.get_num_threads()),
        )
        return output
