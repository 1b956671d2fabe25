"""Draws tokens with random numbers that depend on the request alone, never on the rest of the batch.

Shapes: B rows, V tokens.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anabranch.sampling.sampler import Request
from anabranch.settings import Decoding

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
    logprobs = logits.log_softmax(1)
    weights = logprobs.exp()
    narrowed: dict[tuple[int, float], list[int]] = {}
    for row, each in enumerate(settings):
        if each.top_k or each.top_p < 1 or each.temperature == 0:
            narrowed.setdefault((each.top_k if each.temperature else 1, each.top_p), []).append(row)
    for (top_k, top_p), rows in narrowed.items():
        weights[rows] = _narrow(weights[rows], top_k, top_p)
    tokens = _race(weights, keys)
    return tokens.tolist(), logprobs.gather(1, tokens[:, None])[:, 0].tolist()


def likeliest(logits: Tensor, count: int) -> list[tuple[int, float]]:
    """The top of one row, [V], without banned tokens."""
    logprobs, tokens = logits.log_softmax(0).topk(min(count, len(logits)))
    return [pair for pair in zip(tokens.tolist(), logprobs.tolist(), strict=True) if pair[1] > -math.inf]


def _narrow(weights: Tensor, top_k: int, top_p: float) -> Tensor:
    top, tokens = weights.topk(min(top_k or weights.shape[1], weights.shape[1]))
    if top_p < 1:
        top = top.masked_fill(top.cumsum(1) - top >= top_p * top.sum(1, keepdim=True), 0)
    return torch.zeros_like(weights).scatter_(1, tokens, top)


def _race(weights: Tensor, keys: Sequence[Sequence[int]]) -> Tensor:
    """The largest weight over an exponential variate wins, first among √V buckets and then within the bucket.

    That is an exact draw from 2√V random numbers. Inverting the cumulative distribution needs only one, but then
    rounding in any logit moves every boundary after it, and a change of batch size changes tokens far more often.
    """
    rows, side = len(weights), math.isqrt(weights.shape[1] - 1) + 1
    buckets = F.pad(weights, (0, side * side - weights.shape[1])).view(rows, side, side)
    variates = torch.from_numpy(_exponentials(keys, 2 * side)).to(weights.device)
    bucket = (buckets.sum(2) / variates[:, :side]).argmax(1)
    return bucket * side + (buckets[torch.arange(rows, device=weights.device), bucket] / variates[:, side:]).argmax(1)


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
