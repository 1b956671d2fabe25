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
from anabranch.kernels.layers import has_adapter
from anabranch.model.network import Network
from anabranch.model.settings import Lora

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_TOKEN_ROWS = "trainable_tokens_delta"  # peft's name for the rows of an embedding that train.


def check_installed() -> None:
    if find_spec("peft") is None:
        raise AnabranchError("LoRA needs peft: pip install peft")


class Adapter:
    """Freezes a network in place and adds adapters, which at first change nothing. It was loaded from `base`."""

    def __init__(self, network: Network, settings: Lora, tokens: Sequence[int], base: str, seed: int) -> None:
        check_installed()
        import peft

        self.settings = settings.replace(targets=targets(network, settings.targets))
        if not self.settings.targets:
            raise AnabranchError("LoRA finds no linear layer in this model. Leave out model.lora to train all weights.")
        self.base_digest: str | None = None
        """That of the base's files, where they are known. It is saved with the adapter."""
        self._base = Path(base)
        self._network = network
        transformer = network.transformer
        names = {module: name for name, module in transformer.named_modules()}
        tables = [transformer.get_input_embeddings()]
        if network.output.weight is not tables[0].weight:  # Otherwise peft ties the head's rows to these.
            tables.append(network.output)
        config = peft.LoraConfig(
            r=settings.rank,
            lora_alpha=settings.alpha,  # type: ignore[arg-type]
            target_modules=self.settings.targets,
            trainable_token_indices={names[table]: list(tokens) for table in tables},
            task_type="CAUSAL_LM",
        )
        try:
            with torch.random.fork_rng(devices=[]):
                self._wrapper: Any = peft.get_peft_model(transformer, config).eval()
        except ValueError as error:
            raise AnabranchError(f"peft cannot adapt these layers, so set model.lora.targets. {error}") from None
        self._wrapper.active_peft_config.base_model_name_or_path = base
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in _trained(network).items():
            parameter.data = parameter.data.float()
            if "lora_A" in name:  # peft has rounded these to the base's dtype, so draw them again as it does.
                bound = parameter.shape[1] ** -0.5
                parameter.data.copy_(torch.empty(parameter.shape).uniform_(-bound, bound, generator=generator))

    def has_base_in(self, folder: Path) -> bool:
        return self._base.exists() and folder.exists() and self._base.samefile(folder)

    @torch.no_grad()
    def load(self, file: str) -> None:
        """The rows of tags that were added after the adapter was stored keep their initial values."""
        stored = load_file(file)
        for name, parameter in _trained(self._network).items():
            weight = stored.get(name)
            target = parameter[: len(weight)] if weight is not None and _TOKEN_ROWS in name else parameter
            if weight is None or weight.shape != target.shape:
                raise AnabranchError(f"The adapter in {Path(file).parent} does not fit its base model.")
            target.copy_(weight)

    def save(self, folder: Path, network: Network) -> None:
        """Write peft's own files. `network` is the adapted one, or an unsharded copy of it."""
        self._wrapper.active_peft_config.save_pretrained(folder)
        weights = {name: each.detach().cpu() for name, each in _trained(network).items()}
        save_file(weights, folder / WEIGHTS_FILE, {"format": "pt"})

    def merge(self) -> None:
        """Fold the adapters into the weights, which leaves a plain transformer."""
        self._wrapper.merge_and_unload().requires_grad_(True)
        vars(self._network.transformer).pop("peft_config", None)


@torch.no_grad()
def with_plain_embeddings(network: Network) -> Network:
    """A view for sampling. Otherwise peft would copy the embeddings for every token, to put the trained rows in."""
    weights: dict[nn.Parameter, nn.Parameter] = {}  # Tied embeddings must stay tied.
    replacements = {}
    for wrapper in (network.transformer.get_input_embeddings(), network.output):
        rows: Any = wrapper.token_adapter
        table = rows.get_base_layer()
        if table.weight not in weights:
            weights[table.weight] = nn.Parameter(rows.get_merged_weights(rows.active_adapters), requires_grad=False)
        replacements[wrapper] = _with_weight(table, weights[table.weight])
    return network.replacing(replacements)


@torch.no_grad()
def merged(network: Network) -> Network:
    """A plain copy whose merged weights are in the host's memory. The network itself keeps its adapters."""
    network = with_plain_embeddings(network)
    replacements: dict[nn.Module, nn.Module] = {}
    for layer in reversed(_adapted_layers(network)):  # Experts get an adapter for each tensor, one around another.
        base, name = replacements.get(layer.base_layer, layer.base_layer), getattr(layer, "parameter_name", "weight")
        weight = (getattr(base, name) + layer.get_delta_weight("default")).to("cpu", network.precision)
        replacements[layer] = _with_weight(base, nn.Parameter(weight, requires_grad=False), name)
    return network.replacing(replacements)


def scales(network: Network) -> list[float]:
    """The factor on the output of each adapter in the network."""
    return [layer.scaling["default"] for layer in _adapted_layers(network)]


def targets(network: Network, asked: Sequence[str]) -> list[str]:
    """The names of the linear layers to adapt."""
    linear = {
        name.rpartition(".")[2]
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear) and module is not network.output
        if not name.rpartition(".")[2].isdigit()  # A number would match a whole decoder layer too.
    }
    if unknown := set(asked) - linear:
        raise AnabranchError(
            f"model.lora.targets: the model has no {', '.join(sorted(unknown))}. "
            f"Choose from: {', '.join(sorted(linear))}."
        )
    return sorted(asked or linear)


def _adapted_layers(network: Network) -> list[Any]:
    return [module for module in network.modules() if has_adapter(module)]


def _with_weight(layer: Any, weight: nn.Parameter, name: str = "weight") -> nn.Module:
    shared = {id(parameter): parameter for parameter in layer.parameters()}
    return copy.deepcopy(layer, shared | {id(getattr(layer, name)): weight})


def _trained(network: Network) -> dict[str, nn.Parameter]:
    """The parameters that train, by the names under which peft stores them."""
    return {
        f"base_model.model.{name.replace('.default', '')}": each
        for name, each in network.transformer.named_parameters()
        if each.requires_grad
    }
