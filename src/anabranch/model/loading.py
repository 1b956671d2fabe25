"""Loads a model, or only its tokenizer or defaults, from a folder or the Hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from anabranch.core.settings import Prompt, Sampling
from anabranch.distributed.devices import choose_device, choose_precision
from anabranch.distributed.mesh import Mesh
from anabranch.errors import AnabranchError, check_version
from anabranch.model import sources
from anabranch.model.model import VERSION, Model, tokenizer_of
from anabranch.model.settings import Lora
from anabranch.storage.files import read_json
from anabranch.tokenizer.tokenizer import Tokenizer


def load_model(name: str | Path, *, device: str = "auto", precision: str = "auto", trainable: bool = False) -> Model:
    """Load from a folder or the Hub. A trainable model keeps fp32 weights, whatever precision it computes in.

    A LoRA run's adapter is merged into its base model, unless the model is to be trainable.
    """
    mesh = Mesh(choose_device(device))
    dtype, stored = choose_precision(precision, mesh.device), sources.read_adapter(name)
    if trainable:
        return load_for_training(name, mesh, dtype, lora=stored.settings if stored else None)
    return _load(name, mesh, dtype, dtype)


def load_for_training(
    name: str | Path,
    mesh: Mesh,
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
    as_stored = mesh.sharded and (lora or not stored)
    dtype = precision if lora else torch.float32
    model = _load(base, mesh, precision, None if as_stored else dtype)
    for table in (model.network.transformer.get_input_embeddings(), model.network.output):
        table.to(dtype)  # The rows that are derived from these must not depend on how they were stored.
    for wanted in (stored.tags if stored else (), tags):
        if not model.tokenizer.grammar.has(wanted):
            model.add_tags(wanted)
    if lora:
        source = sources.locate(base)
        model.adapt(lora, str(Path(source).resolve()) if Path(source).exists() else source, seed)
    if model.adapter and stored:
        if stored.settings != model.adapter.settings:
            raise AnabranchError(f"{name} is an adapter with {stored.settings}, so model.lora must say the same.")
        model.adapter.load(stored.weights)
    model.prompt, model.sampling = read_defaults(name) or (model.prompt, model.sampling)
    if mesh.sharded:
        model.shard(mesh)
    return model


def _load(name: str | Path, mesh: Mesh, precision: torch.dtype, dtype: torch.dtype | None) -> Model:
    """`dtype` is that of the weights."""
    if stored := sources.read_adapter(name):
        model = _load(stored.base, mesh, precision, dtype)
        if stored.tags:
            model.add_tags(stored.tags)
        model.adapt(stored.settings, stored.base)
        assert model.adapter is not None
        model.adapter.load(stored.weights)
        model.merge_adapter()
    else:
        transformer = sources.read_transformer(name, dtype)
        transformer.generation_config = _generation_config(name, transformer.config)
        if not mesh.sharded:
            transformer.to(mesh.device)
        model = Model(transformer, sources.read_tokenizer(name), precision, for_sharding=mesh.sharded)
    model.prompt, model.sampling = read_defaults(name) or (model.prompt, model.sampling)
    return model


def load_tokenizer(name: str | Path) -> Tokenizer:
    """A model's tokenizer alone."""
    return tokenizer_of(sources.read_tokenizer(name), _generation_config(name, None))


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
