"""Responses as text: the paper's format check, parsing into blocks, and writing back in the normal form."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from anabranch.core.grammar import ALL_TAGS, FREE_STATES, NEXT, PLAN, PLAN_END, TAGS, FormatError, State, walk
from anabranch.core.settings import MAX_PATHS

TAG_PATTERN = re.compile(f"({'|'.join(TAGS)})")
ALL_TAGS_PATTERN = re.compile(f"({'|'.join(ALL_TAGS)})")
_UNWANTED_PLAN = "a plan, without plan = true"


class Block(NamedTuple):
    """The text of a block's paths, summary and plan, without their tags."""

    paths: tuple[str, ...]
    summary: str
    plan: tuple[str, ...] = ()
    """Each path's item, where the block has a plan. `paths` leaves out the copy that a path starts with."""


def passes_stack_check(text: str) -> bool:
    """Parallel-R1's Algorithm 1: every tag is closed, in order. `parse` demands more."""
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
    parts: list[str | Block] = []
    paths: list[str] = []
    plan: list[str] = []
    for state, prose in zip(walk(pieces[1::2]), pieces[::2], strict=True):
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
    """`parse`, for text from elsewhere, which may set a plan's items on lines of their own."""
    return [part if isinstance(part, str) else _tidy(part) for part in parse(text, plans=plans)]


def check_plans(parts: Iterable[str | Block], expected: bool) -> None:
    if any(isinstance(part, Block) and bool(part.plan) != expected for part in parts):
        raise FormatError("a block without a plan" if expected else _UNWANTED_PLAN)


def render(parts: Iterable[str | Block], *, told: bool = True) -> str:
    """The text that the runtime would have written. Without `told`, paths do not start with their items."""
    return "".join(part if isinstance(part, str) else _render_block(part, told) for part in parts)


def rename_tags(text: str, names: Mapping[str, str]) -> str:
    if not names:
        return text
    return re.sub(r"<(/?)(\w+)>", lambda tag: f"<{tag[1]}{names.get(tag[2], tag[2])}>", text)


def for_grading(text: str, prefill: str | None, tag_names: Mapping[str, str] | None) -> str:
    """A response as the grader must see it: with what its template opened, and with the usual names for its tags."""
    return rename_tags((prefill or "") + text, {own: usual for usual, own in (tag_names or {}).items()})


def _block(paths: list[str], summary: str, plan: list[str]) -> Block:
    if len(paths) > MAX_PATHS:
        raise FormatError(f"more than {MAX_PATHS} paths in a block")
    if plan and len(plan) != len(paths):
        raise FormatError("a plan without one item for each path")
    own = (path.removeprefix(f"{item}\n") for item, path in zip(plan, paths, strict=False))
    return Block(tuple(own if plan else paths), summary, tuple(plan))


def _tidy(block: Block) -> Block:
    plan = [item.strip() for item in block.plan]
    return block if tuple(plan) == block.plan else _block(list(block.paths), block.summary, plan)


def _render_block(block: Block, told: bool) -> str:
    plan = f"{PLAN}{NEXT.join(block.plan)}{PLAN_END}" if block.plan else ""
    starts = [f"{item}\n" for item in block.plan] if plan and told else [""] * len(block.paths)
    paths = "".join(f"<Path>{start}{path}</Path>" for start, path in zip(starts, block.paths, strict=True))
    return f"<Parallel>{plan}{paths}</Parallel>\n<Summary>{block.summary}</Summary>"
