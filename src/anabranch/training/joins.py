"""SFT on many blocks of the same few paths. A path is computed and scored once, however many joins see it."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from anabranch.core.grammar import ALLOW_ALL
from anabranch.core.graph import Segment
from anabranch.core.scoring import Example
from anabranch.core.trace import Trace
from anabranch.training.sft import Sft

_Place = tuple[Segment, int]
"""A segment, and the index of a token in it."""


class JoinSft(Sft):
    def _pack(self, pack_tokens: int | None) -> list[list[int]]:
        """Each problem is a pack."""
        entries = self._dataset.entries
        return [list(rows) for _, rows in groupby(range(len(entries)), key=lambda row: entries[row].id)]

    def _examples(self, traces: list[Trace]) -> list[Example]:
        by_prompt = groupby(super()._examples(traces), key=lambda example: example.prefix.ids)
        return [merge(list(own)) for _, own in by_prompt]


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


def _places(body: Sequence[Segment]) -> list[_Place]:
    return [(segment, index) for segment in body for index in range(len(segment.ids))]
