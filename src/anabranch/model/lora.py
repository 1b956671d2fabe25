"""LoRA through peft. The embeddings of the end token and the tags train too, since no adapter could reach them."""

import copy
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from anabranch.errors import AnabranchError
from anabranch.model.network import Network
from anabranch.model.settings import Lora

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_ROWS = "trainable_tokens_delta"


def check_installed() -> None:
    if find_spec("peft") is None:
        raise AnabranchError("LoRA needs peft: pip install peft")


class Adapter:
    """Freezes a network in place and adds adapters, which start as no change. `base` names what it was loaded from."""

    def __init__(self, network: Network, settings: Lora, rows: Sequence[int], base: str, seed: int = 0) -> None:
        check_installed()
        import peft

        self.settings = settings.replace(targets=targets(network, settings.targets))
        transformer = network.transformer
        names = {module: name for name, module in transformer.named_modules()}
        tables = [transformer.get_input_embeddings()]
        if network.output.weight is not tables[0].weight:  # Otherwise peft ties the head's rows to these.
            tables.append(network.output)
        config = peft.LoraConfig(
            r=settings.rank,
            lora_alpha=settings.alpha,  # type: ignore[arg-type]
            target_modules=self.settings.targets,
            trainable_token_indices={names[table]: list(rows) for table in tables},
            task_type="CAUSAL_LM",
        )
        with torch.random.fork_rng(devices=[]):
            self._wrapper: Any = peft.get_peft_model(transformer, config).eval()
        self._wrapper.active_peft_config.base_model_name_or_path = base
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in _trained(network).items():
            parameter.data = parameter.data.float()
            if "lora_A" in name:  # peft's distribution, drawn again because it has rounded them to the base's dtype.
                bound = parameter.shape[1] ** -0.5
                parameter.data.copy_(torch.empty(parameter.shape).uniform_(-bound, bound, generator=generator))
        self._network = network

    @torch.no_grad()
    def load(self, file: str) -> None:
        """Rows that were not stored, those of tags that are new, keep their first values."""
        stored, own = load_file(file), _trained(self._network)
        fits = stored.keys() >= own.keys() and all(
            stored[name].shape == (each[: len(stored[name])] if _ROWS in name else each).shape
            for name, each in own.items()
        )
        if not fits:
            raise AnabranchError(f"The adapter in {Path(file).parent} does not fit its base model.")
        for name, parameter in own.items():
            parameter[: len(stored[name])] = stored[name]

    def save(self, folder: Path, network: Network) -> None:
        """Write peft's own files. `network` is the adapted one, or a whole copy of it."""
        self._wrapper.active_peft_config.save_pretrained(folder)
        weights = {name: each.detach().cpu() for name, each in _trained(network).items()}
        save_file(weights, folder / WEIGHTS_FILE, {"format": "pt"})

    def merge(self) -> None:
        """Fold the adapters into the weights, which leaves a plain transformer."""
        self._wrapper.merge_and_unload().requires_grad_(True)
        vars(self._network.transformer).pop("peft_config", None)


@torch.no_grad()
def with_plain_tables(network: Network) -> Network:
    """A view for sampling. peft would put the trained rows into a copy of the embeddings for every token."""
    shared: dict[int, Any] = {id(each): each for each in (*network.parameters(), *network.buffers())}
    merged: dict[int, nn.Parameter] = {}
    for wrapper in (network.transformer.get_input_embeddings(), network.output):
        rows: Any = wrapper.token_adapter
        table = rows.get_base_layer()
        if id(table.weight) not in merged:
            merged[id(table.weight)] = nn.Parameter(rows.get_merged_weights(rows.active_adapters), False)
        shared[id(wrapper)] = copy.deepcopy(table, shared | {id(table.weight): merged[id(table.weight)]})
    return copy.deepcopy(network, shared)


@torch.no_grad()
def merged(network: Network) -> Network:
    """A plain copy in the host's memory, which leaves the adapters as they are."""
    network = with_plain_tables(network)
    shared: dict[int, Any] = {id(each): each for each in (*network.parameters(), *network.buffers())}
    adapted: Any
    for adapted in network.modules():
        if hasattr(adapted, "lora_A"):
            base = adapted.get_base_layer()
            weight = (base.weight + adapted.get_delta_weight("default")).to("cpu", base.weight.dtype)
            shared[id(adapted)] = copy.deepcopy(base, shared | {id(base.weight): nn.Parameter(weight, False)})
    return copy.deepcopy(network, shared)


def scales(network: Network) -> list[float]:
    """The factor on the output of each adapter in the network."""
    layers: list[Any] = [module for module in network.modules() if hasattr(module, "lora_A")]
    return [layer.scaling["default"] for layer in layers]


def targets(network: Network, asked: Sequence[str]) -> list[str]:
    """The names of the linear layers to adapt."""
    linear = {
        name.rpartition(".")[2]
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear) and module is not network.output
    }
    if unknown := set(asked) - linear:
        raise AnabranchError(
            f"model.lora.targets: the model has no {', '.join(sorted(unknown))}. "
            f"Choose from: {', '.join(sorted(linear))}."
        )
    return sorted(asked or linear)


def _trained(network: Network) -> dict[str, nn.Parameter]:
    """By the names that peft stores them under."""
    return {
        f"base_model.model.{name.replace('.default', '')}": each
        for name, each in network.transformer.named_parameters()
        if each.requires_grad
    }
