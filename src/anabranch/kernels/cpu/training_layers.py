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

_NARROWEST = 256  # In a narrower model, Python's share of these functions outweighs what they save.
_FEWEST_PRODUCTS = 2**24


@cache
def _outruns_blas() -> bool:
    """MKL takes a slow road on AMD's processors. A rule and not a timing, so that a resumed run rounds the same."""
    try:
        with Path("/proc/cpuinfo").open() as info:
            amd = "AuthenticAMD" in info.read(200)
    except OSError:
        return False
    return amd and torch.backends.mkl.is_available() and ops.available()


def _on_cpu_in_fp32(*tensors: Tensor) -> bool:
    plain = all(each.is_cpu and each.dtype == torch.float32 for each in tensors)
    return plain and not torch.is_autocast_enabled("cpu")


def product(left: Tensor, right: Tensor, out: Tensor | None = None, *, add: bool = False) -> Tensor:
    """`left @ right`, written or added to `out`, on any device. It has no gradient."""
    if left.numel() * right.shape[1] >= _FEWEST_PRODUCTS and _on_cpu_in_fp32(left, right) and _outruns_blas():
        return ops.product(left, right, out, add=add)
    return out.addmm_(left, right) if add and out is not None else torch.mm(left, right, out=out)


def install(transformer: Any) -> None:
    if transformer.config.hidden_size < _NARROWEST:
        return
    for module in transformer.modules():
        fits = {
            _linear: type(module) is nn.Linear,
            _rms_norm: layers.is_rms_norm(module),
            _swiglu: layers.is_swiglu(module),
        }
        for lean in filter(fits.get, fits):
            vars(module)["forward"] = layers.Override(module, partial(_forward, lean))


def _forward(lean: Callable[[Any, Tensor], Tensor], module: Any, states: Tensor) -> Tensor:
    if states.ndim > 1 and _on_cpu_in_fp32(states, *module.parameters(recurse=False)):
        return lean(module, states.flatten(0, -2)).unflatten(0, states.shape[:-1])
    return type(module).forward(module, states)


def _linear(module: nn.Linear, states: Tensor) -> Tensor:
    output = _Linear.apply(states, module.weight)
    return output if module.bias is None else output + module.bias


def _rms_norm(module: Any, states: Tensor) -> Tensor:
    return _RmsNorm.apply(states, module.weight, module.variance_epsilon)


def _swiglu(module: Any, states: Tensor) -> Tensor:
    down = module.down_proj
    if type(down) is not nn.Linear or down.bias is not None:
        return type(module).forward(module, states)
    return _GatedLinear.apply(module.gate_proj(states), module.up_proj(states), down.weight)


def _times(states: Tensor, factor: Tensor) -> Tensor:
    return torch.mul(states, factor, out=ops.empty(*states.shape))


def _silu(states: Tensor) -> Tensor:
    return torch.ops.aten.silu(states, out=ops.empty(*states.shape))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(states if ctx.needs_input_grad[1] else None, weight)
        return product(states, weight.T)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight), (slope,) = ctx.saved_tensors, upstream
        to_states = product(slope, weight) if ctx.needs_input_grad[0] else None
        return to_states, None if states is None else product(slope.T, states)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = (torch.linalg.vector_norm(states, dim=1, keepdim=True).square_() / len(weight) + epsilon).rsqrt_()
        ctx.save_for_backward(states, weight, scale)
        return _times(states, scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight, scale), (slope,) = ctx.saved_tensors, upstream
        normed = _times(states, scale)
        overlap = _times(slope, normed)
        along = (overlap @ weight)[:, None] / len(weight)
        return normed.mul_(-along).addcmul_(slope, weight).mul_(scale), overlap.sum(0), None


class _GatedLinear(torch.autograd.Function):
    """`(silu(gate) * up) @ weight.T`, which keeps neither the activation nor the product."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return product(_silu(gate).mul_(up), weight.T)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (gate, up, weight), (slope,) = ctx.saved_tensors, upstream
        opened, inner = _silu(gate), product(slope, weight)
        to_weight = product(slope.T, _times(opened, up)) if ctx.needs_input_grad[2] else None
        to_up = opened.mul_(inner)
        return torch.ops.aten.silu_backward(inner.mul_(up), gate, grad_input=inner), to_up, to_weight
