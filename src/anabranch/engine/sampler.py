"""Samples tokens with random numbers that depend on the request alone, never on the rest of the batch.

Shapes: B rows, V tokens.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from anabranch.core.settings import Decoding

_FIRST_NUCLEUS = 128
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def sample_tokens(
    logits: Tensor, settings: Sequence[Decoding], keys: Sequence[Sequence[int]]
) -> tuple[list[int], list[float]]:
    """Sample a token for each row of `logits` [B, V], and give its log-probability before top-k and top-p.

    Bans and temperature must have been applied already. A row's key selects its random numbers.
    """
    probabilities = logits.softmax(1)
    rows_by_filter: dict[tuple[int, float], list[int]] = {}
    for row, each in enumerate(settings):
        top_k = each.top_k if each.temperature else 1
        if top_k or each.top_p < 1:
            rows_by_filter.setdefault((top_k, each.top_p), []).append(row)
    weights = probabilities.clone() if rows_by_filter else probabilities
    for (top_k, top_p), rows in rows_by_filter.items():
        weights[rows] = _narrow(weights[rows], top_k, top_p)
    tokens = _exponential_race(weights, keys)
    logprobs = probabilities.gather(1, tokens[:, None])[:, 0].log()
    return tokens.tolist(), logprobs.tolist()


def top_logprobs(logits: Tensor, count: int) -> list[tuple[int, float]]:
    """The likeliest tokens of one row [V] with their log-probabilities. Banned tokens are left out."""
    logprobs, tokens = logits.log_softmax(0).topk(min(count, len(logits)))
    allowed = logprobs > -math.inf
    return list(zip(tokens[allowed].tolist(), logprobs[allowed].tolist(), strict=True))


def _narrow(weights: Tensor, top_k: int, top_p: float) -> Tensor:
    """Set the weights outside the top-k and the top-p to zero."""
    if not top_k:
        return _nucleus(weights, top_p, _FIRST_NUCLEUS)
    top, tokens = weights.topk(min(top_k, weights.shape[1]))
    if top_p < 1:
        top = top.masked_fill(top.cumsum(1) - top >= top_p * top.sum(1, keepdim=True), 0)
    return torch.zeros_like(weights).scatter_(1, tokens, top)


def _nucleus(weights: Tensor, top_p: float, count: int) -> Tensor:
    """Most nuclei are small, so sort only the top, and look deeper only in the rows where that was not enough."""
    top, tokens = weights.topk(min(count, weights.shape[1]))
    mass = top.cumsum(1)
    kept = torch.zeros_like(weights).scatter_(1, tokens, top.masked_fill(mass - top >= top_p, 0))
    short = mass[:, -1] < top_p
    if count < weights.shape[1] and short.any():
        kept[short] = _nucleus(weights[short], top_p, 16 * count)
    return kept


def _exponential_race(weights: Tensor, keys: Sequence[Sequence[int]]) -> Tensor:
    """Divide each weight by an exponential variate and take the largest: first among √V buckets, then within one.

    That is an exact sample from 2√V random numbers. Inverting the cumulative distribution needs only one, but then
    rounding in any logit moves every boundary after it, and a change of batch size changes tokens far more often.
    """
    size = weights.shape[1]
    side = math.isqrt(size - 1) + 1
    last_bucket = (size - 1) // side * side
    full_totals = weights[:, :last_bucket].unflatten(1, (-1, side)).sum(2)
    totals = torch.cat([full_totals, weights[:, last_bucket:].sum(1, keepdim=True)], 1)
    variates = torch.from_numpy(_exponentials(keys, 2 * side)).to(weights.device)
    first = side * (totals / variates[:, : totals.shape[1]]).argmax(1)
    tokens = first[:, None] + torch.arange(side, device=weights.device)
    members = weights.gather(1, tokens.clamp(max=size - 1)).masked_fill_(tokens >= size, 0)
    return first + (members / variates[:, side:]).argmax(1)


def _exponentials(keys: Sequence[Sequence[int]], count: int) -> np.ndarray:
    """Exponential variates [B, count], from one SplitMix64 stream for each key."""
    state = np.zeros(len(keys), dtype=np.uint64)
    for part in np.array(keys, dtype=np.uint64).T:
        state = _mix(state + _GOLDEN ^ part)
    bits = _mix(state[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN)
    return (-np.log(((bits >> np.uint64(12)) + 0.5) / 2**52)).astype(np.float32)


def _mix(state: np.ndarray) -> np.ndarray:
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)
