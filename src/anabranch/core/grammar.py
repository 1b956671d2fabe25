"""The state machine that parses responses and constrains decoding."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from anabranch.core.settings import Decoding
from anabranch.errors import AnabranchError

TAGS = ("<Parallel>", "</Parallel>", "<Path>", "</Path>", "<Summary>", "</Summary>")
PARALLEL, PARALLEL_END, PATH, PATH_END, SUMMARY, SUMMARY_END = TAGS
PLAN_TAGS = ("<Plan>", "<Next>", "</Plan>")
"""Only a model that was trained to plan has these."""
PLAN, NEXT, PLAN_END = PLAN_TAGS
ALL_TAGS = TAGS + PLAN_TAGS
CALL_TAGS = ("<Call>", "</Call>", "<Result>", "</Result>")
"""Only a model that was trained with tools, and whose chat template has none, has these. It need not fork."""
CALL, CALL_END, RESULT, RESULT_END = CALL_TAGS

# These bits say which tags and end tokens may come next. Ordinary tokens always may.
ALLOW_END = 1
ALLOW_FORK = 2
ALLOW_PATH_END = 4
ALLOW_SUMMARY_END = 8
ALLOW_FORCED = 16  # The tags that only the runtime writes.
ALLOW_NEXT = 32
ALLOW_PLAN_END = 64
ALLOW_CALL = 128
ALLOW_CALL_END = 256
ALLOW_ALL = 511
_BIT_OF_SAMPLED_TAG = {
    PARALLEL: ALLOW_FORK,
    PATH_END: ALLOW_PATH_END,
    SUMMARY_END: ALLOW_SUMMARY_END,
    NEXT: ALLOW_NEXT,
    PLAN_END: ALLOW_PLAN_END,
    CALL: ALLOW_CALL,
    CALL_END: ALLOW_CALL_END,
}


class State(Enum):
    """A place in the grammar. Each value is how an error message describes it."""

    MAIN = "in the main chain"
    FORKED = "at the start of a block"
    PLAN = "inside a plan"
    PLANNED = "after a plan"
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
"""The model writes in these states, and the runtime in the others."""


class FormatError(AnabranchError):
    """A response breaks the grammar. The message is a short reason, fit for counting."""


def tags_for(decoding: Decoding) -> tuple[str, ...]:
    """The tags that a model needs to decode in this way."""
    if decoding.fork == "never":
        return ()
    return ALL_TAGS if decoding.plan else TAGS


def advance(state: State, tag: str) -> State:
    if (state, tag) not in NEXT_STATE:
        raise FormatError(f"{tag} {state.value}")
    return NEXT_STATE[state, tag]


@dataclass(frozen=True)
class Grammar:
    """The ids that carry structure for one tokenizer."""

    tags: tuple[int, ...]
    """The tags' ids, in the order of `ALL_TAGS`. A tokenizer has none, the paper's six, or all nine."""
    ends: tuple[int, ...]
    """The tokens that end a response. Training teaches the first."""
    newline: tuple[int, ...]
    calls: tuple[int, ...] = ()
    """The ids of `CALL_TAGS`, if the tokenizer has them."""

    @cached_property
    def tag_of(self) -> dict[int, str]:
        return dict(zip(self.tags, ALL_TAGS, strict=False)) | dict(zip(self.calls, CALL_TAGS, strict=False))

    @property
    def can_plan(self) -> bool:
        return len(self.tags) == len(ALL_TAGS)

    def has(self, tags: Sequence[str]) -> bool:
        return set(tags) <= set(self.tag_of.values())

    def id_of(self, tag: str) -> int:
        return self.calls[CALL_TAGS.index(tag)] if tag in CALL_TAGS else self.tags[ALL_TAGS.index(tag)]

    @cached_property
    def join_ids(self) -> tuple[int, ...]:
        """What the runtime inserts after the last path."""
        return (self.id_of(PARALLEL_END), *self.newline, self.id_of(SUMMARY))

    @cached_property
    def needs(self) -> dict[int, int]:
        """For each id that can be banned, the bit that allows it."""
        bits = {token: _BIT_OF_SAMPLED_TAG.get(tag, ALLOW_FORCED) for token, tag in self.tag_of.items()}
        return bits | dict.fromkeys(self.ends, ALLOW_END)

    def item_copy(self, item: Sequence[int]) -> list[int]:
        """What the runtime inserts after `<Path>`, so that the path knows which item of the plan it is to do."""
        return [*item, *self.newline]
