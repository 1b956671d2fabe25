"""Finds problems that repeat an evaluation problem, word for word or reworded."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

_TOKEN = re.compile(r"\\[a-z]+|[a-z]+|\d+|[^\W_]")
_NUMBER = re.compile(r"\d+")
_LAYOUT = re.compile(r"[\s$]|\\(?:left|right|[()\[\],;!])|[.?]\s*\Z")
_RUN = 3
_FEWEST_WORDS = 8
_MOST_OWNERS = 8
_SHARE = 0.5


class Overlap:
    """An index of evaluation problems."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.exact: dict[str, list[int]] = defaultdict(list)
        self.numbers = [set(_NUMBER.findall(text)) for text in texts]
        owners: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for index, text in enumerate(texts):
            self.exact[_bare(text)].append(index)
            tokens = _tokens(text)
            if sum(token.isalpha() for token in tokens) >= _FEWEST_WORDS:
                for run in _runs(tokens):
                    owners[run].append(index)
        self.owners = {run: indices for run, indices in owners.items() if len(indices) <= _MOST_OWNERS}
        self.sizes = Counter(index for indices in self.owners.values() for index in indices)

    def matches(self, text: str) -> list[int]:
        """The positions of the evaluation problems that `text` repeats."""
        found = set(self.exact.get(_bare(text), ()))
        if self.owners:
            shared = Counter(index for run in _runs(_tokens(text)) & self.owners.keys() for index in self.owners[run])
            found.update(
                index
                for index, count in shared.items()
                if count >= _SHARE * self.sizes[index] and self.numbers[index] <= set(_NUMBER.findall(text))
            )
        return sorted(found)


def _bare(text: str) -> str:
    return _LAYOUT.sub("", text.lower())


def _tokens(text: str) -> list[str]:
    return [token for token in _TOKEN.findall(text.lower()) if token[0] != "\\"]


def _runs(tokens: list[str]) -> set[tuple[str, ...]]:
    return set(zip(*(tokens[start:] for start in range(_RUN)), strict=False))
