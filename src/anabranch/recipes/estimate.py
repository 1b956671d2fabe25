"""How much memory a stage needs on each device, from the model's shapes alone."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from anabranch.distributed.devices import choose_device, choose_precision
from anabranch.model import architecture, head, lora, sources, splitting
from anabranch.model.network import Network
from anabranch.recipes.recipe import Recipe
from anabranch.recipes.stages import Size
from anabranch.training.settings import GrpoStage, OfflineStage, Stage

FP32, INT8 = 4, 1
_PROCESS = 0.6e9  # Python and its libraries on a CPU, or the driver's context and the libraries' buffers on a GPU.
_FRAGMENTATION = 1.15  # An allocator cannot reuse all of the memory that comes and goes.
_FEWEST_TOKENS = 256  # In a smaller micro-batch, the products would wait for the weights.
_MOST_ON_A_CPU = 3e9  # A pass with more activations than this is no faster there.


@dataclass(frozen=True, kw_only=True)
class MemoryEstimate:
    """All sizes are in bytes."""

    weights: float
    optimiser: float = 0
    """It includes the reference policy, where there is one."""
    gradients: float = 0
    activations: float = 0
    """They include all else that a pass holds: gathered layers, casts of the weights, and logits."""
    sampling: float = 0
    """The sampler's copy of the weights, and the KV pool."""
    sampling_ranks: float = 0
    """In place of `sampling`, on the ranks that do nothing else."""
    teacher: float = 0
    judge: float = 0
    """The weights of a judge that has no endpoint. The first rank loads them before the stage trains."""
    host: float = 0
    """Under offload, what is not on the device. That includes the first three fields."""

    def peaks(self) -> dict[str, float]:
        """What the fullest device holds in each kind of work. The kinds take turns."""
        weights, optimiser, gradients = (0, 0, 0) if self.host else (self.weights, self.optimiser, self.gradients)
        always = _PROCESS + weights + self.teacher
        return {
            "training": always + optimiser + gradients + self.activations,
            "sampling": max(always + optimiser + self.sampling, _PROCESS + self.sampling_ranks),
            "judging": always + self.judge,
        }

    @property
    def device(self) -> float:
        return max(self.peaks().values())

    def advice(self, capacity: float) -> str:
        """What to change if a device has only `capacity`, or nothing if all fits."""
        too_large = [work for work, peak in self.peaks().items() if peak > capacity]
        if "training" in too_large:
            return "use more devices, sharding.tensor, checkpoint_activations or sharding.offload"
        remedies = {"sampling": "sample on servers (engine.remote)", "judging": "judge on a server (verify.endpoint)"}
        if _PROCESS + self.sampling + self.sampling_ranks <= capacity:  # A sampler fits a device of its own.
            remedies["sampling"] = "sample on ranks set aside (sharding.samplers) or on servers (engine.remote)"
        return ", and ".join(remedies[work] for work in too_large)

    def to_row(self) -> dict[str, Any]:
        parts = {name: round(size / 1e9, 2) for name, size in asdict(self).items()}
        host = parts.pop("host")
        return {"memory_gb": round(self.device / 1e9, 2), "parts_gb": parts} | ({"host_gb": host} if self.host else {})


class Estimator:
    def __init__(self, recipe: Recipe, config: Any, per_node: int = 1, nodes: int = 1) -> None:
        self._recipe = recipe
        self._layout = layout = recipe.sharding.layout(per_node * nodes, per_node)
        self.trainers = layout.replicate * layout.shard * layout.tensor
        self.samplers = recipe.sharding.samplers or self.trainers
        self._shards = layout.shard * layout.tensor
        self._sharded = self.trainers > 1 or recipe.sharding.offload
        self.on_cpu, self._precision = _target(recipe)
        self._cpu_kernels = self.on_cpu and self._precision != torch.float16
        self._network = network = _without_weights(config)
        if layout.tensor > 1:
            splitting.plan_of(network, layout.tensor)
        stacks = (list(each) for each in network.modules() if isinstance(each, nn.ModuleList))
        self._layers = network.layers or max(stacks, key=len)  # Some old families do not name their layers.
        self._lora = recipe.model.lora
        self._weight_size = self._precision.itemsize if self._lora else FP32
        self._is_packed = bool(self._lora) and self._cpu_kernels and not self._sharded
        self.parameters = _count(network)
        self._outside_layers = self.parameters - sum(map(_count, self._layers))
        names = lora.targets(network, self._lora.targets if self._lora else ())
        linears = ((name, each) for name, each in network.named_modules() if isinstance(each, nn.Linear))
        self._trained_linears = [each for name, each in linears if name.rpartition(".")[2] in names]
        ends = sum(each.in_features + each.out_features for each in self._trained_linears)
        self._adapters = self._lora.rank * ends if self._lora else 0
        self.trained = self._adapters or self.parameters

    def evaluation(self, longest: int) -> MemoryEstimate:
        """`longest` is the most tokens in a prompt and its response, or 0 where nothing is sampled."""
        sharding = self._recipe.sharding
        size = self._frozen_size(self._network.transformer.config) if self._is_packed else self._weight_size
        size = INT8 if self._recipe.model.quantize else size
        weights = (size * self.parameters + FP32 * self._adapters) / self._shards
        sampler = self._sampler_bytes(longest) if longest and not self._recipe.engine.remote else 0
        return MemoryEstimate(
            weights=weights,
            sampling=0 if sharding.samplers else sampler,
            sampling_ranks=sampler if sharding.samplers else 0,
            host=weights if sharding.offload else 0,
        )

    def stage(self, stage: Stage, size: Size) -> MemoryEstimate:
        offload, tensor = self._recipe.sharding.offload, self._layout.tensor
        gradients = FP32 * self.trained / self._shards
        optimiser = (2 + stage.has_reference) * gradients  # AdamW has two moments.
        teacher = judge = None
        if isinstance(stage, GrpoStage):
            backs_up = stage.needs_backup and (self.on_cpu or offload)  # The host keeps the weights and the moments.
            optimiser += 3 * backs_up * gradients
            teacher = stage.teacher
        if isinstance(stage, OfflineStage) and size.longest_sampled:
            judge = None if stage.verify.method == "rules" or stage.verify.endpoint else stage.verify.judge

        tokens = max(size.longest, min(stage.micro_batch_tokens, size.trained_tokens * tensor // self.trainers))
        states = FP32 * tokens * self._network.transformer.config.hidden_size  # What one layer passes to the next.
        kept_layers = 1 if stage.checkpoint_activations else len(self._layers)
        kept = (kept_layers + 0.5) * tokens * self.layer_bytes() / tensor  # The half is for their gradients.
        layer_inputs = len(self._layers) * states / tensor if stage.checkpoint_activations else 0
        unsplit = 5 * states if tensor > 1 else 0  # The ends of the stack, and of a layer's parts, have all the tokens.
        in_a_pass = kept + unsplit + self._pass_bytes(tokens) + (0 if offload else layer_inputs)
        at_rest = self.evaluation(size.longest_sampled)
        return replace(
            at_rest,
            optimiser=optimiser,
            gradients=gradients,
            activations=_FRAGMENTATION * in_a_pass,
            teacher=self._bytes_of(teacher),
            judge=self._bytes_of(judge),
            host=at_rest.weights + optimiser + gradients + layer_inputs if offload else 0,
        )

    def micro_batch_tokens(self, stage: Stage, free: float) -> int:
        """What the recipe gives, or else the default, halved until a pass fits in the `free` bytes of a device."""
        tokens = stage.micro_batch_tokens
        while tokens > _FEWEST_TOKENS and "micro_batch_tokens" not in stage.given():
            needs = self.stage(stage, Size(rows=1, steps=1, longest=tokens, trained_tokens=0))
            if needs.peaks()["training"] <= free and not (self.on_cpu and needs.activations > _MOST_ON_A_CPU):
                break
            tokens //= 2
        return tokens

    def layer_bytes(self) -> float:
        """What a decoder layer keeps of each token for the backward pass."""
        config, modules = self._network.transformer.config, dict(self._layers[0].named_modules())
        queries, groups, head_width = architecture.typical_heads(config)
        heads = (queries + groups) * head_width
        attention = 2 * heads  # The queries and the keys, and the output and the values.
        normalised = 2 * config.hidden_size + (heads if "self_attn.q_norm" in modules else 0)
        linear_inputs = (each.in_features for each in modules.values() if isinstance(each, nn.Linear))
        mlp = max(linear_inputs, default=4 * config.hidden_size)  # GPT-2's layers are of another class.
        size = self._precision.itemsize
        if self._cpu_kernels:  # Our CPU layers keep the least that they can, except under a sharded adapter.
            return FP32 * (attention + normalised) + mlp * (4 * FP32 if self._lora and self._sharded else 2 * size)
        # Under autocast, each linear layer that trains keeps a cast of its input.
        casts = sum(each.in_features for each in self._trained_linears) / len(self._layers)
        return size * (attention + casts + 3 * mlp) + 2 * self._weight_size * normalised

    def _pass_bytes(self, tokens: int) -> float:
        """What a pass holds besides the activations of its layers."""
        embedding = self._network.output.weight
        logit_size = FP32 if self._cpu_kernels else 2 * FP32  # They and their gradient are in half precision too.
        logits = logit_size * min(tokens, head.chunk_rows(len(embedding))) * len(embedding)
        # The head's gradient and the embedding's exist beside their sum. peft copies one that is not packed.
        total = logits + (0 if self._is_packed else 3 * self._weight_size * embedding.numel())
        if self._sharded:  # What is outside the layers is gathered, with two layers at a time, and so are gradients.
            gathered = self._outside_layers + 2 * max(map(_count, self._layers))
            total += self._weight_size * gathered * (1 if self._lora else 2)
        return total if self._lora else total / self._layout.tensor

    def _sampler_bytes(self, longest: int) -> float:
        """A pool that is left to size itself takes much of what is free, but needs only to hold one response."""
        _, groups, head_width = architecture.typical_heads(self._network.transformer.config)
        pool = (self._recipe.engine.pool_tokens or longest) * len(self._layers) * 2 * groups * head_width
        if self._sharded:  # On a CPU, the gathered weights are packed into a second copy.
            weights = self.parameters * (2 if self._cpu_kernels else 1)
        elif self._lora:  # Frozen layers need no copy.
            weights = 0 if self._is_packed else self._outside_layers
        else:
            weights = self.parameters
        return self._precision.itemsize * (pool + weights)

    def _bytes_of(self, model: str | None) -> float:
        """The weights of another model, which a device holds whole."""
        if not model:
            return 0
        config = sources.read_config(model)
        return self._frozen_size(config) * _count(_without_weights(config))

    def _frozen_size(self, config: Any) -> int:
        """On a CPU, a weight that was published in bf16 stays so."""
        return (torch.bfloat16 if self._cpu_kernels and config.dtype == torch.bfloat16 else self._precision).itemsize


def _target(recipe: Recipe) -> tuple[bool, torch.dtype]:
    """Whether the CPU computes, and in what precision. A recipe for a GPU is often checked on a machine without one."""
    name, precision = recipe.model.device, recipe.model.precision
    if name.startswith("cuda") and not torch.accelerator.current_accelerator(check_available=True):
        return False, choose_precision("bf16" if precision == "auto" else precision, torch.device("cpu"))
    device = choose_device(name)
    return device.type == "cpu", choose_precision(precision, device)


def _without_weights(config: Any) -> Network:
    with torch.device("meta"):
        return Network(AutoModelForCausalLM.from_config(config), torch.float32)


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
