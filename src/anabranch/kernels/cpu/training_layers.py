"""Linear layers, norms and gated MLPs for a CPU, which are faster than PyTorch's and keep fewer activations.

The layers keep their classes and parameters. Only their forward functions change, and those read the parameters when
called, so sharding, adapters and copies work as before. Under bf16 autocast they round the factors of each product
without copying any weight, and all that passes between the products stays in fp32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anabranch.kernels import frozen, layers, products
from anabranch.kernels.cpu import native

_MIN_HIDDEN_SIZE = 256  # In a narrower model, the Python overhead of these functions outweighs what they save.
_NORM_PARTS = 16
_SMALLEST_DIVISOR = 1e-12


def suits(config: Any) -> bool:
    return config.hidden_size >= _MIN_HIDDEN_SIZE


def install(transformer: Any) -> None:
    for module in transformer.modules():
        if type(module) is nn.LayerNorm:
            vars(module)["forward"] = layers.Override(module, _layer_norm)
        elif suits(transformer.config) and (function := _replacement(module)):
            vars(module)["forward"] = layers.Override(module, partial(_forward, function))


def _replacement(module: nn.Module) -> Callable[[Any, Tensor], Tensor] | None:
    if _is_projection(module):
        return _linear
    if layers.is_rms_norm(module):
        return _rms_norm
    return _swiglu if layers.is_swiglu(module) else None


def _is_projection(module: Any) -> bool:
    """Whether `_project` computes it. Sharding may split an adapter's parts, but it never freezes a weight."""
    if layers.has_adapter(module):
        return isinstance(getattr(module.base_layer, "weight", None), frozen.FrozenWeight)  # Experts have none.
    return type(module) is nn.Linear


def _forward(
    function: Callable[[Any, Tensor], Tensor], module: Any, states: Tensor, *more: Any, **options: Any
) -> Tensor:
    if more or options:  # A norm may take a gate.
        return type(module).forward(module, states, *more, **options)
    takes = all(each.dtype in native.PRECISIONS for each in (states, *module.parameters(recurse=False)))
    if (
        takes
        and states.ndim > 1
        and states.numel()
        and products.is_mixed(states.device, frozen.current_precision(states.device))
    ):
        return function(module, states.flatten(0, -2).float()).unflatten(0, states.shape[:-1])
    return type(module).forward(module, states)


def _linear(module: Any, states: Tensor) -> Tensor:
    weight, bias, adapter, scale = layers.parts_of(module)
    if isinstance(weight, frozen.FrozenWeight) and not adapter:
        return F.linear(states, weight, bias)
    output = _LinearFunction.apply(states, scale, weight, *adapter)
    return output if bias is None else output + bias


def _layer_norm(module: Any, states: Tensor) -> Tensor:
    """Our products return fp32, at any width, and PyTorch's norm refuses that if its weights are in bf16."""
    weight, bias = module.weight, module.bias
    if states.dtype == torch.float32:
        weight, bias = (None if each is None else each.float() for each in (weight, bias))
    return F.layer_norm(states, module.normalized_shape, weight, bias, module.eps)


def _rms_norm(module: Any, states: Tensor) -> Tensor:
    if module.weight.abs().min() < _SMALLEST_DIVISOR:
        return type(module).forward(module, states)
    return _RmsNormFunction.apply(states.contiguous(), module.weight.float(), float(module.variance_epsilon))


def _swiglu(module: Any, states: Tensor) -> Tensor:
    if not _is_projection(module.down_proj) or (down := layers.parts_of(module.down_proj)).bias is not None:
        return type(module).forward(module, states)
    gate, up = (each(states).float().contiguous() for each in (module.gate_proj, module.up_proj))
    return _SwigluFunction.apply(gate, up, down.scale, down.weight, *down.adapter)


def _project(ctx: Any, states: Tensor, scale: float, weight: Tensor, *adapter: Tensor) -> Tensor:
    """A linear layer and its adapter, if it has one. The three functions for a projection share `ctx`."""
    ctx.precision, ctx.scale = frozen.current_precision(states.device), scale
    output = frozen.multiply(states, weight, ctx.precision)
    if adapter:
        down, up = adapter
        ctx.inner = products.product(states, down.T, ctx.precision).mul_(scale)
        products.product(ctx.inner, up.T, ctx.precision, output, add=True)
    return output


def _input_gradient(ctx: Any, grad_output: Tensor, weight: Tensor, *adapter: Tensor, wanted: bool = True) -> Any:
    gradient = frozen.multiply_back(grad_output, weight, ctx.precision) if wanted else None
    if adapter:
        down, up = adapter
        ctx.grad_inner = products.product(grad_output, up, ctx.precision).mul_(ctx.scale)
        if wanted:
            products.product(ctx.grad_inner, down, ctx.precision, gradient, add=True)
    return gradient


def _weight_gradients(ctx: Any, grad_output: Tensor, states: Tensor, *weights: Tensor) -> list[Tensor | None]:
    """This comes after `_input_gradient`."""
    pairs = [(grad_output, states)]
    if len(weights) > 1:
        pairs += [(ctx.grad_inner, states), (grad_output, ctx.inner)]
    gradients: list[Tensor | None] = []
    for weight, (grad, inputs), wanted in zip(weights, pairs, ctx.needs_input_grad[-len(weights) :], strict=True):
        total = products.accumulator(weight)
        gradient = products.product(grad.T, inputs, ctx.precision, total, add=total is not None) if wanted else None
        gradients.append(gradient if total is None else None)
    return gradients


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, scale: float, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(states if any(ctx.needs_input_grad[2:]) else None, *weights)
        return _project(ctx, states, scale, *weights)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        states, *weights = ctx.saved_tensors
        grad_states = _input_gradient(ctx, grad_output, *weights, wanted=ctx.needs_input_grad[0])
        return grad_states, None, *_weight_gradients(ctx, grad_output, states, *weights)


class _RmsNormFunction(torch.autograd.Function):
    """It keeps its output, which the next layer keeps too, in place of its input. That takes a division by `weight`."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        assert weight.shape == states.shape[1:]
        output, scales = native.empty(*states.shape), native.empty(len(states))
        native.call("rms_norm", states, weight, output, scales, *states.shape, epsilon)
        ctx.save_for_backward(output, scales, weight)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        output, scales, weight = ctx.saved_tensors
        grad_states, grad_weight = native.empty(*output.shape), torch.zeros(_NORM_PARTS, len(weight))
        tensors = output, scales, weight, 1 / weight, grad_output.contiguous(), grad_states, grad_weight
        native.call("rms_norm_backward", *tensors, _NORM_PARTS, *output.shape)
        return grad_states, grad_weight.sum(0), None


class _SwigluFunction(torch.autograd.Function):
    """The projection of `silu(gate) * up`, which keeps neither the activation nor the product."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, scale: float, *weights: Tensor) -> Tensor:
        assert gate.shape == up.shape
        inner = native.empty(*gate.shape)
        native.call("gated", gate, up, inner, gate.numel(), False)
        output = _project(ctx, inner, scale, *weights)
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(gate.to(ctx.precision), up.to(ctx.precision), *weights)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, *weights = ctx.saved_tensors
        grad_gate, grad_up = native.empty(*gate.shape), native.empty(*up.shape)
        inner = _input_gradient(ctx, grad_output, *weights)  # The kernel turns this gradient into the value.
        kept = [native.struct(*native.numbers(each)) for each in (gate, up)]
        native.call("swiglu_backward", *kept, inner, grad_gate, grad_up, gate.numel())
        return grad_gate, grad_up, None, *_weight_gradients(ctx, grad_output, inner, *weights)
