"""Offline RL as in PCL-Reasoner: raise the geometric-mean probability of right responses, and lower that of wrong ones.

There is no importance ratio, clip, baseline or KL. The loss is the mean over the batch's responses.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from anabranch.core import scoring
from anabranch.evaluation.behaviour import mean
from anabranch.model.model import Model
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


class Offline:
    def __init__(self, model: Model, stage: OfflineStage, responses: TokenizedDataset) -> None:
        self.learner = Learner(model, stage, stage.total_steps(len(responses.entries)))
        self._stage = stage
        self._dataset = responses
        self._ranks = model.mesh.data
        self._seed = f"{model.sampling.seed} {stage.name}"

    def step(self, step: int) -> StepResult:
        rows = batch_rows(len(self._dataset.entries), self._stage.batch, step, self._seed)
        traces = self._dataset.read_share(rows, self._ranks)
        examples = [scoring.as_offline(trace, flat=self._stage.scoring == "flat") for trace in traces]
        rewards = [trace.reward or 0.0 for trace in traces]

        def micro_batch_loss(logprobs: Tensor, indices: list[int]) -> Tensor:
            responses = by_example(examples, indices, logprobs)
            return torch.stack([-rewards[i] * geometric_mean(responses[i]) for i in indices]).sum()

        result = StepResult()
        with result.timing("train"):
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
