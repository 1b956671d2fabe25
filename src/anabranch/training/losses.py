"""Advantages and losses, as pure functions. Every tensor has one entry for each scored token."""

from collections.abc import Sequence
from statistics import fmean, stdev

import torch
from torch import Tensor

_EPSILON = 1e-6


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """Equal rewards give exactly zero, which a rounded mean over a tiny deviation would not."""
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    mean, deviation = fmean(rewards), stdev(rewards)
    return [(reward - mean) / (deviation + _EPSILON) for reward in rewards]


def clipped_policy_loss(logprobs: Tensor, old: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    ratio = (logprobs - old).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def is_clipped(logprobs: Tensor, old: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """Where clipping has removed the gradient."""
    ratio = (logprobs - old).exp()
    return (advantages > 0) & (ratio > 1 + high) | (advantages < 0) & (ratio < 1 - low)


def geometric_mean_loss(logprobs: Tensor, reward: float) -> Tensor:
    """PCL-Reasoner's loss for one response: minus its reward times the geometric mean of its tokens' probabilities."""
    return -reward * logprobs.mean().exp()


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """GRPO's estimator of KL(policy, reference): unbiased on the policy's samples, and never negative."""
    difference = reference - logprobs
    return difference.expm1() - difference
