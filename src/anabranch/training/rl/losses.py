"""GRPO's objectives, and the terms that are added to them. Every tensor has one entry for each sampled token."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from anabranch.core.trace import Trace

_LARGEST_LOG_RATIO = 10.0


@dataclass(frozen=True, kw_only=True)
class LossInputs:
    """The sampled tokens of one micro-batch, response after response."""

    logprobs: Tensor
    """Under the weights as they are now. Only these have a gradient."""
    old_logprobs: Tensor
    """Under the weights that the step began with. They are the denominator of the probability ratio."""
    reference_logprobs: Tensor | None
    """Under the weights that the stage began with, if it keeps them."""
    sampler_logprobs: Tensor
    """As the sampler recorded them."""
    trainer_logprobs: Tensor
    """As the trainer computes them on the graph that was sampled, to check or to correct the sampler."""
    advantages: Tensor
    lengths: list[int]
    """How many of the tokens each response has."""
    traces: list[Trace]
    """The responses themselves."""


Objective = Callable[[LossInputs], Tensor]
"""Returns a loss for each token."""


def clip(batch: LossInputs, low: float, high: float) -> Tensor:
    """PPO's objective, which clips the probability ratio of each token."""
    return _clipped_surrogate(_token_ratios(batch), batch.advantages, low, high)


def gspo(batch: LossInputs, low: float, high: float) -> Tensor:
    """GSPO gives each token the ratio of its whole response, which is the geometric mean of its tokens' ratios."""
    return _clipped_surrogate(_response_ratios(batch), batch.advantages, low, high)


def cispo(batch: LossInputs, low: float, high: float) -> Tensor:
    """CISPO uses the clipped ratio only as a weight, so a clipped token keeps its gradient."""
    weights = _token_ratios(batch).detach().clamp(1 - low, 1 + high)
    return -weights * batch.advantages * batch.logprobs


OBJECTIVES = {"clip": clip, "gspo": gspo, "cispo": cispo}


def is_clipped(objective: str, batch: LossInputs, low: float, high: float) -> Tensor:
    """Whether clipping changes each token's gradient under one of `OBJECTIVES`."""
    ratios = _response_ratios(batch) if objective == "gspo" else _token_ratios(batch)
    too_low, too_high = ratios < 1 - low, ratios > 1 + high
    if objective == "cispo":
        return too_low | too_high
    return torch.where(too_high, batch.advantages > 0, too_low & (batch.advantages < 0))


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """GRPO's estimator of KL(policy, reference). It is unbiased on the policy's samples, and never negative."""
    difference = reference_logprobs - logprobs
    return difference.clamp(max=_LARGEST_LOG_RATIO).expm1() + _beyond_largest(difference) - difference


def entropy_loss(logprobs: Tensor, baseline: float) -> Tensor:
    """A loss of zero whose gradient is an unbiased estimate of the gradient of minus the entropy.

    It needs only the sampled tokens. Any baseline keeps it unbiased, and the mean entropy keeps its variance low.
    """
    return (logprobs.detach() + baseline) * (logprobs - logprobs.detach())


def importance_weights(batch: LossInputs, cap: float) -> Tensor:
    """These correct for a sampler whose distribution is not quite the trainer's. The cap bounds their variance."""
    return (batch.trainer_logprobs - batch.sampler_logprobs).exp().clamp(max=cap)


def response_lengths(batch: LossInputs) -> Tensor:
    """For each token, the length of its response."""
    lengths = torch.tensor(batch.lengths, device=batch.logprobs.device)
    return lengths.repeat_interleave(lengths, output_size=len(batch.logprobs))


def _token_ratios(batch: LossInputs) -> Tensor:
    return _ratios(batch.logprobs - batch.old_logprobs)


def _response_ratios(batch: LossInputs) -> Tensor:
    log_ratios = (batch.logprobs - batch.old_logprobs).split(batch.lengths)
    return _ratios(torch.cat([response.mean().expand_as(response) for response in log_ratios]))


def _ratios(log_ratios: Tensor) -> Tensor:
    return log_ratios.clamp(max=_LARGEST_LOG_RATIO).exp() + _beyond_largest(log_ratios)


def _beyond_largest(log_ratios: Tensor) -> Tensor:
    """Past the largest ratio, the exponential goes on as a straight line. It keeps a gradient, and cannot overflow."""
    return math.exp(_LARGEST_LOG_RATIO) * (log_ratios - _LARGEST_LOG_RATIO).relu()


def _clipped_surrogate(ratios: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - low, 1 + high) * advantages)
