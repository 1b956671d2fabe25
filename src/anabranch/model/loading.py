"""Loads a model, or only its tokenizer or defaults, from a folder or the Hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from anabranch.errors import AnabranchError
from anabranch.files import check_version, read_json
from anabranch.model import sources
from anabranch.model.codec import Codec
from anabranch.model.devices import choose_device, choose_precision
from anabranch.model.model import VERSION, Model, codec_of
from anabranch.model.settings import Lora
from anabranch.model.sharding import Layout
from anabranch.settings import Prompt, Sampling


def load_model(name: str | Path, *, device: str = "auto", precision: str = "auto", trainable: bool = False) -> Model:
    """Load from a folder or the Hub. A trainable model keeps fp32 weights, whatever precision it computes in.

    A LoRA run's adapter is merged into its base model, unless the model is to be trainable.
    """
    where = choose_device(device)
    dtype, stored = choose_precision(precision, where), sources.read_adapter(name)
    if trainable:
        return load_for_training(name, where, dtype, lora=stored.settings if stored else None)
    return _load(name, where, dtype, dtype)


def load_for_training(
    name: str | Path,
    where: torch.device | Layout,
    precision: torch.dtype,
    *,
    tags: Sequence[str] = (),
    lora: Lora | None = None,
    seed: int = 0,
) -> Model:
    """With `lora`, a stored adapter trains on; without, it is merged and all weights train. `tags` are added."""
    stored = sources.read_adapter(name)
    base = stored.base if stored and lora else name
    # Sharding converts a layer at a time, unless an adapter has to be merged first, which rounding would spoil.
    as_stored = isinstance(where, Layout) and (lora or not stored)
    dtype = precision if lora else torch.float32
    model = _load(base, where, precision, None if as_stored else dtype)
    for table in (model.network.transformer.get_input_embeddings(), model.network.output):
        table.to(dtype)  # The rows that are derived from these must not depend on how they were stored.
    for wanted in (stored.tags if stored else (), tags):
        if not model.codec.grammar.has(wanted):
            model.add_tags(wanted)
    if lora:
        source = sources.locate(base)
        model.adapt(lora, str(Path(source).resolve()) if Path(source).exists() else source, seed)
    if model.adapter and stored:
        if stored.settings != model.adapter.settings:
            raise AnabranchError(f"{name} is an adapter with {stored.settings}, so model.lora must say the same.")
        model.adapter.load(stored.weights)
    model.prompt, model.sampling = read_defaults(name) or (model.prompt, model.sampling)
    if isinstance(where, Layout):
        model.shard(where)
    return model


def _load(name: str | Path, where: torch.device | Layout, precision: torch.dtype, dtype: torch.dtype | None) -> Model:
    """`dtype` is that of the weights."""
    if stored := sources.read_adapter(name):
        model = _load(stored.base, where, precision, dtype)
        if stored.tags:
            model.add_tags(stored.tags)
        model.adapt(stored.settings, stored.base)
        assert model.adapter is not None
        model.adapter.load(stored.weights)
        model.merge_adapter()
    else:
        transformer = sources.read_transformer(name, dtype)
        transformer.generation_config = _generation_config(name, transformer.config)
        if not isinstance(where, Layout):
            transformer.to(where)
        model = Model(transformer, sources.read_tokenizer(name), precision, for_sharding=isinstance(where, Layout))
    model.prompt, model.sampling = read_defaults(name) or (model.prompt, model.sampling)
    return model


def load_codec(name: str | Path) -> Codec:
    """A model's tokenizer alone."""
    return codec_of(sources.read_tokenizer(name), _generation_config(name, None))


def as_model(model: Model | str | Path) -> Model:
    """One that an engine can sample from."""
    if not isinstance(model, Model):
        return load_model(model)
    return model.for_sampling() if model.adapter else model


def read_defaults(name: str | Path) -> tuple[Prompt, Sampling] | None:
    """The prompt and sampling that a model was saved with, if Anabranch saved it."""
    if (path := sources.find_file(name, sources.DEFAULTS_FILE)) is None:
        return None
    stored = read_json(path)
    check_version(stored.get("version"), VERSION, path)
    sampling = stored.get("sampling", {}) | {"join": stored.get("join", "merge")}
    return Prompt.parse(stored.get("prompt", {}), f"{path}: prompt"), Sampling.parse(sampling, f"{path}: sampling")


def _generation_config(name: str | Path, otherwise: Any) -> GenerationConfig:
    """Only the end tokens: what else a model's maker chose must not reach sampling."""
    path = sources.find_file(name, "generation_config.json")
    stops = read_json(path).get("eos_token_id") if path else getattr(otherwise, "eos_token_id", None)
    return GenerationConfig(eos_token_id=stops)
