"""A model: its network, its tokenizer, and the prompt and sampling that it was trained for."""

import copy
import hashlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from transformers import GenerationConfig

from anabranch.core.grammar import TAGS
from anabranch.distributed.mesh import Mesh
from anabranch.distributed.sharding import Shards, rebuilt
from anabranch.errors import AnabranchError
from anabranch.model import architecture, identity, lora, sources
from anabranch.model.defaults import Defaults
from anabranch.model.head import Bans
from anabranch.model.lora import Adapter, merged, with_plain_tables
from anabranch.model.network import Network
from anabranch.model.settings import Lora
from anabranch.storage.files import atomic, write_json
from anabranch.tokenizer.tokenizer import Tokenizer

VERSION = 1


class Model(Defaults):
    """A transformers decoder and its tokenizer, made ready for graphs. `load_model` makes one.

    One that is made `for_sharding` computes nothing until `shard` is called. After that, every rank must make the
    same calls of `identity`, `fingerprint`, `for_sampling` and `save`.
    """

    def __init__(
        self, transformer: Any, hf_tokenizer: Any, precision: torch.dtype = torch.float32, *, for_sharding: bool = False
    ) -> None:
        architecture.check_config(transformer.config)
        self.network = Network(transformer, precision)
        self.adapter: Adapter | None = None
        self.shards: Shards | None = None
        self._for_sharding = for_sharding
        if not for_sharding:
            architecture.install_attention(self.network)
        self.context = architecture.context_length(transformer.config)
        self._use(tokenizer_of(hf_tokenizer, transformer.generation_config))
        super().__init__(has_tags=self.has_tags)

    @property
    def has_tags(self) -> bool:
        return bool(self.tokenizer.grammar.tags)

    @property
    def device(self) -> torch.device:
        """Where it computes. Offloaded weights lie elsewhere."""
        return self.shards.mesh.device if self.shards else self.network.device

    @property
    def mesh(self) -> Mesh:
        return self.shards.mesh if self.shards else Mesh(self.device)

    def identity(self) -> dict[str, str]:
        """Everything about the model that decides what it samples, under keys that a message can name.

        It reads every weight, and is the same on any device and any number of ranks.
        """
        return {
            "weights": identity.weights_digest(self._full_weights()),
            "config": identity.config_digest(self.network.transformer.config, lora.scales(self.network)),
            "tokenizer": identity.tokenizer_digest(self.tokenizer),
            "end_tokens": identity.describe_end_tokens(self.tokenizer),
            "precision": identity.describe_precision(self.network.precision, self.network.parameters()),
        }

    def fingerprint(self) -> str:
        """The digest that version 0.1 stored, which covers only a sample of each weight. It must not change."""
        digest = hashlib.blake2b(digest_size=8)
        for _, weight in self._full_weights():
            digest.update(weight.flatten()[:: weight.numel() // 997 + 1].float().cpu().numpy().tobytes())
        return digest.hexdigest()

    @torch.no_grad()
    def add_tags(self, tags: Sequence[str] = TAGS) -> None:
        """Give each missing tag a token, whose embeddings start as the mean of those of its pieces."""
        assert self.tokenizer.grammar.has(tags) or not (self.adapter or self.shards), (
            "the embeddings can no longer grow"
        )
        hf_tokenizer, transformer = self.tokenizer.hf, self.network.transformer
        pieces = {tag: self.tokenizer.encode(tag) for tag in tags if tag not in hf_tokenizer.get_added_vocab()}
        self._use(self.tokenizer.with_tags(tags))
        if self.tokenizer.size > len(transformer.get_input_embeddings().weight):
            transformer.resize_token_embeddings(self.tokenizer.size, mean_resizing=False)
        output = self.network.output
        for table in {transformer.get_input_embeddings().weight, output.weight, output.bias} - {None}:
            for tag, ids in pieces.items():
                table[self.tokenizer.grammar.id_of(tag)] = table[ids].mean(0)

    def adapt(self, settings: Lora, base: str, seed: int = 0) -> None:
        """Freeze the weights, which were loaded from `base`, and add LoRA adapters."""
        grammar = self.tokenizer.grammar
        self.adapter = Adapter(self.network, settings, [grammar.ends[0], *grammar.tags], base, seed)

    def merge_adapter(self) -> None:
        if self.adapter:
            self.adapter.merge()
            self.adapter = None

    def shard(self, mesh: Mesh) -> None:
        self.shards = Shards(self.network, mesh)
        if self._for_sharding:
            self.shards.inside(lambda: architecture.install_attention(self.network))
        self._use(self.tokenizer)

    def settle(self) -> None:
        """Call it after forward passes that had no backward, before the weights are next read or changed."""
        if self.shards:
            self.shards.settle()

    def for_sampling(self) -> Self:
        """The model as it is now, for an engine: with whole weights, so that sampling needs no other rank."""
        view = copy.copy(self)
        view.shards = view.adapter = None
        if self.shards:
            view.network = self.shards.for_sampling()
        if self.adapter:
            view.network = with_plain_tables(view.network)
        return view

    def save(self, folder: str | Path) -> None:
        """Write a plain Hugging Face folder, and beside its files the defaults that make the model branch.

        A model that is training under LoRA writes its adapter in place of the weights.
        """
        folder, network = Path(folder), self._whole_network()

        def write() -> None:
            if folder.exists() and not (folder / sources.DEFAULTS_FILE).exists() and any(folder.iterdir()):
                raise AnabranchError(f"{folder} holds other files than a saved model; name an empty or new folder.")
            with atomic(folder) as draft:
                self._write(draft, network, self.adapter)

        self.mesh.world.on_first(write)

    def save_for_servers(self, folder: Path) -> None:
        """Write whole weights in the compute precision, with any adapter merged."""
        precision = self.network.precision
        network = self.shards.for_saving(dtype=precision) if self.shards else self.network

        def write() -> None:
            plain = merged(network) if self.adapter else network
            cast = {name: each.detach().to("cpu", precision) for name, each in plain.named_parameters()}
            with atomic(folder) as draft:
                self._write(draft, rebuilt(plain, cast), None)

        self.mesh.world.on_first(write)

    def describe(self, folder: Path) -> None:
        """Write what makes a checkpoint's folder a model too. An adapter is small, and is written in full."""
        network = self._whole_network() if self.adapter else None
        self.mesh.world.on_first(lambda: self._write(folder, network, self.adapter))

    def _full_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Gather the weights one at a time, since all of them together may not fit."""
        for name, parameter in self.network.named_parameters():
            yield name, self.shards.whole(parameter) if self.shards else parameter.detach()

    def _whole_network(self) -> Network:
        return self.shards.for_saving(only_trained=bool(self.adapter)) if self.shards else self.network

    def _write(self, folder: Path, network: Network | None, adapter: Adapter | None) -> None:
        hf_tokenizer, config, ends = self.tokenizer.hf, self.network.transformer.config, self.tokenizer.grammar.ends
        hf_tokenizer.eos_token = hf_tokenizer.convert_ids_to_tokens(ends[0])
        config.eos_token_id = ends[0]
        generation = GenerationConfig(
            bos_token_id=hf_tokenizer.bos_token_id, eos_token_id=list(ends), pad_token_id=hf_tokenizer.pad_token_id
        )
        defaults = {
            "version": VERSION,
            "prompt": self.prompt.model_dump(),
            "join": self.sampling.join,
            "sampling": self.sampling.model_dump(exclude={"join", "seed"}),
        }
        write_json(folder / sources.DEFAULTS_FILE, defaults)
        try:
            with sources.quiet():
                if network is None:
                    config.save_pretrained(folder)
                elif adapter:
                    adapter.save(folder, network)
                else:
                    network.transformer.generation_config = generation
                    network.transformer.save_pretrained(folder)
                generation.save_pretrained(folder)
                hf_tokenizer.save_pretrained(folder)
            for weights in folder.glob("*.safetensors"):  # They are written for their owner only, whatever the umask.
                shutil.copymode(folder / sources.DEFAULTS_FILE, weights)
        except Exception as error:
            # Neither of the Rust writers reports a full disk as an OSError.
            if not isinstance(error, SafetensorError) and "os error" not in str(error):
                raise
            raise AnabranchError(f"Cannot write a model in {folder.parent} ({error}).") from None

    def _use(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.bans = Bans(tokenizer.grammar, tokenizer.size, self.device)


def tokenizer_of(hf_tokenizer: Any, generation: GenerationConfig) -> Tokenizer:
    stops = generation.eos_token_id
    return Tokenizer(hf_tokenizer, [stops] if isinstance(stops, int) else stops or ())
