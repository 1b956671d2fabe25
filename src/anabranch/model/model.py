"""A model: its network, its tokenizer, and the prompt and sampling that it was trained for."""

import copy
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, Self

import torch

from anabranch.core.grammar import TAGS
from anabranch.distributed.mesh import Mesh
from anabranch.distributed.sharding import Shards
from anabranch.errors import AnabranchError
from anabranch.model import architecture, checks, identity, lora, self_check, sources
from anabranch.model.defaults import Defaults
from anabranch.model.head import Bans
from anabranch.model.network import Network
from anabranch.model.saving import write_model
from anabranch.model.settings import Lora
from anabranch.model.splitting import Splitter
from anabranch.storage.files import atomic
from anabranch.storage.outputs import writing_model
from anabranch.tokenizer.tokenizer import Tokenizer


class Model(Defaults):
    """A transformers decoder and its tokenizer, made ready for graphs. `load_model` makes one.

    A model that is made `for_sharding` computes nothing until `shard` is called. After that, every rank must make the
    same calls of `identity`, `fingerprint`, `for_sampling` and the methods that save.
    """

    def __init__(
        self, transformer: Any, hf_tokenizer: Any, precision: torch.dtype = torch.float32, *, for_sharding: bool = False
    ) -> None:
        architecture.check_config(transformer.config)
        self.network = Network(transformer, precision)
        self.adapter: lora.Adapter | None = None
        self.shards: Shards | None = None
        self._for_sharding = for_sharding
        if not for_sharding:
            self_check.install_attention(self.network, hf_tokenizer)
        self.context = architecture.context_length(transformer.config)
        self._set_tokenizer(Tokenizer(hf_tokenizer, sources.as_ids(transformer.generation_config.eos_token_id)))
        checks.check_tokenizer(self.tokenizer, rows=len(self.network.output.weight))
        self._alike_tags = {tag for table in self._embeddings() for tag in _alike_rows(table, self.tokenizer)}
        super().__init__(has_tags=self.has_tags, is_recurrent=self.network.is_recurrent)

    @property
    def has_tags(self) -> bool:
        return bool(self.tokenizer.grammar.tags)

    @property
    def mesh(self) -> Mesh:
        return self.shards.mesh if self.shards else Mesh(self.network.device)

    @property
    def device(self) -> torch.device:
        """The device that computes. Offloaded weights are kept elsewhere."""
        return self.shards.mesh.device if self.shards else self.network.device

    def identity(self) -> dict[str, str]:
        """Everything about the model that decides what it samples, under keys that a message can name.

        It reads every weight, and is the same on any device and any number of ranks.
        """
        return {
            "weights": identity.weights_digest(self._whole_weights()),
            "config": identity.config_digest(self.network.transformer.config, lora.scales(self.network)),
            "tokenizer": identity.tokenizer_digest(self.tokenizer),
            "end_tokens": identity.describe_end_tokens(self.tokenizer),
            "precision": identity.describe_precision(self.network.precision, self.network.parameters()),
        }

    def fingerprint(self) -> str:
        """The digest that version 0.1 stored, which covers only a sample of each weight. It must not change."""
        digest = hashlib.blake2b(digest_size=8)
        for _, weight in self._whole_weights():
            sample = weight.flatten()[:: weight.numel() // 997 + 1]
            digest.update(sample.float().cpu().numpy().tobytes())
        return digest.hexdigest()

    def needs_tags(self, tags: Sequence[str]) -> bool:
        """Whether `add_tags` has anything to do."""
        return not self.tokenizer.grammar.has(tags) or not self._alike_tags.isdisjoint(tags)

    @torch.no_grad()
    def add_tags(self, tags: Sequence[str] = TAGS) -> None:
        """Give each missing tag a token. Its embeddings start as the mean of those of the tokens that spell it.

        A tag that has the same embedding as another, as when they were put on spare rows, starts anew in the same way.
        """
        if not self.needs_tags(tags):
            return
        assert not (self.adapter or self.shards), "neither can take new rows"
        transformer, before = self.network.transformer, self.tokenizer
        missing = [tag for tag in tags if tag not in before.hf.get_added_vocab()]
        self._set_tokenizer(before.with_tags(tags))
        if self.tokenizer.size > len(transformer.get_input_embeddings().weight):
            transformer.resize_token_embeddings(self.tokenizer.size, mean_resizing=False)
        for table in {*self._embeddings(), self.network.output.bias} - {None}:
            for tag in {*missing, *_alike_rows(table, before)}:
                table[self.tokenizer.grammar.id_of(tag)] = table[before.spell(tag)].mean(0)
        self._alike_tags = set()

    def adapt(self, settings: Lora, base: str, seed: int = 0) -> lora.Adapter:
        """Freeze the weights, which were loaded from `base`, and add LoRA adapters."""
        grammar = self.tokenizer.grammar
        self.adapter = lora.Adapter(self.network, settings, [grammar.ends[0], *grammar.tags], base, seed)
        return self.adapter

    def shard(self, mesh: Mesh) -> None:
        network = self.network
        no_weights = {name: parameter.to("meta") for name, parameter in network.named_parameters()}
        self._skeleton = network.with_weights(no_weights)  # FSDP2 changes the modules, so plain copies start from this.
        split = (
            Splitter(network, mesh.device_mesh["tensor"])
            if mesh.device_mesh and mesh.tensor.size > 1
            else lambda _: None
        )
        self.shards = Shards(network, network.layers, network.precision, mesh, split)
        if self._for_sharding:
            self.shards.as_forward(lambda: self_check.install_attention(network, self.tokenizer.hf))
            self._skeleton.shapes = network.shapes
        self._set_tokenizer(self.tokenizer)  # The bans move to the mesh's device.

    def settle(self) -> None:
        """Call this after forward passes that had no backward, before the weights are next read or changed."""
        if self.shards:
            self.shards.reshard()

    def for_sampling(self) -> Self:
        """A view of the model as it is now, with whole weights, so that an engine needs no other rank."""
        view = self._view(dict(self.shards.for_sampling()) if self.shards else None)
        if self.adapter:
            view.network = lora.with_plain_embeddings(view.network)
        return view

    def without_weights(self) -> Self:
        """A view that can be sent to another rank, which then fills it with `weights_for_sampling`."""
        shards = self.shards
        return self._view(
            {
                name: torch.empty(each.shape, dtype=shards.computed_in(each) if shards else each.dtype, device="meta")
                for name, each in self.network.named_parameters()
            }
        )

    def weights_for_sampling(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self.shards.for_sampling() if self.shards else self._whole_weights()

    def save(self, folder: str | Path) -> None:
        """Write a plain Hugging Face folder, and beside its files the defaults that make the model branch.

        A model that is training under LoRA writes its adapter in place of the weights.
        """
        path = Path(folder).expanduser()
        network = self._unsharded(only_trained=bool(self.adapter))

        def write() -> None:
            if self.adapter and self.adapter.has_base_in(path):
                raise AnabranchError(f"{folder} holds the base model that this adapter needs. Name another folder.")
            whole = network if self.adapter else network.widened()
            with writing_model(path) as temporary:
                write_model(temporary, whole, self.tokenizer, self, self.adapter)

        self.mesh.world.on_first(write)

    def save_for_servers(self, folder: Path) -> None:
        """Write whole weights in the compute precision, with any adapter merged."""
        precision = self.network.precision
        network = self._unsharded(dtype=precision)

        def write() -> None:
            plain = lora.merged(network) if self.adapter else network
            weights = {name: weight.detach().to("cpu", precision) for name, weight in plain.named_parameters()}
            with atomic(folder) as temporary:
                write_model(temporary, plain.with_weights(weights), self.tokenizer, self)

        self.mesh.world.on_first(write)

    def write_beside_checkpoint(self, folder: Path) -> None:
        """Add the files that let a checkpoint's folder load as a model. An adapter is small, and is written in full."""
        network = self._unsharded(only_trained=True) if self.adapter else self.network
        self.mesh.world.on_first(
            lambda: write_model(folder, network, self.tokenizer, self, self.adapter, weights=False)
        )

    def _view(self, weights: Mapping[str, torch.Tensor] | None) -> Self:
        view = copy.copy(self)
        view.shards = view.adapter = None
        if weights:
            view.network = (self._skeleton if self.shards else self.network).with_weights(weights)
        return view

    def _embeddings(self) -> set[torch.Tensor]:
        return {self.network.transformer.get_input_embeddings().weight, self.network.output.weight}

    def _whole_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Gather the weights one at a time, since all of them together may not fit."""
        for name, parameter in self.network.named_parameters():
            yield name, self.shards.whole(parameter) if self.shards else parameter.detach()

    def _unsharded(self, *, only_trained: bool = False, dtype: torch.dtype | None = None) -> Network:
        """The network to save. If it is sharded, only the rank that writes files gets its weights."""
        if not self.shards:
            return self.network
        return self._skeleton.with_weights(self.shards.for_saving(only_trained=only_trained, dtype=dtype))

    def _set_tokenizer(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.bans = Bans(tokenizer.grammar, tokenizer.size, self.device)


@torch.no_grad()
def _alike_rows(table: torch.Tensor, tokenizer: Tokenizer) -> set[str]:
    """The tags whose rows are a hundred times closer to another tag's than they would be if they had just been added.

    They need not be equal, since transformers adds a little noise to the rows that it makes.
    """
    if table.ndim == 1:
        return set()
    rows = {tag: table[tokenizer.grammar.id_of(tag)].float() for tag in tokenizer.tags}
    fresh = {tag: table[tokenizer.spell(tag)].float().mean(0) for tag in tokenizer.tags}
    pairs = combinations(tokenizer.tags, 2)
    return {tag for a, b in pairs if 100 * rows[a].dist(rows[b]) < fresh[a].dist(fresh[b]) for tag in (a, b)}
