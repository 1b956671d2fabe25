"""Which transformers architectures the graph can express."""

from array import array
from typing import Any, NoReturn

import torch

from anabranch.core.graph import Segment, SegmentSlice
from anabranch.errors import AnabranchError
from anabranch.kernels.attention import IMPLEMENTATION, TiledAttention
from anabranch.kernels.check import outputs_agree
from anabranch.model.network import Batch, Network

_UNLIMITED = 2**31


def check_config(config: Any) -> None:
    """Refuse an architecture whose config already shows that it cannot work, before any weights are loaded."""
    if getattr(config, "is_encoder_decoder", False):
        _refuse(config, "it has an encoder")
    others = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if others:
        _refuse(config, f"it has {' and '.join(sorted(others))} layers, whose state cannot fork and join")
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):  # Some models have one set for each kind of layer.
        if isinstance(parameters, dict) and parameters.get("rope_type") in ("dynamic", "longrope"):
            _refuse(config, f"its {parameters['rope_type']} rotary scaling depends on what else is in the batch")
    if getattr(config, "attn_logit_softcapping", None) or getattr(config, "final_logit_softcapping", None):
        _refuse(config, "it caps its logits")


def context_length(config: Any) -> int:
    """The most tokens that a prompt and its response may have together. A sliding window must hold them all."""
    windowed = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) if windowed else None
    return min(getattr(config, "max_position_embeddings", None) or _UNLIMITED, window or _UNLIMITED)


@torch.no_grad()
def install_attention(network: Network) -> None:
    """Switch to graph attention, and check on a small fork that the model still computes what it did.

    The check catches what a config does not show, such as recurrent layers, attention sinks and ALiBi.
    """
    transformer = network.transformer
    device = network.device
    if not transformer._supports_attention_backend:
        _refuse(transformer.config, "its attention cannot be replaced")
    prefix = Segment([3, 1, 4])
    sibling = Segment([1, 5, 9, 2], [prefix])
    branch = Segment([6, 5, 3], [prefix])
    last = slice(-len(branch.ids), None)
    with network.autocast():
        expected = transformer(torch.tensor([prefix.ids + branch.ids], device=device), use_cache=False).logits[0, last]
    if not expected.isfinite().all():
        raise AnabranchError("The model's logits are not finite: its weights are damaged, or overflow this precision.")
    rows = {prefix: array("q", [0, 1, 2]), sibling: array("q", [3, 4, 5, 6]), branch: array("q", [7, 8, 9])}
    slices = [SegmentSlice(segment, 0, len(segment.ids)) for segment in rows]
    batch = Batch.of(slices, TiledAttention(slices, rows, device), device)
    transformer.set_attn_implementation(IMPLEMENTATION)
    try:
        found = network.output(network.hidden(batch, None)[last].to(network.output.weight.dtype))
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        _refuse(transformer.config, f"it does not run under graph attention ({error})")
    if not outputs_agree(found, expected, network.precision):
        _refuse(transformer.config, "it is not a plain causal decoder: its logits change under graph attention")


def _refuse(config: Any, reason: str) -> NoReturn:
    name = (config.architectures or [config.model_type])[0]
    raise AnabranchError(
        f"Anabranch cannot run {name}: {reason}. Use a full-attention decoder, such as Llama or Qwen3."
    )
