"""Graph attention: the tiled kernel, its plain twin, and the hook through which transformers calls either.

Shapes: T query rows, L keys, H query heads, G key-value heads, D head width; N, R and K as in `tiles`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from anabranch.graph import Stretch
from anabranch.model import tiles
from anabranch.model.tiles import Keys, Stack

IMPLEMENTATION = "anabranch"
_SMALL_PLAN_PAIRS = 2**23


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

    def __init__(self, stretches: Sequence[Stretch], keys: Keys, device: torch.device) -> None:
        self.plan = tiles.plan(stretches, keys, device)
        self._small = self.plan.pairs <= _SMALL_PLAN_PAIRS
        self._biases: dict[tuple[int, int], Tensor] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if self._small:
            return self.forward(query, key, value, scale)
        return _Recomputed.apply(query, key, value, scale, self)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        outputs = [self.attend(stack, *_fetch(stack, query, key, value), scale) for stack in self.plan.stacks]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, self.plan.order)

    def attend(self, stack: Stack, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """[N·R, H, D], [N·K, G, D], [N·K, G, D] -> [N·R, H, D]."""
        (count, rows), heads, groups = stack.rows.shape, query.shape[1], key.shape[1]
        share = heads // groups
        bias = self._biases.get((id(stack), share))
        if bias is None:
            bias = torch.where(stack.mask(), 0.0, -torch.inf).to(query.dtype).repeat_interleave(share, dim=1)[:, None]
            if self._small:
                self._biases[id(stack), share] = bias
        # Heads that share keys become extra rows, so that each key is read once.
        query = query.view(count, rows, groups, share, -1).transpose(1, 2).flatten(2, 3)
        key, value = (states.unflatten(0, (count, -1)).transpose(1, 2) for states in (key, value))
        output = F.scaled_dot_product_attention(query, key, value, attn_mask=bias, scale=scale)
        return output.unflatten(2, (rows, share)).transpose(1, 2).reshape(count * rows, heads, -1)


def _fetch(stack: Stack, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    keys = stack.keys.flatten()
    return query.index_select(0, stack.rows.flatten()), key.index_select(0, keys), value.index_select(0, keys)


class _Recomputed(torch.autograd.Function):
    """Keeps only its inputs. Masks and gathered keys would grow with the square of the length."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None, attention: TiledAttention
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.scale, ctx.attention = scale, attention
        return attention.forward(query, key, value, scale)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, plan = ctx.saved_tensors, ctx.attention.plan
        sizes = [stack.rows.numel() for stack in plan.stacks]
        padded = upstream[0].new_zeros(sum(sizes), *upstream[0].shape[1:]).index_copy_(0, plan.order, upstream[0])
        totals = [torch.zeros(states.shape, dtype=torch.float32, device=states.device) for states in inputs]
        for stack, gradient in zip(plan.stacks, padded.split(sizes), strict=True):
            fetched = [states.requires_grad_() for states in _fetch(stack, *inputs)]
            with torch.enable_grad():
                parts = torch.autograd.grad(ctx.attention.attend(stack, *fetched, ctx.scale), fetched, gradient)
            for total, index, part in zip(totals, (stack.rows, stack.keys, stack.keys), parts, strict=True):
                total.index_add_(0, index.flatten(), part.float())
        return (*(total.to(states.dtype) for total, states in zip(totals, inputs, strict=True)), None, None)


class PlainAttention:
    """The graph's rule written out as one dense mask. Tests hold the tiled kernel to it."""

    def __init__(self, stretches: Sequence[Stretch], keys: Keys, device: torch.device) -> None:
        self._visible = [
            [key for ancestor in segment.ancestors for key in keys[ancestor]] + list(keys[segment][: offset + 1])
            for segment, start, stop in stretches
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
