"""What a transformers config says about its architecture: whether the graph can express it, and within what limits."""

import math
from typing import Any, NoReturn

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, Cache

from anabranch.errors import AnabranchError

_UNLIMITED = 2**31
_NO_LIMIT = (0, math.inf)
_ATTENTION = {"full_attention", "sliding_attention", "attention"}
_RECURRENT = {"linear_attention", "conv", "mamba", "hybrid"}
_NO_MIXING = {"mlp", "moe"}
# These show in a family's code and not in its config. `self_check` would find most of them, but only after loading.
_KNOWN_OBSTACLES = {
    "it was built as an encoder": "bert bert-generation camembert data2vec-text electra ernie modernbert-decoder "
    "roberta roberta-prelayernorm roc_bert xlm-roberta xlm-roberta-xl xmod",
    "it attends twice in each layer": "diffllama",
    "it uses a layer more than once": "dory hrm_text zamba zamba2",
    "its recurrent layers cannot go on from a copied state": "jamba recurrent_gemma zaya",
    "it only drafts tokens for another model": "gemma4_assistant gemma4_unified_assistant",
    "it learns its attention mask": "doge",
    "it has lightning attention": "minimax",
    "it has no attention at all": "xlstm",
    "it groups bytes into patches": "blt",
    "it reads images or sound inside its decoder": "emu3 git mllama phi4_multimodal",
    "its layers do not pass arguments on to their attention": "falcon nemotron stablelm",
}


def decoder_config(config: Any) -> Any:
    """For a model with a vision or audio tower, the config of its text decoder. For any other, the config itself."""
    text = getattr(config, "text_config", None)
    if type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING or _known_obstacle(config):
        return config
    for name in ("tie_word_embeddings", "quantization_config", "dtype"):
        if getattr(config, name, None) is not None:
            setattr(text, name, getattr(config, name))
    return text


def check_config(config: Any) -> None:
    """Refuse an architecture whose config already shows that it cannot work, before any weights are loaded."""
    if reason := _known_obstacle(config):
        refuse(config, reason)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        refuse(config, "transformers has no causal language model for its text alone")
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if not model_class._can_set_attn_implementation():
        refuse(config, "its attention cannot be replaced")
    text = config.get_text_config()
    kinds = _layer_types(text)
    if others := kinds - _ATTENTION - _RECURRENT - _NO_MIXING:
        refuse(config, f"it has {' and '.join(sorted(others))} layers")
    if kinds == {"linear_attention"} and not hasattr(text, "num_attention_heads"):
        refuse(config, "it has no attention at all")
    if kinds & _RECURRENT and not hasattr(Cache, "is_recording_past"):
        refuse(config, "its recurrent layers need a newer transformers, such as 5.27")
    if tuple(getattr(text, "time_step_limit", None) or _NO_LIMIT) != _NO_LIMIT:
        refuse(config, "transformers applies its time_step_limit in training and not in decoding")


def _known_obstacle(config: Any) -> str | None:
    if getattr(config, "is_encoder_decoder", False):
        return "it has an encoder"
    return next((reason for reason, names in _KNOWN_OBSTACLES.items() if config.model_type in names.split()), None)


def is_recurrent(config: Any) -> bool:
    """Whether some layers carry a state from token to token, in place of keys and values."""
    return not _RECURRENT.isdisjoint(_layer_types(config.get_text_config()))


def _layer_types(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ())


def context_length(config: Any) -> int:
    """The most tokens that a prompt and its response may have together."""
    config = config.get_text_config()
    limits = [getattr(config, "max_position_embeddings", None) or _UNLIMITED]
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):  # Some models have one set for each kind of layer.
        # One longer sequence would change the rotation of every token in its batch.
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            limits.append(parameters["original_max_position_embeddings"])
    return min(limits)


def typical_heads(config: Any) -> tuple[int, int, int]:
    """The numbers of query heads and of key-value heads, and their width, as most families state them."""
    config = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
    queries = config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // queries
    return queries, getattr(config, "num_key_value_heads", None) or queries, width


def logit_scale(config: Any) -> float:
    """Cohere and Falcon-H1 multiply their logits, and Granite divides them."""
    multiplier: float = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1
    return multiplier / (getattr(config, "logits_scaling", None) or 1)


def refuse(config: Any, reason: str) -> NoReturn:
    name = (config.architectures or [config.model_type])[0]
    raise AnabranchError(f"Anabranch cannot run {name}: {reason}. docs/models.md lists the families that it can.")
