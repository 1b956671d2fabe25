"""From hidden states to log-probabilities, in chunks, so that the logits of a whole batch never exist.

Shapes: P scored tokens, W model width, V rows of the output embedding.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anabranch.core.grammar import ALLOW_ALL, Grammar
from anabranch.kernels.cpu import ops
from anabranch.kernels.cpu.training_layers import product

_CHUNK_LOGITS = 2**26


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


def _logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets, bans: Bans, at: slice, buffer: Tensor
) -> Tensor:
    logits = product(hidden[at], weight.T, buffer[: len(hidden[at])])
    return bans.apply(logits if bias is None else logits.add_(bias), targets.allowed[at], targets.temperature[at])


class _Chunked(torch.autograd.Function):
    """All chunks share one buffer, and the backward pass starts from the probabilities that the last one left there.

    So a micro-batch of one chunk computes its logits once.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets, bans: Bans) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.targets, ctx.bans, ctx.left = targets, bans, None
        weight = weight.to(hidden.dtype)
        scores = torch.empty(len(hidden), dtype=torch.float32, device=hidden.device)
        buffer = _buffer(hidden, weight)
        for at in chunks(len(hidden), len(weight)):
            logits = _logits(hidden, weight, bias, targets, bans, at, buffer)
            # By way of the likeliest token, since the label's own probability may be too small for fp32.
            behind = logits.gather(1, targets.labels[at, None])[:, 0] - logits.amax(1)
            scores[at] = behind + torch.softmax(logits, 1, out=logits).amax(1).log()
            ctx.left = buffer, logits
        return scores

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, master, bias = ctx.saved_tensors
        targets, weight = ctx.targets, master.to(hidden.dtype)
        (buffer, probabilities), ctx.left = ctx.left or (_buffer(hidden, weight), None), None
        to_hidden = hidden.new_empty(hidden.shape)
        to_weight = master.new_zeros(master.shape) if ctx.needs_input_grad[1] else None
        to_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for at in reversed(chunks(len(hidden), len(weight))):
            if probabilities is None:
                logits = _logits(hidden, weight, bias, targets, ctx.bans, at, buffer)
                probabilities = torch.softmax(logits, 1, out=logits)
            # The slope of a log-probability in the logits is (one-hot - probabilities) / temperature.
            scale = (upstream[0][at] / targets.temperature[at])[:, None]
            slope = probabilities.mul_(-scale).scatter_add_(1, targets.labels[at, None], scale).to(hidden.dtype)
            probabilities = None
            product(slope, weight, to_hidden[at])
            if to_weight is not None and to_weight.dtype == slope.dtype:
                product(slope.T, hidden[at], to_weight, add=True)
            elif to_weight is not None:
                to_weight += slope.T @ hidden[at]
            if to_bias is not None:
                to_bias += slope.sum(0)
        return to_hidden, to_weight, to_bias, None, None


def _buffer(hidden: Tensor, weight: Tensor) -> Tensor:
    shape = min(len(hidden), max(1, _CHUNK_LOGITS // len(weight))), len(weight)
    return ops.empty(*shape) if hidden.is_cpu and hidden.dtype == torch.float32 else hidden.new_empty(shape)
