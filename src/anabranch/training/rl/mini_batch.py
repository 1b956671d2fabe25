"""The responses of one update, with the log-probabilities that must be taken before the step changes any weight."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anabranch.core import scoring
from anabranch.core.trace import Trace
from anabranch.training.learner import Learner
from anabranch.training.rl.losses import LossInputs
from anabranch.training.settings import GrpoStage


class MiniBatch:
    """It holds this rank's responses, and counts those of all ranks. All ranks make theirs together.

    The `first` mini-batch of a step is trained under the weights that sampled it. Its own forward pass therefore gives
    their log-probabilities, and a list that would only repeat them is None.
    """

    def __init__(
        self, responses: Sequence[Trace], learner: Learner, stage: GrpoStage, *, first: bool, corrected: bool
    ) -> None:
        self.first = first
        responses = [each for each in responses if each.sampled_advantages and not each.timed_out]
        if stage.mask_truncated:
            responses = [each for each in responses if each.finish != "length"]
        ranks = learner.model.mesh.data
        self.total_responses = sum(ranks.gather(len(responses)))
        self.total_tokens = sum(ranks.gather(sum(len(each.sampled_advantages) for each in responses)))
        if stage.built_in_objective and not stage.kl and not stage.entropy_bonus:
            # The others count in the mean, but their gradient is zero.
            responses = [each for each in responses if any(each.sampled_advantages)]

        flat = stage.scoring == "flat"
        device = learner.model.device
        self._traces = responses
        self.examples = [scoring.as_sampled(each, flat=flat) for each in responses]
        self._advantages = [torch.tensor(each.sampled_advantages, device=device) for each in responses]
        self._sampler_logprobs = [torch.tensor(each.sampled_logprobs, device=device) for each in responses]

        self._old_logprobs: list[Tensor] | None = self._sampler_logprobs
        # The sampler's numbers may come from another graph, program or step, or be rounded as the tools' timing had it.
        if flat or corrected or stage.has_tools:
            self._old_logprobs = None if first else learner.score(self.examples)
        self._trainer_logprobs = self._old_logprobs if corrected else None
        if flat and corrected:
            self._trainer_logprobs = learner.score([scoring.as_sampled(each) for each in responses])
        self._reference_logprobs = learner.score_reference(self.examples) if stage.has_reference else None

    def loss_inputs(self, logprobs: Tensor, indices: list[int]) -> LossInputs:
        """The inputs of the loss for one micro-batch, which holds the examples at `indices`."""

        def select(values: list[Tensor]) -> Tensor:
            return torch.cat([values[i] for i in indices])

        return LossInputs(
            logprobs=logprobs,
            old_logprobs=select(self._old_logprobs) if self._old_logprobs else logprobs.detach(),
            reference_logprobs=select(self._reference_logprobs) if self._reference_logprobs else None,
            sampler_logprobs=select(self._sampler_logprobs),
            trainer_logprobs=select(self._trainer_logprobs) if self._trainer_logprobs else logprobs.detach(),
            advantages=select(self._advantages),
            lengths=[len(self._advantages[i]) for i in indices],
            traces=[self._traces[i] for i in indices],
        )
