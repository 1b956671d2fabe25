"""What an attention kernel is, and the hook through which transformers calls one.

A kernel is made for one forward pass, from the slices that the pass computes and the places of all segments' keys.
It is then called once for each layer.

Shapes, here and in the kernels: T rows in the pass, L keys, H query heads, G key-value heads, D head width.
"""

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from anabranch.core.graph import Segment, SegmentSlice

IMPLEMENTATION = "anabranch"
"""A model that is loaded with this `attn_implementation` takes its kernel as the argument `attend`."""

Keys = Mapping[Segment, "array[int]"]
"""Where each segment's keys are: rows of the batch in training, and slots of the KV pool in decoding."""


class Heads(NamedTuple):
    """Everything that an attention kernel is specialised for. The first three fields are H, G and D."""

    queries: int
    groups: int
    width: int
    dtype: torch.dtype
    device: torch.device


class Attend(Protocol):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """[T, H, D], [L, G, D], [L, G, D] -> [T, H, D]."""


MakeAttention = Callable[[Sequence[SegmentSlice], Keys, torch.device], Attend]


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
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return attend(module.layer_idx, query, key, value, scaling).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _hook)
