"""Offline RL: raise the probability of stored responses that are right, and lower that of wrong ones.

`geometric` is PCL-Reasoner's loss, -R·g, which has no importance ratio, clip, baseline or KL. `tapered` is the rule of
TOPR (arXiv 2503.14286) on rewards that are centred for each problem. Each is a mean over the batch's responses.
"""

from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from anabranch.core import scoring
from anabranch.errors import AnabranchError
from anabranch.evaluation.behaviour import mean
from anabranch.model.model import Model
from anabranch.storage.identity import digest
from anabranch.training.dataset import TokenizedDataset
from anabranch.training.learner import Learner
from anabranch.training.order import batch_rows
from anabranch.training.passes import by_example
from anabranch.training.settings import OfflineStage
from anabranch.training.step import StepResult


class _ScoredResponse(NamedTuple):
    reward: float
    geometric_mean: float
    tokens: int


def geometric_mean(logprobs: Tensor) -> Tensor:
    """The geometric mean of the probabilities of one response's tokens, which the paper calls g."""
    return logprobs.mean().exp()


def tapered(logprobs: Tensor, advantage: float, at_start: Tensor | None) -> Tensor:
    """A wrong response is weighted by the share of its probability `at_start` that it has left, so its push fades."""
    weight = 1.0 if at_start is None else (logprobs.detach() - at_start).sum().clamp(max=0).exp()
    return -advantage * weight * logprobs.sum()


def mean_rewards(stage: OfflineStage, responses: TokenizedDataset) -> dict[str, float]:
    """By a digest of the prompt, since the rows of one problem may each have an id of their own."""
    rewards = defaultdict(list)
    for entry in responses.entries:
        rewards[digest(responses.read(entry)[0].prompt_ids)].append(entry.reward or 0.0)
    if all(len(set(own)) == 1 for own in rewards.values()):
        raise AnabranchError(
            f"No problem of stage {stage.name} has both a right and a wrong response, so loss = 'tapered' would learn "
            "nothing. The losses 'geometric' and 'rejection' can use such data."
        )
    return {prompt: fmean(own) for prompt, own in rewards.items()}


class Offline:
    """Build it before loading a checkpoint, since `tapered` takes the weights that it finds for those that sampled."""

    def __init__(self, model: Model, stage: OfflineStage, responses: TokenizedDataset) -> None:
        self._baselines = mean_rewards(stage, responses) if stage.loss == "tapered" else {}
        self.learner = Learner(model, stage, stage.total_steps(len(responses.entries)), reference=stage.has_reference)
        self._stage = stage
        self._dataset = responses
        self._ranks = model.mesh.data
        self._seed = f"{model.sampling.seed} {stage.name}"

    def step(self, step: int) -> StepResult:
        rows = batch_rows(len(self._dataset.entries), self._stage.batch, step, self._seed)
        traces = self._dataset.read_share(rows, self._ranks)
        examples = [scoring.as_offline(trace, flat=self._stage.scoring == "flat") for trace in traces]
        rewards = [trace.reward or 0.0 for trace in traces]
        at_start: dict[int, Tensor] = {}

        def response_loss(i: int, logprobs: Tensor) -> Tensor:
            if self._stage.loss == "tapered":
                return tapered(logprobs, rewards[i] - self._baselines[digest(traces[i].prompt_ids)], at_start.get(i))
            return -rewards[i] * geometric_mean(logprobs)

        def micro_batch_loss(logprobs: Tensor, indices: list[int]) -> Tensor:
            return torch.stack([response_loss(*each) for each in by_example(examples, indices, logprobs).items()]).sum()

        result = StepResult()
        with result.timing("train"):
            if self._stage.has_reference:  # The stored log-probabilities are under bans, and at another temperature.
                wrong = [i for i, reward in enumerate(rewards) if reward < 0]
                at_start.update(zip(wrong, self.learner.score_reference([examples[i] for i in wrong]), strict=True))
            loss, logprobs = self.learner.backward(examples, micro_batch_loss, self._stage.batch)
            result.metrics |= {"loss": loss, **self.learner.update(step)}
        own = [
            _ScoredResponse(rewards[i], geometric_mean(logprobs[i]).item(), trace.total_tokens)
            for i, trace in enumerate(traces)
        ]
        scored = [each for share in self._ranks.gather(own) for each in share]
        result.metrics |= {
            "g_positive": mean(each.geometric_mean for each in scored if each.reward > 0),
            "g_negative": mean(each.geometric_mean for each in scored if each.reward < 0),
            "positive_share": mean(each.reward > 0 for each in scored),
            "total_tokens": mean(each.tokens for each in scored),
        }
        return result
