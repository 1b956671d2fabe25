"""A model: its network, its tokenizer, and the prompt and sampling that it was trained for."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch

from anabranch.core.grammar import TAGS
from anabranch.distributed.mesh import Mesh
from anabranch.kernels.cpu import allocators, spinning, training_layers
from anabranch.kernels.frozen import plain
from anabranch.model import architecture, checks, freezing, identity, lora, saving, self_check, sources, tag_rows
from anabranch.model.defaults import Defaults
from anabranch.model.head import Bans
from anabranch.model.network import Network
from anabranch.model.settings import Lora
from anabranch.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from anabranch.model.shards import Shards


class Model(Defaults):
    """A transformers decoder and its tokenizer, made ready for graphs. `load_model` makes one.

    A model that is made `for_sharding` computes nothing until `shard` and `check_shards` are called. After that, every
    rank must make the same calls of the methods that read its weights.
    """

    def __init__(
        self, transformer: Any, hf_tokenizer: Any, precision: torch.dtype = torch.float32, *, for_sharding: bool = False
    ) -> None:
        architecture.check_config(transformer.config)
        self.network = Network(transformer, precision)
        self.adapter: lora.Adapter | None = None
        self.shards: Shards | None = None
        if not for_sharding:
            self_check.install_attention(self.network, hf_tokenizer)
        self.context = architecture.context_length(transformer.config)
        self._set_tokenizer(sources.with_ends(hf_tokenizer, transformer.generation_config.eos_token_id))
        checks.check_tokenizer(self.tokenizer, rows=len(self.network.output.weight))
        self._alike_tags = tag_rows.alike(self.network, self.tokenizer)
        super().__init__(has_tags=self.has_tags, is_recurrent=self.network.is_recurrent)

    @property
    def has_tags(self) -> bool:
        return bool(self.tokenizer.grammar.tags)

    @property
    def forks(self) -> bool:
        return self.has_tags and self.sampling.fork != "never"

    @property
    def mesh(self) -> Mesh:
        return self.shards.mesh if self.shards else Mesh(self.network.device)

    @property
    def device(self) -> torch.device:
        """The device that computes. Offloaded weights are kept elsewhere."""
        return self.shards.mesh.device if self.shards else self.network.device

    def identity(self) -> dict[str, str]:
        return identity.loaded_identity(self.network, self.tokenizer, self.whole_weights())

    def fingerprint(self) -> str:
        return identity.earliest_digest(self.whole_weights())

    def needs_tags(self, tags: Sequence[str]) -> bool:
        """Whether `add_tags` has anything to do."""
        return not self.tokenizer.grammar.has(tags) or not self._alike_tags.isdisjoint(tags)

    def add_tags(self, tags: Sequence[str] = TAGS) -> None:
        """Give each tag a token, and embeddings of its own."""
        if self.needs_tags(tags):
            assert not (self.adapter or self.shards), "neither can take new rows"
            with freezing.thawed_tables(self.network.transformer):
                self._set_tokenizer(tag_rows.add(self.network, self.tokenizer, tags))
            self._alike_tags = set()

    def adapt(self, settings: Lora, base: str, seed: int = 0) -> lora.Adapter:
        """Freeze the weights, which were loaded from `base`, and add LoRA adapters."""
        grammar = self.tokenizer.grammar
        rows = [grammar.ends[0], *map(grammar.id_of, self.tokenizer.tags)]
        self.adapter = lora.Adapter(self.network, settings, rows, base, seed)
        training_layers.install(self.network.transformer)
        return self.adapter

    def shard(self, mesh: Mesh) -> None:
        from anabranch.model.shards import Shards  # Only training needs `torch.distributed`'s tensors.

        self.shards = Shards(self.network, mesh)
        self._set_tokenizer(self.tokenizer)  # The bans move to the mesh's device.

    def check_shards(self) -> None:
        """Run the check that a model made `for_sharding` has put off. Unlike `shard`, it needs all ranks at once."""
        assert self.shards is not None
        self.shards.as_forward(lambda: self_check.install_attention(self.network, self.tokenizer.hf))

    def settle(self) -> None:
        """Call this after forward passes that had no backward, before the weights are next read or changed."""
        if self.shards:
            self.shards.reshard()

    def whole_weights(self, *, for_sampling: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
        """Gather the weights one at a time, since all of them together may not fit."""
        if self.shards:
            return self.shards.gathered(for_sampling=for_sampling)
        return ((name, plain(parameter.detach())) for name, parameter in self.network.named_parameters())

    def holding(self, weights: Mapping[str, torch.Tensor]) -> Self:
        """A copy that holds these whole weights, and so needs no other rank."""
        return self._view(self.shards.unsharded(weights) if self.shards else self.network.with_weights(weights))

    def for_sampling(self) -> Self:
        """A view of the model as it is now, for an engine."""
        network = self.shards.unsharded(dict(self.whole_weights(for_sampling=True))) if self.shards else self.network
        return self._view(lora.with_plain_embeddings(network) if self.adapter else network)

    def save(self, folder: str | Path) -> None:
        """Write a plain Hugging Face folder, and beside its files the defaults that make the model branch.

        A model that is training under LoRA writes its adapter in place of the weights.
        """
        saving.save(self, Path(folder).expanduser())

    def save_for_servers(self, folder: Path) -> None:
        saving.save_merged(self, folder)

    def _view(self, network: Network) -> Self:
        view = copy.copy(self)
        view.network, view.shards, view.adapter = network, None, None
        return view

    def _set_tokenizer(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.bans = Bans(tokenizer.grammar, tokenizer.size, self.device)


def set_up_model(transformer: Any, hf_tokenizer: Any, precision: torch.dtype, *, for_sharding: bool = False) -> Model:
    """Make a model. For one on the CPU, also change how the whole process allocates memory, and how it waits."""
    if transformer.device.type == "cpu":
        allocators.tune(transformer.config, with_arena=training_layers.suits(transformer.config))
        spinning.stop_when_crowded()
    return Model(transformer, hf_tokenizer, precision, for_sharding=for_sharding)
