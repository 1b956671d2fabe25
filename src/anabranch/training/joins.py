"""SFT that spends its effort on the join. A problem's demonstrations are many blocks of the same few paths.

Each path is computed and scored once, however many joins see it. The model wrote the paths itself, so they teach it
little, and at full weight the noise from their many tokens would drown the fork and the join.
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

_WITHIN_A_PATH = 0.1
"""The weight of a path's tokens after its first. That one follows a new tag, and so has more to teach."""

_Place = tuple[Segment, int]
"""A segment, and the index of a token in it."""


class JoinSft(Sft):
    def _pack(self, pack_tokens: int | None) -> list[list[int]]:
        """Each problem is a pack."""
        entries = self._dataset.entries
        return [list(rows) for _, rows in groupby(range(len(entries)), key=lambda row: entries[row].id)]

    def _backward(self, examples: list[Example]) -> tuple[float, int]:
        problems = [merge(list(own)) for _, own in groupby(examples, key=lambda example: example.prefix.ids)]
        merged, weights = [example for example, _ in problems], [torch.tensor(own) for _, own in problems]
        total = sum(self._ranks.gather(sum(each.sum().item() for each in weights)))

        def loss(logprobs: Tensor, indices: list[int]) -> Tensor:
            return -(logprobs * torch.cat([weights[i] for i in indices]).to(logprobs)).sum()

        return self.learner.backward(merged, loss, total)[0], self._count_tokens(merged)


def merge(examples: Sequence[Example]) -> tuple[Example, list[float]]:
    """One graph for demonstrations of one prompt, each with one block, and the weight of each scored token."""
    prefix = examples[0].prefix
    distinct: dict[object, Segment] = {}
    scored = Counter[tuple[_Place, int]]()
    for example in examples:
        shared, seen = {example.prefix: prefix}, Counter[object]()
        for segment in example.body:
            ancestors = tuple(shared[each] for each in segment.ancestors)
            content = ancestors, tuple(segment.ids)
            seen[content] += 1  # Equal paths of one block stay apart, since the join sees both.
            shared[segment] = distinct.setdefault((content, seen[content]), Segment(segment.ids, ancestors))
        places = _places([shared[segment] for segment in example.body])
        scored.update((places[row], label) for row, label in zip(example.predictors, example.labels, strict=True))
    body = list(distinct.values())
    rows = {place: row for row, place in enumerate(_places(body))}
    predictors, labels = [rows[place] for place, _ in scored], [label for _, label in scored]
    paths = {segment for segment in body if segment.ancestors[-1] is body[0]}
    weights = [
        (_WITHIN_A_PATH if index else 1.0) if segment in paths else float(blocks)
        for ((segment, index), _), blocks in scored.items()
    ]
    return Example(examples[0].name, prefix, body, predictors, labels, [ALLOW_ALL] * len(labels), 1.0), weights


def _places(body: Sequence[Segment]) -> list[_Place]:
    return [(segment, index) for segment in body for index in range(len(segment.ids))]
