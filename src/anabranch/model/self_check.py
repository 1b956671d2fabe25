"""Switches a network to graph attention, and checks on a small fork that it still computes what it did.

The check catches what a config does not show, so that an unknown architecture is refused and is never silently wrong.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from anabranch.core.graph import Segment
from anabranch.distributed.devices import is_out_of_memory
from anabranch.errors import AnabranchError
from anabranch.kernels.attention import TiledAttention
from anabranch.kernels.check import first_line, outputs_agree
from anabranch.kernels.interface import IMPLEMENTATION, Heads, Unsupported, Variant, end_to_end
from anabranch.kernels.recurrence import StatePool
from anabranch.model import architecture
from anabranch.model.network import Batch, LayerShapes, Network

# On tokens that mean nothing, a real model magnifies rounding so much that it would fail.
_TEXT = "We know that 12+34=46 and that 57+89=146, so the sum of all four numbers is 192."
_PREFIX, _BRANCH, _TIP, _SIBLING = slice(0, 8), slice(8, 20), slice(20, 21), slice(21, 28)
_SHORT_WINDOW = 11
_HEAD_TOLERANCE = 0.02  # This allows for the rounding of half precision.


@torch.no_grad()
def install_attention(network: Network, hf_tokenizer: Any) -> None:
    """The check also shows the shapes of the network's layers, which families state in too many ways to read."""
    config = network.transformer.config
    text = islice(cycle(hf_tokenizer.encode(_TEXT)), _SIBLING.stop)
    ids = [token % config.vocab_size for token in text]  # A tokenizer that does not fit is refused later.
    try:
        with _short_windows(network.transformer), network.local_weights():
            expected = _as_transformers_computes(network, ids)
            found, network.shapes = _on_a_fork(network, ids)
    except Unsupported as error:
        architecture.refuse(config, str(error))
    except Exception as error:  # This is a stranger's code, which was written for other arguments.
        if isinstance(error, AnabranchError) or is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {first_line(error)}"
        architecture.refuse(config, f"its layers fail under graph attention ({cause})")
    if not outputs_agree(found, expected, network.precision):
        architecture.refuse(config, "its tokens see each other, or their positions, in a way that the graph does not")


def _as_transformers_computes(network: Network, ids: list[int]) -> Tensor:
    """The logits of the branch and the tip, when they follow the prefix in a plain sequence."""
    transformer = network.transformer
    transformer.set_attn_implementation("eager")  # The faster ones leave out soft-capping.
    inputs = torch.tensor([ids[: _TIP.stop]], device=network.device)
    with network.autocast():
        logits = transformer(inputs, use_cache=False).logits[0].float()
        if not logits.isfinite().all():
            raise AnabranchError(
                "The model's logits are not finite: its weights are damaged, or overflow this precision."
            )
        ours = network.logits(
            transformer.base_model(inputs, use_cache=False).last_hidden_state[0] * network.logit_scale
        )
    if ours.shape != logits.shape or (ours - logits).norm() > _HEAD_TOLERANCE * logits.norm():
        raise Unsupported("its head does more than to project, scale and cap")
    return logits[_BRANCH.start :]


def _on_a_fork(network: Network, ids: list[int]) -> tuple[Tensor, LayerShapes]:
    """The same logits, with a sibling in the way."""
    prefix = Segment(ids[_PREFIX])
    branch = Segment(ids[_BRANCH], [prefix])
    slices, keys = end_to_end([prefix, Segment(ids[_SIBLING], [prefix]), branch, Segment(ids[_TIP], [branch])])
    tiled, states = TiledAttention(slices, keys, network.device), StatePool()
    heads: dict[int, Heads] = {}
    ranks = network.tensor_parallel.size if network.tensor_parallel else 1  # Each sees only its share of the heads.

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        if layer in heads:
            raise Unsupported("a layer attends more than once for each token")
        if key.shape != value.shape:
            raise Unsupported("its values are wider than its keys")
        _, groups, width = key.shape
        heads[layer] = Heads(ranks * query.shape[1], ranks * groups, width, key.dtype, key.device, variant.features)
        return tiled(layer, query, key, value, variant)

    network.transformer.set_attn_implementation(IMPLEMENTATION)
    batch = Batch.of(slices, keys, attend, network.device, states)
    hidden = network.hidden(batch, None)[keys[branch][0] :]
    if not heads:
        raise Unsupported("it has no attention that can be replaced")
    state_bytes = sum(part.nbytes for layer in states.values() for part in layer[len(ids) - 1].values())
    return network.logits(hidden.to(network.output.weight.dtype)), LayerShapes(heads, state_bytes)


@contextmanager
def _short_windows(transformer: Any) -> Iterator[None]:
    """Shorten every sliding window, so that a few tokens show how the model applies them."""
    owners = [each for each in (transformer.config, *transformer.modules()) if getattr(each, "sliding_window", None)]
    windows = [each.sliding_window for each in owners]
    for each in owners:
        each.sliding_window = _SHORT_WINDOW
    try:
        yield
    finally:
        for each, window in zip(owners, windows, strict=True):
            each.sliding_window = window
