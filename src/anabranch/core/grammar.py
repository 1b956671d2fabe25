"""The state machine that parses responses and constrains decoding, and the rules that share out a token budget."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from anabranch.core.settings import Decoding
from anabranch.errors import AnabranchError

TAGS = ("<Parallel>", "</Parallel>", "<Path>", "</Path>", "<Summary>", "</Summary>")
PARALLEL, PARALLEL_END, PATH, PATH_END, SUMMARY, SUMMARY_END = TAGS
PLAN_TAGS = ("<Plan>", "<Next>", "</Plan>")
"""Only a model that was trained to plan has these."""
PLAN, NEXT, PLAN_END = PLAN_TAGS
ALL_TAGS = TAGS + PLAN_TAGS
MIN_PATH_TOKENS = 8

# Which tags and end tokens may come next, as bits. Ordinary tokens always may.
ALLOW_END, ALLOW_FORK, ALLOW_PATH_END, ALLOW_SUMMARY_END, ALLOW_FORCED = 1, 2, 4, 8, 16
ALLOW_NEXT, ALLOW_PLAN_END = 32, 64
ALLOW_ALL = 127
_SAMPLED = {
    PARALLEL: ALLOW_FORK,
    PATH_END: ALLOW_PATH_END,
    SUMMARY_END: ALLOW_SUMMARY_END,
    NEXT: ALLOW_NEXT,
    PLAN_END: ALLOW_PLAN_END,
}


class State(Enum):
    MAIN = "in the main chain"
    FORKED = "at the start of a block"
    PLAN = "inside a plan"
    PLANNED = "after a plan"
    TOLD = "where a path is told its item"
    PATH = "inside a path"
    BETWEEN = "after a path"
    JOINED = "after a block, where its summary belongs"
    SUMMARY = "inside a summary"


NEXT_STATE = {
    (State.MAIN, PARALLEL): State.FORKED,
    (State.FORKED, PATH): State.PATH,
    (State.FORKED, PLAN): State.PLAN,
    (State.PLAN, NEXT): State.PLAN,
    (State.PLAN, PLAN_END): State.PLANNED,
    (State.PLANNED, PATH): State.PATH,
    (State.PATH, PATH_END): State.BETWEEN,
    (State.BETWEEN, PATH): State.PATH,
    (State.BETWEEN, PARALLEL_END): State.JOINED,
    (State.JOINED, SUMMARY): State.SUMMARY,
    (State.SUMMARY, SUMMARY_END): State.MAIN,
}
FREE_STATES = frozenset({State.MAIN, State.PLAN, State.PATH, State.SUMMARY})
"""Where the model writes. In the other states the runtime does."""


class FormatError(AnabranchError):
    """A response breaks the grammar. The message is a short reason, fit for counting."""


def tags_for(decoding: Decoding) -> tuple[str, ...]:
    """The tags that a model needs to decode in this way."""
    return () if decoding.fork == "never" else ALL_TAGS if decoding.plan else TAGS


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


class BlockSpan(NamedTuple):
    """Where a block lies among a response's tokens."""

    start: int
    """The index of `<Parallel>`."""
    paths: tuple[range, ...]
    """Each with its two tags."""
    plan: tuple[range, ...] = ()
    """An item for each path, without tags; empty in a block that has no plan."""


@dataclass(frozen=True)
class Grammar:
    """The ids that carry structure for one tokenizer."""

    tags: tuple[int, ...]
    """In the order of `ALL_TAGS`: none, the paper's six, or all nine."""
    ends: tuple[int, ...]
    """The tokens that end a response. Training teaches the first."""
    newline: tuple[int, ...]

    @cached_property
    def tag_of(self) -> dict[int, str]:
        return dict(zip(self.tags, ALL_TAGS, strict=False))

    @property
    def can_plan(self) -> bool:
        return len(self.tags) == len(ALL_TAGS)

    def has(self, tags: Sequence[str]) -> bool:
        return set(tags) <= set(self.tag_of.values())

    def id_of(self, tag: str) -> int:
        return self.tags[ALL_TAGS.index(tag)]

    @cached_property
    def join_ids(self) -> tuple[int, ...]:
        """What the runtime inserts after the last path."""
        return (self.id_of(PARALLEL_END), *self.newline, self.id_of(SUMMARY))

    @cached_property
    def needs(self) -> dict[int, int]:
        """For each id that can be banned, the bit that allows it."""
        tags = {token: _SAMPLED.get(tag, ALLOW_FORCED) for token, tag in self.tag_of.items()}
        return tags | dict.fromkeys(self.ends, ALLOW_END)

    def told(self, item: Sequence[int]) -> list[int]:
        """What the runtime inserts after `<Path>`, so that the path knows which item of the plan is its own."""
        return [*item, *self.newline]

    def states(self, ids: Sequence[int]) -> list[State]:
        """The state in which each token was written."""
        states = walk(map(self.tag_of.get, ids))[:-1]
        for span in self.spans(ids) if self.can_plan else ():
            for item, path in zip(span.plan, span.paths, strict=False):
                length = len(self.told(item))
                states[path.start + 1 : path.start + 1 + length] = [State.TOLD] * length
        return states

    def spans(self, ids: Sequence[int]) -> list[BlockSpan]:
        spans: list[BlockSpan] = []
        paths: list[range] = []
        plan: list[range] = []
        block_start = opened = 0
        for i, tag in enumerate(map(self.tag_of.get, ids)):
            if tag == PARALLEL:
                block_start, paths, plan = i, [], []
            elif tag in (NEXT, PLAN_END):
                plan.append(range(opened + 1, i))
            elif tag == PATH_END:
                paths.append(range(opened, i + 1))
            elif tag == PARALLEL_END:
                spans.append(BlockSpan(block_start, tuple(paths), tuple(plan)))
            if tag:
                opened = i
        return spans

    def path_budget(self, decoding: Decoding, used: int, width: int) -> int:
        """Most tokens in each path, with its tags and without its item, once `used` tokens are spent."""
        left = decoding.max_tokens - used
        return (left - left // 4 - len(self.join_ids)) // width

    def plan_budget(self, decoding: Decoding, used: int) -> int:
        """Most tokens in a plan, its tags included, once `used` tokens up to `<Parallel>` are spent."""
        return (decoding.max_tokens - used) // 4

    def summary_budget(self, decoding: Decoding, used: int) -> int:
        """Most tokens in a summary, its closing tag included, once `used` tokens up to `<Summary>` are spent."""
        return (decoding.max_tokens - used) // 2

    def can_fork(self, decoding: Decoding, used: int, blocks: int) -> bool:
        narrowest = min(decoding.paths, 2) if decoding.plan else decoding.paths
        return (
            bool(self.tags)
            and decoding.fork != "never"
            and blocks < decoding.max_blocks
            and self._has_room(decoding, used + 1, narrowest)
        )

    def widest(self, decoding: Decoding, used: int) -> int:
        """Most items in a plan, once `used` tokens up to `<Parallel>` are spent."""
        return sum(self._has_room(decoding, used, width) for width in range(1, decoding.paths + 1))

    def _has_room(self, decoding: Decoding, used: int, width: int) -> bool:
        if decoding.plan:  # The longest plan, and its items again at the start of the paths
            used += (decoding.max_tokens - used) // 2 + width * len(self.newline)
        return self.path_budget(decoding, used, width) >= MIN_PATH_TOKENS

    def allowed(self, state: State, decoding: Decoding, used: int, blocks: int, spare: int = 0) -> int:
        """The `ALLOW_` bits for the next token, after `used` tokens and `blocks` blocks.

        `spare` is how many more items the plan that is being written may open.
        """
        if state is State.PATH:
            return ALLOW_PATH_END
        if state is State.SUMMARY:
            return ALLOW_SUMMARY_END
        if state is State.PLAN:
            return ALLOW_PLAN_END | ALLOW_NEXT * (spare > 0)
        return ALLOW_END * (used >= decoding.min_tokens) | ALLOW_FORK * self.can_fork(decoding, used, blocks)

    def replay(self, ids: Sequence[int], decoding: Decoding) -> list[int]:
        """The `ALLOW_` bits under which each sampled token of a response was drawn."""
        bits, blocks, spare = [], 0, 0
        for used, (token, state) in enumerate(zip(ids, self.states(ids), strict=True)):
            bits.append(self.allowed(state, decoding, used, blocks, spare))
            if (tag := self.tag_of.get(token)) == PARALLEL:
                blocks, spare = blocks + 1, self.widest(decoding, used + 1) - 1
            spare -= tag == NEXT
        return bits
