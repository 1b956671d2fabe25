"""Draws tokens with random numbers that depend on the request alone, never on the rest of the batch.

Shapes: B rows, V tokens.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anabranch.core.settings import Decoding
from anabranch.engine.request import Request

_FIRST_NUCLEUS = 128
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Choice(NamedTuple):
    token: int
    logprob: float
    alternatives: Sequence[tuple[int, float]] = ()
    """The likeliest tokens and their log-probabilities, best first, where the request asked for them."""


def request_key(request: Request) -> int:
    named = (request.sampling.seed, request.stage, request.step, request.prompt_ids, request.sample)
    return int.from_bytes(hashlib.blake2b(repr(named).encode(), digest_size=8).digest())


def draw(logits: Tensor, settings: Sequence[Decoding], keys: Sequence[Sequence[int]]) -> tuple[list[int], list[float]]:
    """A token for each row of `logits` [B, V], which are past bans and temperature, and its log-probability.

    A row's key is its request's key, block, path and token index.
    """
    probabilities = weights = logits.softmax(1)
    narrowed: dict[tuple[int, float], list[int]] = {}
    for row, each in enumerate(settings):
        if each.top_k or each.top_p < 1 or each.temperature == 0:
            narrowed.setdefault((each.top_k if each.temperature else 1, each.top_p), []).append(row)
    weights = weights.clone() if narrowed else weights
    for (top_k, top_p), rows in narrowed.items():
        weights[rows] = _narrow(weights[rows], top_k, top_p)
    tokens = _race(weights, keys)
    return tokens.tolist(), probabilities.gather(1, tokens[:, None])[:, 0].log().tolist()


def likeliest(logits: Tensor, count: int) -> list[tuple[int, float]]:
    """The top of one row, [V], without banned tokens."""
    logprobs, tokens = logits.log_softmax(0).topk(min(count, len(logits)))
    return [pair for pair in zip(tokens.tolist(), logprobs.tolist(), strict=True) if pair[1] > -math.inf]


def _narrow(weights: Tensor, top_k: int, top_p: float) -> Tensor:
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
    if count < weights.shape[1] and (short := mass[:, -1] < top_p).any():
        kept[short] = _nucleus(weights[short], top_p, 16 * count)
    return kept


def _race(weights: Tensor, keys: Sequence[Sequence[int]]) -> Tensor:
    """The largest weight over an exponential variate wins, first among √V buckets and then within the bucket.

    That is an exact draw from 2√V random numbers. Inverting the cumulative distribution needs only one, but then
    rounding in any logit moves every boundary after it, and a change of batch size changes tokens far more often.
    """
    size = weights.shape[1]
    side = math.isqrt(size - 1) + 1
    whole = (size - 1) // side * side
    totals = torch.cat([weights[:, :whole].unflatten(1, (-1, side)).sum(2), weights[:, whole:].sum(1, keepdim=True)], 1)
    variates = torch.from_numpy(_exponentials(keys, 2 * side)).to(weights.device)
    first = side * (totals / variates[:, : totals.shape[1]]).argmax(1)
    tokens = first[:, None] + torch.arange(side, device=weights.device)
    members = weights.gather(1, tokens.clamp(max=size - 1)).masked_fill_(tokens >= size, 0)
    return first + (members / variates[:, side:]).argmax(1)


def _exponentials(keys: Sequence[Sequence[int]], count: int) -> np.ndarray:
    """[B, count], from SplitMix64 streams."""
    state = np.zeros(len(keys), dtype=np.uint64)
    for part in np.array(keys, dtype=np.uint64).T:
        state = _mix(state + _GOLDEN ^ part)
    bits = _mix(state[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN)
    return (-np.log(((bits >> np.uint64(12)) + 0.5) / 2**52)).astype(np.float32)


def _mix(state: np.ndarray) -> np.ndarray:
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)
