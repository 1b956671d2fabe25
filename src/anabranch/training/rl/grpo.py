"""GRPO: sample a group of responses to each problem, reward them, and follow the clipped objective.

Unlike the authors' code, it scores the graph that was sampled, and puts no loss on tokens that the runtime forced.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from anabranch.core import scoring
from anabranch.core.scoring import Example
from anabranch.core.trace import Trace
from anabranch.distributed import interrupts
from anabranch.engine.request import Request
from anabranch.errors import AnabranchError
from anabranch.evaluation import behaviour
from anabranch.grading import Grader
from anabranch.model.model import Model
from anabranch.training.learner import Learner
from anabranch.training.rl import losses
from anabranch.training.rl.rollouts import Group, Rollouts
from anabranch.training.rl.weight_sync import REMOTE_GAP, Samplers
from anabranch.training.settings import GrpoStage
from anabranch.training.step import StepResult


@dataclass
class _Response:
    """One that has a gradient. Tensors are [its sampled tokens]."""

    trace: Trace
    example: Example
    advantages: Tensor
    drawn: Tensor
    """The sampler's log-probabilities."""
    exact: Tensor | None = None
    """The trainer's on the same graph before the step's first update, where the sampler's cannot stand for them."""
    old: Tensor | None = None
    """The ratio's denominator. The first update's own pass gives it, where there is none."""
    reference: Tensor | None = None


class _MiniBatch(NamedTuple):
    responses: list[_Response]
    """This rank's."""
    lengths: list[int]
    """Of all ranks' responses, with those that are skipped for having no gradient."""


class Grpo:
    """Build it before loading a checkpoint: the weights that it finds are the reference policy."""

    def __init__(
        self, model: Model, stage: GrpoStage, prompts: list[Request], samplers: Samplers, grader: Grader
    ) -> None:
        self.learner = Learner(model, stage, stage.total_steps(len(prompts)), reference=bool(stage.kl))
        self._stage = stage
        self._samplers = samplers
        self._copies = max(samplers.spare_copies, 2 + bool(stage.kl))
        self._rollouts = Rollouts(model, stage, prompts, samplers, grader)
        self._max_tokens = prompts[0].sampling.max_tokens
        self._remote = samplers.remote is not None
        self._flat = stage.scoring == "flat"
        local_gap = 1e-3 if model.network.precision == torch.float32 else 0.05
        self._max_gap = stage.max_logprob_gap or (REMOTE_GAP if self._remote else local_gap)

    def step(self, step: int) -> StepResult:
        report, count = StepResult(), self._stage.mini_batches
        self._samplers.spare_copies = self._copies - bool(self._stage.kl) - 2 * bool(self.learner.optimizer.state)
        groups = self._rollouts.collect(step, report)
        entropy = report.metrics["entropy"] or 0.0
        with report.timing("train"):
            batches = [self._weigh(groups[i::count], first=i == 0) for i in range(count)]
            updates: list[dict[str, float | None]] = []
            for batch in batches:
                with interrupts.held() if updates else nullcontext():
                    updates.append(self._update(batch, step, entropy, first=not updates))
        for name in updates[0]:
            report.metrics[name] = behaviour.mean(value for each in updates if (value := each[name]) is not None)
        return report

    def _weigh(self, groups: Sequence[Group], first: bool) -> _MiniBatch:
        stage, learner, responses = self._stage, self.learner, []
        for group in groups:
            for trace, advantage, length in zip(group.traces, group.advantages, group.lengths, strict=False):
                if length and (advantage or stage.kl or stage.entropy_bonus):
                    drawn = torch.tensor([p for p in trace.logprobs if p is not None], device=learner.model.device)
                    example = scoring.as_sampled(trace, flat=self._flat)
                    responses.append(_Response(trace, example, torch.full_like(drawn, advantage), drawn))
        examples = [response.example for response in responses]

        def fill(name: str, scores: Sequence[Tensor | None]) -> None:
            for response, own in zip(responses, scores, strict=True):
                setattr(response, name, own)

        if not self._flat and not self._remote:
            fill("old", [response.drawn for response in responses])
        elif not first:
            fill("old", learner.score(examples))
        if self._remote and self._flat:
            fill("exact", learner.score([scoring.as_sampled(response.trace) for response in responses]))
        elif self._remote:
            fill("exact", [response.old for response in responses])
        if stage.kl:
            fill("reference", learner.score_reference(examples))
        return _MiniBatch(responses, [length for group in groups for length in group.lengths if length])

    def _update(self, batch: _MiniBatch, step: int, entropy: float, first: bool) -> dict[str, float | None]:
        stage, responses = self._stage, batch.responses
        average = stage.average or ("responses" if stage.objective == "gspo" else "tokens")
        tokens, count = sum(batch.lengths), len(batch.lengths)
        denominator = {"tokens": tokens, "responses": count, "budget": count * self._max_tokens}[average]
        sums = torch.zeros(5, dtype=torch.float64)

        def loss(logprobs: Tensor, members: list[int]) -> Tensor:
            chosen = [responses[i] for i in members]
            each, figures = self._token_losses(logprobs, chosen, entropy)
            sums.add_(figures.cpu())
            return (each / losses.response_lengths(_lengths(chosen), each) if average == "responses" else each).sum()

        value, _ = self.learner.backward([response.example for response in responses], loss, denominator)
        scored, clipped, kl, gap, capped = map(
            sum, zip(*self.learner.model.mesh.world.gather(sums.tolist()), strict=True)
        )
        metrics: dict[str, float | None] = {
            "loss": value,
            "clip_share": clipped / max(tokens, 1),
            "kl": kl / scored if scored and stage.kl else None,
            "logprob_gap": None,
        }
        if scored and first and (self._remote or not self._flat):
            metrics["logprob_gap"] = self._checked(gap / scored, step)
        if self._remote:
            metrics["capped_share"] = capped / max(tokens, 1)
        return metrics | self.learner.update(step)

    def _token_losses(self, logprobs: Tensor, responses: list[_Response], entropy: float) -> tuple[Tensor, Tensor]:
        """A loss for each token, and the sums that the metrics are made from."""
        stage, now = self._stage, logprobs.detach()

        def column(name: str) -> Tensor:
            return now if getattr(responses[0], name) is None else torch.cat([getattr(one, name) for one in responses])

        old, exact, drawn = column("old"), column("exact"), column("drawn")
        each, clipped = losses.policy_loss(
            stage.objective, logprobs, old, column("advantages"), _lengths(responses), stage.clip_low, stage.clip_high
        )
        kl = losses.kl_estimate(logprobs, column("reference"))
        if stage.kl:
            each = each + stage.kl * kl
        if stage.entropy_bonus:
            each = each + stage.entropy_bonus * losses.entropy_loss(logprobs, entropy)
        weights = losses.importance_weights(exact, drawn, stage.importance_cap)
        figures = torch.ones_like(now), clipped, kl.detach(), (exact - drawn).abs(), weights >= stage.importance_cap
        return each * weights if self._remote else each, torch.stack([one.float().sum() for one in figures])

    def _checked(self, gap: float, step: int) -> float:
        if not gap <= self._max_gap:
            raise AnabranchError(
                f"At step {step} of stage {self._stage.name}, the sampler's and the trainer's log-probabilities differ "
                f"by {gap:.2g} on average, which passes max_logprob_gap = {self._max_gap:g}. No update was applied."
            )
        return gap


def _lengths(responses: Sequence[_Response]) -> list[int]:
    return [len(response.drawn) for response in responses]
