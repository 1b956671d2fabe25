"""Adds to a saved model the names that transformers 4 reads. It would ignore those of 5, and rotate wrongly."""

import copy
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from anabranch.storage.files import read_json, write_json


def add_to_config(path: Path, config: Any) -> None:
    """Families differ in their older names. One is the family's if transformers 5 reads the same config with it."""

    def as_read(settings: dict[str, Any]) -> dict[str, Any]:
        return type(config).from_dict(copy.deepcopy(settings)).to_dict()

    stored, settings = read_json(path), config.to_dict()
    meant = as_read(settings)
    aliases = {alias: settings[name] for alias, name in config.attribute_map.items() if name in settings}
    for name, value in (aliases | _rotary_names(settings)).items():
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # A family may object to another's name.
            if as_read(settings | {name: value}) == meant:
                stored[name] = settings[name] = value
    write_json(path, stored)


def _rotary_names(settings: dict[str, Any]) -> dict[str, Any]:
    by_layer = settings.get("rope_parameters") or {}
    scaling = dict(by_layer.get("full_attention") or by_layer)
    base, share = scaling.pop("rope_theta", None), scaling.pop("partial_rotary_factor", None)
    if base is None:
        return {}
    names = {
        "rope_theta": base,
        "rotary_emb_base": base,
        "rope_local_base_freq": (by_layer.get("sliding_attention") or {}).get("rope_theta"),
        "partial_rotary_factor": share,
        "rotary_pct": share,
    }
    # Some families count these keys, and refuse one that says again what another does.
    repeated = settings.keys() | ({"rope_type"} if "type" in scaling else set())
    own = {key: value for key, value in scaling.items() if key not in repeated}
    is_scaled = scaling.get("rope_type", "default") != "default"
    return {name: value for name, value in names.items() if value} | {"rope_scaling": own if is_scaled else None}


def add_to_tokenizer(path: Path, hf_tokenizer: Any) -> None:
    settings = read_json(path) | {"model_input_names": hf_tokenizer.model_input_names}
    settings["clean_up_tokenization_spaces"] = False  # Otherwise "x != y" would be decoded as "x!= y".
    if settings["tokenizer_class"] == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if not hf_tokenizer.encode(""):  # Llama's and Gemma's classes would add one.
        settings["add_bos_token"] = False
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    write_json(path, settings)
