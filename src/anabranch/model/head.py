"""From hidden states to log-probabilities, in chunks, so that the logits of a whole batch never exist.

Shapes: P scored tokens, W model width, V rows of the output embedding.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anabranch.grammar import ALLOW_ALL, Grammar

_CHUNK_LOGITS = 2**24


def chunks(rows: int, vocabulary: int) -> list[slice]:
    step = max(1, _CHUNK_LOGITS // vocabulary)
    return [slice(start, start + step) for start in range(0, rows, step)]


class Bans:
    """Applies the grammar to logits. The sampler and the trainer share it."""

    def __init__(self, grammar: Grammar, tokens: int, device: torch.device) -> None:
        self._tokens = tokens
        self._ids = torch.tensor(list(grammar.needs), device=device)
        table = [[0.0 if bits & bit else -torch.inf for bit in grammar.needs.values()] for bits in range(ALLOW_ALL + 1)]
        self._bias = torch.tensor(table, device=device)

    def apply(self, logits: Tensor, allowed: Tensor, temperature: Tensor) -> Tensor:
        """[P, V], [P], [P] -> [P, V] in fp32; it may overwrite `logits`."""
        logits = logits.float().div_(temperature[:, None])
        logits[:, self._tokens :] = -torch.inf
        logits[:, self._ids] += self._bias[allowed]
        return logits


@dataclass(frozen=True)
class Targets:
    """The tokens to score; each field is [P]."""

    predictors: Tensor
    labels: Tensor
    allowed: Tensor
    temperature: Tensor


def logprobs(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets, bans: Bans) -> Tensor:
    """[P, W], [V, W], [V] -> [P]. The products run in the precision of `hidden`."""
    return _Chunked.apply(hidden, weight, bias, targets, bans)


def _distribution(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets, bans: Bans, at: slice
) -> Tensor:
    logits = F.linear(hidden[at], weight, None if bias is None else bias.to(hidden.dtype))
    return bans.apply(logits, targets.allowed[at], targets.temperature[at])


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets, bans: Bans) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.targets, ctx.bans = targets, bans
        weight = weight.to(hidden.dtype)
        scores = torch.empty(len(hidden), dtype=torch.float32, device=hidden.device)
        for at in chunks(len(hidden), len(weight)):
            logits = _distribution(hidden, weight, bias, targets, bans, at)
            scores[at] = logits.log_softmax(1).gather(1, targets.labels[at, None])[:, 0]
        return scores

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, master, bias = ctx.saved_tensors
        targets, weight = ctx.targets, master.to(hidden.dtype)
        to_hidden = torch.empty_like(hidden)
        to_weight = torch.zeros_like(master) if ctx.needs_input_grad[1] else None
        to_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for at in chunks(len(hidden), len(weight)):
            # The slope of a log-probability in the logits is (one-hot - probabilities) / temperature.
            scale = (upstream[0][at] / targets.temperature[at])[:, None]
            slope = _distribution(hidden, weight, bias, targets, ctx.bans, at).softmax(1).mul_(-scale)
            slope = slope.scatter_add_(1, targets.labels[at, None], scale).to(hidden.dtype)
            to_hidden[at] = slope @ weight
            if to_weight is not None and to_weight.dtype == slope.dtype:
                to_weight.addmm_(slope.T, hidden[at])
            elif to_weight is not None:
                to_weight += slope.T @ hidden[at]
            if to_bias is not None:
                to_bias += slope.sum(0)
        return to_hidden, to_weight, to_bias, None, None
