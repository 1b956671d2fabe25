"""The state machine that parses responses and constrains decoding, and the rules that share out a token budget."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from anabranch.errors import AnabranchError
from anabranch.settings import Decoding

TAGS = ("<Parallel>", "</Parallel>", "<Path>", "</Path>", "<Summary>", "</Summary>")
PARALLEL, PARALLEL_END, PATH, PATH_END, SUMMARY, SUMMARY_END = TAGS
MIN_PATH_TOKENS = 8

# Which tags and end tokens may come next, as bits. Ordinary tokens always may.
ALLOW_END, ALLOW_FORK, ALLOW_PATH_END, ALLOW_SUMMARY_END, ALLOW_FORCED = 1, 2, 4, 8, 16
ALLOW_ALL = 31


class State(Enum):
    MAIN = "in the main chain"
    FORKED = "at the start of a block"
    PATH = "inside a path"
    BETWEEN = "after a path"
    JOINED = "after a block, where its summary belongs"
    SUMMARY = "inside a summary"


NEXT_STATE = {
    (State.MAIN, PARALLEL): State.FORKED,
    (State.FORKED, PATH): State.PATH,
    (State.PATH, PATH_END): State.BETWEEN,
    (State.BETWEEN, PATH): State.PATH,
    (State.BETWEEN, PARALLEL_END): State.JOINED,
    (State.JOINED, SUMMARY): State.SUMMARY,
    (State.SUMMARY, SUMMARY_END): State.MAIN,
}
FREE_STATES = frozenset({State.MAIN, State.PATH, State.SUMMARY})
"""Where the model writes. In the other states the runtime does."""


class FormatError(AnabranchError):
    """A response breaks the grammar. The message is a short reason, fit for counting."""


def advance(state: State, tag: str) -> State:
    if (state, tag) not in NEXT_STATE:
        raise FormatError(f"{tag} {state.value}")
    return NEXT_STATE[state, tag]


def walk(tags: Iterable[str | None]) -> list[State]:
    """The state before each item (None for anything but a tag), and then the last one, which is the main chain."""
    states = [State.MAIN]
    for tag in tags:
        states.append(states[-1] if tag is None else advance(states[-1], tag))
    if states[-1] is not State.MAIN:
        raise FormatError(f"ends {states[-1].value}")
    return states


class Span(NamedTuple):
    """Where a block lies among a response's tokens."""

    start: int
    """The index of `<Parallel>`."""
    paths: tuple[range, ...]
    """Each with its two tags."""


@dataclass(frozen=True)
class Grammar:
    """The ids that carry structure for one tokenizer."""

    tags: tuple[int, ...]
    """In the order of `TAGS`; empty for a model without them."""
    ends: tuple[int, ...]
    """The tokens that end a response. Training teaches the first."""
    newline: tuple[int, ...]

    @cached_property
    def tag_of(self) -> dict[int, str]:
        return dict(zip(self.tags, TAGS, strict=False))

    def id_of(self, tag: str) -> int:
        return self.tags[TAGS.index(tag)]

    @cached_property
    def join_ids(self) -> tuple[int, ...]:
        """What the runtime inserts after the last path."""
        return (self.id_of(PARALLEL_END), *self.newline, self.id_of(SUMMARY))

    @cached_property
    def needs(self) -> dict[int, int]:
        """For each id that can be banned, the bit that allows it."""
        sampled = {PARALLEL: ALLOW_FORK, PATH_END: ALLOW_PATH_END, SUMMARY_END: ALLOW_SUMMARY_END}
        tags = {token: sampled.get(tag, ALLOW_FORCED) for token, tag in self.tag_of.items()}
        return tags | dict.fromkeys(self.ends, ALLOW_END)

    def states(self, ids: Sequence[int]) -> list[State]:
        """The state in which each token was written."""
        return walk(map(self.tag_of.get, ids))[:-1]

    def spans(self, ids: Sequence[int]) -> list[Span]:
        spans: list[Span] = []
        paths: list[range] = []
        block_start = path_start = 0
        for i, tag in enumerate(map(self.tag_of.get, ids)):
            if tag == PARALLEL:
                block_start, paths = i, []
            elif tag == PATH:
                path_start = i
            elif tag == PATH_END:
                paths.append(range(path_start, i + 1))
            elif tag == PARALLEL_END:
                spans.append(Span(block_start, tuple(paths)))
        return spans

    def path_budget(self, decoding: Decoding, used: int) -> int:
        """Most tokens in each path, its tags included, once `used` tokens up to `<Parallel>` are spent."""
        left = decoding.max_tokens - used
        return (left - left // 4 - len(self.join_ids)) // decoding.paths

    def summary_budget(self, decoding: Decoding, used: int) -> int:
        """Most tokens in a summary, its closing tag included, once `used` tokens up to `<Summary>` are spent."""
        return (decoding.max_tokens - used) // 2

    def can_fork(self, decoding: Decoding, used: int, blocks: int) -> bool:
        return (
            bool(self.tags)
            and decoding.fork != "never"
            and blocks < decoding.max_blocks
            and self.path_budget(decoding, used + 1) >= MIN_PATH_TOKENS
        )

    def allowed(self, state: State, decoding: Decoding, used: int, blocks: int) -> int:
        """The `ALLOW_` bits for the next token, after `used` tokens and `blocks` blocks."""
        if state is State.PATH:
            return ALLOW_PATH_END
        if state is State.SUMMARY:
            return ALLOW_SUMMARY_END
        return ALLOW_END * (used >= decoding.min_tokens) | ALLOW_FORK * self.can_fork(decoding, used, blocks)
