"""Writes a model's files: a plain Hugging Face folder, and the defaults that make the model branch."""

import shutil
from pathlib import Path

from safetensors import SafetensorError
from transformers import GenerationConfig

from anabranch.errors import AnabranchError
from anabranch.model import sources
from anabranch.model.defaults import Defaults
from anabranch.model.lora import Adapter
from anabranch.model.network import Network
from anabranch.storage.files import write_json
from anabranch.storage.outputs import DEFAULTS_FILE
from anabranch.tokenizer.tokenizer import Tokenizer

VERSION = 1


def write_model(
    folder: Path,
    network: Network,
    tokenizer: Tokenizer,
    defaults: Defaults,
    adapter: Adapter | None = None,
    *,
    weights: bool = True,
) -> None:
    """With an `adapter`, its files take the place of the config and the weights."""
    stored = {
        "version": VERSION,
        "prompt": defaults.prompt.model_dump(),
        "join": defaults.sampling.join,
        "sampling": defaults.sampling.model_dump(exclude={"join", "seed"}),
    }
    write_json(folder / DEFAULTS_FILE, stored)
    generation = _name_end_tokens(network, tokenizer)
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
            tokenizer.hf.save_pretrained(folder)
        for file in folder.glob("*.safetensors"):  # Their writer lets only the owner read them, whatever the umask.
            shutil.copymode(folder / DEFAULTS_FILE, file)
    except Exception as error:
        # Neither safetensors nor tokenizers reports a full disk as an OSError.
        if not isinstance(error, SafetensorError) and "os error" not in str(error):
            raise
        raise AnabranchError(f"Cannot write a model in {folder.parent} ({error}).") from None


def _name_end_tokens(network: Network, tokenizer: Tokenizer) -> GenerationConfig:
    """Put the end tokens wherever other programs look for them, so that they stop where our engine does."""
    hf_tokenizer = tokenizer.hf
    ends = list(tokenizer.grammar.ends)
    hf_tokenizer.eos_token = hf_tokenizer.convert_ids_to_tokens(ends[0])
    network.transformer.config.eos_token_id = ends[0]
    return GenerationConfig(
        bos_token_id=hf_tokenizer.bos_token_id, eos_token_id=ends, pad_token_id=hf_tokenizer.pad_token_id
    )
