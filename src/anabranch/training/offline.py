"""Offline RL as in PCL-Reasoner: raise the geometric-mean probability of right responses, and lower that of wrong ones.

There is no importance ratio, clip, baseline or KL. The loss is the mean over the batch's responses.
"""

import torch
from torch import Tensor

from anabranch.core import scoring
from anabranch.evaluation.behaviour import mean
from anabranch.model.model import Model
from anabranch.training.dataset import TokenizedDataset
from anabranch.training.learner import Learner
from anabranch.training.order import batch_rows
from anabranch.training.rl import losses
from anabranch.training.settings import OfflineStage
from anabranch.training.step import StepResult


class Offline:
    def __init__(self, model: Model, stage: OfflineStage, responses: TokenizedDataset) -> None:
        self.learner = Learner(model, stage, stage.total_steps(len(responses.entries)))
        self._stage = stage
        self._spool = responses
        self._seed = f"{model.sampling.seed} {stage.name}"

    def step(self, step: int) -> StepResult:
        report, spool, ranks = StepResult(), self._spool, self.learner.model.mesh.world
        traces = spool.read_share(batch_rows(len(spool.entries), self._stage.batch, step, self._seed), ranks)
        examples = [scoring.as_offline(trace, flat=self._stage.scoring == "flat") for trace in traces]
        rewards = [trace.reward or 0.0 for trace in traces]

        def loss(logprobs: Tensor, members: list[int]) -> Tensor:
            each = zip(members, logprobs.split([len(examples[i].labels) for i in members]), strict=True)
            return torch.stack([losses.geometric_mean_loss(own, rewards[i]) for i, own in each]).sum()

        with report.timing("train"):
            value, scores = self.learner.backward(examples, loss, self._stage.batch)
            report.metrics |= {"loss": value, **self.learner.update(step)}
        own = [(t.reward or 0.0, s.mean().exp().item(), t.total_tokens) for t, s in zip(traces, scores, strict=True)]
        found = [each for share in ranks.gather(own) for each in share]
        report.metrics |= {
            "g_positive": mean(g for reward, g, _ in found if reward > 0),
            "g_negative": mean(g for reward, g, _ in found if reward < 0),
            "positive_share": mean(reward > 0 for reward, _, _ in found),
            "total_tokens": mean(tokens for _, _, tokens in found),
        }
        return report
