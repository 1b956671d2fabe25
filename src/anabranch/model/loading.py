"""Loads a model, or only its tokenizer or defaults, from a folder or the Hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from anabranch.core.progress import log
from anabranch.core.settings import Prompt, Sampling
from anabranch.distributed.devices import choose_device, choose_precision
from anabranch.distributed.mesh import Mesh
from anabranch.errors import AnabranchError, check_version
from anabranch.kernels.cpu import allocators, training_layers
from anabranch.model import checks, freezing, saving, sources
from anabranch.model.defaults import Defaults
from anabranch.model.identity import weight_files_digest
from anabranch.model.lora import Adapter
from anabranch.model.model import Model, set_up_model
from anabranch.model.settings import Lora, Quantize
from anabranch.model.turns import loading_in_turn
from anabranch.storage.files import read_json
from anabranch.storage.outputs import DEFAULTS_FILE
from anabranch.tokenizer.tokenizer import Tokenizer


def load_model(
    name: str | Path,
    *,
    device: str = "auto",
    precision: str = "auto",
    trainable: bool = False,
    quantize: Quantize | None = None,
) -> Model:
    """Load from a folder or the Hub. A trainable model keeps fp32 weights, whatever precision it computes in.

    `quantize="int8"` holds the weights that do not train in 8 bits. A LoRA run's adapter is merged into its base model,
    unless the model is to be trainable or quantized.
    """
    if quantize not in (None, "int8"):
        raise AnabranchError(f"quantize must be 'int8' or None, not {quantize!r}.")
    mesh = Mesh(choose_device(device))
    dtype = choose_precision(precision, mesh.device)
    stored = sources.read_adapter(name)
    if trainable or (stored and quantize):
        model = load_for_training(name, mesh, dtype, lora=stored.settings if stored else None, quantize=quantize)
    else:
        model = _load(name, mesh, dtype, dtype, frozen=True, in_int8=bool(quantize))
    if model.needs_tags(model.tokenizer.tags):
        log.warning(f"Some tags of {name} have the same embedding, so it cannot tell them apart. Training mends that.")
    model.tokenizer.hf.name_or_path = str(name)  # This finds a model's run, and an adapter's would name its base.
    return model


def load_for_training(
    name: str | Path,
    mesh: Mesh,
    precision: torch.dtype,
    *,
    tags: Sequence[str] = (),
    lora: Lora | None = None,
    quantize: Quantize | None = None,
    seed: int = 0,
) -> Model:
    """Load a model and add `tags`. With `lora`, a stored adapter goes on training. Without, it is merged first."""
    stored = sources.read_adapter(name)
    base = stored.base if stored and lora else name
    dtype = precision if lora else torch.float32
    in_int8 = trains_on_int8(name, lora, quantize, sharded=mesh.sharded)
    # Sharding converts a layer at a time. An adapter cannot wait for that, since merging it in bf16 would round it.
    as_stored = mesh.sharded and not (stored and not lora)
    frozen = bool(lora) and not mesh.sharded
    with loading_in_turn(name, mesh.world):
        model = _load(base, mesh, precision, None if as_stored else dtype, frozen=frozen, in_int8=in_int8)
        if as_stored:  # The tags' rows are derived from these, and must not depend on how they were stored.
            model.network.transformer.get_input_embeddings().to(dtype)
            model.network.output.to(dtype)
        model.add_tags(stored.tags if stored else ())
        model.add_tags(tags)
        if lora:
            _adapt(model, lora, base, name, seed)
        restore_defaults(model, name)
        if mesh.sharded:
            model.shard(mesh)
    if mesh.sharded:
        model.check_shards()
    return model


def trains_on_int8(name: str | Path, lora: Lora | None, quantize: Quantize | None, *, sharded: bool) -> bool:
    """Whether the frozen weights will be in int8, as those under a stored adapter stay. Refuse what cannot work."""
    stored = sources.read_adapter(name)
    is_inherited = bool(stored and lora and stored.in_int8)
    if quantize and not lora:
        raise AnabranchError("Weights in int8 cannot train. Only a LoRA adapter can be both trainable and quantized.")
    if sharded and (quantize or is_inherited):
        remedy = f"start from an export of {name}, whose base is in int8" if is_inherited else "leave out quantize"
        raise AnabranchError(f"Weights in int8 cannot be sharded or offloaded. Train on one rank, or {remedy}.")
    return bool(quantize) or is_inherited


def _load(
    name: str | Path, mesh: Mesh, precision: torch.dtype, dtype: torch.dtype | None, *, frozen: bool, in_int8: bool
) -> Model:
    """Load a plain model, with weights in `dtype`. If the name stands for an adapter, that is merged into its base."""
    if stored := sources.read_adapter(name):
        model = _load(stored.base, mesh, precision, dtype, frozen=stored.in_int8, in_int8=stored.in_int8)
        freezing.thaw(model.network, dtype)  # The adapter was trained on the rounded weights.
        model.add_tags(stored.tags)
        _adapt(model, stored.settings, stored.base, name).merge()
        model.adapter = None
        if frozen and freezing.packs(model.network.transformer.config, mesh.device, precision):
            freezing.freeze(model.network, precision, mesh.device, in_int8=False)
    else:
        checks.check_format(name, sources.read_config(name))
        if frozen and (in_int8 or mesh.device.type == "cpu"):
            transformer = _read_frozen(name, mesh.device, precision, in_int8=in_int8)
        else:
            transformer = sources.read_transformer(name, dtype)
        checks.check_values(name, transformer)
        # Only the end tokens are kept, so that the sampling settings which a model was published with have no effect.
        stop_ids = sources.read_stop_ids(name)
        transformer.generation_config = GenerationConfig(eos_token_id=stop_ids or None)
        if not mesh.sharded:
            transformer.to(mesh.device)
        model = set_up_model(transformer, sources.read_tokenizer(name), precision, for_sharding=mesh.sharded)
    restore_defaults(model, name)
    allocators.release()
    return model


def _read_frozen(name: str | Path, device: torch.device, precision: torch.dtype, *, in_int8: bool) -> Any:
    """The matrices are read from their files one at a time, so that memory never holds them twice."""
    if not (in_int8 or freezing.packs(sources.read_config(name), device, precision)):
        return sources.read_transformer(name, precision)
    transformer = sources.read_transformer(name, None if precision == torch.float32 else precision)
    # A config may name a narrower type than the files have, and some buffers are made in that type.
    is_converted = any(each.untyped_storage().resizable() for each in transformer.parameters())
    is_rounded = is_converted or any(each.dtype == transformer.dtype for each in transformer.buffers())
    if transformer.dtype != precision and is_rounded:
        transformer = sources.read_transformer(name, precision)
    if device.type == "cpu":
        allocators.tune(transformer.config, with_arena=training_layers.suits(transformer.config))
    freezing.freeze(transformer, precision, device, in_int8=in_int8)
    for weight in transformer.parameters():
        if weight.dtype == transformer.config.dtype != precision:
            weight.data = weight.data.to(precision)
    transformer.config.dtype = precision
    return transformer


def _adapt(model: Model, settings: Lora, base: str | Path, name: str | Path, seed: int = 0) -> Adapter:
    """Add adapters to a model that was loaded from `base`. If `name` stands for an adapter, they get its weights."""
    source = Path(sources.locate(base))
    adapter = model.adapt(settings, str(source.resolve() if source.exists() else base), seed)
    adapter.base_digest = weight_files_digest(base)
    if stored := sources.read_adapter(name):
        if stored.settings != adapter.settings:
            raise AnabranchError(f"{name} is an adapter with {stored.settings}, so model.lora must say the same.")
        if stored.base_digest not in (None, adapter.base_digest):
            raise AnabranchError(
                f"The weights of {base} have changed since the adapter {name} was trained on them. Put them back, or "
                f"remove 'base' from the adapter's {DEFAULTS_FILE} to use it on these."
            )
        adapter.load(stored.weights)
    return adapter


def load_tokenizer(name: str | Path) -> Tokenizer:
    """Load a model's tokenizer without its weights."""
    return sources.with_ends(sources.read_tokenizer(name), sources.read_stop_ids(name))


def as_model(model: Model | str | Path) -> Model:
    """Return a model that an engine can sample from, and load it first if it is given by name."""
    if not isinstance(model, Model):
        return load_model(model)
    return model.for_sampling() if model.adapter else model


def read_defaults(name: str | Path) -> tuple[Prompt, Sampling, list[str], str] | None:
    """The prompt, sampling, examples and scoring that a model was saved with, if Anabranch saved it."""
    path = sources.find_file(name, DEFAULTS_FILE)
    if path is None:
        return None
    stored = read_json(path)
    check_version(stored.get("version"), saving.VERSION, path)
    sampling = stored.get("sampling", {}) | {"join": stored.get("join", "merge")}
    prompt = Prompt.parse(stored.get("prompt", {}), f"{path}: prompt")
    scoring = stored.get("scoring", "exact")
    return prompt, Sampling.parse(sampling, f"{path}: sampling"), stored.get("examples", []), scoring


def restore_defaults(model: Defaults, name: str | Path) -> None:
    if stored := read_defaults(name):
        model.prompt, model.sampling, model.examples, model.scoring = stored
