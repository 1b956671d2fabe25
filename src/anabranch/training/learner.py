"""The learner that every kind of stage shares: packed micro-batches in, one clipped AdamW update out."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anabranch.core.scoring import Example
from anabranch.distributed.sharding import local
from anabranch.errors import AnabranchError
from anabranch.model.model import Model
from anabranch.training import passes
from anabranch.training.settings import LearnerSettings

Loss = Callable[[Tensor, list[int]], Tensor]
"""From a micro-batch's log-probabilities [P], and the indices of its examples in order, to the sum of their losses."""


def learning_rate(settings: LearnerSettings, step: int, steps: int) -> float:
    """The rate of step 1 to `steps`. No step has a rate of zero."""
    rising = round(settings.warmup * steps)
    if step <= rising:
        return settings.lr * step / rising
    done = (step - 1 - rising) / (steps - rising)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]
    return settings.min_lr + (settings.lr - settings.min_lr) * left


class Learner:
    """Every rank makes the same calls, each with examples of its own, of which it may have none.

    With `reference` it keeps the weights that train as they are now. Under LoRA those are only the adapter's.
    """

    def __init__(self, model: Model, settings: LearnerSettings, steps: int, *, reference: bool = False) -> None:
        self.model = model
        self.steps = steps
        self._settings = settings
        network = model.network
        self._parameters = {name: each for name, each in network.named_parameters() if each.requires_grad}
        trained = list(self._parameters.values())
        assert all(each.dtype == torch.float32 for each in trained), "half precision swallows small updates"
        self._reference = {name: each.detach().clone() for name, each in self._parameters.items() if reference}
        network.checkpoint_activations(settings.checkpoint_activations)
        groups = [
            {"params": [each for each in trained if each.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [each for each in trained if each.ndim <= 1], "weight_decay": 0.0},
        ]
        self._fused = trained[0].device.type in ("cpu", "cuda")
        self.optimizer = torch.optim.AdamW(groups, settings.lr, settings.betas, fused=self._fused)
        self.scaler = torch.amp.GradScaler(model.device.type, enabled=network.precision == torch.float16)

    def score(self, examples: Sequence[Example]) -> list[Tensor]:
        """Each example's log-probabilities."""
        return passes.score(self.model, examples, self._settings.micro_batch_tokens)

    def score_reference(self, examples: Sequence[Example]) -> list[Tensor]:
        """The same under the reference. Its weights take the policy's place, which works on shards and adapters too."""
        self._swap_reference()
        try:
            return self.score(examples)
        finally:
            self._swap_reference()

    def backward(self, examples: Sequence[Example], loss: Loss, denominator: float) -> tuple[float, list[Tensor]]:
        """Add the gradient of all ranks' summed loss over `denominator`. Return that loss, and what `score` would."""
        scores: dict[int, Tensor] = {}
        total, ranks = 0.0, self.model.mesh.world
        if self.model.device.type == "cpu" and not self.model.shards:
            self._fill_gradients()  # Made during the pass, they would lie scattered through the heap, and split it up.
        with self._keeping_activations():
            for members, logprobs in passes.passes(self.model, examples, self._settings.micro_batch_tokens):
                part = loss(logprobs, members) / denominator if members else 0 * logprobs.sum()
                total += sum(ranks.together(partial(_finite, part, [examples[i] for i in members])))
                self.scaler.scale(part * ranks.size).backward()  # FSDP2 takes the mean over the ranks.
                scores |= passes.by_example(examples, members, logprobs.detach())
        return total, [scores[i] for i in range(len(examples))]

    def update(self, step: int) -> dict[str, float | None]:
        """Apply and clear the gradient. Without one AdamW still steps, just as if zeros had been computed."""
        self._fill_gradients()
        self.scaler.scale(torch.ones((), device=self.model.device))  # A scaler that has scaled nothing cannot unscale.
        self.scaler.unscale_(self.optimizer)
        gradients = [local(each.grad) for each in self._parameters.values() if each.grad is not None]
        norm = self._norm(gradients)
        # Under loss scaling an overflow is routine: the scaler skips the step, and halves its scale.
        if not math.isfinite(norm) and self.scaler.get_scale() <= 1:
            raise AnabranchError(f"The gradient of step {step} is not finite, and was not applied. Try a lower lr.")
        if 0 < self._settings.max_grad_norm < norm:
            torch._foreach_mul_(gradients, self._settings.max_grad_norm / (norm + 1e-6))
        rate = learning_rate(self._settings, step, self.steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        if math.isfinite(norm):
            self.optimizer.step()
        self.scaler.update()
        self.optimizer.zero_grad()
        scaled = {"loss_scale": self.scaler.get_scale()} if self.scaler.is_enabled() else {}
        return {"grad_norm": norm if math.isfinite(norm) else None, "lr": rate, **scaled}

    def state(self) -> dict[str, Any]:
        """All that a checkpoint holds. The tensors are the learner's own, so loading into them restores it."""
        for parameter in self._parameters.values():
            if not self.optimizer.state[parameter]:
                count = torch.zeros((), device=parameter.device if self._fused else "cpu")
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                self.optimizer.state[parameter] = {"step": count, **moments}
        return {
            "model": {name: each.detach() for name, each in self._parameters.items()},
            "optimizer": {"state": {name: dict(self.optimizer.state[each]) for name, each in self._parameters.items()}},
            "reference": dict(self._reference),
            "scaler": self.scaler.state_dict(),
        }

    def _fill_gradients(self) -> None:
        for parameter in self._parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def release(self) -> None:
        """Give back the optimiser's and the reference's memory now, and not when the garbage is next collected."""
        self.optimizer.state.clear()
        self._reference.clear()

    def _keeping_activations(self) -> AbstractContextManager[Any]:
        """Under offload, the inputs of recomputed layers wait on the host. For long examples they outweigh all else."""
        shards, device = self.model.shards, self.model.device
        if shards and shards.mesh.sharding.offload and self._settings.checkpoint_activations:
            return torch.autograd.graph.save_on_cpu(pin_memory=device.type == "cuda")
        return nullcontext()

    def _norm(self, gradients: list[Tensor]) -> float:
        squares = self.model.mesh.world.gather(torch.nn.utils.get_total_norm(gradients).item() ** 2)
        return math.sqrt(sum(squares) / (self.model.shards.replicas if self.model.shards else 1))

    def _swap_reference(self) -> None:
        for name, kept in self._reference.items():
            current, other = local(self._parameters[name]), local(kept)
            spare = current.clone()
            current.copy_(other)
            other.copy_(spare)


def _finite(loss: Tensor, examples: Sequence[Example]) -> float:
    if not math.isfinite(value := loss.item()):
        names = ", ".join(dict.fromkeys(example.name for example in examples))
        raise AnabranchError(f"The loss is {value} on the micro-batch with problems {names}. Try a lower lr.")
    return value
