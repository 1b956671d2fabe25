"""The root module: a transformers backbone that is handed positions and visibility, and the chunked head."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from anabranch.core.graph import SegmentSlice
from anabranch.distributed.devices import keep_freed_memory
from anabranch.kernels.attention import Attend, Heads, TiledAttention
from anabranch.kernels.cpu import attention as cpu_attention
from anabranch.kernels.cpu import training_layers
from anabranch.kernels.cuda import flex
from anabranch.kernels.kv_pool import as_tensor
from anabranch.kernels.layers import Override
from anabranch.model import head
from anabranch.model.head import Bans, Targets


@dataclass(frozen=True)
class Batch:
    """The tokens of one forward pass, in one row with no padding."""

    ids: Tensor  # [T]
    positions: Tensor  # [T]
    attend: Attend
    wrap: Callable[[Attend], Attend] | None = None
    """Goes around `attend`, or around the kernel that takes its place."""

    @classmethod
    def of(cls, slices: Sequence[SegmentSlice], attend: Attend, device: torch.device) -> Self:
        ids, positions = tokens_of(slices)
        return cls(as_tensor(ids).to(device), as_tensor(positions).to(device), attend)


def tokens_of(slices: Sequence[SegmentSlice]) -> tuple["array[int]", "array[int]"]:
    """Their ids and positions."""
    ids, positions = array("q"), array("q")
    for segment, start, stop in slices:
        ids.extend(segment.ids[start:stop])
        positions.extend(range(segment.start + start, segment.start + stop))
    return ids, positions


def _fastest(attend: Attend, heads: Heads) -> Attend:
    """The device's own kernel in place of a training batch's tiles, where it has one that has passed its check."""
    if not isinstance(attend, TiledAttention):
        return attend
    slices, device = attend.slices, heads.device
    if device.type == "cpu" and cpu_attention.available(heads):
        return cpu_attention.CpuAttention(slices, attend.keys, device)
    pays = sum(stop - start for _, start, stop in slices) >= 2 * flex.BLOCK  # Compiling it takes a while.
    if device.type == "cuda" and pays and flex.available(heads):
        return flex.FlexAttention(slices, attend.keys, device)
    return attend


class Network(nn.Module):
    """`precision` is that of the matrix products; the weights may be kept in a higher one."""

    def __init__(self, transformer: Any, precision: torch.dtype) -> None:
        super().__init__()
        self.transformer = transformer.eval()  # Dropout would part the trainer from the sampler.
        self.precision = precision
        if self.device.type == "cpu":
            keep_freed_memory()
        training_layers.install(transformer)
        config = transformer.config
        queries = config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // queries
        self._head_shape: tuple[int, int, int] = queries, getattr(config, "num_key_value_heads", None) or queries, width
        # Cohere multiplies its logits, and Granite divides them.
        self._logit_scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)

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
        return [module for module in self.modules() if names & {kind.__name__ for kind in type(module).__mro__}]

    @property
    def heads(self) -> Heads:
        return Heads(*self._head_shape, self.precision, self.device)

    def forward(self, batch: Batch, targets: Targets, bans: Bans) -> Tensor:
        """The targets' log-probabilities, [P]."""
        # Under LoRA, peft's wrapper gives the weight with the trained rows in it, and hides the bias.
        weight, bias = self.output.weight, getattr(self.output, "original_module", self.output).bias
        return head.logprobs(self.hidden(batch, targets.predictors), weight, bias, targets, bans)

    def hidden(self, batch: Batch, rows: Tensor | None) -> Tensor:
        """The input of the output embedding at some of the batch's rows or at all, [P, W]."""
        attend = _fastest(batch.attend, self.heads)
        attend = batch.wrap(attend) if batch.wrap else attend
        with torch.autocast(self.device.type, self.precision, enabled=self.precision != torch.float32):
            states = self.transformer.base_model(
                input_ids=batch.ids[None], position_ids=batch.positions[None], use_cache=False, attend=attend
            ).last_hidden_state[0]
        return ((states if rows is None else states.index_select(0, rows)) * self._logit_scale).to(self.precision)

    def checkpoint_activations(self, enabled: bool) -> None:
        """Recompute each layer in the backward pass instead of keeping its activations."""
        for layer in self.layers:
            # Transformers' own switch works only in training mode, which would also turn dropout on.
            vars(layer).pop("forward", None)
            if enabled:
                vars(layer)["forward"] = Override(layer, _checkpointed)


def _checkpointed(layer: nn.Module, *arguments: Any, **options: Any) -> Any:
    forward = partial(type(layer).forward, layer)
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False, **options)
