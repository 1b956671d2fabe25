"""Decoder layers under `torch.compile`, which fuses the many small operations between their matrix products.

The attention is left out, so a layer is compiled in the parts before and after it. All layers share those parts.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn

from anabranch.kernels import layers

_MIN_HIDDEN_SIZE = 512  # A narrower model finishes its work in less time than compiling takes.
_MAX_COMPILATIONS = 64  # A part is compiled for each model, for sampling, and for training with and without gradients.


def suits(transformer: Any) -> bool:
    config = transformer.config
    return config.model_type in layers.LLAMA_FAMILIES and config.hidden_size >= _MIN_HIDDEN_SIZE


def forward(layer: nn.Module, *arguments: Any, **options: Any) -> Any:
    """What the layer's own `forward` returns."""
    return _compiled(type(layer).forward)(layer, *arguments, **options)


def compile_function(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`torch.compile`, with room for all the cases that one process may meet.

    Floats stay constants. One that had taken a second value would become a symbol, which FlexAttention cannot take.
    """
    configured = torch._dynamo.config.patch(recompile_limit=_MAX_COMPILATIONS, specialize_float=True)
    return configured(torch.compile(function, **options))


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return compile_function(function, dynamic=True)
