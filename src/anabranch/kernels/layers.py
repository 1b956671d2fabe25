"""Recognises the layers that most decoders share, by what their classes compute, and replaces how one is run."""

import weakref
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LLAMA_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
"""The model types whose layers have Llama's form."""
_GATED_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}


class Override:
    """Replaces one module's `forward` with `function(module, ...)`. A deep copy calls it with the copied module.

    The module is held weakly, since a cycle would keep a dropped copy of the weights until the next garbage collection.
    """

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        self._module = weakref.ref(module)
        self._function = function

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._function(self._module(), *arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Override, (self._module(), self._function)


class LinearParts(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    adapter: tuple[Tensor, ...] = ()
    """Under LoRA, the matrices that go down to the rank and up again."""
    scale: float = 1.0
    """The factor on the adapter's output."""


def parts_of(linear: Any) -> LinearParts:
    if not has_adapter(linear):
        return LinearParts(linear.weight, linear.bias)
    adapter = linear.lora_A["default"].weight, linear.lora_B["default"].weight
    return LinearParts(linear.base_layer.weight, linear.base_layer.bias, adapter, linear.scaling["default"])


def has_adapter(module: nn.Module) -> bool:
    return hasattr(module, "lora_A")


def is_rms_norm(module: nn.Module) -> bool:
    kind: Any = type(module)
    return hasattr(module, "variance_epsilon") and _computes_rms_norm(kind)


def is_swiglu(module: nn.Module) -> bool:
    """Whether the module computes `down_proj(silu(gate_proj(x)) * up_proj(x))`."""
    parts = dict(module.named_children())
    kinds: list[Any] = [type(module), type(parts.get("act_fn"))]
    return parts.keys() == _GATED_PARTS and _computes_swiglu(*kinds)


@cache
def _computes_rms_norm(kind: Any) -> bool:
    weight = torch.arange(4.0, device="cpu")
    stand_in = SimpleNamespace(weight=weight, variance_epsilon=0.5)
    return _agree(lambda states: kind.forward(stand_in, states), lambda states: F.rms_norm(states, [4], weight, 0.5))


@cache
def _computes_swiglu(kind: Any, activation: Any) -> bool:
    def found(states: Tensor) -> Tensor:
        parts = {"gate_proj": torch.neg, "up_proj": torch.square, "down_proj": torch.sinh, "act_fn": activation()}
        return kind.forward(SimpleNamespace(**parts), states)

    return _agree(found, lambda states: (F.silu(-states) * states.square()).sinh())


def _agree(found: Callable[[Tensor], Tensor], expected: Callable[[Tensor], Tensor]) -> bool:
    states = torch.linspace(-2, 3, 8, device="cpu").view(1, 2, 4)
    try:
        return torch.allclose(found(states), expected(states), atol=1e-6)
    except (AttributeError, TypeError, RuntimeError):  # A layer that needs more than the stand-in has does more.
        return False
