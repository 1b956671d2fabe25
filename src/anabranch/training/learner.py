"""The learner that every kind of stage shares: packed micro-batches in, one clipped AdamW update out."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from anabranch.errors import AnabranchError
from anabranch.model import packing
from anabranch.model.model import Model
from anabranch.model.network import Network
from anabranch.scoring import Example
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
    def __init__(self, model: Model, settings: LearnerSettings, steps: int) -> None:
        self.network = model.network
        self.steps = steps
        self._bans = model.bans
        self._settings = settings
        self._parameters = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        assert all(each.dtype == torch.float32 for each in self._parameters), "half precision swallows small updates"
        self.network.checkpoint_activations(settings.checkpoint_activations)
        groups = [
            {"params": [each for each in self._parameters if each.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [each for each in self._parameters if each.ndim <= 1], "weight_decay": 0.0},
        ]
        fused = self.network.device.type in ("cpu", "cuda")
        self.optimizer = torch.optim.AdamW(groups, settings.lr, settings.betas, fused=fused)
        self.scaler = torch.amp.GradScaler(self.network.device.type, enabled=self.network.precision == torch.float16)

    @torch.no_grad()
    def score(self, examples: Sequence[Example], network: Network | None = None) -> list[Tensor]:
        """Each example's log-probabilities, under this network or another."""
        scores: dict[int, Tensor] = {}
        for members, logprobs in self._passes(examples, network or self.network):
            scores |= _by_example(examples, members, logprobs)
        return [scores[i] for i in range(len(examples))]

    def backward(self, examples: Sequence[Example], loss: Loss, denominator: float) -> tuple[float, list[Tensor]]:
        """Add the gradient of the summed loss over `denominator`. Return that loss, and what `score` would."""
        scores: dict[int, Tensor] = {}
        total = 0.0
        for members, logprobs in self._passes(examples, self.network):
            part = loss(logprobs, members) / denominator
            if not math.isfinite(value := part.item()):
                names = ", ".join(dict.fromkeys(examples[i].name for i in members))
                raise AnabranchError(f"The loss is {value} on the micro-batch with problems {names}. Try a lower lr.")
            self.scaler.scale(part).backward()
            total += value
            scores |= _by_example(examples, members, logprobs.detach())
        return total, [scores[i] for i in range(len(examples))]

    def update(self, step: int) -> dict[str, float | None]:
        """Apply and clear the gradient. Without one AdamW still steps, just as if zeros had been computed."""
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self.scaler.scale(
            torch.ones((), device=self.network.device)
        )  # A scaler that has scaled nothing cannot unscale.
        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.get_total_norm([each.grad for each in self._parameters if each.grad is not None])
        # Under loss scaling an overflow is routine: the scaler skips the step, and halves its scale.
        if not norm.isfinite() and self.scaler.get_scale() <= 1:
            raise AnabranchError(f"The gradient of step {step} is not finite, and was not applied. Try a lower lr.")
        if 0 < self._settings.max_grad_norm < norm:
            torch.nn.utils.clip_grads_with_norm_(self._parameters, self._settings.max_grad_norm, norm)
        rate = learning_rate(self._settings, step, self.steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        if norm.isfinite():
            self.optimizer.step()
        self.scaler.update()
        self.optimizer.zero_grad()
        scaled = {"loss_scale": self.scaler.get_scale()} if self.scaler.is_enabled() else {}
        return {"grad_norm": norm.item() if norm.isfinite() else None, "lr": rate, **scaled}

    def _passes(self, examples: Sequence[Example], network: Network) -> Iterator[tuple[list[int], Tensor]]:
        for members in packing.split(examples, self._settings.micro_batch_tokens):
            yield members, network(*packing.pack([examples[i] for i in members], network.device), self._bans)


def _by_example(examples: Sequence[Example], members: list[int], logprobs: Tensor) -> dict[int, Tensor]:
    return dict(zip(members, logprobs.split([len(examples[i].labels) for i in members]), strict=True))
