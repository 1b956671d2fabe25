"""The root module: a transformers backbone that is given positions and an attention function, and the head.

Shapes: T tokens in a batch, P scored tokens, W model width.
"""

import copy
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from anabranch.core.graph import SegmentSlice
from anabranch.kernels import recurrence
from anabranch.kernels.attention import TiledAttention
from anabranch.kernels.cpu import attention as cpu_attention
from anabranch.kernels.cpu import training_layers
from anabranch.kernels.cuda import compiled_layers, flex
from anabranch.kernels.interface import Attend, Heads, Keys
from anabranch.kernels.kv_pool import as_tensor
from anabranch.kernels.layers import Override
from anabranch.kernels.recurrence import Recurrence, StatePool
from anabranch.model import architecture, freezing
from anabranch.model.head import Bans, Head, Targets, capped
from anabranch.model.softmax import Softmax, SplitSoftmax

if TYPE_CHECKING:
    from anabranch.distributed.tensor_parallel import TensorParallel


@dataclass(frozen=True)
class Batch:
    """The tokens of one forward pass, in one row with no padding."""

    ids: Tensor  # [T]
    positions: Tensor  # [T]
    attend: Attend
    """The device's own kernel takes the place of a `TiledAttention`, where it can."""
    recurrence: Recurrence | None = None
    wrap: Callable[[Attend], Attend] | None = None
    """A function that wraps the attention, after any faster kernel has taken the place of `attend`."""

    @classmethod
    def of(
        cls,
        slices: Sequence[SegmentSlice],
        keys: Keys,
        attend: Attend,
        device: torch.device,
        states: StatePool | None = None,
    ) -> Self:
        ids, positions = tokens_of(slices)
        return cls(as_tensor(ids).to(device), as_tensor(positions).to(device), attend, Recurrence(slices, keys, states))


class LayerShapes(NamedTuple):
    heads: Mapping[int, Heads]
    """Those of each layer that attends, by its number."""
    state_bytes: int = 0
    """What all the recurrent layers remember of one segment."""


def tokens_of(slices: Sequence[SegmentSlice]) -> tuple["array[int]", "array[int]"]:
    """The ids and the positions of the slices' tokens."""
    ids: list[int] = []
    positions: list[int] = []
    for segment, start, stop in slices:
        if stop - start == 1:  # Decoding has only these, and this way is several times faster.
            ids.append(segment.ids[start])
            positions.append(segment.start + start)
        else:
            ids += segment.ids[start:stop]
            positions += range(segment.start + start, segment.start + stop)
    return array("q", ids), array("q", positions)


def _fastest(attend: TiledAttention, heads: Collection[Heads], device: torch.device) -> Attend:
    """A device's own kernel is available only once it has passed a check against the plain one."""
    if device.type == "cpu" and all(map(cpu_attention.available, heads)):
        return cpu_attention.CpuAttention(attend.slices, attend.keys, device)
    worth_compiling = sum(stop - start for _, start, stop in attend.slices) >= 2 * flex.BLOCK
    if device.type == "cuda" and worth_compiling and all(map(flex.available, heads)):
        return flex.FlexAttention(attend.slices, attend.keys, device)
    return attend


class Network(nn.Module):
    """Matrix products run in `precision`. The weights may be kept in a higher one."""

    def __init__(self, transformer: Any, precision: torch.dtype) -> None:
        super().__init__()
        self.transformer = transformer.eval()  # Dropout would make the trainer differ from the sampler.
        self.precision = precision
        training_layers.install(transformer)
        config = transformer.config
        self.is_recurrent = architecture.is_recurrent(config)
        if self.is_recurrent:
            recurrence.install(transformer)
        self.shapes = LayerShapes({})
        """`self_check` finds them."""
        self.tensor_parallel: TensorParallel | None = None
        self._checkpoints = self._compiles = False
        self.logit_scale = architecture.logit_scale(config)
        self._softcap: float | None = getattr(config, "final_logit_softcapping", None)

    @property
    def device(self) -> torch.device:
        return self.transformer.device

    @property
    def output(self) -> nn.Linear:
        return self.transformer.get_output_embeddings()

    @property
    def layers(self) -> list[nn.Module]:
        """The decoder layers. Sharding turns each into a subclass with another name."""
        names = set(self.transformer._no_split_modules)
        return [module for module in self.modules() if any(base.__name__ in names for base in type(module).__mro__)]

    @property
    def heads(self) -> dict[int, Heads]:
        device = self.device
        return {layer: each._replace(dtype=self.precision, device=device) for layer, each in self.shapes.heads.items()}

    @property
    def token_bytes(self) -> int:
        """The size of one token's keys and values."""
        return sum(2 * each.groups * each.width for each in self.shapes.heads.values()) * self.precision.itemsize

    def forward(self, batch: Batch, targets: Targets, bans: Bans, *, offload_activations: bool = False) -> Tensor:
        """The targets' log-probabilities, [P]. The head's inputs are never offloaded, since its weight is one."""
        with self.local_weights():
            # Pinned memory is not used, since it would grow with every new size, and never shrink.
            with torch.autograd.graph.save_on_cpu() if offload_activations else nullcontext():
                hidden = self.hidden(batch, targets.predictors)
            # Under LoRA, peft's wrapper gives the weight with the trained rows in it, but hides the bias.
            weight, bias = self.output.weight, getattr(self.output, "original_module", self.output).bias
        if not (ranks := self.tensor_parallel):
            return Head(targets, bans, self._softcap, Softmax(), len(weight)).logprobs(hidden, weight, bias)
        vocabulary = self.transformer.config.vocab_size
        own = ranks.own_rows(vocabulary)
        if len(weight) == vocabulary:
            weight, bias = weight[own.start : own.stop], None if bias is None else bias[own.start : own.stop]
        softmax = SplitSoftmax(own, ranks.sum, ranks.max)
        return Head(targets, bans.within(own), self._softcap, softmax, vocabulary).logprobs(hidden, weight, bias)

    def local_weights(self) -> AbstractContextManager[None]:
        """Where the weights are split, its modules can be called only within this."""
        return self.tensor_parallel.outside_layers() if self.tensor_parallel else nullcontext()

    def hidden(self, batch: Batch, rows: Tensor | None) -> Tensor:
        """The input of the output embedding at the given rows of the batch, or at all of them, [P, W]."""
        attend = batch.attend
        if isinstance(attend, TiledAttention):
            attend = _fastest(attend, set(self.heads.values()), self.device)
        if batch.wrap:
            attend = batch.wrap(attend)
        mixers = {"attend": attend, "recurrence": batch.recurrence} if self.is_recurrent else {"attend": attend}
        with self.autocast():
            states = self.transformer.base_model(
                input_ids=batch.ids[None], position_ids=batch.positions[None], use_cache=False, **mixers
            ).last_hidden_state[0]
        if rows is not None:
            states = states.index_select(0, rows)
        return (states * self.logit_scale).to(self.precision)

    def logits(self, hidden: Tensor) -> Tensor:
        """[P, W] -> [P, rows of the output embedding], with no gradient."""
        return capped(self.output(hidden), self._softcap)

    def autocast(self) -> torch.autocast:
        """Its cache would hold a second copy of all the weights, and each is used only once in a pass."""
        return torch.autocast(self.device.type, self.precision, self.precision != torch.float32, cache_enabled=False)

    def with_weights(self, weights: Mapping[str, Tensor]) -> Self:
        """A copy that holds these weights in place of those with the same names."""
        replacements = {}
        for name, parameter in self.named_parameters():
            if name in weights:
                replacements[parameter] = nn.Parameter(weights[name].detach(), parameter.requires_grad)
        return self.replacing(replacements)

    def replacing(self, replacements: Mapping[Any, Any]) -> Self:
        """A copy in which some modules or parameters are replaced. It shares the config and all other tensors."""
        memo = {id(each): each for each in (*self.parameters(), *self.buffers(), self.transformer.config)}
        memo |= {id(old): new for old, new in replacements.items()}
        return copy.deepcopy(self, memo)

    def checkpoint_activations(self, enabled: bool) -> None:
        """Recompute each layer in the backward pass instead of keeping its activations."""
        if self.tensor_parallel:
            self.tensor_parallel.gathers_twice = not enabled
        self._checkpoints = enabled  # Transformers' own switch needs training mode, which would turn dropout on.
        self._override_layers()

    def compile_layers(self, enabled: bool) -> None:
        """Run the layers under `torch.compile`, if they are of a kind that gains by it. This is for a GPU."""
        enabled = enabled and not (self.tensor_parallel or freezing.is_quantized(self))
        self._compiles = enabled and compiled_layers.suits(self.transformer)
        if self._compiles:
            for module in self.modules():
                if isinstance(module.forward, Override):  # The CPU's layers would break up the compiled graph.
                    del module.forward
        self._override_layers()

    def _override_layers(self) -> None:
        forward = compiled_layers.forward if self._compiles else _own_forward
        if self._checkpoints:
            forward = partial(_checkpointed, forward)
        for layer in self.layers:
            vars(layer).pop("forward", None)
            if forward is not _own_forward:
                vars(layer)["forward"] = Override(layer, forward)


def _own_forward(layer: nn.Module, *arguments: Any, **options: Any) -> Any:
    return type(layer).forward(layer, *arguments, **options)


def _checkpointed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False, **options)
