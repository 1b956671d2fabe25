"""Advantages and losses, as pure functions. Every tensor has one entry for each scored token."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Literal

import torch
from torch import Tensor

Objective = Literal["clip", "gspo", "cispo"]

_EPSILON = 1e-6


def group_advantages(rewards: Sequence[float], *, scaled: bool = True) -> list[float]:
    """Equal rewards give exactly zero, which a rounded mean over a tiny deviation would not."""
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    mean, scale = fmean(rewards), stdev(rewards) + _EPSILON if scaled else 1.0
    return [(reward - mean) / scale for reward in rewards]


def overlong(tokens: int, max_tokens: int, margin: int) -> float:
    """DAPO's soft penalty: 0 until `margin` tokens before the limit, and from there rising to 1 at it."""
    return max(tokens - (max_tokens - margin), 0) / margin


def policy_loss(
    objective: Objective,
    logprobs: Tensor,
    old: Tensor,
    advantages: Tensor,
    lengths: Sequence[int],
    low: float,
    high: float,
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether it was clipped. `lengths` says where one response ends and the next begins."""
    if objective == "cispo":  # The ratio is only a weight, so a clipped token keeps a gradient.
        ratio = (logprobs.detach() - old).exp()
        weight = ratio.clamp(1 - low, 1 + high)
        return -weight * advantages * logprobs, weight != ratio
    if objective == "gspo":  # Every token has its response's ratio: the geometric mean of its tokens'.
        means = [own.mean().expand_as(own) for own in (logprobs - old).split(list(lengths))]
        logprobs, old = torch.cat(means), torch.zeros_like(old)
    arguments = old, advantages, low, high
    return clipped_policy_loss(logprobs, *arguments), is_clipped(logprobs.detach(), *arguments)


def clipped_policy_loss(logprobs: Tensor, old: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    ratio = (logprobs - old).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def is_clipped(logprobs: Tensor, old: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """Where clipping has removed the gradient."""
    ratio = (logprobs - old).exp()
    return (advantages > 0) & (ratio > 1 + high) | (advantages < 0) & (ratio < 1 - low)


def response_lengths(lengths: Sequence[int], like: Tensor) -> Tensor:
    """For each token, the length of its response."""
    counts = torch.tensor(lengths, device=like.device)
    return counts.repeat_interleave(counts, output_size=len(like))


def entropy_loss(logprobs: Tensor, baseline: float) -> Tensor:
    """Its gradient is an unbiased estimate of minus the entropy's, from the sampled tokens alone. Its value is zero.

    The entropy's gradient is the mean of (surprise - any baseline) times the log-probability's gradient.
    """
    return (logprobs.detach() + baseline) * (logprobs - logprobs.detach())


def importance_weights(trainer: Tensor, sampler: Tensor, cap: float) -> Tensor:
    """Corrects for a sampler whose distribution is not quite the trainer's. The cap bounds the variance."""
    return (trainer - sampler).exp().clamp(max=cap)


def geometric_mean_loss(logprobs: Tensor, reward: float) -> Tensor:
    """PCL-Reasoner's loss for one response: minus its reward times the geometric mean of its tokens' probabilities."""
    return -reward * logprobs.mean().exp()


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """GRPO's estimator of KL(policy, reference): unbiased on the policy's samples, and never negative."""
    difference = reference - logprobs
    return difference.expm1() - difference
