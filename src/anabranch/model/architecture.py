"""Which transformers architectures the graph can express."""

from typing import Any, NoReturn

import torch

from anabranch.core.grammar import ALLOW_ALL
from anabranch.core.graph import Segment
from anabranch.core.scoring import Example
from anabranch.errors import AnabranchError
from anabranch.kernels.attention import IMPLEMENTATION
from anabranch.model.network import Network
from anabranch.training.packing import pack

_UNLIMITED = 2**31


def check_config(config: Any) -> None:
    """Refuse what can be told before any weights are loaded."""
    if getattr(config, "is_encoder_decoder", False):
        _refuse(config, "it has an encoder")
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        _refuse(config, f"it has {' and '.join(sorted(other))} layers, whose state cannot fork and join")
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if (kind := parameters.get("rope_type")) in ("dynamic", "longrope"):
            _refuse(config, f"its {kind} rotary scaling depends on what else is in the batch")
    if getattr(config, "attn_logit_softcapping", None) or getattr(config, "final_logit_softcapping", None):
        _refuse(config, "it caps its logits")


def context_length(config: Any) -> int:
    """Most tokens in a prompt and its response. A sliding window must hold them all."""
    windowed = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) if windowed else None
    return min(getattr(config, "max_position_embeddings", None) or _UNLIMITED, window or _UNLIMITED)


@torch.no_grad()
def install_attention(network: Network) -> None:
    """Switch to graph attention, and prove on a small fork that the model still computes what it did.

    The proof catches what a config does not tell: recurrent or convolutional layers, attention sinks, ALiBi.
    """
    transformer, device = network.transformer, network.device
    if not transformer._supports_attention_backend:
        _refuse(transformer.config, "its attention cannot be replaced")
    prefix, sibling, own = Segment([3, 1, 4]), [1, 5, 9, 2], [6, 5, 3]
    with torch.autocast(device.type, network.precision, enabled=network.precision != torch.float32):
        expected = transformer(torch.tensor([prefix.ids + own], device=device), use_cache=False).logits[0, -len(own) :]
    body = [Segment(sibling, [prefix]), Segment(own, [prefix])]
    rows = list(range(len(sibling), len(sibling) + len(own)))
    batch, targets = pack([Example("probe", prefix, body, rows, own, [ALLOW_ALL] * len(own), 1.0)], device)
    transformer.set_attn_implementation(IMPLEMENTATION)
    try:
        found = network.output(network.hidden(batch, targets.predictors).to(network.output.weight.dtype))
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        _refuse(transformer.config, f"it does not run under graph attention ({error})")
    tolerance = 1e-4 if network.precision == torch.float32 else 0.1
    if not (found.float() - expected.float()).norm() <= tolerance * expected.float().norm():
        _refuse(transformer.config, "it is not a plain causal decoder: its logits change under graph attention")


def _refuse(config: Any, reason: str) -> NoReturn:
    name = (config.architectures or [config.model_type])[0]
    raise AnabranchError(
        f"Anabranch cannot run {name}: {reason}. Use a full-attention decoder, such as Llama or Qwen3."
    )
