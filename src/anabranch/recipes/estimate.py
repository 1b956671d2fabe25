"""How much memory a stage needs on each device, from the model's shapes alone."""

from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from anabranch.distributed.devices import choose_device, choose_precision
from anabranch.distributed.settings import Sharding
from anabranch.model import architecture, head, lora, sources, splitting
from anabranch.model.network import Network
from anabranch.recipes.recipe import Recipe
from anabranch.recipes.stages import Size
from anabranch.training.settings import GrpoStage, OfflineStage, Stage

_FP32 = 4
_PROCESS = 0.6e9  # Python and its libraries on a CPU, or the driver's context and the libraries' buffers on a GPU.
_FRAGMENTATION = 1.15  # An allocator cannot reuse all of the memory that comes and goes.


class MemoryEstimate(NamedTuple):
    """All sizes are in bytes. Training and sampling take turns, so only the larger of the two counts."""

    weights: float
    optimiser: float
    """It includes the reference policy, where there is one."""
    gradients: float
    activations: float
    """They include all else that a pass holds: gathered layers, casts of the weights, and logits."""
    sampling: float
    """The sampler's copy of the weights, and the KV pool."""
    host: float | None
    """Under offload, what is not on the device."""
    teacher: float | None = None
    """Under `distill`, the teacher's whole weights and one of its forward passes."""
    judge: float | None = None
    """The whole weights of a judge that has no endpoint. The first rank loads them before the stage trains."""
    sampling_ranks: float | None = None
    """In place of `sampling`, on the ranks that do nothing else."""

    @property
    def device(self) -> float:
        """On the device that needs the most."""
        state = (0, 0, 0) if self.host is not None else (self.weights, self.optimiser, self.gradients)
        weights, optimiser, gradients = state
        busiest = max(optimiser + max(gradients + self.activations, self.sampling), self.judge or 0)
        return _PROCESS + max((self.teacher or 0) + weights + busiest, self.sampling_ranks or 0)

    def advice(self, capacity: float) -> str | None:
        """What to change if a device has only `capacity`."""
        if self.device <= capacity:
            return None
        if self._replace(sampling=0, sampling_ranks=None, judge=None).device > capacity:
            return "use more devices, sharding.tensor, checkpoint_activations or sharding.offload"
        changes = []
        if self._replace(judge=None).device > capacity:
            fits_alone = _PROCESS + (self.sampling_ranks or self.sampling) <= capacity
            changes.append(
                f"sample on {'ranks set aside (sharding.samplers) or on ' * fits_alone}servers (engine.remote)"
            )
        if self._replace(sampling=0, sampling_ranks=None).device > capacity:
            changes.append("judge on a server (verify.endpoint)")
        return ", and ".join(changes)

    def to_row(self) -> dict[str, Any]:
        parts = {name: round(size / 1e9, 2) for name, size in self._asdict().items() if size is not None}
        host = {"host_gb": parts.pop("host")} if "host" in parts else {}
        return {"memory_gb": round(self.device / 1e9, 2), **host, "parts_gb": parts}


class Estimator:
    def __init__(self, recipe: Recipe, config: Any, per_node: int = 1, nodes: int = 1) -> None:
        self._recipe = recipe
        replicas, shards, self._tensor = recipe.sharding.layout(per_node * nodes, per_node)
        self._ranks = replicas * shards
        """Those that work on different examples."""
        self._shards = shards * self._tensor
        self._sharded = replicas * self._shards > 1 or recipe.sharding.offload
        device, precision = _target(recipe)
        self.on_cpu = device.type == "cpu"
        self._cpu_kernels = self.on_cpu and precision != torch.float16
        self._itemsize = precision.itemsize
        self._cast_size = 0 if self._cpu_kernels or precision == torch.float32 else precision.itemsize
        """The bytes that a weight or a logit takes again in the compute precision."""
        with torch.device("meta"):
            network = Network(AutoModelForCausalLM.from_config(config), precision)
        if self._tensor > 1:
            splitting.plan_of(network, self._tensor)
        self._network = network
        self._heads = architecture.typical_heads(network.transformer.config)
        self._width: int = network.transformer.config.hidden_size
        self._layers = network.layers
        self.parameters = _count(network)
        self._in_one_layer = max(map(_count, self._layers))
        self._outside_layers = self.parameters - sum(map(_count, self._layers))
        self._adapted: list[nn.Linear] = []
        self.trained = self.parameters
        if settings := recipe.model.lora:
            names = lora.targets(network, settings.targets)
            self._adapted = [m for name, m in network.named_modules() if name.rpartition(".")[2] in names]
            self.trained = settings.rank * sum(layer.in_features + layer.out_features for layer in self._adapted)

    def stage(self, stage: Stage, size: Size) -> MemoryEstimate:
        offload = self._recipe.sharding.offload
        gradients = _FP32 * self.trained / self._shards
        optimiser = gradients * self._optimiser_copies(stage)
        tokens = max(size.longest, min(stage.micro_batch_tokens, size.trained_tokens // self._ranks))
        one_layer = tokens * self.layer_bytes() / self._tensor
        if stage.checkpoint_activations:
            layer_inputs = tokens * len(self._layers) * self._width * _FP32 / self._tensor
            kept = one_layer if offload else one_layer + layer_inputs
        else:
            layer_inputs = 0
            kept = len(self._layers) * one_layer
        in_flight = one_layer / 2  # These are the gradients of one layer's activations.
        if self._tensor > 1:  # Whole sequences: the ends of the stack, and what goes into and out of a layer's parts.
            in_flight += tokens * self._width * (3 * _FP32 + 4 * self._itemsize)
        activations = _FRAGMENTATION * (kept + in_flight + self._pass_overhead(tokens, stage))
        host = self._weights() + optimiser + gradients + layer_inputs if offload else None
        sampling = self._sampling(size.longest_sampled) if size.longest_sampled else 0
        teacher = self._teacher(stage.teacher, tokens) if isinstance(stage, GrpoStage) and stage.teacher else None
        judge = self._judge(stage) if isinstance(stage, OfflineStage) and size.longest_sampled else None
        return self._placed(
            MemoryEstimate(self._weights(), optimiser, gradients, activations, sampling, host, teacher, judge)
        )

    def evaluation(self, longest: int) -> MemoryEstimate:
        host = self._weights() if self._recipe.sharding.offload else None
        return self._placed(MemoryEstimate(self._weights(), 0, 0, 0, self._sampling(longest), host))

    def layer_bytes(self) -> float:
        """What a decoder layer keeps of each token for the backward pass."""
        query_heads, groups, width = self._heads
        modules = dict(self._layers[0].named_modules())
        linears = [module for module in modules.values() if isinstance(module, nn.Linear)]
        mlp_width = max(layer.in_features for layer in linears)
        queries, keys = query_heads * width, groups * width
        normalised = 2 * self._width + (queries + keys if "self_attn.q_norm" in modules else 0)
        if self._cpu_kernels:  # Our CPU layers keep the least that they can, except where an adapter is in the way.
            kept = _FP32 * (2 * queries + 2 * keys + normalised)
            if not self._adapted:
                return kept + self._itemsize * 2 * mlp_width
            if self._itemsize == _FP32:
                return kept + _FP32 * 4 * mlp_width
            adapter_inputs = sum(layer.in_features for layer in linears if layer in self._adapted)
            return kept + _FP32 * 3 * mlp_width + self._itemsize * adapter_inputs
        attention = 2 * queries + 4 * keys  # Keys and values are gathered for each tile that sees them.
        # Under autocast each linear layer casts its input for itself, and keeps that if it or its adapter trains.
        casts = sum(layer.in_features for layer in linears if not self._adapted or layer in self._adapted)
        return self._itemsize * (attention + casts + 3 * mlp_width) + _FP32 * normalised * (1 if self._adapted else 2)

    def _placed(self, estimate: MemoryEstimate) -> MemoryEstimate:
        apart = self._recipe.sharding.samplers and estimate.sampling
        return estimate._replace(sampling=0, sampling_ranks=estimate.sampling) if apart else estimate

    def _optimiser_copies(self, stage: Stage) -> int:
        """AdamW's two moments, the reference, and a backup of the weights and the moments, which is on the host."""
        if not isinstance(stage, GrpoStage):
            return 2
        counts_host = self.on_cpu or self._recipe.sharding.offload
        return 2 + stage.has_reference + (3 if stage.needs_backup and counts_host else 0)

    def _alone(self, name: str) -> "Estimator":
        """For another model, which one device holds whole."""
        plain = self._recipe.replace(model=self._recipe.model.replace(lora=None), sharding=Sharding())
        return Estimator(plain, sources.read_config(name))

    def _judge(self, stage: OfflineStage) -> float | None:
        verify = stage.verify
        if verify.judge and verify.method != "rules" and not verify.endpoint:
            return self._itemsize * self._alone(verify.judge).parameters
        return None

    def _teacher(self, name: str, tokens: int) -> float:
        teacher = self._alone(name)
        forward_pass = tokens * teacher.layer_bytes() + teacher._logit_bytes(tokens)
        return self._itemsize * teacher.parameters + _FRAGMENTATION * forward_pass

    def _logit_bytes(self, tokens: int) -> float:
        vocabulary = len(self._network.output.weight)
        rows = min(tokens, head.chunks(1, vocabulary)[0].stop)
        return rows * vocabulary * (_FP32 + 2 * self._cast_size)

    def _weights(self) -> float:
        frozen = self._itemsize * self.parameters if self._adapted else 0
        return (frozen + _FP32 * self.trained) / self._shards

    def _pass_overhead(self, tokens: int, stage: Stage) -> float:
        """What a pass holds besides the activations of its layers."""
        embedding = self._network.output.weight
        total = self._logit_bytes(tokens)
        if self._adapted:  # The embeddings are copied to put their trained rows in, and the copies have gradients.
            total += 3 * self._itemsize * embedding.numel()
        else:  # The head's gradient and the embedding's exist beside their sum.
            total += (2 * _FP32 + self._cast_size) * embedding.numel()
        if self._sharded:  # The weights outside the layers are gathered, and so are three layers at a time.
            total += (self._itemsize if self._adapted else _FP32) * self._outside_layers
            total += 3 * self._itemsize * self._in_one_layer
            if not self._adapted:  # These gradients are whole until they have been reduced.
                total += _FP32 * (self._outside_layers + 2 * self._in_one_layer)
        elif not self._adapted:  # Each weight's cast is kept for the backward pass.
            in_all_layers = self.parameters - self._outside_layers
            total += self._cast_size * (self._in_one_layer if stage.checkpoint_activations else in_all_layers)
        return total if self._adapted else total / self._tensor

    def _sampling(self, longest: int) -> float:
        """A pool that is left to size itself takes much of what is free, but needs only to hold one response."""
        engine = self._recipe.engine
        if engine.remote:
            return 0
        _, groups, width = self._heads
        pool = (engine.pool_tokens or longest) * 2 * len(self._layers) * groups * width * self._itemsize
        weights = self._itemsize * self.parameters
        if self._sharded:
            if self._cpu_kernels:  # The gathered weights are packed into a second copy.
                weights *= 2
            if not self._adapted:  # The weights outside the layers are gathered in fp32.
                weights += (_FP32 - self._itemsize) * self._outside_layers
        elif self._adapted and not self._cpu_kernels:
            weights = self._itemsize * self._outside_layers
        return pool + weights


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
