"""Linear layers, norms and gated MLPs for a CPU, which are faster than PyTorch's and keep fewer activations.

The layers keep their classes and parameters. Only their forward functions change, and those read the parameters when
called, so sharding, adapters and copies work as before. Under bf16 autocast they round the factors of each product
without copying any weight, and all that passes between the products stays in fp32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from anabranch.kernels import layers, products
from anabranch.kernels.cpu import native

_MIN_HIDDEN_SIZE = 256  # In a narrower model, the Python overhead of these functions outweighs what they save.
_NORM_PARTS = 16
_SMALLEST_DIVISOR = 1e-12


def suits(transformer: Any) -> bool:
    return transformer.config.hidden_size >= _MIN_HIDDEN_SIZE


def install(transformer: Any) -> None:
    if not suits(transformer):
        return
    for module in transformer.modules():
        if function := _replacement(module):
            vars(module)["forward"] = layers.Override(module, partial(_forward, function))


def _replacement(module: nn.Module) -> Callable[[Any, Tensor], Tensor] | None:
    if type(module) is nn.Linear:
        return _linear
    if layers.is_rms_norm(module):
        return _rms_norm
    return _swiglu if layers.is_swiglu(module) else None


def _forward(
    function: Callable[[Any, Tensor], Tensor], module: Any, states: Tensor, *more: Any, **options: Any
) -> Tensor:
    if more or options:  # A norm may take a gate.
        return type(module).forward(module, states, *more, **options)
    takes = all(each.dtype in native.PRECISIONS for each in (states, *module.parameters(recurse=False)))
    if takes and states.ndim > 1 and states.numel() and products.is_mixed(states.device, _precision()):
        return function(module, states.flatten(0, -2).float()).unflatten(0, states.shape[:-1])
    return type(module).forward(module, states)


def _precision() -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32


def _linear(module: nn.Linear, states: Tensor) -> Tensor:
    output = _LinearFunction.apply(states, module.weight)
    return output if module.bias is None else output + module.bias


def _rms_norm(module: Any, states: Tensor) -> Tensor:
    if module.weight.abs().min() < _SMALLEST_DIVISOR:
        return type(module).forward(module, states)
    return _RmsNormFunction.apply(states.contiguous(), module.weight.float(), float(module.variance_epsilon))


def _swiglu(module: Any, states: Tensor) -> Tensor:
    down = module.down_proj
    if type(down) is not nn.Linear or down.bias is not None:
        return type(module).forward(module, states)
    gate, up = module.gate_proj(states), module.up_proj(states)
    return _SwigluFunction.apply(gate.float().contiguous(), up.float().contiguous(), down.weight)


def _weight_gradient(weight: Tensor, grad_output: Tensor, states: Tensor, precision: torch.dtype) -> Tensor | None:
    total = products.accumulator(weight)
    gradient = products.product(grad_output.T, states, precision, total, add=total is not None)
    return gradient if total is None else None


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(states if ctx.needs_input_grad[1] else None, weight)
        ctx.precision = _precision()
        return products.product(states, weight.T, ctx.precision)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = ctx.saved_tensors
        grad_states = products.product(grad_output, weight, ctx.precision) if ctx.needs_input_grad[0] else None
        return grad_states, None if states is None else _weight_gradient(weight, grad_output, states, ctx.precision)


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
    """`(silu(gate) * up) @ weight.T`, which keeps neither the activation nor the product."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        assert gate.shape == up.shape
        ctx.precision = _precision()
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(gate.to(ctx.precision), up.to(ctx.precision), weight)
        inner = native.empty(*gate.shape)
        native.call("swiglu", gate, up, gate.shape[1], inner, *gate.shape)
        return products.product(inner, weight.T, ctx.precision)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        grad_gate, grad_up = native.empty(*gate.shape), native.empty(*up.shape)
        inner = products.product(grad_output, weight, ctx.precision)  # The kernel turns this gradient into the value.
        kept = [native.struct(*native.numbers(each)) for each in (gate, up)]
        native.call("swiglu_backward", *kept, inner, grad_gate, grad_up, gate.numel())
        grad_weight = _weight_gradient(weight, grad_output, inner, ctx.precision) if ctx.needs_input_grad[2] else None
        return grad_gate, grad_up, grad_weight
