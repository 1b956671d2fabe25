"""Writes a model's files: a plain Hugging Face folder, and the defaults that make the model branch."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError
from transformers import GenerationConfig

from anabranch.core.grammar import CALL_END, PARALLEL
from anabranch.errors import AnabranchError
from anabranch.kernels import frozen
from anabranch.model import freezing, lora, older_names, sources
from anabranch.model.network import Network
from anabranch.storage.files import atomic, write_json
from anabranch.storage.outputs import DEFAULTS_FILE, GENERATE_FOLDER, writing_model

if TYPE_CHECKING:
    from anabranch.model.model import Model

VERSION = 2
_GENERATE = '''"""With trust_remote_code=True, this replaces transformers' generate with one that forks and joins."""

import warnings


def generate(*arguments, model, **options):
    try:  # transformers 4 runs this file unasked, and the model must load there without Anabranch.
        from anabranch.custom_generate import generate as forking
    except ImportError as error:
        warnings.warn(f"Without Anabranch 0.2 or later, this model cannot fork ({error}).")
        return type(model).generate(model, *arguments, **options)
    return forking(*arguments, model=model, **options)
'''


def save(model: "Model", folder: Path) -> None:
    """Write the adapter, or else the weights."""
    network = _unsharded(model, only_trained=bool(model.adapter))

    def write() -> None:
        if model.adapter and model.adapter.has_base_in(folder):
            raise AnabranchError(f"{folder} holds the base model that this adapter needs. Name another folder.")
        with writing_model(folder) as temporary:
            _write(temporary, model, network if model.adapter else _thawed(network), model.adapter)

    model.mesh.world.on_first(write)


def save_merged(model: "Model", folder: Path) -> None:
    """Write whole weights in the compute precision, with any adapter merged."""
    precision = model.network.precision
    network = _unsharded(model, dtype=precision)

    def write() -> None:
        plain = lora.merged(network) if model.adapter else network
        weights = {name: frozen.plain(each).to("cpu", precision) for name, each in plain.named_parameters()}
        with atomic(folder) as temporary:
            _write(temporary, model, plain.with_weights(weights))

    model.mesh.world.on_first(write)


def save_beside_checkpoint(model: "Model", folder: Path) -> None:
    """Add the files that let a checkpoint's folder load as a model. An adapter is small, and is written in full."""
    network = _unsharded(model, only_trained=True) if model.adapter else model.network
    model.mesh.world.on_first(lambda: _write(folder, model, network, model.adapter, weights=False))


def _unsharded(model: "Model", *, only_trained: bool = False, dtype: torch.dtype | None = None) -> Network:
    return model.shards.for_saving(only_trained=only_trained, dtype=dtype) if model.shards else model.network


def _thawed(network: Network) -> Network:
    return network.with_weights({name: frozen.plain(each) for name, each in network.named_parameters()})


def _write(
    folder: Path, model: "Model", network: Network, adapter: lora.Adapter | None = None, *, weights: bool = True
) -> None:
    """With an `adapter`, its files take the place of the config and the weights."""
    stored = {
        "version": VERSION,
        "prompt": model.prompt.model_dump(),
        "join": model.sampling.join,
        "sampling": model.sampling.model_dump(exclude={"join", "seed"}),
        "examples": model.examples,
        "scoring": model.scoring or "exact",
    }
    if adapter:
        stored |= {"base": adapter.base_digest, "quantize": "int8" if freezing.is_quantized(network) else None}
        stored["tags"] = model.tokenizer.tags
    write_json(folder / DEFAULTS_FILE, stored)
    if model.forks and weights:
        (folder / GENERATE_FOLDER).mkdir()
        (folder / GENERATE_FOLDER / "generate.py").write_text(_GENERATE, encoding="utf-8")
    generation = _name_end_tokens(network, model)
    try:
        with sources.quiet():
            if adapter:
                adapter.save(folder, network)
            elif weights:
                network.transformer.generation_config = generation
                network.transformer.save_pretrained(folder)
            else:
                network.transformer.config.save_pretrained(folder)
            generation.save_pretrained(folder)
            model.tokenizer.hf.save_pretrained(folder)
            older_names.add_to_tokenizer(folder / "tokenizer_config.json", model.tokenizer.hf)
            if not adapter:
                older_names.add_to_config(folder / "config.json", network.transformer.config)
        for file in folder.glob("*.safetensors"):  # Their writer lets only the owner read them, whatever the umask.
            shutil.copymode(folder / DEFAULTS_FILE, file)
    except Exception as error:
        # Neither safetensors nor tokenizers reports a full disk as an OSError.
        if not isinstance(error, SafetensorError) and "os error" not in str(error):
            raise
        raise AnabranchError(f"Cannot write a model in {folder.parent} ({error}).") from None


def _name_end_tokens(network: Network, model: "Model") -> GenerationConfig:
    """Put the end tokens wherever other programs look for them, so that they stop where our engine does.

    They also stop at a fork, since they would go on with flat text, unless that is what the model was trained on.
    And they stop after a call in tags, since they would make up its result.
    """
    hf_tokenizer, grammar = model.tokenizer.hf, model.tokenizer.grammar
    ends = list(grammar.ends)
    if model.forks and model.scoring != "flat":
        ends.append(grammar.id_of(PARALLEL))
    if grammar.calls:
        ends.append(grammar.id_of(CALL_END))
    hf_tokenizer.eos_token = hf_tokenizer.convert_ids_to_tokens(ends[0])
    network.transformer.config.eos_token_id = ends[0]
    return GenerationConfig(
        bos_token_id=hf_tokenizer.bos_token_id, eos_token_id=ends, pad_token_id=hf_tokenizer.pad_token_id
    )
