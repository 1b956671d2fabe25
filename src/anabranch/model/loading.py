"""Loads a model, or only its tokenizer or defaults, from a folder or the Hub."""

from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import GenerationConfig

from anabranch.core.progress import log
from anabranch.core.settings import Prompt, Sampling
from anabranch.distributed.devices import choose_device, choose_precision
from anabranch.distributed.mesh import Mesh
from anabranch.errors import AnabranchError, check_version
from anabranch.kernels.cpu import allocators, ops, training_layers
from anabranch.kernels.layers import LLAMA_FAMILIES
from anabranch.kernels.products import is_mixed
from anabranch.model import checks, saving, sources
from anabranch.model.defaults import Defaults
from anabranch.model.identity import weight_files_digest
from anabranch.model.lora import Adapter
from anabranch.model.model import Model, set_up_model
from anabranch.model.network import Network
from anabranch.model.settings import Lora
from anabranch.model.turns import loading_in_turn
from anabranch.storage.files import read_json
from anabranch.storage.outputs import DEFAULTS_FILE
from anabranch.tokenizer.tokenizer import Tokenizer


def load_model(name: str | Path, *, device: str = "auto", precision: str = "auto", trainable: bool = False) -> Model:
    """Load from a folder or the Hub. A trainable model keeps fp32 weights, whatever precision it computes in.

    A LoRA run's adapter is merged into its base model, unless the model is to be trainable.
    """
    mesh = Mesh(choose_device(device))
    dtype = choose_precision(precision, mesh.device)
    if trainable:
        stored = sources.read_adapter(name)
        model = load_for_training(name, mesh, dtype, lora=stored.settings if stored else None)
    else:
        model = _load(name, mesh, dtype, dtype)
        _narrow_weights(model.network, only_frozen=False)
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
    seed: int = 0,
) -> Model:
    """Load a model and add `tags`. With `lora`, a stored adapter goes on training. Without, it is merged first."""
    stored = sources.read_adapter(name)
    base = stored.base if stored and lora else name
    dtype = precision if lora else torch.float32
    # Sharding converts a layer at a time. An adapter cannot wait for that, since merging it in bf16 would round it.
    merges_adapter = stored and not lora
    with loading_in_turn(name, mesh.world):
        model = _load(base, mesh, precision, None if mesh.sharded and not merges_adapter else dtype)
        for table in (model.network.transformer.get_input_embeddings(), model.network.output):
            table.to(dtype)  # The tags' rows are derived from these, and must not depend on how they were stored.
        model.add_tags(stored.tags if stored else ())
        model.add_tags(tags)
        if lora:
            _adapt(model, lora, base, name, seed)
        restore_defaults(model, name)
        if mesh.sharded:
            model.shard(mesh)
    if mesh.sharded:
        model.check_shards()
    else:
        _narrow_weights(model.network, only_frozen=True)
    return model


def _load(name: str | Path, mesh: Mesh, precision: torch.dtype, weights_dtype: torch.dtype | None) -> Model:
    """Load a plain model. If the name stands for an adapter, that is merged into its base."""
    if stored := sources.read_adapter(name):
        model = _load(stored.base, mesh, precision, weights_dtype)
        model.add_tags(stored.tags)
        _adapt(model, stored.settings, stored.base, name).merge()
        model.adapter = None
    else:
        checks.check_format(name, sources.read_config(name))
        transformer = sources.read_transformer(name, weights_dtype)
        # Only the end tokens are kept, so that the sampling settings which a model was published with have no effect.
        stop_ids = sources.read_stop_ids(name)
        transformer.generation_config = GenerationConfig(eos_token_id=stop_ids or None)
        if not mesh.sharded:
            transformer.to(mesh.device)
        model = set_up_model(transformer, sources.read_tokenizer(name), precision, for_sharding=mesh.sharded)
    restore_defaults(model, name)
    return model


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


def _narrow_weights(network: Network, *, only_frozen: bool) -> None:
    """On a CPU, keep in bf16 each of the layers' matrices that loses nothing by it. No result changes."""
    # Other families may read a linear layer's weight without calling the layer.
    known = network.transformer.config.model_type in LLAMA_FAMILIES and training_layers.suits(network.transformer)
    if not (known and network.precision == torch.float32 and is_mixed(network.device, network.precision)):
        return
    for layer in network.layers:
        for weight in (module.weight for module in layer.modules() if type(module) is torch.nn.Linear):
            if not (only_frozen and weight.requires_grad) and ops.fits_bf16(weight):
                weight.data = weight.data.bfloat16()
    allocators.release()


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
