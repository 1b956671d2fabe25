"""The tiled attention kernel, which runs on any device. It calls PyTorch's attention once for each stack of tiles.

Shapes: N, R and K are as in `tiles`.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from anabranch.core.graph import SegmentSlice
from anabranch.kernels.interface import Keys, Variant
from anabranch.kernels.plain import attend_densely
from anabranch.kernels.tiles import TileStack, Tiling, make_tiling

_SMALL_PLAN_PAIRS = 2**23
_CPU_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_CPU_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class TiledAttention:
    """A small batch keeps its masks for all layers, and a large one builds them again to save memory."""

    def __init__(self, slices: Sequence[SegmentSlice], keys: Keys, device: torch.device) -> None:
        self.slices = slices
        self.keys = keys
        self._device = device
        self._biases: dict[tuple[int, int, int | None], Tensor] = {}

    @cached_property
    def plan(self) -> Tiling:
        return make_tiling(self.slices, self.keys, self._device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        return _TiledFunction.apply(query, key, value, variant.sinks, variant, self)

    def gather(
        self, stack: TileStack, query: Tensor, key: Tensor, value: Tensor, window: int | None
    ) -> tuple[Tensor, ...]:
        """The stack's queries [N, G, R·H/G, D], its keys and values [N, G, K, D], and its mask as a bias."""
        groups = key.shape[1]
        group_size = query.shape[1] // groups
        bias = self._biases.get((id(stack), group_size, window))
        if bias is None:
            bias = torch.where(stack.mask(window), 0.0, -torch.inf).to(query.dtype)
            bias = bias.repeat_interleave(group_size, dim=1)[:, None]
            if self.plan.pairs <= _SMALL_PLAN_PAIRS:
                self._biases[id(stack), group_size, window] = bias
        key, value = (_fold(states.index_select(0, stack.keys.flatten()), stack, groups) for states in (key, value))
        return _fold(query.index_select(0, stack.rows.flatten()), stack, groups), key, value, bias


def _fold(states: Tensor, stack: TileStack, groups: int) -> Tensor:
    """[N·R, H, D] -> [N, G, R·H/G, D]. Heads that share keys become extra rows, so that each key is read once."""
    _, heads, width = states.shape
    return states.view(len(stack.rows), -1, groups, heads // groups, width).transpose(1, 2).flatten(2, 3)


def _unfold(states: Tensor, heads: int) -> Tensor:
    _, groups, _, width = states.shape
    return states.unflatten(2, (-1, heads // groups)).transpose(1, 2).reshape(-1, heads, width)


class _TiledFunction(torch.autograd.Function):
    """Saves no masks and no gathered keys for the backward pass, since they grow with the square of the length.

    The CPU's kernel returns the log-sum-exp that its backward pass needs. Otherwise each stack is computed again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        variant: Variant,
        attention: TiledAttention,
    ) -> Tensor:
        outputs, logsumexps = [], []
        for stack in attention.plan.stacks:
            *states, bias = attention.gather(stack, query, key, value, variant.window)
            if _returns_logsumexp(query) and _suits_sdpa(variant):
                output, logsumexp = _CPU_FORWARD(*states, attn_mask=bias, scale=variant.scale)
                logsumexps.append(logsumexp)
            else:
                output = _attend(states, bias, variant)
            outputs.append(_unfold(output, query.shape[1]))
        padded = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        output = padded.index_select(0, attention.plan.order)
        ctx.save_for_backward(query, key, value, sinks, output, *logsumexps)
        ctx.variant = variant._replace(sinks=None)
        ctx.attention = attention
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, *logsumexps = ctx.saved_tensors
        variant = ctx.variant if sinks is None else ctx.variant._replace(sinks=sinks.detach().float().requires_grad_())
        tiling = ctx.attention.plan
        groups = key.shape[1]
        sizes = [stack.rows.numel() for stack in tiling.stacks]
        padded = grad_output.new_zeros(sum(sizes), *grad_output.shape[1:]).index_copy_(0, tiling.order, grad_output)
        totals = [torch.zeros(each.shape, dtype=torch.float32, device=each.device) for each in (query, key, value)]
        for number, (stack, rows) in enumerate(zip(tiling.stacks, padded.split(sizes), strict=True)):
            *states, bias = ctx.attention.gather(stack, query, key, value, variant.window)
            grad_stack = _fold(rows, stack, groups)
            if logsumexps:
                stack_output = _fold(output.index_select(0, stack.rows.flatten()), stack, groups)
                options = {"dropout_p": 0.0, "is_causal": False, "attn_mask": bias, "scale": variant.scale}
                grads = _CPU_BACKWARD(grad_stack, *states, stack_output, logsumexps[number], **options)
            else:
                with torch.enable_grad():
                    leaves = [each.detach().requires_grad_() for each in states]
                    _attend(leaves, bias, variant).backward(grad_stack)
                grads = [leaf.grad for leaf in leaves]
            for total, index, grad in zip(totals, (stack.rows, stack.keys, stack.keys), grads, strict=True):
                total.index_add_(0, index.flatten(), _unfold(grad, total.shape[1]).float())
        grad_sinks = None if sinks is None else variant.sinks.grad
        return (*(total.to(query.dtype) for total in totals), grad_sinks, None, None)


def _attend(states: Sequence[Tensor], bias: Tensor, variant: Variant) -> Tensor:
    query, key, value = states
    if variant.sinks is not None:
        by_group = variant.sinks.view(query.shape[1], -1)
        variant = variant._replace(sinks=by_group.repeat(1, query.shape[2] // by_group.shape[1]))
    if not _suits_sdpa(variant):
        return attend_densely(query, key, value, bias, variant)
    # cuDNN is left out, because it prepares anew for every shape, and tiles seldom repeat one.
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]) if query.is_cuda else nullcontext():
        return F.scaled_dot_product_attention(query, key, value, bias, scale=variant.scale)


def _suits_sdpa(variant: Variant) -> bool:
    return variant.softcap is None and variant.sinks is None


def _returns_logsumexp(query: Tensor) -> bool:
    return query.is_cpu
