"""Finds problems that repeat an evaluation problem, word for word or reworded.

A text repeats an evaluation problem if the two differ only in case and layout, or if it holds most of the problem's
trigrams and also its numbers, in order. The same story with other numbers is another problem.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain

_TOKEN = re.compile(r"\\[a-z]+|([a-z]+|\d+|[-+=<>]|[^\W_])")
_LAYOUT = re.compile(r"(?<!\d)\s++|\s++(?!\d)|\$|\\(?:left|right|[()\[\],;!])|[.?]\Z")
# With fewer words, a problem is mostly formula, and any change makes another one.
_FEWEST_WORDS = 8
# A trigram that more evaluation problems share is a stock phrase or a template.
_MOST_OWNERS = 8
# Stock phrases alone can fill half of a short problem, so it must be matched more closely than a long one.
_LONG = 30
_SHORT_SHARE = 0.8
_LONG_SHARE = 0.5
# Data sets reword the ending to get an integer answer, which changes the numbers in it.
_BODY = 0.75


class NearDuplicateIndex:
    """An index of evaluation problems by their trigrams, which are runs of three tokens."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.exact: dict[str, list[int]] = defaultdict(list)
        for index, text in enumerate(texts):
            self.exact[_bare(text)].append(index)
        tokens = {bare: _tokens(texts[indices[0]]) for bare, indices in self.exact.items()}
        owners: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for bare, own in tokens.items():
            if sum(map(str.isalpha, own)) >= _FEWEST_WORDS:
                for trigram in _trigrams(own):
                    owners[trigram].append(bare)
        self.owners = {trigram: bares for trigram, bares in owners.items() if len(bares) <= _MOST_OWNERS}
        self.needed: dict[str, float] = {}
        self.numbers: dict[str, list[str]] = {}
        for bare, size in Counter(chain.from_iterable(self.owners.values())).items():
            own = tokens[bare]
            self.needed[bare] = max(_LONG_SHARE * size, _SHORT_SHARE * min(size, _LONG))
            self.numbers[bare] = _numbers(own[: round(_BODY * len(own))] if size > _LONG else own)

    def matches(self, text: str) -> list[int]:
        """Return the positions of the evaluation problems that `text` repeats."""
        if not self.exact:
            return []
        found = set(self.exact.get(_bare(text), ()))
        tokens = _tokens(text)
        shared = Counter(bare for trigram in _trigrams(tokens) for bare in self.owners.get(trigram, ()))
        for bare, count in shared.items():
            if count >= self.needed[bare] and _in_order(self.numbers[bare], _numbers(tokens)):
                found.update(self.exact[bare])
        return sorted(found)


def _bare(text: str) -> str:
    return _LAYOUT.sub("", text.lower())


def _tokens(text: str) -> list[str]:
    """Return the words, numbers and signs. LaTeX's commands and diagrams are left out, since copies vary in them."""
    first, *others = text.lower().split("[asy]")
    text = " ".join([first, *(other.partition("[/asy]")[2] for other in others)])
    return list(filter(None, _TOKEN.findall(text)))


def _trigrams(tokens: list[str]) -> set[tuple[str, ...]]:
    return set(zip(tokens, tokens[1:], tokens[2:], strict=False))


def _numbers(tokens: list[str]) -> list[str]:
    return [token for token in tokens if token.isdigit()]


def _in_order(wanted: list[str], numbers: list[str]) -> bool:
    rest = iter(numbers)
    return all(number in rest for number in wanted)
