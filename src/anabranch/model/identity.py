"""Digests of everything about a model that decides what it samples.

An identity is a dict of strings, so that a message can name the part that changed. It leaves out whatever differs
between a model in memory and the same model saved and loaded again, and whatever a library's upgrade would add.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from anabranch.distributed.devices import precision_name
from anabranch.model import freezing, lora, sources
from anabranch.model.network import Network
from anabranch.storage.identity import digest
from anabranch.tokenizer.tokenizer import Tokenizer

_VALUES_AT_ONCE = 2**22

# These keys of a config say where it came from, how it was stored or initialised, or what a call returns.
_IGNORED_CONFIG_KEYS = frozenset(
    {
        "_name_or_path",
        "architectures",
        "auto_map",
        "bos_token_id",
        "dtype",
        "eos_token_id",
        "initializer_range",
        "output_attentions",
        "output_hidden_states",
        "pad_token_id",
        "return_dict",
        "torch_dtype",
        "transformers_version",
        "use_cache",
    }
)


def loaded_identity(network: Network, tokenizer: Tokenizer, weights: Iterable[tuple[str, Tensor]]) -> dict[str, str]:
    """It reads every weight, and is the same on any device and any number of ranks."""
    return {
        "weights": _weights_digest(weights),
        **_without_weights(network.transformer.config, lora.scales(network), tokenizer),
        "precision": _describe_precision(network),
    }


def earliest_digest(weights: Iterable[tuple[str, Tensor]]) -> str:
    """The digest that the earliest folders stored, which covers only a sample of each weight. It must not change."""
    state = hashlib.blake2b(digest_size=8)
    for _, weight in weights:
        state.update(weight.flatten()[:: weight.numel() // 997 + 1].float().cpu().numpy().tobytes())
    return state.hexdigest()


def stored_identity(name: str | Path) -> dict[str, str]:
    """The identity of a model's files, without building the model. It cannot be compared with `loaded_identity`."""
    return {"weights": weight_files_digest(name)} | identity_without_weights(name)


def identity_without_weights(name: str | Path) -> dict[str, str]:
    """The part of `stored_identity` that needs only the model's small files."""
    adapter = sources.read_adapter(name)
    scales = [adapter.settings.alpha / adapter.settings.rank] if adapter else []
    tokenizer = sources.with_ends(sources.read_tokenizer(name), sources.read_stop_ids(name))
    return _without_weights(sources.read_config(name), scales, tokenizer)


def weight_files_digest(name: str | Path) -> str:
    """Digest every byte of the files that a model's weights are loaded from."""
    digests = []
    for path in sources.weight_files(name):
        with sources.loading(name), path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return _json_digest(digests)


def _weights_digest(weights: Iterable[tuple[str, Tensor]]) -> str:
    """Digest every value as fp32, so that neither the device nor the dtype that holds it counts."""
    digests = {}
    for name, weight in weights:
        state = hashlib.sha256()
        for chunk in weight.detach().flatten().split(_VALUES_AT_ONCE):
            state.update(chunk.cpu().float().numpy().data)
        digests[name] = state.hexdigest()
    return _json_digest(digests)


def _without_weights(config: Any, lora_scales: Iterable[float], tokenizer: Tokenizer) -> dict[str, str]:
    """The config counts where it differs from its family's defaults, with the factors on any adapters' outputs."""
    changed = _changed_settings(_as_json(config.to_dict()), _as_json(type(config)().to_dict()))
    return {
        "config": _json_digest([config.model_type, changed, sorted(set(lora_scales))]),
        "tokenizer": _tokenizer_digest(tokenizer),
        "end_tokens": " ".join(map(str, tokenizer.grammar.ends)),
    }


def _tokenizer_digest(tokenizer: Tokenizer) -> str:
    hf_tokenizer = tokenizer.hf
    parts = {
        "vocabulary": sorted(hf_tokenizer.get_vocab().items()),
        "chat_template": hf_tokenizer.chat_template,
        "bos_token": hf_tokenizer.bos_token,
        "pad_token": hf_tokenizer.pad_token,
        # This shows what the post-processor adds. Its own description changes when it is saved and loaded.
        "empty_text": hf_tokenizer.encode(""),
    }
    parts["added_tokens"] = [
        [token.content, token.special, token.normalized, token.lstrip, token.rstrip, token.single_word]
        for token_id, token in sorted(hf_tokenizer.added_tokens_decoder.items())
        if token_id not in tokenizer.grammar.ends  # Saving makes the first end token a special one.
    ]
    if hf_tokenizer.is_fast:
        pipeline = json.loads(hf_tokenizer.backend_tokenizer.to_str())
        for step in ("normalizer", "pre_tokenizer", "model", "decoder"):
            parts[step] = _without_unset_options(pipeline[step])
    return _json_digest(parts)


def _describe_precision(network: Network) -> str:
    """For example "bf16", or "bf16 with fp32 weights". Weights that are kept narrower without loss change no result."""
    compute = network.precision
    others = sorted({precision_name(each.dtype) for each in network.parameters() if each.itemsize > compute.itemsize})
    others += ["int8"] if freezing.is_quantized(network) else []
    return precision_name(compute) + (f" with {' and '.join(others)} weights" if others else "")


def _json_digest(value: Any) -> str:
    return digest(json.dumps(value, sort_keys=True))


def _as_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as a file would hold them: tuples become lists, and 10000 is the same as 10000.0."""
    return json.loads(json.dumps(settings, default=str), parse_int=float)


def _changed_settings(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    changed = {}
    for key, value in settings.items():
        default = defaults.get(key)
        if key in _IGNORED_CONFIG_KEYS or value == default:
            continue
        if not (isinstance(value, dict) and isinstance(default, dict)):
            changed[key] = value
        elif nested := _changed_settings(value, default):
            changed[key] = nested
    return changed


def _without_unset_options(step: Any) -> Any:
    """Drop the options that are off, since that is how a new version of `tokenizers` adds one."""
    if isinstance(step, list):
        return [_without_unset_options(each) for each in step]
    if isinstance(step, dict):
        return {key: _without_unset_options(value) for key, value in step.items() if value}
    return step
