"""Turns hidden states into log-probabilities in chunks, so that the logits of a whole batch never exist.

Shapes: P scored tokens, W model width, V rows of the output embedding.
"""

import copy
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from anabranch.core.grammar import ALLOW_ALL, Grammar
from anabranch.kernels import frozen
from anabranch.kernels.products import accumulator, is_mixed, product
from anabranch.model.softmax import Softmax

_CHUNK_LOGITS = 2**26


def chunks(rows: int, vocabulary: int) -> list[slice]:
    size = chunk_rows(vocabulary)
    return [slice(start, start + size) for start in range(0, rows, size)]


def chunk_rows(vocabulary: int) -> int:
    return max(1, _CHUNK_LOGITS // vocabulary)


class Bans:
    """Applies the grammar to logits. The sampler and the trainer share it."""

    def __init__(self, grammar: Grammar, tokens: int, device: torch.device) -> None:
        self._tokens = tokens
        self._ids = torch.tensor(list(grammar.needs), device=device)
        needed = torch.tensor(list(grammar.needs.values()), device=device)
        allowed = torch.arange(ALLOW_ALL + 1, device=device)[:, None]
        self._bias = torch.where((allowed & needed) != 0, 0.0, -torch.inf)  # It has a row for each set of allowed bits.

    def apply(self, logits: Tensor, allowed: Tensor, temperature: Tensor) -> Tensor:
        """[P, V], [P], [P] -> [P, V] in fp32. It may overwrite `logits`."""
        logits = logits.float().div_(temperature[:, None])
        logits[:, self._tokens :] = -torch.inf
        logits[:, self._ids] += self._bias[allowed]
        return logits

    def within(self, rows: range) -> Self:
        """The bans for logits that cover only these rows of the vocabulary."""
        part = copy.copy(self)
        inside = (rows.start <= self._ids) & (self._ids < rows.stop)
        part._tokens = max(self._tokens - rows.start, 0)
        part._ids, part._bias = self._ids[inside] - rows.start, self._bias[:, inside]
        return part


@dataclass(frozen=True)
class Targets:
    """The tokens to score. Each field is [P], and `predictors` are the rows of the batch that predict them."""

    predictors: Tensor
    labels: Tensor
    allowed: Tensor
    temperature: Tensor


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    """Bound the logits smoothly, if the model does. It may overwrite them."""
    return logits.float().div_(softcap).tanh_().mul_(softcap) if softcap else logits


@dataclass(frozen=True)
class Head:
    """Scores the targets of one batch."""

    targets: Targets
    bans: Bans
    softcap: float | None
    softmax: Softmax
    vocabulary: int
    """The rows of the whole output embedding. Ranks that hold unequal parts of it must still make the same chunks."""

    def logprobs(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """[P, W], [V, W], [V] -> [P]. The products run in the precision of `hidden`."""
        return _ChunkedLogprobs.apply(hidden, weight, bias, frozen.replaced_rows(weight)[1], self)


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None, buffer: Tensor) -> Tensor:
    logits = frozen.multiply(hidden, weight, hidden.dtype, buffer[: len(hidden)])
    return capped(logits if bias is None else logits.add_(bias), softcap)


class _ChunkedLogprobs(torch.autograd.Function):
    """All chunks share one buffer, and the backward pass starts from the probabilities that the last one left there.

    So a micro-batch of one chunk computes its logits once, unless they are capped: the cap's slope needs them again.
    `rows` are those that replace some of a frozen weight's, and are passed only to get their gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor | None, head: Head
    ) -> Tensor:
        targets, softcap = head.targets, head.softcap
        ctx.save_for_backward(hidden, weight, bias, rows)
        ctx.head = head
        ctx.last_chunk = None
        weight = _as_factor(weight, hidden)
        scores = torch.empty(len(hidden), dtype=torch.float32, device=hidden.device)
        buffer = _buffer(hidden, weight, head.vocabulary)
        for chunk in chunks(len(hidden), head.vocabulary):
            logits = _logits(hidden[chunk], weight, bias, softcap, buffer)
            logits = head.bans.apply(logits, targets.allowed[chunk], targets.temperature[chunk])
            scores[chunk] = head.softmax.score(logits, targets.labels[chunk])
            ctx.last_chunk = None if softcap else (buffer, logits)
        return scores

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        hidden, master_weight, bias, rows = ctx.saved_tensors
        head: Head = ctx.head
        targets, softcap, softmax = head.targets, head.softcap, head.softmax
        weight = _as_factor(master_weight, hidden)
        buffer, probabilities = ctx.last_chunk or (_buffer(hidden, weight, head.vocabulary), None)
        ctx.last_chunk = None  # The buffer is about to be overwritten, so a second backward pass must start anew.
        grad_hidden = buffer.new_empty(hidden.shape)
        grad_weight = total = accumulator(master_weight)
        if total is None and ctx.needs_input_grad[1]:
            grad_weight = master_weight.new_zeros(master_weight.shape)
        grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        grad_rows = torch.zeros_like(rows, dtype=torch.float32) if ctx.needs_input_grad[3] else None
        for chunk in reversed(chunks(len(hidden), head.vocabulary)):
            slope = None
            if probabilities is None:
                logits = _logits(hidden[chunk], weight, bias, softcap, buffer)
                slope = logits.div(softcap).square_().neg_().add_(1) if softcap else None
                logits = head.bans.apply(logits, targets.allowed[chunk], targets.temperature[chunk])
                probabilities = softmax.probabilities(logits)
            # The gradient of a log-probability in the logits is (one-hot - probabilities) / temperature.
            scale = grad_outputs[0][chunk] / targets.temperature[chunk]
            grad_logits = softmax.add_at(probabilities.mul_(-scale[:, None]), targets.labels[chunk], scale)
            grad_logits = (grad_logits if slope is None else grad_logits.mul_(slope)).to(buffer.dtype)
            probabilities = None
            frozen.multiply_back(grad_logits, weight, hidden.dtype, grad_hidden[chunk])
            if grad_weight is not None and grad_weight.dtype in (grad_logits.dtype, torch.float32):
                product(grad_logits.T, hidden[chunk], hidden.dtype, grad_weight, add=True)
            elif grad_weight is not None:
                grad_weight += product(grad_logits.T, hidden[chunk], hidden.dtype)
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
            if grad_rows is not None:
                of_rows = grad_logits[:, frozen.replaced_rows(weight)[0]]
                product(of_rows.T, hidden[chunk], hidden.dtype, grad_rows, add=True)
        return grad_hidden, grad_weight if total is None else None, grad_bias, grad_rows, None


def _as_factor(weight: Tensor, hidden: Tensor) -> Tensor:
    return weight if is_mixed(hidden.device, hidden.dtype) else weight.to(hidden.dtype)


def _buffer(hidden: Tensor, weight: Tensor, vocabulary: int) -> Tensor:
    shape = min(len(hidden), chunk_rows(vocabulary)), len(weight)
    return hidden.new_empty(shape, dtype=torch.float32 if is_mixed(hidden.device, hidden.dtype) else hidden.dtype)
