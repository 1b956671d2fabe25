"""Finding and reading what a model's name stands for: a Hub id, a folder, a run, an adapter or a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.hub import cached_file

from anabranch.core.grammar import ALL_TAGS, CALL_TAGS
from anabranch.distributed.devices import is_out_of_memory
from anabranch.errors import AnabranchError
from anabranch.kernels.check import first_line
from anabranch.model import architecture, checks, lora
from anabranch.model.settings import Lora
from anabranch.storage.files import read_json
from anabranch.storage.outputs import CHECKPOINT_FILE, DEFAULTS_FILE
from anabranch.tokenizer.tokenizer import Tokenizer

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # In the order in which transformers tries them.
# A decoder's own names for its weights, from those that it has beside a vision tower.
_DECODER_NAMES = {r"^language_model\.(?=model\.|lm_head\.)": "", r"^model\.language_model\.": "model."}


class StoredAdapter(NamedTuple):
    base: str
    settings: Lora
    weights: str
    tags: tuple[str, ...]
    base_digest: str | None
    """That of the base's files when the adapter was trained. Adapters that version 0.1.0 saved have none."""
    in_int8: bool
    """Whether the base was in 8 bits when the adapter was trained."""


def locate(name: str | Path) -> str:
    """Return the Hub id or the model's folder. A run's folder stands for its final model."""
    folder = Path(name).expanduser()
    for candidate in (folder, folder / "model"):
        if (candidate / "config.json").exists() or (candidate / lora.CONFIG_FILE).exists():
            return str(candidate)
    if folder.exists():
        raise AnabranchError(f"{name} is not a model folder: it has no config.json.")
    if str(name).startswith((".", "~")) or str(name).count("/") > 1 or folder.is_absolute():
        raise AnabranchError(f"The model folder {name} does not exist.")
    return str(name)


def find_file(name: str | Path, file: str) -> Path | None:
    with loading(name):
        path = cached_file(
            locate(name),
            file,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
    return Path(path) if path else None


def read_adapter(name: str | Path) -> StoredAdapter | None:
    """Read what a LoRA run stored, or return None if the name does not stand for an adapter."""
    path = find_file(name, lora.CONFIG_FILE)
    if path is None:
        return None
    config = read_json(path)
    weights = find_file(name, lora.WEIGHTS_FILE)
    defaults, rows = find_file(name, DEFAULTS_FILE), config.get("trainable_token_indices")
    if not (weights and defaults and isinstance(rows, dict)):
        raise AnabranchError(f"{name} is not a whole adapter of Anabranch's. Merge it into its base model with peft.")
    base = config["base_model_name_or_path"]
    if Path(base).is_absolute() and not Path(base).exists():
        raise AnabranchError(f"{name} is an adapter for {base}, which does not exist. Correct that in {path}.")
    settings = Lora(rank=config["r"], alpha=config["lora_alpha"], targets=sorted(config["target_modules"]))
    tag_count = max(map(len, rows.values())) - 1  # One of the rows belongs to the end token.
    ours = read_json(defaults)
    tags = tuple(ours.get("tags", ALL_TAGS[:tag_count]))
    return StoredAdapter(base, settings, str(weights), tags, ours.get("base"), bool(ours.get("quantize")))


def read_config(name: str | Path) -> Any:
    """The config of the model's text decoder. For an adapter, the model is its base."""
    config = architecture.decoder_config(_read_any_config(name))
    architecture.check_config(config)
    return config


def is_recurrent(name: str | Path) -> bool:
    """Whether the model has recurrent layers. One that cannot be reached is left for loading to report."""
    return bool(find_file(name, "config.json")) and architecture.is_recurrent(_read_any_config(name))


def _read_any_config(name: str | Path) -> Any:
    adapter = read_adapter(name)
    with loading(name):
        return AutoConfig.from_pretrained(locate(adapter.base if adapter else name), trust_remote_code=False)


def read_tokenizer(name: str | Path) -> Any:
    options = {"config": read_config(name)} if read_adapter(name) else {}
    with loading(name):
        tokenizer: Any = AutoTokenizer.from_pretrained(locate(name), trust_remote_code=False, **options)
    if not any(token.isalnum() for token in tokenizer.get_vocab()):  # transformers makes one from the config alone.
        raise AnabranchError(f"The tokenizer of {name} has no words. Its tokenizer.json is missing or empty.")
    return tokenizer


def read_stop_ids(name: str | Path) -> list[int]:
    """The end tokens that the generation config names. A model that has no such file takes those of its config."""
    if path := find_file(name, "generation_config.json"):
        return as_ids(read_json(path).get("eos_token_id"))
    config = _read_any_config(name)
    of_whole, of_text = (as_ids(getattr(each, "eos_token_id", None)) for each in (config, config.get_text_config()))
    return of_whole or of_text


def with_ends(hf_tokenizer: Any, eos_token_id: int | list[int] | None) -> Tokenizer:
    """A tag among a model's end tokens is there to stop the engines that cannot fork, and ends no response here."""
    tags = {token for text, token in hf_tokenizer.get_added_vocab().items() if text in ALL_TAGS + CALL_TAGS}
    return Tokenizer(hf_tokenizer, [token for token in as_ids(eos_token_id) if token not in tags])


def as_ids(eos_token_id: int | list[int] | None) -> list[int]:
    return [eos_token_id] if isinstance(eos_token_id, int) else list(eos_token_id or ())


def weight_files(name: str | Path) -> list[Path]:
    """The files that a model's weights are loaded from, and no others. Those of a Hub id are downloaded."""
    if adapter := read_adapter(name):
        return [*weight_files(adapter.base), Path(adapter.weights)]
    folder = Path(locate(name))
    if (folder / CHECKPOINT_FILE).exists():
        return sorted(folder.glob("*.distcp"))
    for file in _WEIGHT_FILES:
        if path := find_file(name, file):
            return [path]
        if index := find_file(name, f"{file}.index.json"):
            shards = sorted(set(read_json(index)["weight_map"].values()))
            return [path for shard in shards if (path := find_file(name, shard))]
    return []


def read_transformer(name: str | Path, dtype: torch.dtype | None) -> Any:
    """With no `dtype` the weights stay as they are stored: mapped from their files, and not yet read."""
    source = locate(name)
    config = read_config(name)
    options: dict[str, Any] = {"config": config, "output_loading_info": True, "ignore_mismatched_sizes": True}
    if _is_quantised(config):  # No optimiser can move these weights, so the sampler must not use them either.
        config.quantization_config["dequantize"] = True
    has_tower = _read_any_config(name).model_type != config.model_type
    with loading(name), _without_warnings():
        if (Path(source) / CHECKPOINT_FILE).exists():
            from anabranch.model.checkpoint_files import read_weights

            model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
            options |= {"state_dict": read_weights(Path(source)), "dtype": dtype or torch.float32}
            loaded = model_class.from_pretrained(None, **options)
        else:
            options |= {"dtype": dtype or "auto", "trust_remote_code": False}
            if has_tower:
                options["key_mapping"] = _DECODER_NAMES
            loaded = AutoModelForCausalLM.from_pretrained(source, **options)
    transformer, report = loaded
    if has_tower:
        _describe_as_decoder(transformer)
    if has_tower or getattr(config, "tie_word_embeddings", False):
        # The files may hold a head of its own, as after a merge in peft. Resizing would tie it, and so destroy it.
        head, embeddings = transformer.get_output_embeddings(), transformer.get_input_embeddings()
        transformer.config.tie_word_embeddings = head.weight is embeddings.weight
    checks.check_weights(name, transformer, report)
    return transformer


def _is_quantised(config: Any) -> bool:
    """Whether the weights are in a format that models are first published in, as gpt-oss and DeepSeek-V3 are."""
    return (getattr(config, "quantization_config", None) or {}).get("quant_method") in checks.DEQUANTISED_FORMATS


def _describe_as_decoder(transformer: Any) -> None:
    """Make it save as a model that never had a tower. Otherwise transformers would give back the weights' old names."""
    transformer._weight_conversions = None
    transformer.config.architectures = [type(transformer).__name__]


@contextmanager
def loading(name: str | Path) -> Iterator[None]:
    """Give a plain message for whatever a library raises on reading a model's files, which may be any exception."""
    try:
        with quiet():
            yield
    except Exception as error:
        if isinstance(error, AnabranchError) or is_out_of_memory(error):
            raise
        raise AnabranchError(f"Cannot load the model '{name}' from a folder or the Hub: {first_line(error)}") from None


@contextmanager
def quiet() -> Iterator[None]:
    """Hide transformers' progress bars for reading and writing weights, which would garble ours."""
    logging = transformers.utils.logging
    previous = logging.set_tqdm_hook(lambda tqdm, args, options: tqdm(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Hide transformers' table of misfit tensors, which says that they were initialised anew."""
    logging = transformers.utils.logging
    previous = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(previous)
