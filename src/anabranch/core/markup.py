"""Responses as text: the paper's format check, parsing into blocks, and writing back in the normal form."""

import re
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

from anabranch.core.grammar import (
    ALL_TAGS,
    CALL_TAGS,
    FREE_STATES,
    NEXT,
    PLAN,
    PLAN_END,
    TAGS,
    FormatError,
    State,
    advance,
)
from anabranch.core.settings import MAX_PATHS

TAG_PATTERN = re.compile(f"({'|'.join(TAGS)})")
ALL_TAGS_PATTERN = re.compile(f"({'|'.join(ALL_TAGS)})")
ANY_TAG_PATTERN = re.compile(f"({'|'.join(ALL_TAGS + CALL_TAGS)})")
EXCHANGE_PATTERN = re.compile(r"<(Call|Result)>(.*?)(?:</\1>|\Z)", re.DOTALL)
"""Matches a call or a result. Its groups are the tag's name and the text inside."""
_UNWANTED_PLAN = "a plan, without plan = true"


class Block(NamedTuple):
    """The text of a block's paths, summary and plan, without their tags."""

    paths: tuple[str, ...]
    summary: str
    plan: tuple[str, ...] = ()
    """Each path's item, if the block has a plan. A path starts with a copy of its item, which `paths` leaves out."""


def passes_stack_check(text: str) -> bool:
    """Whether every tag is closed in order, which is Parallel-R1's Algorithm 1. `parse` is stricter."""
    unclosed: list[str] = []
    for tag in TAG_PATTERN.findall(text):
        if not tag.startswith("</"):
            unclosed.append(tag)
        elif not unclosed or unclosed.pop() != tag.replace("/", ""):
            return False
    return not unclosed


def parse(text: str, *, plans: bool = False) -> list[str | Block]:
    """Split a response into main-chain text and blocks. Whitespace between structural tags is dropped.

    Without `plans`, a plan's tags are ordinary text, as they are to a model with the paper's six.
    """
    pieces = (ALL_TAGS_PATTERN if plans else TAG_PATTERN).split(text)
    states = list(accumulate(pieces[1::2], advance, initial=State.MAIN))
    if states[-1] is not State.MAIN:
        raise FormatError(f"ends {states[-1].value}")
    parts: list[str | Block] = []
    paths: list[str] = []
    plan: list[str] = []
    for state, prose in zip(states, pieces[::2], strict=True):
        if state not in FREE_STATES and prose.strip():
            raise FormatError(_UNWANTED_PLAN if PLAN in prose else "prose between structural tags")
        if state is State.MAIN and prose:
            parts.append(prose)
        elif state is State.PLAN:
            plan.append(prose)
        elif state is State.PATH:
            paths.append(prose)
        elif state is State.SUMMARY:
            parts.append(_block(paths, prose, plan))
            paths, plan = [], []
    return parts


def parse_demonstration(text: str, *, plans: bool) -> list[str | Block]:
    """Parse text from elsewhere, such as a teacher's, which may put whitespace around a plan's items."""
    return [part if isinstance(part, str) else _strip_items(part) for part in parse(text, plans=plans)]


def check_plans(parts: Iterable[str | Block], expected: bool) -> None:
    if any(isinstance(part, Block) and bool(part.plan) != expected for part in parts):
        raise FormatError("a block without a plan" if expected else _UNWANTED_PLAN)


def render(parts: Iterable[str | Block], *, told: bool = True) -> str:
    """The text that the runtime would have written. Without `told`, paths lack the copies of their items."""
    return "".join(part if isinstance(part, str) else _render_block(part, told) for part in parts)


def without_calls(text: str) -> str:
    """What follows a result may be a new turn, so it starts a line."""
    return EXCHANGE_PATTERN.sub(lambda match: "\n" * (match[1] == "Result"), text)


def rename_tags(text: str, names: Mapping[str, str]) -> str:
    if not names:
        return text
    return re.sub(r"<(/?)(\w+)>", lambda tag: f"<{tag[1]}{names.get(tag[2], tag[2])}>", text)


def for_grading(text: str, prefill: str | None, tag_names: Mapping[str, str] | None) -> str:
    """A response as the grader must see it: with what its template opened, and with the usual names for its tags."""
    usual_names = {renamed: usual for usual, renamed in (tag_names or {}).items()}
    return rename_tags((prefill or "") + text, usual_names)


def _block(paths: list[str], summary: str, plan: list[str]) -> Block:
    if len(paths) > MAX_PATHS:
        raise FormatError(f"more than {MAX_PATHS} paths in a block")
    if plan and len(plan) != len(paths):
        raise FormatError("a plan without one item for each path")
    if plan:
        paths = [path.removeprefix(f"{item}\n") for item, path in zip(plan, paths, strict=True)]
    return Block(tuple(paths), summary, tuple(plan))


def _strip_items(block: Block) -> Block:
    plan = [item.strip() for item in block.plan]
    return block if tuple(plan) == block.plan else _block(list(block.paths), block.summary, plan)


def _render_block(block: Block, told: bool) -> str:
    plan = f"{PLAN}{NEXT.join(block.plan)}{PLAN_END}" if block.plan else ""
    texts = list(block.paths)
    if block.plan and told:
        texts = [f"{item}\n{text}" for item, text in zip(block.plan, texts, strict=True)]
    paths = "".join(f"<Path>{text}</Path>" for text in texts)
    return f"<Parallel>{plan}{paths}</Parallel>\n<Summary>{block.summary}</Summary>"
