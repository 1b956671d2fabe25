"""Splits each layer over the ranks of the mesh's `tensor` dimension, with the sequence split between the layers.

Weights are DTensors, so FSDP2 and checkpoints know how they are spread. A layer computes on their local parts, so its
own code and our kernels run unchanged. Whatever all ranks hold whole, each has only a part of its gradient.

Shapes: T tokens, t = T / N of them on each of N ranks, W model width.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard, distribute_tensor

Plan = Mapping[str, Literal["colwise", "rowwise"]]
"""How each linear layer is split, by its name within a decoder layer: by its outputs, or by its inputs."""

# PyTorch 2.11 has these under older names, of which 2.13 warns.
_all_gather_single = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
_reduce_scatter_single = getattr(distributed, "reduce_scatter_single", distributed.reduce_scatter_tensor)


class TensorParallel:
    """`carried` is the type in which activations go into attention and the MLP."""

    def __init__(self, mesh: DeviceMesh, plan: Plan, carried: torch.dtype) -> None:
        self.size = mesh.size()
        self.gathers_twice = True
        """Drop each gathered input after use, and gather it again for the backward pass. Recomputed layers must not."""
        self._mesh = mesh
        self._rank = mesh.get_local_rank()
        self._group = mesh.get_group()
        self._plan = plan
        self._carried = carried
        self._outside_layers: list[nn.Module] = []
        self._tokens = 0

    def split_layer(self, layer: nn.Module) -> None:
        placements = {}
        for name, style in self._plan.items():
            for part, parameter in layer.get_submodule(name).named_parameters():
                placements[parameter] = _placement(style, part)
        self._distribute(layer.modules(), placements)
        for name, child in layer.named_children():
            mixes = any(each.startswith(f"{name}.") for each in self._plan)
            vars(child)["forward"] = partial(
                self._on_all_tokens if mixes else self._on_own_tokens, child, child.forward
            )

    def split_rest(self, root: nn.Module, layers: Sequence[nn.Module], embedding: nn.Module, head: nn.Module) -> None:
        """Embeddings under an adapter stay whole, since it finds its rows by their numbers."""
        layers[0].register_forward_pre_hook(lambda _, inputs: (self._own_tokens(inputs[0]), *inputs[1:]))
        layers[-1].register_forward_hook(lambda _, __, own: self._gather(own)[:, : self._tokens])
        inside = {module for layer in layers for module in layer.modules()}
        self._outside_layers = [module for module in root.modules() if module not in inside]
        placements: dict[nn.Parameter, Placement] = {}
        if isinstance(embedding, nn.Embedding) and type(head) is nn.Linear:
            placements = dict.fromkeys([*embedding.parameters(), *head.parameters()], Shard(0))
            own, padding = self.own_rows(len(embedding.weight)), embedding.padding_idx
            embedding.padding_idx = padding - own.start if padding is not None and padding in own else None
            vars(embedding)["forward"] = partial(self._look_up, embedding.forward, own)
            vars(head).pop("forward", None)
        self._distribute(self._outside_layers, placements)

    def own_rows(self, vocabulary: int) -> range:
        share = -(-vocabulary // self.size)
        return range(vocabulary)[self._rank * share : (self._rank + 1) * share]

    def outside_layers(self) -> AbstractContextManager[None]:
        """A forward pass must run within this."""
        return self._local_weights(self._outside_layers)

    def sum(self, tensor: Tensor) -> Tensor:
        distributed.all_reduce(total := tensor.clone(memory_format=torch.contiguous_format), group=self._group)
        return total

    def max(self, tensor: Tensor) -> Tensor:
        distributed.all_reduce(largest := tensor.clone(), distributed.ReduceOp.MAX, self._group)
        return largest

    def _distribute(self, modules: Iterable[nn.Module], placements: Mapping[nn.Parameter, Placement]) -> None:
        """Every rank has loaded the same weights, so nothing is sent. Tied weights stay tied."""
        spread = {}
        for module in modules:
            for name, whole in list(module.named_parameters(recurse=False)):
                if whole not in spread:
                    placement = placements.get(whole, Replicate())
                    tensor = distribute_tensor(whole.detach(), self._mesh, [placement], src_data_rank=None)
                    spread[whole] = nn.Parameter(tensor, whole.requires_grad)
                module.register_parameter(name, spread[whole])

    @contextmanager
    def _local_weights(self, modules: Iterable[Any]) -> Iterator[None]:
        """An attribute hides the parameter of the same name."""
        hidden = [(module, *named) for module in modules for named in module.named_parameters(recurse=False)]
        for module, name, weight in hidden:
            (placement,) = weight.placements
            own = weight.to_local(grad_placements=[Partial() if placement.is_replicate() else placement])
            is_summed = name == "bias" and isinstance(module, nn.Linear) and placement.is_replicate()
            vars(module)[name] = own / self.size if is_summed and module not in self._outside_layers else own
        try:
            yield
        finally:
            for module, name, _ in hidden:
                del vars(module)[name]

    def _on_own_tokens(self, module: nn.Module, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        with self._local_weights(module.modules()):
            return forward(*inputs, **options)

    def _on_all_tokens(
        self, module: nn.Module, forward: Callable[..., Any], hidden_states: Tensor, *more: Any, **options: Any
    ) -> Any:
        """Attention or an MLP, [1, t, W] -> [1, t, W]. Attention returns its weights too."""
        own = hidden_states.to(self._carried)
        gathered = self._gather(own)
        with self._local_weights(module.modules()):
            outputs = forward(gathered[:, : self._tokens], *more, **options)
        part, *others = outputs if isinstance(outputs, tuple) else (outputs,)
        if self.gathers_twice and part.requires_grad:
            self._drop_until_backward(gathered, own, part)
        summed = _Exchange.apply(self._padded(part), self._reduce_scatter, self._all_gather)
        return (summed, *others) if others else summed

    def _drop_until_backward(self, gathered: Tensor, own: Tensor, output: Tensor) -> None:
        """Free the memory under what autograd has saved, as FSDP2 does with weights."""
        dropped = [(gathered.data, own.detach())]

        def refill(_: Tensor) -> None:
            whole, part = dropped.pop()
            whole.untyped_storage().resize_(whole.nbytes)
            self._all_gather(part, whole)

        output.register_hook(refill)
        gathered.untyped_storage().resize_(0)

    def _look_up(self, forward: Callable[[Tensor], Tensor], own: range, ids: Tensor) -> Tensor:
        is_own = (own.start <= ids) & (ids < own.stop)
        return _Exchange.apply(forward((ids - own.start) * is_own) * is_own[..., None], self.sum, self.sum)

    def _own_tokens(self, states: Tensor) -> Tensor:
        self._tokens = states.shape[1]
        return self._padded(states).chunk(self.size, 1)[self._rank].clone()

    def _padded(self, states: Tensor) -> Tensor:
        return F.pad(states, (0, 0, 0, -states.shape[1] % self.size))

    def _gather(self, own: Tensor) -> Tensor:
        return _Exchange.apply(own, self._all_gather, self._reduce_scatter)

    def _all_gather(self, own: Tensor, into: Tensor | None = None) -> Tensor:
        whole = own.new_empty(1, self.size * own.shape[1], own.shape[2]) if into is None else into
        _all_gather_single(whole[0], own[0].contiguous(), self._group)
        return whole

    def _reduce_scatter(self, part: Tensor) -> Tensor:
        own = part.new_empty(1, part.shape[1] // self.size, part.shape[2])
        _reduce_scatter_single(own[0], part[0].contiguous(), group=self._group)
        return own


def _placement(style: str, name: str) -> Placement:
    """For a parameter of a linear layer, which may have an adapter B · A."""
    if style == "colwise":
        return Replicate() if "lora_A" in name else Shard(0)
    return Replicate() if "lora_B" in name or name.endswith("bias") else Shard(1)


class _Exchange(torch.autograd.Function):
    """One collective call in the forward pass, and another in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.back = back
        return there(tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.back(gradients[0]), None, None
