"""Samples tokens with random numbers that depend on the request alone, never on the rest of the batch.

Shapes: B rows, V tokens.
"""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from anabranch.core.settings import Decoding
from anabranch.distributed.devices import send

_FIRST_NUCLEUS = 128
_LEAST_TOP_P = 1e-30  # One that rounds to 0 in fp32 would leave no token.
# SplitMix64's constants, as signed numbers, since PyTorch has no arithmetic on unsigned ones of this size.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64

_Bits = TypeVar("_Bits", Tensor, npt.NDArray[np.int64])


Filters = dict[tuple[int, float], list[int]]
"""The rows that have each top-k and top-p."""
RandomKeys = Sequence[Sequence[int]] | npt.NDArray[np.uint64]


def filters_of(settings: Sequence[Decoding]) -> Filters:
    filters: Filters = {}
    for row, each in enumerate(settings):
        top_k = each.top_k if each.temperature else 1
        if top_k or each.top_p < 1:
            filters.setdefault((top_k, max(each.top_p, _LEAST_TOP_P)), []).append(row)
    return filters


def sample_tokens(logits: Tensor, filters: Filters, keys: RandomKeys) -> tuple[list[int], list[float]]:
    """Sample a token for each row of `logits` [B, V], and give its log-probability before top-k and top-p.

    Bans and temperature must have been applied already. A row's key selects its random numbers.
    """
    probabilities = logits.softmax(1)
    weights = probabilities.clone() if filters else probabilities
    for (top_k, top_p), rows in filters.items():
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


def _exponential_race(weights: Tensor, keys: RandomKeys) -> Tensor:
    """Divide each weight by an exponential variate and take the largest: first among √V buckets, then within one.

    That is an exact sample from 2√V random numbers. Inverting the cumulative distribution needs only one, but then
    rounding in any logit moves every boundary after it, and a change of batch size changes tokens far more often.
    """
    size = weights.shape[1]
    side = math.isqrt(size - 1) + 1
    last_bucket = (size - 1) // side * side
    full_totals = weights[:, :last_bucket].unflatten(1, (-1, side)).sum(2)
    totals = torch.cat([full_totals, weights[:, last_bucket:].sum(1, keepdim=True)], 1)
    variates = _exponentials(keys, 2 * side, weights.device)
    first = side * (totals / variates[:, : totals.shape[1]]).argmax(1)
    tokens = first[:, None] + torch.arange(side, device=weights.device)
    members = weights.gather(1, tokens.clamp(max=size - 1)).masked_fill_(tokens >= size, 0)
    return first + (members / variates[:, side:]).argmax(1)


def _exponentials(keys: RandomKeys, count: int, device: torch.device) -> Tensor:
    """Exponential variates [B, count], from one SplitMix64 stream for each key. The host only seeds the streams."""
    seeds = np.zeros(len(keys), dtype=np.int64)
    for part in np.asarray(keys, dtype=np.uint64).view(np.int64).T:
        seeds = _mix(seeds + _GOLDEN ^ part)
    where = device if device.type == "cuda" else torch.device("cpu")  # Other accelerators may lack fp64.
    bits = _mix(send(torch.from_numpy(seeds), where)[:, None] + torch.arange(1, count + 1, device=where) * _GOLDEN)
    return _shifted(bits, 12).double().add_(0.5).div_(2**52).log_().neg_().to(device, torch.float32)


def _mix(state: _Bits) -> _Bits:
    state = (state ^ _shifted(state, 30)) * _MULTIPLIERS[0]
    state = (state ^ _shifted(state, 27)) * _MULTIPLIERS[1]
    return state ^ _shifted(state, 31)


def _shifted(state: _Bits, bits: int) -> _Bits:
    """Shift right as if the numbers were unsigned."""
    return (state >> bits) & (2 ** (64 - bits) - 1)
