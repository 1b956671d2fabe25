"""Graph attention: the tiled kernel, its plain twin, and the hook through which transformers calls either.

Shapes: T query rows, L keys, H query heads, G key-value heads, D head width; N, R and K as in `tiles`.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from anabranch.core.graph import SegmentSlice
from anabranch.kernels import tiles
from anabranch.kernels.tiles import Keys, Stack

IMPLEMENTATION = "anabranch"
_SMALL_PLAN_PAIRS = 2**23
_ATEN = torch.ops.aten


class Heads(NamedTuple):
    """All that an attention kernel is specialised for."""

    queries: int
    groups: int
    width: int
    dtype: torch.dtype
    device: torch.device


class Attend(Protocol):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """[T, H, D], [L, G, D], [L, G, D] -> [T, H, D]."""


class TiledAttention:
    """Attention for one batch, in all layers. A small batch keeps its masks; a long one rebuilds them as needed."""

    def __init__(self, slices: Sequence[SegmentSlice], keys: Keys, device: torch.device) -> None:
        self.slices, self.keys, self._device = slices, keys, device
        self._biases: dict[tuple[int, int], Tensor] = {}

    @cached_property
    def plan(self) -> tiles.Plan:
        return tiles.plan(self.slices, self.keys, self._device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        return _Regathered.apply(query, key, value, scale, self)

    def inputs(self, stack: Stack, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The stack's queries [N, G, R·H/G, D], keys and values [N, G, K, D], and mask as a bias."""
        groups = key.shape[1]
        share = query.shape[1] // groups
        bias = self._biases.get((id(stack), share))
        if bias is None:
            bias = torch.where(stack.mask(), 0.0, -torch.inf).to(query.dtype).repeat_interleave(share, dim=1)[:, None]
            if self.plan.pairs <= _SMALL_PLAN_PAIRS:
                self._biases[id(stack), share] = bias
        key, value = (_fold(states.index_select(0, stack.keys.flatten()), stack, groups) for states in (key, value))
        return _fold(query.index_select(0, stack.rows.flatten()), stack, groups), key, value, bias


def _fold(states: Tensor, stack: Stack, groups: int) -> Tensor:
    """[N·R, H, D] -> [N, G, R·H/G, D]. Heads that share keys become extra rows, so that each key is read once."""
    _, heads, width = states.shape
    return states.view(len(stack.rows), -1, groups, heads // groups, width).transpose(1, 2).flatten(2, 3)


def _unfold(states: Tensor, heads: int) -> Tensor:
    _, groups, _, width = states.shape
    return states.unflatten(2, (-1, heads // groups)).transpose(1, 2).reshape(-1, heads, width)


class _Regathered(torch.autograd.Function):
    """Keeps no masks and no gathered keys, which would grow with the square of the length.

    The CPU's kernel gives the log-sum-exp that its backward pass needs. Elsewhere each stack is computed again.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None, attention: TiledAttention
    ) -> Tensor:
        outputs, sums = [], []
        for stack in attention.plan.stacks:
            *states, bias = attention.inputs(stack, query, key, value)
            if _has_sums(query):
                output, own = _ATEN._scaled_dot_product_flash_attention_for_cpu(*states, attn_mask=bias, scale=scale)
                sums.append(own)
            else:
                output = _attend(states, bias, scale)
            outputs.append(_unfold(output, query.shape[1]))
        output = (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, attention.plan.order)
        ctx.save_for_backward(query, key, value, output, *sums)
        ctx.scale, ctx.attention = scale, attention
        return output

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, output, *sums), plan = ctx.saved_tensors, ctx.attention.plan
        sizes, groups = [stack.rows.numel() for stack in plan.stacks], key.shape[1]
        padded = upstream[0].new_zeros(sum(sizes), *upstream[0].shape[1:]).index_copy_(0, plan.order, upstream[0])
        totals = [torch.zeros(each.shape, dtype=torch.float32, device=each.device) for each in (query, key, value)]
        for number, (stack, rows) in enumerate(zip(plan.stacks, padded.split(sizes), strict=True)):
            *states, bias = ctx.attention.inputs(stack, query, key, value)
            slope = _fold(rows, stack, groups)
            if sums:
                own = _fold(output.index_select(0, stack.rows.flatten()), stack, groups)
                parts = _ATEN._scaled_dot_product_flash_attention_for_cpu_backward(
                    slope, *states, own, sums[number], 0.0, False, attn_mask=bias, scale=ctx.scale
                )
            else:
                with torch.enable_grad():
                    leaves = [each.detach().requires_grad_() for each in states]
                    again = _attend(leaves, bias, ctx.scale)
                    parts = torch.autograd.grad(again, leaves, slope)
            for total, index, part in zip(totals, (stack.rows, stack.keys, stack.keys), parts, strict=True):
                total.index_add_(0, index.flatten(), _unfold(part, total.shape[1]).float())
        return (*(total.to(query.dtype) for total in totals), None, None)


def _attend(states: Sequence[Tensor], bias: Tensor, scale: float | None) -> Tensor:
    """Not by cuDNN, which plans anew for every shape, and tiles seldom repeat one."""
    query, key, value = states
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]) if query.is_cuda else nullcontext():
        return F.scaled_dot_product_attention(query, key, value, bias, scale=scale)


def _has_sums(query: Tensor) -> bool:
    return query.is_cpu and hasattr(_ATEN, "_scaled_dot_product_flash_attention_for_cpu_backward")


class PlainAttention:
    """The graph's rule written out as one dense mask. Tests hold the tiled kernel to it."""

    def __init__(self, slices: Sequence[SegmentSlice], keys: Keys, device: torch.device) -> None:
        self._visible = [
            [key for ancestor in segment.ancestors for key in keys[ancestor]] + list(keys[segment][: offset + 1])
            for segment, start, stop in slices
            for offset in range(start, stop)
        ]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        mask = torch.zeros(len(query), len(key), dtype=torch.bool, device=query.device)
        for row, visible in enumerate(self._visible):
            mask[row, visible] = True
        query, key, value = (states.transpose(0, 1) for states in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True).transpose(0, 1)


def _hook(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    # Under autocast the rotary embedding leaves queries and keys in fp32.
    if query.dtype != value.dtype or key.dtype != value.dtype:
        query, key = query.to(value.dtype), key.to(value.dtype)
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    return attend(module.layer_idx, query, key, value, scaling).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _hook)
