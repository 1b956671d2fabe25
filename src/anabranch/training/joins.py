"""SFT that spends its effort on the join. A problem's demonstrations are many blocks of the same few paths.

Each path is computed once, however many joins see it. Every path and every join weighs the same, whatever its length.
Otherwise the noise from the paths' many tokens, which the model wrote itself, would drown the join's few.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from anabranch.core.grammar import ALLOW_ALL
from anabranch.core.graph import Segment
from anabranch.core.scoring import Example
from anabranch.training.sft import Sft

_Place = tuple[Segment, int]
"""A segment, and the index of a token in it."""


class JoinSft(Sft):
    def _pack(self, pack_tokens: int | None) -> list[list[int]]:
        """Each problem is a pack."""
        entries = self._dataset.entries
        return [list(rows) for _, rows in groupby(range(len(entries)), key=lambda row: entries[row].id)]

    def _backward(self, examples: list[Example]) -> tuple[float, int]:
        by_prompt = groupby(examples, key=lambda example: example.prefix.ids)
        merged = [merge(list(own)) for _, own in by_prompt]
        weights = [_weights(example) for example in merged]
        segments = sum(self._ranks.gather(sum(each.sum().item() for each in weights)))

        def loss(logprobs: Tensor, indices: list[int]) -> Tensor:
            return -(logprobs * torch.cat([weights[i] for i in indices]).to(logprobs)).sum()

        return self.learner.backward(merged, loss, segments)[0], self._count_tokens(merged)


def merge(examples: Sequence[Example]) -> Example:
    """One graph for demonstrations of one prompt. A segment that several have is computed and scored once."""
    prefix = examples[0].prefix
    distinct: dict[object, Segment] = {}
    scored: dict[tuple[_Place, int], None] = {}
    for example in examples:
        shared, seen = {example.prefix: prefix}, Counter[object]()
        for segment in example.body:
            ancestors = tuple(shared[each] for each in segment.ancestors)
            content = ancestors, tuple(segment.ids)
            seen[content] += 1  # Equal paths of one block stay apart, since the join sees both.
            shared[segment] = distinct.setdefault((content, seen[content]), Segment(segment.ids, ancestors))
        places = _places([shared[segment] for segment in example.body])
        scored |= {(places[row], label): None for row, label in zip(example.predictors, example.labels, strict=True)}
    body = list(distinct.values())
    rows = {place: row for row, place in enumerate(_places(body))}
    predictors = [rows[place] for place, _ in scored]
    labels = [label for _, label in scored]
    return Example(examples[0].name, prefix, body, predictors, labels, [ALLOW_ALL] * len(labels), 1.0)


def _weights(example: Example) -> Tensor:
    """One for each scored token. Those of a segment add up to 1."""
    places = _places(example.body)
    segments = [places[row][0] for row in example.predictors]
    tokens = Counter(segments)
    return torch.tensor([1 / tokens[segment] for segment in segments])


def _places(body: Sequence[Segment]) -> list[_Place]:
    return [(segment, index) for segment in body for index in range(len(segment.ids))]
