"""The learner that every kind of stage shares: packed micro-batches in, one clipped AdamW update out."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from anabranch.core.scoring import Example
from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError
from anabranch.kernels.cuda import compiled_layers, flex
from anabranch.kernels.products import accumulating
from anabranch.model.model import Model
from anabranch.model.shards import copies, local
from anabranch.training import passes
from anabranch.training.settings import LearnerSettings

Loss = Callable[[Tensor, list[int]], Tensor]
"""Takes a micro-batch's log-probabilities [tokens] and the indices of its examples, and returns their summed loss."""


def learning_rate(settings: LearnerSettings, step: int, steps: int) -> float:
    """Steps count from 1, and none has a rate of zero."""
    warmup_steps = round(settings.warmup * steps)
    if step <= warmup_steps:
        return settings.lr * step / warmup_steps
    done = (step - 1 - warmup_steps) / (steps - warmup_steps)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]
    return settings.min_lr + (settings.lr - settings.min_lr) * left


class Learner:
    """Every rank makes the same calls, each with examples of its own, of which it may have none.

    With `reference`, it keeps a copy of the trainable weights as they are now. Under LoRA, only the adapter is copied.
    """

    def __init__(self, model: Model, settings: LearnerSettings, steps: int, *, reference: bool = False) -> None:
        self.model = model
        self.steps = steps
        self.updates = 0
        """How many updates this object has made."""
        self.next_rollouts: list[Trace] = []
        """Under `lag`, this rank's responses for the next step. A checkpoint holds them, as their weights are gone."""
        self._settings = settings
        network = model.network
        self._parameters = {name: each for name, each in network.named_parameters() if each.requires_grad}
        trained = list(self._parameters.values())
        assert all(each.dtype == torch.float32 for each in trained), "half precision swallows small updates"
        self._reference = {name: each.detach().clone() for name, each in self._parameters.items() if reference}
        network.checkpoint_activations(settings.checkpoint_activations)
        network.compile_layers(_can_compile(model))
        groups = [
            {"params": [each for each in trained if each.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [each for each in trained if each.ndim <= 1], "weight_decay": 0.0},
        ]
        self._fused = trained[0].device.type in ("cpu", "cuda")
        self.optimizer = torch.optim.AdamW(groups, settings.lr, settings.betas, fused=self._fused)
        # The scale stays beside the gradients. Under offload, a copy from the device could be read before it arrives.
        home = trained[0].device
        self.scaler = torch.amp.GradScaler(home.type, enabled=network.precision == torch.float16)
        self.scaler.scale(torch.ones((), device=home))  # A scaler that has scaled nothing cannot unscale.

    def score(self, examples: Sequence[Example]) -> list[Tensor]:
        """Each example's log-probabilities, without a gradient."""
        return passes.score(self.model, examples, self._settings.micro_batch_tokens)

    def score_reference(self, examples: Sequence[Example]) -> list[Tensor]:
        """Score under the reference. Its weights are swapped into the model, which works on shards and adapters too."""
        self._swap_reference()
        try:
            return self.score(examples)
        finally:
            self._swap_reference()

    def backward(self, examples: Sequence[Example], loss: Loss, denominator: float) -> tuple[float, list[Tensor]]:
        """Add the gradient of the loss, which is summed over all ranks and divided by `denominator`.

        Return that loss, and the log-probabilities of each of this rank's examples.
        """
        model, mesh = self.model, self.model.mesh
        in_place = model.device.type == "cpu" and not model.shards
        if in_place:
            self._fill_gradients()  # Gradients that are allocated during the pass would fragment the heap.
        scores: dict[int, Tensor] = {}
        losses = []
        # Under offload, the inputs of recomputed layers wait on the host. For long examples they outweigh all else.
        offload = mesh.sharding.offload and self._settings.checkpoint_activations
        scored = passes.passes(model, examples, self._settings.micro_batch_tokens, offload_activations=offload)
        with accumulating() if in_place else nullcontext():
            for indices, logprobs in scored:
                with mesh.world.failing_together():
                    # A loss may try its gradient in the copy. In the original, that would make FSDP2 gather weights.
                    part = loss(logprobs.clone(), indices) / denominator if indices else 0 * logprobs.sum()
                    losses.append(part.item())
                    _check_finite(losses[-1], [examples[i] for i in indices])
                self.scaler.scale(part * mesh.data.size).backward()  # FSDP2 takes the mean over the ranks.
                scores |= passes.by_example(examples, indices, logprobs.detach())
        total = 0.0
        for micro_batch in zip(*mesh.data.gather(losses), strict=True):
            total += sum(micro_batch)
        return total, [scores[i] for i in range(len(examples))]

    def update(self, step: int) -> dict[str, float | None]:
        """Apply and clear the gradient. Without a gradient, AdamW steps just as if zeros had been computed."""
        self._fill_gradients()
        self.scaler.unscale_(self.optimizer)
        gradients = [each.grad for each in self._parameters.values() if each.grad is not None]
        norm = self._norm(gradients)
        finite = math.isfinite(norm)
        # Under loss scaling an overflow is routine: the update is skipped, and the scaler halves its scale.
        if not finite and self.scaler.get_scale() <= 1:
            with self.model.mesh.world.failing_together():
                raise AnabranchError(f"The gradient of step {step} is not finite, and was not applied. Try a lower lr.")
        if 0 < self._settings.max_grad_norm < norm:
            torch._foreach_mul_([*map(local, gradients)], self._settings.max_grad_norm / (norm + 1e-6))
        rate = learning_rate(self._settings, step, self.steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        if finite:
            self.optimizer.step()
        self.updates += 1
        self.scaler.update()
        self.optimizer.zero_grad()
        metrics = {"grad_norm": norm if finite else None, "lr": rate}
        if self.scaler.is_enabled():
            metrics["loss_scale"] = self.scaler.get_scale()
        return metrics

    def state(self) -> dict[str, Any]:
        """All that a checkpoint holds. The tensors are the learner's own, so loading into them restores it."""
        for parameter in self._parameters.values():
            if not self.optimizer.state[parameter]:  # AdamW makes its state only in its first step.
                count = torch.zeros((), device=parameter.device if self._fused else "cpu")
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                self.optimizer.state[parameter] = {"step": count, **moments}
        return {
            "model": {name: each.detach() for name, each in self._parameters.items()},
            "optimizer": {"state": {name: dict(self.optimizer.state[each]) for name, each in self._parameters.items()}},
            "reference": dict(self._reference),
            "scaler": self.scaler.state_dict(),
        }

    def backup(self) -> Callable[[], None]:
        """Copy this rank's trained weights and optimiser to the host. Return a function that puts them back."""
        state = self.state()
        moments = [each for by_name in state["optimizer"]["state"].values() for each in by_name.values()]
        tensors = [local(each) for each in (*state["model"].values(), *moments)]
        on_host = [each.to("cpu", copy=True) for each in tensors]

        def restore() -> None:
            for tensor, copy in zip(tensors, on_host, strict=True):
                tensor.copy_(copy)
            self.scaler.load_state_dict(state["scaler"])

        return restore

    def release(self) -> None:
        """Free the memory of the optimiser and the reference, without waiting for the garbage collector."""
        self.optimizer.state.clear()
        self._reference.clear()

    def _fill_gradients(self) -> None:
        for parameter in self._parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def _norm(self, gradients: list[Tensor]) -> float:
        """Rows are taken first, since on a CPU one norm over a very large tensor comes out several percent low."""
        squares = [torch.linalg.vector_norm(local(each), dim=-1).square().sum() / copies(each) for each in gradients]
        return math.sqrt(sum(self.model.mesh.world.gather(torch.stack(squares).sum().item())))

    def _swap_reference(self) -> None:
        for name, reference in self._reference.items():
            in_model, outside = local(self._parameters[name]), local(reference)
            spare = in_model.clone()
            in_model.copy_(outside)
            outside.copy_(spare)


def _can_compile(model: Model) -> bool:
    """FlexAttention's trial shows whether `torch.compile` works on this GPU."""
    if model.device.type != "cuda" or not compiled_layers.suits(model.network.transformer):
        return False
    # Under offload, the network's own device is the host.
    return all(flex.available(heads._replace(device=model.device)) for heads in model.network.heads.values())


def _check_finite(loss: float, examples: Sequence[Example]) -> None:
    if not math.isfinite(loss):
        names = ", ".join(dict.fromkeys(example.name for example in examples))
        raise AnabranchError(f"The loss is {loss} on the micro-batch with problems {names}. Try a lower lr.")
