"""GRPO: sample a group of responses to each problem, reward them, and follow the clipped objective.

Unlike the authors' code, it scores the graph that was sampled, and puts no loss on tokens that the runtime forced.
"""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from anabranch import scoring
from anabranch.errors import AnabranchError
from anabranch.evaluation import behaviour
from anabranch.evaluation.graded import sample_graded
from anabranch.grading import Grader
from anabranch.grading.rewards import Reward
from anabranch.model.codec import Codec
from anabranch.model.model import Model
from anabranch.problem import Problem
from anabranch.progress import log
from anabranch.sampling.sampler import Request, Sampler, check_context, check_sampling
from anabranch.scoring import Example
from anabranch.settings import Prompt, Sampling
from anabranch.trace import Trace
from anabranch.training import losses
from anabranch.training.learner import Learner
from anabranch.training.order import batch_rows
from anabranch.training.settings import GrpoStage
from anabranch.training.step import Report

_NEARLY_ALL = 0.9


def usable_prompts(
    codec: Codec, context: int, stage: GrpoStage, problems: Sequence[Problem], prompt: Prompt, sampling: Sampling
) -> list[Request]:
    """A request for each problem whose prompt is short enough."""
    check_sampling(codec.grammar, sampling)
    requests = [
        Request(each, codec.encode_prompt(each, prompt), sampling, stage=stage.name, tag_names=prompt.tag_names)
        for each in problems
    ]
    if limit := stage.max_prompt_tokens:
        requests = [request for request in requests if len(request.prompt_ids) <= limit]
        if not requests:
            raise AnabranchError(f"Every prompt of stage {stage.name} is longer than max_prompt_tokens = {limit}.")
        if dropped := len(problems) - len(requests):
            log.warning(f"Stage {stage.name} drops {dropped} problems whose prompts are longer than {limit} tokens.")
    for request in requests:
        check_context(context, request.problem, request.prompt_ids, sampling)
    return requests


@dataclass
class _Rollout:
    """A response that has a gradient. Tensors are [its sampled tokens]."""

    example: Example
    advantages: Tensor
    old: Tensor
    reference: Tensor | None = None


class _MiniBatch(NamedTuple):
    rollouts: list[_Rollout]
    tokens: int
    """The loss's denominator, which counts the responses that were skipped too."""


class Grpo:
    """Build it before loading a checkpoint: the weights that it finds are the reference policy."""

    def __init__(
        self, model: Model, stage: GrpoStage, prompts: list[Request], sampler: Sampler, grader: Grader
    ) -> None:
        self._reference = copy.deepcopy(model.network).requires_grad_(False) if stage.kl else None
        self.learner = Learner(model, stage, stage.total_steps(len(prompts)))
        self._stage = stage
        self._prompts = prompts
        self._sampler = sampler
        self._grader = grader
        self._reward = Reward(stage.reward, stage.reward_timeout)
        self._seed = f"{model.sampling.seed} {stage.name}"
        self._max_gap = stage.max_logprob_gap or (1e-3 if model.network.precision == torch.float32 else 0.05)
        self._warned = False

    def step(self, step: int) -> Report:
        report, stage = Report(), self._stage
        with report.timing("sample"):
            sampled = self._sample(step)
        with report.timing("reward"):
            groups = [[replace(t, reward=self._reward(t, problem, step)) for t in group] for problem, group in sampled]
        with report.timing("train"):
            batches = [self._weigh(groups[i :: stage.mini_batches]) for i in range(stage.mini_batches)]
            updates = [self._update(batch, step, first=batch is batches[0]) for batch in batches]
        for name in updates[0]:
            report.metrics[name] = behaviour.mean(value for each in updates if (value := each[name]) is not None)
        report.metrics |= self._describe(groups)
        report.rollouts = [trace for group in groups[: stage.keep_rollouts] for trace in group]
        return report

    def _sample(self, step: int) -> list[tuple[Problem, list[Trace]]]:
        samples, seen = self._stage.samples, Counter[int]()
        groups = []
        for row in batch_rows(len(self._prompts), self._stage.batch, step, self._seed):
            # A problem that comes twice in a batch must not get the same random numbers twice.
            groups.append([replace(self._prompts[row], step=step, sample=seen[row] + i) for i in range(samples)])
            seen[row] += samples
        traces = dict(sample_graded(self._sampler, self._grader, [request for group in groups for request in group]))
        self._sampler.release()
        return [(group[0].problem, [traces[request] for request in group]) for group in groups]

    def _weigh(self, groups: Sequence[Sequence[Trace]]) -> _MiniBatch:
        flat, device = self._stage.scoring == "flat", self.learner.network.device
        rollouts, tokens = [], 0
        for group in groups:
            for trace, advantage in zip(group, losses.group_advantages(_rewards(group)), strict=True):
                sampled = [logprob for logprob in trace.logprobs if logprob is not None]
                tokens += len(sampled)
                if advantage or self._reference is not None:
                    old = torch.tensor(sampled, device=device)
                    rollouts.append(
                        _Rollout(scoring.as_sampled(trace, flat=flat), torch.full_like(old, advantage), old)
                    )
        examples = [rollout.example for rollout in rollouts]
        if flat:
            for rollout, old in zip(rollouts, self.learner.score(examples), strict=True):
                rollout.old = old
        if self._reference is not None:
            for rollout, reference in zip(rollouts, self.learner.score(examples, self._reference), strict=True):
                rollout.reference = reference
        return _MiniBatch(rollouts, tokens)

    def _update(self, batch: _MiniBatch, step: int, first: bool) -> dict[str, float | None]:
        stage, rollouts = self._stage, batch.rollouts
        clip = stage.clip_low, stage.clip_high

        def column(name: str, members: Sequence[int] = range(len(rollouts))) -> Tensor:
            return torch.cat([getattr(rollouts[i], name) for i in members])

        def loss(logprobs: Tensor, members: list[int]) -> Tensor:
            each = losses.clipped_policy_loss(logprobs, column("old", members), column("advantages", members), *clip)
            if stage.kl:
                each = each + stage.kl * losses.kl_estimate(logprobs, column("reference", members))
            return each.sum()

        value, scores = self.learner.backward([rollout.example for rollout in rollouts], loss, batch.tokens)
        metrics: dict[str, float | None] = {"loss": value, "clip_share": 0.0, "kl": None, "logprob_gap": None}
        if rollouts:
            new, old = torch.cat(scores), column("old")
            metrics["clip_share"] = losses.is_clipped(new, old, column("advantages"), *clip).sum().item() / batch.tokens
            if stage.kl:
                metrics["kl"] = losses.kl_estimate(new, column("reference")).mean().item()
            if first and stage.scoring == "exact":
                metrics["logprob_gap"] = self._checked((new - old).abs().mean().item(), step)
        return metrics | self.learner.update(step)

    def _checked(self, gap: float, step: int) -> float:
        if not gap <= self._max_gap:
            raise AnabranchError(
                f"At step {step} of stage {self._stage.name}, the sampler's and the trainer's log-probabilities differ "
                f"by {gap:.2g} on average, which passes max_logprob_gap = {self._max_gap:g}. No update was applied."
            )
        return gap

    def _describe(self, groups: Sequence[Sequence[Trace]]) -> dict[str, float | None]:
        traces = [trace for group in groups for trace in group]
        no_signal = fmean(len(set(_rewards(group))) == 1 for group in groups)
        if no_signal >= _NEARLY_ALL and not self._warned:
            self._warned = True
            log.warning(
                f"In stage {self._stage.name}, {no_signal:.0%} of a step's groups had equal rewards and so taught "
                "nothing. If that lasts, change the problems or the reward, or raise samples."
            )
        return {
            "reward": fmean(_rewards(traces)),
            "accuracy": behaviour.mean(trace.correct for trace in traces if trace.verdict is not None),
            "no_signal": no_signal,
            # The samples come from the whole distribution, so their mean surprise is an unbiased estimate.
            "entropy": fmean(-logprob for trace in traces for logprob in trace.logprobs if logprob is not None),
            **behaviour.shape(traces),
        }


def _rewards(traces: Sequence[Trace]) -> list[float]:
    return [trace.reward for trace in traces if trace.reward is not None]
