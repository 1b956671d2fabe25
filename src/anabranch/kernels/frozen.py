"""Weights that do not train, held once and in the smallest form that the sampler and the trainer can both use.

On a CPU that is the layout of our kernels, and bf16 wherever that loses nothing. On any device it can be int8, with a
scale for each row. Products and lookups use that form, and every other operation sees an ordinary tensor.

Shapes: N outputs, K inputs.
"""

from typing import Any, NoReturn, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from anabranch.errors import AnabranchError
from anabranch.kernels import products
from anabranch.kernels.cpu import native, ops

_SMALLEST_PEAK = 2.0**-64  # A row of zeros needs a scale too.
_UNPACKED_AT_ONCE = 2**24


class FrozenWeight(Tensor):
    """A matrix [N, K] that cannot be changed. Its `dtype` is the precision that it computes in."""

    held: ops.Panels | tuple[Tensor, Tensor]
    """Where it is not in panels, the values in int8 and their scales."""
    extremes: tuple[Tensor, Tensor]
    """The least and the greatest of the values that it was made from."""
    replaced: tuple[Tensor, Tensor] | None = None
    """The numbers of some rows, and the values that take their place, which may have a gradient."""

    @classmethod
    @torch.no_grad()
    def of(cls, weight: Tensor, precision: torch.dtype, *, in_int8: bool) -> Self:
        frozen = cls._like(weight, precision)
        frozen.extremes = torch.aminmax(weight)
        if not products.is_mixed(weight.device, precision):
            assert in_int8
            frozen.held = quantize(weight)
            return frozen
        weight = weight if weight.dtype in native.PRECISIONS else weight.float()
        values, scales = ops.quantize(weight) if in_int8 else (weight, None)
        frozen.held = ops.Panels(values, precision, scales)
        return frozen

    @classmethod
    @torch.inference_mode(False)  # PyTorch takes the result of `detach` for a view, which must be of its base's kind.
    def _like(cls, tensor: Tensor, dtype: torch.dtype) -> Self:
        return Tensor._make_wrapper_subclass(cls, tensor.shape, dtype=dtype, device=tensor.device)

    @property
    def in_int8(self) -> bool:
        return not isinstance(self.held, ops.Panels) or self.held.dtype == torch.int8

    def own_rows(self, numbers: Tensor, dtype: torch.dtype) -> Tensor:
        """[R] -> [R, K], as an ordinary tensor, before any are replaced."""
        if isinstance(self.held, ops.Panels):
            return self.held.unpack(numbers, dtype)
        values, scales = self.held
        return (values[numbers] * scales[numbers, None]).to(dtype)

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, int | list | slice) or (isinstance(index, Tensor) and index.dtype == torch.int64):
            return _embedding(torch.arange(len(self), device=self.device)[index], self)
        return plain(self)[index]

    def _with(self, replaced: tuple[Tensor, Tensor] | None) -> Self:
        other = self._like(self, self.dtype)
        other.held, other.extremes, other.replaced = self.held, self.extremes, replaced
        return other

    def index_copy(self, dim: int, index: Tensor, source: Tensor) -> Tensor:
        """peft puts the trained rows in an embedding in this way. It copies nothing."""
        assert dim == 0 and not self.replaced
        return self._with((index, source))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FrozenWeight({plain(self)})"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _OWN_FUNCTIONS.get(function, function)(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if operator is torch.ops.aten.detach.default:
            return first._with(first.replaced and (first.replaced[0], first.replaced[1].detach()))
        if operator is torch.ops.aten.aminmax.default and not (kwargs or first.replaced):
            return first.extremes
        if operator._schema.is_mutable and isinstance(kwargs.get("out", first), cls):
            _refuse()
        # In inference mode, even a `to` that has nothing to do arrives here whole.
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        args, kwargs = tree_map_only(cls, plain, (args, kwargs))
        return operator(*args, **kwargs)


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Round each row to multiples of its scale, which has few digits, so that rounding it again changes nothing."""
    scales = (weight.abs().amax(1).float().clamp(min=_SMALLEST_PEAK) / 127).bfloat16().float()
    return (weight / scales[:, None]).round_().to(torch.int8), scales


def plain(weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An ordinary tensor with the values of a frozen weight, in fp32 exactly. Any other weight stays as it is."""
    if not isinstance(weight, FrozenWeight):
        return weight
    values = weight.own_rows(torch.arange(len(weight), device=weight.device), dtype or weight.dtype)
    return values.index_copy_(0, weight.replaced[0], weight.replaced[1].to(values)) if weight.replaced else values


def is_packed(weight: Tensor) -> bool:
    return isinstance(weight, FrozenWeight) and isinstance(weight.held, ops.Panels)


def panels_of(weight: Any, precision: torch.dtype) -> ops.Panels:
    """A frozen weight's own panels, or a copy of any other."""
    return weight.held if is_packed(weight) else ops.Panels(weight.detach(), precision)


def replaced_rows(weight: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
    return getattr(weight, "replaced", None) or (None, None)


def current_precision(device: torch.device) -> torch.dtype:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32


def multiply(states: Tensor, weight: Any, precision: torch.dtype, out: Tensor | None = None) -> Tensor:
    """`states @ weight.T` for any weight, as `products.product` computes it."""
    if not is_packed(weight):
        return products.product(states, plain(weight).T, precision, out)
    out = weight.held.multiply(states, precision, out)
    if weight.replaced:
        numbers, rows = weight.replaced
        out[:, numbers] = ops.product(states, rows.detach().T, precision)
    return out


def multiply_back(gradient: Tensor, weight: Any, precision: torch.dtype, out: Tensor | None = None) -> Tensor:
    """`gradient @ weight`. A packed one is unpacked a part at a time, since a head is large."""
    if not is_packed(weight):
        return products.product(gradient, plain(weight), precision, out)
    size = max(1, _UNPACKED_AT_ONCE // weight.shape[1])
    for start in range(0, len(weight), size):
        part = slice(start, start + size)
        out = products.product(gradient[:, part], weight[part], precision, out, add=start > 0)
    assert out is not None
    return out


class _Linear(torch.autograd.Function):
    """Autograd would keep an ordinary copy of the weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: FrozenWeight) -> Tensor:
        ctx.weight = weight
        return multiply(states, weight, weight.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return multiply_back(grad_output, ctx.weight, ctx.weight.dtype), None


def _linear(states: Tensor, weight: FrozenWeight, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled() and weight.replaced and weight.replaced[1].requires_grad:
        return F.linear(states, plain(weight), bias)
    rows = states.reshape(-1, states.shape[-1]).to(torch.float32 if is_packed(weight) else weight.dtype)
    output = _Linear.apply(rows, weight).unflatten(0, states.shape[:-1])
    return output if bias is None else output + bias


def _embedding(ids: Tensor, weight: FrozenWeight, *_: Any, **__: Any) -> Tensor:
    rows = weight.own_rows(ids.flatten(), weight.dtype).view(*ids.shape, weight.shape[1])
    if not weight.replaced:
        return rows
    numbers, values = weight.replaced
    is_replaced, which = (ids[..., None] == numbers).max(-1)
    return torch.where(is_replaced[..., None], F.embedding(which, values), rows)


def _refuse(*_: Any) -> NoReturn:
    raise AnabranchError("This model's weights are frozen. To change them, load it with trainable=True.")


def _set_data(weight: FrozenWeight, data: Tensor) -> None:
    """A module's `to` does this, even when it changes nothing."""
    if data is not weight:
        _refuse()


def _pickled(weight: FrozenWeight, protocol: int) -> Any:
    """As an ordinary weight, since another processor would misread these panels."""
    values = plain(weight)
    return (nn.Parameter(values, False) if isinstance(weight, nn.Parameter) else values).__reduce_ex__(protocol)


_OWN_FUNCTIONS: dict[Any, Any] = {
    F.linear: _linear,
    F.embedding: _embedding,
    Tensor.__setitem__: _refuse,
    # The rest would go straight to a tensor's own memory, and a frozen weight has none.
    vars(torch._C.TensorBase)["data"].__set__: _set_data,
    Tensor.__reduce_ex__: _pickled,
    Tensor.numpy: lambda weight, **options: plain(weight).numpy(**options),
    Tensor.tolist: lambda weight: plain(weight).tolist(),
    Tensor.share_memory_: lambda weight: weight,
}
