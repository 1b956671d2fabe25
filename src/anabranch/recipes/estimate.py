"""How much memory a stage needs on each device, from the model's shapes alone."""

from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from anabranch.model import head, lora
from anabranch.model.devices import choose_device, choose_precision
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
    offloaded: bool

    @property
    def device(self) -> float:
        if self.offloaded:
            return _PROCESS + max(self.activations, self.sampling)
        return _PROCESS + self.weights + self.optimiser + max(self.gradients + self.activations, self.sampling)

    def to_row(self) -> dict[str, Any]:
        parts = {name: round(size / 1e9, 2) for name, size in zip(self._fields[:-1], self, strict=False)}
        host = {"host_gb": round((self.weights + self.optimiser + self.gradients) / 1e9, 2)} if self.offloaded else {}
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
        self._layers = [m for m in network.modules() if type(m).__name__ in network.transformer._no_split_modules]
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
        activations = _FRAGMENTS * (self._activations(tokens, stage.checkpoint_activations) + self._passing(stage))
        sampling = self._sampling(size.longest) if size.sampled_tokens else 0
        return Memory(self._weights(), copies * trained, trained, activations, sampling, self._recipe.sharding.offload)

    def evaluation(self, longest: int) -> Memory:
        return Memory(self._weights(), 0, 0, 0, self._sampling(longest), self._recipe.sharding.offload)

    def _weights(self) -> float:
        frozen = self._size * self._all if self._adapted else 0
        return (frozen + _FP32 * self._trained) / self._shards

    def _activations(self, tokens: int, recomputed: bool) -> float:
        """What the forward pass keeps for the backward pass."""
        heads, width = self._network.heads, self._network.transformer.config.hidden_size
        linears = [module for module in self._layers[0].modules() if isinstance(module, nn.Linear)]
        inner = max(layer.in_features for layer in linears)
        attention = 2 * (heads.queries + heads.groups) * heads.width
        layer = 4 * width * _FP32 + (2 * width + attention + 4 * inner) * self._size
        layer += self._size * sum(each.in_features for each in self._adapted) / len(self._layers) * (not self._on_cpu)
        kept = len(self._layers) * width * _FP32 + layer if recomputed else len(self._layers) * layer
        return tokens * (kept + layer / 2)  # One layer's gradients are in flight too.

    def _passing(self, stage: Stage) -> float:
        """What a pass holds whatever its length."""
        vocabulary = len(self._network.output.weight)
        logits = 3 * _FP32 * vocabulary * head.chunks(vocabulary, vocabulary)[0].stop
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
