"""A model: its network, its tokenizer, and the prompt and sampling that it was trained for."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils.hub import cached_file

from anabranch.errors import AnabranchError
from anabranch.files import atomic, check_version, read_json, write_json
from anabranch.grammar import TAGS
from anabranch.model import architecture
from anabranch.model.codec import Codec
from anabranch.model.devices import choose_device, choose_precision
from anabranch.model.head import Bans
from anabranch.model.network import Network
from anabranch.settings import Prompt, Sampling, read_template

VERSION = 1
_DEFAULTS_FILE = "anabranch.json"


class Model:
    """A transformers decoder and its tokenizer, made ready for graphs. `load_model` makes one."""

    def __init__(self, transformer: Any, tokenizer: Any, precision: torch.dtype = torch.float32) -> None:
        architecture.check_config(transformer.config)
        self.network = Network(transformer, precision)
        architecture.install_attention(self.network)
        self.context = architecture.context_length(transformer.config)
        stops = transformer.generation_config.eos_token_id
        self._use(Codec(tokenizer, [stops] if isinstance(stops, int) else stops or ()))
        self.prompt = Prompt(template="parallel" if self.has_tags else "baseline")
        self.sampling = Sampling(fork="model" if self.has_tags else "never")

    @property
    def has_tags(self) -> bool:
        return bool(self.codec.grammar.tags)

    def prompt_with(self, changes: Prompt | str | None) -> Prompt:
        """The model's prompt, with what `changes` sets. A name, file or template keeps its system message."""
        if isinstance(changes, str):
            return self.prompt.replace(template=read_template(changes, Path()))
        return self.prompt.replace(**changes.given()) if changes else self.prompt

    def sampling_with(self, changes: Sampling | None) -> Sampling:
        return self.sampling.replace(**changes.given()) if changes else self.sampling

    @torch.no_grad()
    def fingerprint(self) -> str:
        """A digest of a sample of every weight, to tell whether stored traces came from this model."""
        digest = hashlib.blake2b(digest_size=8)
        for parameter in self.network.parameters():
            digest.update(parameter.flatten()[:: parameter.numel() // 997 + 1].float().cpu().numpy().tobytes())
        return digest.hexdigest()

    @torch.no_grad()
    def add_tags(self) -> None:
        """Give each missing tag a token, whose embeddings start as the mean of those of its pieces."""
        tokenizer, transformer = self.codec.tokenizer, self.network.transformer
        pieces = {tag: self.codec.encode(tag) for tag in TAGS if tag not in tokenizer.get_added_vocab()}
        self._use(self.codec.with_tags())
        if self.codec.size > len(transformer.get_input_embeddings().weight):
            transformer.resize_token_embeddings(self.codec.size, mean_resizing=False)
        output = self.network.output
        for table in {transformer.get_input_embeddings().weight, output.weight, output.bias} - {None}:
            for tag, ids in pieces.items():
                table[self.codec.grammar.id_of(tag)] = table[ids].mean(0)

    def save(self, folder: str | Path) -> None:
        """Write a plain Hugging Face folder, and beside its files the defaults that make the model branch."""
        folder = Path(folder)
        if folder.exists() and not (folder / _DEFAULTS_FILE).exists() and any(folder.iterdir()):
            raise AnabranchError(f"{folder} holds other files than a saved model; name an empty or new folder.")
        tokenizer, transformer, ends = self.codec.tokenizer, self.network.transformer, self.codec.grammar.ends
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(ends[0])
        transformer.config.eos_token_id = ends[0]
        transformer.generation_config = GenerationConfig(
            bos_token_id=tokenizer.bos_token_id, eos_token_id=list(ends), pad_token_id=tokenizer.pad_token_id
        )
        defaults = {
            "version": VERSION,
            "prompt": self.prompt.model_dump(),
            "join": self.sampling.join,
            "sampling": self.sampling.model_dump(exclude={"join", "seed"}),
        }
        with atomic(folder) as draft, _quiet():
            transformer.save_pretrained(draft)
            tokenizer.save_pretrained(draft)
            write_json(draft / _DEFAULTS_FILE, defaults)

    def _use(self, codec: Codec) -> None:
        self.codec = codec
        self.bans = Bans(codec.grammar, codec.size, self.network.device)


def load_model(name: str | Path, *, device: str = "auto", precision: str = "auto", trainable: bool = False) -> Model:
    """Load from a folder or the Hub. A trainable model keeps fp32 weights, whatever precision it computes in."""
    where = choose_device(device)
    dtype = choose_precision(precision, where)
    source = _locate(name)
    with _loading(name):
        architecture.check_config(AutoConfig.from_pretrained(source, trust_remote_code=False))
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        transformer: Any = AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32 if trainable else dtype, trust_remote_code=False
        )
    model = Model(transformer.to(where), tokenizer, dtype)
    model.prompt, model.sampling = read_defaults(name) or (model.prompt, model.sampling)
    return model


def load_codec(name: str | Path) -> Codec:
    """A model's tokenizer alone."""
    with _loading(name):
        return Codec(AutoTokenizer.from_pretrained(_locate(name), trust_remote_code=False))


def as_model(model: Model | str | Path) -> Model:
    return model if isinstance(model, Model) else load_model(model)


def read_defaults(name: str | Path) -> tuple[Prompt, Sampling] | None:
    """The prompt and sampling that a model was saved with, if Anabranch saved it."""
    optional: dict[str, Any] = {
        "_raise_exceptions_for_missing_entries": False,
        "_raise_exceptions_for_connection_errors": False,
    }
    with _loading(name):
        path = cached_file(_locate(name), _DEFAULTS_FILE, **optional)
    if path is None:
        return None
    stored = read_json(Path(path))
    check_version(stored.get("version"), VERSION, path)
    sampling = stored.get("sampling", {}) | {"join": stored.get("join", "merge")}
    return Prompt.parse(stored.get("prompt", {}), f"{path}: prompt"), Sampling.parse(sampling, f"{path}: sampling")


def _locate(name: str | Path) -> str:
    """A Hub id, or a model's folder; a run's folder stands for its final model."""
    folder = Path(name).expanduser()
    for candidate in (folder, folder / "model"):
        if (candidate / "config.json").exists():
            return str(candidate)
    if folder.exists():
        raise AnabranchError(f"{name} is not a model folder: it has no config.json.")
    if str(name).startswith((".", "~")) or str(name).count("/") > 1 or folder.is_absolute():
        raise AnabranchError(f"The model folder {name} does not exist.")
    return str(name)


@contextmanager
def _loading(name: str | Path) -> Iterator[None]:
    try:
        with _quiet():
            yield
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise AnabranchError(f"Cannot load the model '{name}' from a folder or the Hub: {reason}") from None


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide transformers' bars for reading and writing weights, which would break into ours."""
    logging = transformers.utils.logging
    previous = logging.set_tqdm_hook(lambda factory, args, options: factory(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
