"""Training on a CPU in fp32: the fastest matrix product, and common layers that keep half of their activations.

The layers keep their classes and parameters. Only their forward functions change, and those read the parameters when
called, so sharding, adapters and copies work as before.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from anabranch.kernels import layers
from anabranch.kernels.cpu import ops

_MIN_HIDDEN_SIZE = 256  # In a narrower model, the Python overhead of these functions outweighs what they save.
_MIN_MULTIPLICATIONS = 2**24


@cache
def _outruns_blas() -> bool:
    """MKL is slow on AMD's processors. This is a rule and not a timing, so that a resumed run rounds the same way."""
    try:
        with Path("/proc/cpuinfo").open() as info:
            amd = "AuthenticAMD" in info.read(200)
    except OSError:
        return False
    return amd and torch.backends.mkl.is_available() and ops.available()


def _on_cpu_in_fp32(*tensors: Tensor) -> bool:
    in_fp32 = all(each.is_cpu and each.dtype == torch.float32 for each in tensors)
    return in_fp32 and not torch.is_autocast_enabled("cpu")


def product(left: Tensor, right: Tensor, out: Tensor | None = None, *, add: bool = False) -> Tensor:
    """`left @ right`, written or added to `out`, on any device. It has no gradient."""
    if left.numel() * right.shape[1] >= _MIN_MULTIPLICATIONS and _on_cpu_in_fp32(left, right) and _outruns_blas():
        return ops.product(left, right, out, add=add)
    if add and out is not None:
        return out.addmm_(left, right)
    return torch.mm(left, right, out=out)


def install(transformer: Any) -> None:
    if transformer.config.hidden_size < _MIN_HIDDEN_SIZE:
        return
    for module in transformer.modules():
        if type(module) is nn.Linear:
            _override(module, _linear)
        elif layers.is_rms_norm(module):
            _override(module, _rms_norm)
        elif layers.is_swiglu(module):
            _override(module, _swiglu)


def _override(module: nn.Module, function: Callable[[Any, Tensor], Tensor]) -> None:
    vars(module)["forward"] = layers.Override(module, partial(_forward, function))


def _forward(function: Callable[[Any, Tensor], Tensor], module: Any, states: Tensor) -> Tensor:
    if states.ndim > 1 and _on_cpu_in_fp32(states, *module.parameters(recurse=False)):
        return function(module, states.flatten(0, -2)).unflatten(0, states.shape[:-1])
    return type(module).forward(module, states)


def _linear(module: nn.Linear, states: Tensor) -> Tensor:
    output = _LinearFunction.apply(states, module.weight)
    return output if module.bias is None else output + module.bias


def _rms_norm(module: Any, states: Tensor) -> Tensor:
    return _RmsNormFunction.apply(states, module.weight, module.variance_epsilon)


def _swiglu(module: Any, states: Tensor) -> Tensor:
    down = module.down_proj
    if type(down) is not nn.Linear or down.bias is not None:
        return type(module).forward(module, states)
    return _SwigluFunction.apply(module.gate_proj(states), module.up_proj(states), down.weight)


def _times(states: Tensor, factor: Tensor) -> Tensor:
    return torch.mul(states, factor, out=ops.empty(*states.shape))


def _silu(states: Tensor) -> Tensor:
    return torch.ops.aten.silu(states, out=ops.empty(*states.shape))


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(states if ctx.needs_input_grad[1] else None, weight)
        return product(states, weight.T)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = ctx.saved_tensors
        grad_states = product(grad_output, weight) if ctx.needs_input_grad[0] else None
        grad_weight = None if states is None else product(grad_output.T, states)
        return grad_states, grad_weight


class _RmsNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        mean_square = torch.linalg.vector_norm(states, dim=1, keepdim=True).square_() / len(weight)
        scale = (mean_square + epsilon).rsqrt_()
        ctx.save_for_backward(states, weight, scale)
        return _times(states, scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, scale = ctx.saved_tensors
        normed = _times(states, scale)
        grad_weight_by_row = _times(grad_output, normed)
        # Normalising ignores a change of length, so the gradient loses its component along the states.
        projection = (grad_weight_by_row @ weight)[:, None] / len(weight)
        grad_states = normed.mul_(-projection).addcmul_(grad_output, weight).mul_(scale)
        return grad_states, grad_weight_by_row.sum(0), None


class _SwigluFunction(torch.autograd.Function):
    """`(silu(gate) * up) @ weight.T`, which keeps neither the activation nor the product."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return product(_silu(gate).mul_(up), weight.T)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        activation = _silu(gate)
        grad_inner = product(grad_output, weight)
        grad_weight = product(grad_output.T, _times(activation, up)) if ctx.needs_input_grad[2] else None
        grad_up = activation.mul_(grad_inner)
        grad_gate = torch.ops.aten.silu_backward(grad_inner.mul_(up), gate, grad_input=grad_inner)
        return grad_gate, grad_up, grad_weight
