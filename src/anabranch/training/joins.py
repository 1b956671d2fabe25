"""SFT that spends its effort on the join. A problem's demonstrations are many blocks of the same few paths.

Each path is computed once, however many joins see it. The model wrote the paths itself, so to imitate them would add
only noise, which drowns the fork and the join. The sound ones take DFT's loss instead, and the others are only context.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from anabranch.core.grammar import ALLOW_ALL
from anabranch.core.graph import Segment
from anabranch.core.scoring import Example
from anabranch.model.model import Model
from anabranch.training.dataset import TokenizedDataset
from anabranch.training.settings import SftStage
from anabranch.training.sft import Sft, dft_loss

_Place = tuple[Segment, int]
"""A segment, and the index of a token in it."""


class _Weights(NamedTuple):
    """Of one token's two losses."""

    imitated: float = 0.0
    sharpened: float = 0.0


_PATH_TEXT = _Weights(sharpened=0.2)


class JoinSft(Sft):
    """`is_sound` takes a problem's id and the text of a path."""

    def __init__(
        self, model: Model, stage: SftStage, demonstrations: TokenizedDataset, is_sound: Callable[[str, str], bool]
    ) -> None:
        super().__init__(model, stage, demonstrations)
        self._is_sound = lambda name, path: is_sound(name, model.tokenizer.decode(path.ids[1:-1]))

    def _pack(self) -> list[list[int]]:
        """Each problem is a pack."""
        entries = self._dataset.entries
        return [list(rows) for _, rows in groupby(range(len(entries)), key=lambda row: entries[row].id)]

    def _backward(self, examples: list[Example]) -> tuple[float, int]:
        blocks = [list(own) for _, own in groupby(examples, key=lambda example: example.prefix.ids)]
        problems = [merge(own, partial(self._is_sound, own[0].name)) for own in blocks]
        merged, weights = [example for example, _ in problems], [torch.tensor(own) for _, own in problems]
        total = sum(self._ranks.gather(sum(each.sum().item() for each in weights)))

        def loss(logprobs: Tensor, indices: list[int]) -> Tensor:
            imitated, sharpened = torch.cat([weights[i] for i in indices]).to(logprobs).T
            return (sharpened * dft_loss(logprobs) - imitated * logprobs).sum()

        return self.learner.backward(merged, loss, total)[0], self._count_tokens(merged)


def merge(examples: Sequence[Example], is_sound: Callable[[Segment], bool]) -> tuple[Example, list[_Weights]]:
    """One graph for demonstrations of one prompt, each with one block, and the weights of each scored token."""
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
    paths = {segment: is_sound(segment) for segment in body if segment.ancestors[-1] is body[0]}

    def weights_at(segment: Segment, index: int, blocks: int) -> _Weights:
        if segment not in paths:
            return _Weights(imitated=blocks)
        closes, opens = index == len(segment.ids) - 2, index == 0
        if closes or (opens and paths[segment]):  # The token is a new tag, or follows one.
            return _Weights(imitated=1)
        return _PATH_TEXT if paths[segment] else _Weights()

    weights = {token: own for token, blocks in scored.items() if any(own := weights_at(*token[0], blocks))}
    rows = {place: row for row, place in enumerate(_places(body))}
    predictors, labels = [rows[place] for place, _ in weights], [label for _, label in weights]
    merged = Example(examples[0].name, prefix, body, predictors, labels, [ALLOW_ALL] * len(labels), 1.0)
    return merged, list(weights.values())


def _places(body: Sequence[Segment]) -> list[_Place]:
    return [(segment, index) for segment in body for index in range(len(segment.ids))]
