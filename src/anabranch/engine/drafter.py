"""Speculative decoding: the spare rows of a small pass compute a tree of drafts, which are guesses at later tokens.

Each place is still drawn with its own key, and a draft is accepted only if it equals the draw, so no trace changes.
"""

import heapq
from collections.abc import Iterator
from itertools import count, islice
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from anabranch.core.graph import Segment
from anabranch.core.response import Branch
from anabranch.engine.lookup import Lookup, Scores
from anabranch.engine.scheduler import SchedulerOutput
from anabranch.engine.sequence import Sequence
from anabranch.kernels.cpu import ops
from anabranch.model.network import Network

Drafts = dict[tuple[Segment, int], Segment]
"""Each draft is a segment of one token. Its key is its parent (a branch's segment or a draft) and that token."""

_SMALLEST_MODEL = 8e6  # Layers × width². A smaller model's pass takes little longer than choosing drafts does.
_ATTENTION_COST = 0.5  # A row's attention over its products, at a position that equals the model's width.
_OVERLAP_COST = 0.25  # The share of a free row's products that reading the weights does not hide.
_TEXT_TOKENS = 2048
_MOST_DRAFTS = 16


class _Context(NamedTuple):
    """A place where a draft may follow."""

    segment: Segment
    lookup: Lookup
    scores: Scores
    room: int
    """How many more tokens the branch can take without reaching its limit."""


def drafts_pay(network: Network) -> bool:
    """A recurrent state cannot take a token back, and in a mixture of experts each row reads weights of its own."""
    has_experts = any(each.ndim > 2 for each in network.parameters())
    size = len(network.layers) * network.output.weight.shape[1] ** 2
    return network.device.type == "cpu" and size >= _SMALLEST_MODEL and not (network.is_recurrent or has_experts)


def _free_rows(network: Network) -> int:
    if network.precision == torch.bfloat16 and ops.multiplies_bf16():
        return 8
    return 6 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 5


class Drafter:
    """Its choices depend on the tokens and the model alone, never on a clock, so that rounding repeats too."""

    def __init__(self, network: Network) -> None:
        self._embed = network.transformer.get_input_embeddings()
        self._width = network.output.weight.shape[1]
        self.free_rows = _free_rows(network)
        """A pass multiplies this many rows in the time that it needs anyway to read the weights."""
        self._hints: dict[Branch, Scores] = {}

    @torch.inference_mode()
    def remember(self, branch: Branch, logits: Tensor, token: int) -> None:
        """Keep the logits [V] that the branch's last token was drawn from, for the next pass."""
        hint = logits.to(torch.float32, copy=True)
        hint[token] = hint.min()  # Having been drawn, it is the one token that is unlikely to come now.
        self._hints[branch] = hint.numpy()

    @torch.inference_mode()
    def draft(self, batch: SchedulerOutput, room: int) -> Drafts:
        """Add the likeliest drafts, at most `room`, for as long as each raises the expected tokens in a second."""
        # Times are counted in the products of one row. Its attention is never free, and grows with its position.
        position = fmean(segment.start + stop for segment, _, stop in batch.slices)
        unhidden = _OVERLAP_COST + _ATTENTION_COST * position / self._width
        rows, tokens = batch.rows, float(len(batch.branches))
        drafts: Drafts = {}
        for probability, parent, draft in islice(self._best_first(batch), min(room, _MOST_DRAFTS)):
            time = max(rows, self.free_rows) + rows * unhidden
            added_time = (rows >= self.free_rows) + unhidden
            if probability * time <= tokens * added_time:
                break
            drafts[parent, draft.ids[0]] = draft
            rows, tokens = rows + 1, tokens + probability
        self._hints = {}
        return drafts

    def _best_first(self, batch: SchedulerOutput) -> Iterator[tuple[float, Segment, Segment]]:
        """Yield each draft after the probability that it is accepted, and its parent."""
        heap: list[tuple[float, int, int, _Context]] = []
        order = count()

        def offer(context: _Context, reached: float, hint: Scores | None = None) -> None:
            if context.room > 0:
                for token, probability in context.lookup.likeliest(context.scores, self.free_rows, hint):
                    heapq.heappush(heap, (-reached * probability, next(order), token, context))

        lookups: dict[Sequence, Lookup] = {}
        for sequence, branch in batch.branches:
            if sequence not in lookups:  # A tag or an end token is never drafted, since the runtime writes after it.
                lookups[sequence] = Lookup(_texts(sequence), self._embed, sequence.response.grammar.needs)
            lookup, room = lookups[sequence], branch.limit - len(branch.ids) - 1
            offer(_Context(branch.segment, lookup, lookup.match(branch.segment.ids), room), 1, self._hints.get(branch))
        while heap:
            negated, _, token, (parent, lookup, scores, room) = heapq.heappop(heap)
            draft = Segment([token], [parent])
            yield -negated, parent, draft
            offer(_Context(draft, lookup, lookup.extend(scores, token), room - 1), -negated)


def _texts(sequence: Sequence) -> list[list[int]]:
    """The ends of the response's open paths, of its trunk after the prompt, and of the other responses of its group."""
    own = sequence.response
    texts = [path.ids[-_TEXT_TOKENS // len(own.paths) :] for path in own.paths]
    texts.append((sequence.request.prompt_ids[-_TEXT_TOKENS:] + own.trunk.ids[-_TEXT_TOKENS:])[-_TEXT_TOKENS:])
    others = [each.ids for other in sequence.group if other is not own for each in (other.trunk, *other.paths)]
    return texts + [ids[-_TEXT_TOKENS // len(others) :] for ids in others]
