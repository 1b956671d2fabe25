"""Finds problems that repeat an evaluation problem, word for word or reworded.

A text repeats an evaluation problem if the two differ only in case and layout, or if it holds most of the problem's
runs of three tokens and also its numbers, in order. The same story with other numbers is another problem.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

_TOKEN = re.compile(r"\\[a-z]+|([a-z]+|\d+|[-+=<>]|[^\W_])")
_LAYOUT = re.compile(r"(?<!\d)\s++|\s++(?!\d)|\$|\\(?:left|right|[()\[\],;!])|[.?]\Z")
_RUN = 3
# Under this, a problem is mostly formula, and any change makes another one.
_FEWEST_WORDS = 8
# A run that more evaluation problems share is a stock phrase or a template.
_MOST_OWNERS = 8
# Stock phrases alone can fill half of a short problem, so it must be matched more closely than a long one.
_LONG = 30
_SHORT_SHARE = 0.8
_LONG_SHARE = 0.5
# Data sets reword the ending to get an integer answer, which changes the numbers in it.
_BODY = 0.75


class Overlap:
    """An index of evaluation problems."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.exact: dict[str, list[int]] = defaultdict(list)
        owners: dict[tuple[str, ...], list[int]] = defaultdict(list)
        tokens = [_tokens(text) for text in texts]
        for index, text in enumerate(texts):
            self.exact[_bare(text)].append(index)
        for index in (indices[0] for indices in self.exact.values()):
            if sum(map(str.isalpha, tokens[index])) >= _FEWEST_WORDS:
                for run in _runs(tokens[index]):
                    owners[run].append(index)
        self.twins = {indices[0]: indices for indices in self.exact.values()}
        self.owners = {run: indices for run, indices in owners.items() if len(indices) <= _MOST_OWNERS}
        self.needed: dict[int, float] = {}
        self.numbers: dict[int, list[str]] = {}
        for index, size in Counter(index for indices in self.owners.values() for index in indices).items():
            own = tokens[index]
            self.needed[index] = max(_LONG_SHARE * size, _SHORT_SHARE * min(size, _LONG))
            self.numbers[index] = _numbers(own[: round(_BODY * len(own))] if size > _LONG else own)

    def matches(self, text: str) -> list[int]:
        """The positions of the evaluation problems that `text` repeats."""
        found = set(self.exact.get(_bare(text), ()))
        if self.owners:
            tokens = _tokens(text)
            shared = Counter(index for run in _runs(tokens) for index in self.owners.get(run, ()))
            for index, count in shared.items():
                if count >= self.needed[index] and _in_order(self.numbers[index], _numbers(tokens)):
                    found.update(self.twins[index])
        return sorted(found)


def _bare(text: str) -> str:
    return _LAYOUT.sub("", text.lower())


def _tokens(text: str) -> list[str]:
    """Words, numbers and signs. LaTeX's commands and the code of diagrams vary between copies."""
    first, *others = text.lower().split("[asy]")
    text = " ".join([first, *(other.partition("[/asy]")[2] for other in others)])
    return list(filter(None, _TOKEN.findall(text)))


def _runs(tokens: list[str]) -> set[tuple[str, ...]]:
    return set(zip(*(tokens[start:] for start in range(_RUN)), strict=False))


def _numbers(tokens: list[str]) -> list[str]:
    return [token for token in tokens if token.isdigit()]


def _in_order(wanted: list[str], numbers: list[str]) -> bool:
    rest = iter(numbers)
    return all(number in rest for number in wanted)
