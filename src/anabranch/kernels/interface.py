"""What an attention kernel is, and the hook through which transformers calls one.

A kernel is made for one forward pass, from the slices that the pass computes and the places of all segments' keys.
It is then called once for each layer.

Shapes, here and in the kernels: T rows in the pass, L keys, H query heads, G key-value heads, D head width.
"""

from array import array
from collections.abc import Callable, Mapping, Sequence
from itertools import count, islice
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from anabranch.core.graph import Segment, SegmentSlice

IMPLEMENTATION = "anabranch"
"""A model that is loaded with this `attn_implementation` takes its kernel as the argument `attend`."""

Keys = Mapping[Segment, "array[int]"]
"""Where each segment's keys are: rows of the batch in training, and slots of the KV pool in decoding."""

FEATURES = ("window", "softcap", "sinks")
"""The fields of a `Variant` that a layer may lack."""

_POSITIONS = ("position_ids", "cache_position")  # Layers pass these on, having used them already.


class Variant(NamedTuple):
    """How one layer turns the products of its queries and keys into weights."""

    scale: float
    window: int | None = None
    """A row sees only the keys that are less than this many positions behind it."""
    softcap: float | None = None
    """A score s becomes softcap · tanh(s / softcap)."""
    sinks: Tensor | None = None
    """[H], one more score in each head's softmax, whose value is zero."""

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(name for name in FEATURES if getattr(self, name) is not None)


class Heads(NamedTuple):
    """Everything that a layer's attention kernel is specialised for. The first three fields are H, G and D."""

    queries: int
    groups: int
    width: int
    dtype: torch.dtype
    device: torch.device
    features: tuple[str, ...] = ()
    """Those of the layer's `Variant`."""


class Attend(Protocol):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        """[T, H, D], [L, G, D], [L, G, D] -> [T, H, D]."""


MakeAttention = Callable[[Sequence[SegmentSlice], Keys, torch.device], Attend]


def end_to_end(segments: Sequence[Segment]) -> tuple[list[SegmentSlice], Keys]:
    """The slices and the keys of a pass that holds these whole segments, in this order."""
    rows = count()
    keys = {segment: array("q", islice(rows, len(segment.ids))) for segment in segments}
    return [SegmentSlice(segment, 0, len(segment.ids)) for segment in segments], keys


class Unsupported(Exception):
    """A model asks for something that no kernel computes. The message can follow "cannot run this model:"."""


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _hook(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if attend is None:
        raise Unsupported("its layers do not pass arguments on to their attention")
    for name, argument in (("a mask of its own", attention_mask), *others.items()):
        if isinstance(argument, Tensor) and name not in _POSITIONS:
            raise Unsupported(f"its attention takes {name}")
    # Under autocast the rotary embedding leaves queries and keys in fp32.
    if query.dtype != value.dtype or key.dtype != value.dtype:
        query, key = query.to(value.dtype), key.to(value.dtype)
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    width, value_width = key.shape[2], value.shape[2]
    variant = Variant(scaling or width**-0.5, sliding_window or None, softcap or None, s_aux)
    if value_width >= width:
        return attend(module.layer_idx, query, key, value, variant)[None], None
    value = F.pad(value, (0, width - value_width))  # Latent attention has values that are narrower than its keys.
    return attend(module.layer_idx, query, key, value, variant)[None, ..., :value_width], None


AttentionInterface.register(IMPLEMENTATION, _hook)
