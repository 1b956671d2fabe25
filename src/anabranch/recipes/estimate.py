"""How much memory a stage needs on each device, from the model's shapes alone."""

from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from anabranch.distributed.devices import choose_device, choose_precision
from anabranch.model import head, lora
from anabranch.model.network import Network
from anabranch.recipes.recipe import Recipe
from anabranch.recipes.stages import Size
from anabranch.training.settings import GrpoStage, Stage

_FP32 = 4
_PROCESS = 0.6e9  # Python and its libraries on a CPU, or the driver's context and the libraries' buffers on a GPU.
_FRAGMENTS = 1.15  # What an allocator cannot use again, of memory that comes and goes.


class Memory(NamedTuple):
    """Bytes. Training and sampling take turns, so only the larger of the two counts."""

    weights: float
    optimiser: float
    """With the reference policy, where there is one."""
    gradients: float
    activations: float
    """With all else that a pass holds: gathered layers, casts of the weights, logits."""
    sampling: float
    """The sampler's copy of the weights, and the KV pool."""
    host: float | None
    """Under offload, what is not on the device."""

    @property
    def device(self) -> float:
        if self.host is not None:
            return _PROCESS + max(self.activations, self.sampling)
        return _PROCESS + self.weights + self.optimiser + max(self.gradients + self.activations, self.sampling)

    def to_row(self) -> dict[str, Any]:
        parts = {name: round(size / 1e9, 2) for name, size in zip(self._fields[:-1], self[:-1], strict=True)}
        host = {} if self.host is None else {"host_gb": round(self.host / 1e9, 2)}
        return {"memory_gb": round(self.device / 1e9, 2), **host, "parts_gb": parts}


class Estimator:
    def __init__(self, recipe: Recipe, config: Any, per_node: int = 1, nodes: int = 1) -> None:
        self._recipe = recipe
        self._ranks = per_node * nodes
        self._shards = per_node if recipe.sharding.across == "node" else self._ranks
        self._sharded = self._ranks > 1 or recipe.sharding.offload
        device, precision = _target(recipe)
        self._on_cpu = device.type == "cpu" and precision == torch.float32
        self._size = precision.itemsize
        with torch.device("meta"):
            self._network = network = Network(AutoModelForCausalLM.from_config(config), precision)
        self._layers = network.layers
        self._all = _count(network)
        self._layer = max(map(_count, self._layers))
        self._outside = self._all - sum(map(_count, self._layers))
        self._table = network.output.weight.numel()
        self._adapted: list[nn.Linear] = []
        self._trained = self._all
        if settings := recipe.model.lora:
            names = lora.targets(network, settings.targets)
            self._adapted = [m for name, m in network.named_modules() if name.rpartition(".")[2] in names]
            self._trained = settings.rank * sum(layer.in_features + layer.out_features for layer in self._adapted)

    def stage(self, stage: Stage, size: Size) -> Memory:
        trained = _FP32 * self._trained / self._shards
        copies = 3 if isinstance(stage, GrpoStage) and stage.kl else 2
        tokens = max(size.longest, min(stage.micro_batch_tokens, size.trained_tokens // self._ranks))
        layer, count = tokens * self.layer_bytes(), len(self._layers)
        inputs = tokens * count * self._network.transformer.config.hidden_size * _FP32 * stage.checkpoint_activations
        kept = layer if stage.checkpoint_activations else count * layer
        offload = self._recipe.sharding.offload
        # One layer's gradients are in flight too.
        activations = _FRAGMENTS * (kept + layer / 2 + (0 if offload else inputs) + self._passing(tokens, stage))
        host = self._weights() + (copies + 1) * trained + inputs if offload else None
        sampling = self._sampling(size.longest_sampled) if size.longest_sampled else 0
        return Memory(self._weights(), copies * trained, trained, activations, sampling, host)

    def evaluation(self, longest: int) -> Memory:
        host = self._weights() if self._recipe.sharding.offload else None
        return Memory(self._weights(), 0, 0, 0, self._sampling(longest), host)

    def _weights(self) -> float:
        frozen = self._size * self._all if self._adapted else 0
        return (frozen + _FP32 * self._trained) / self._shards

    def layer_bytes(self) -> float:
        """What a decoder layer keeps for each token."""
        heads, width, size = self._network.heads, self._network.transformer.config.hidden_size, self._size
        modules = list(self._layers[0].named_modules())
        linears = [module for _, module in modules if isinstance(module, nn.Linear)]
        inner = max(layer.in_features for layer in linears)
        queries, keys = heads.queries * heads.width, heads.groups * heads.width
        normed = 2 * width + (queries + keys) * any(name == "q_norm" for name, _ in modules)
        attention = size * (2 * queries + 4 * keys)  # Keys and values are gathered for each tile that sees them.
        if self._on_cpu:  # Its own layers keep the least that they can, but not where an adapter is in the way.
            return attention + size * (normed + 2 * width + queries + (4 if self._adapted else 2) * inner)
        # Under autocast each linear layer casts its input for itself, and keeps that if it or its adapter trains.
        inputs = sum(layer.in_features for layer in linears if not self._adapted or layer in self._adapted)
        return attention + size * (inputs + 3 * inner) + _FP32 * normed * (1 if self._adapted else 2)

    def _passing(self, tokens: int, stage: Stage) -> float:
        """What a pass holds outside its layers."""
        vocabulary = len(self._network.output.weight)
        rows = min(tokens, head.chunks(1, vocabulary)[0].stop)
        logits = rows * vocabulary * (_FP32 if self._size == _FP32 else _FP32 + 2 * self._size)
        if self._adapted:  # The tables with their trained rows put in, and those copies' gradients.
            total = logits + 3 * self._size * self._table
        else:  # The head's gradient and the embedding's exist beside their sum.
            total = logits + 2 * _FP32 * self._table + self._size * self._table * (self._size < _FP32)
        if self._sharded:
            own = self._size if self._adapted else _FP32
            gradients = 0 if self._adapted else _FP32 * (self._outside + 2 * self._layer)
            return total + own * self._outside + 3 * self._size * self._layer + gradients
        if self._size < _FP32 and not self._adapted:  # Autocast keeps each weight's cast for the backward pass.
            total += self._size * (self._layer if stage.checkpoint_activations else self._all - self._outside)
        return total

    def _sampling(self, longest: int) -> float:
        """A pool that is left to size itself takes half of what is free, and needs only to hold one response."""
        engine, heads = self._recipe.engine, self._network.heads
        if engine.remote:
            return 0
        pool = (engine.pool_tokens or longest) * 2 * len(self._layers) * heads.groups * heads.width * self._size
        copy = self._size * self._all
        if self._sharded:
            copy += (0 if self._adapted else _FP32 - self._size) * self._outside + copy * self._on_cpu
        elif self._adapted and not self._on_cpu:
            copy = self._size * self._outside
        return pool + copy


def _target(recipe: Recipe) -> tuple[torch.device, torch.dtype]:
    """A recipe for a GPU is often checked on a machine that has none."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    name, precision = recipe.model.device, recipe.model.precision
    if name.startswith("cuda") and not accelerator:
        return torch.device("cuda"), choose_precision("bf16" if precision == "auto" else precision, torch.device("cpu"))
    device = choose_device(name)
    return device, choose_precision(precision, device)


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
