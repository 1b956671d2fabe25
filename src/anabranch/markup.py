"""Responses as text: the paper's format check, parsing into blocks, and writing back in the normal form."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from anabranch.grammar import FREE_STATES, TAGS, FormatError, State, walk
from anabranch.settings import MAX_PATHS

TAG_PATTERN = re.compile(f"({'|'.join(TAGS)})")


class Block(NamedTuple):
    """The text of a block's paths and summary, without their tags."""

    paths: tuple[str, ...]
    summary: str


def passes_stack_check(text: str) -> bool:
    """Parallel-R1's Algorithm 1: every tag is closed, in order. `parse` demands more."""
    unclosed: list[str] = []
    for tag in TAG_PATTERN.findall(text):
        if not tag.startswith("</"):
            unclosed.append(tag)
        elif not unclosed or unclosed.pop() != tag.replace("/", ""):
            return False
    return not unclosed


def parse(text: str) -> list[str | Block]:
    """Split a response into main-chain text and blocks. Whitespace between structural tags is dropped."""
    pieces = TAG_PATTERN.split(text)
    parts: list[str | Block] = []
    paths: list[str] = []
    for state, prose in zip(walk(pieces[1::2]), pieces[::2], strict=True):
        if state not in FREE_STATES and prose.strip():
            raise FormatError("prose between structural tags")
        if state is State.MAIN and prose:
            parts.append(prose)
        elif state is State.PATH:
            paths.append(prose)
        elif state is State.SUMMARY:
            if len(paths) > MAX_PATHS:
                raise FormatError(f"more than {MAX_PATHS} paths in a block")
            parts.append(Block(tuple(paths), prose))
            paths = []
    return parts


def render(parts: Iterable[str | Block]) -> str:
    """The text that the runtime would have written."""
    return "".join(part if isinstance(part, str) else _render_block(part) for part in parts)


def rename_tags(text: str, names: Mapping[str, str]) -> str:
    if not names:
        return text
    return re.sub(r"<(/?)(\w+)>", lambda tag: f"<{tag[1]}{names.get(tag[2], tag[2])}>", text)


def for_grading(text: str, prefill: str | None, tag_names: Mapping[str, str] | None) -> str:
    """A response as the grader must see it: with what its template opened, and with the usual names for its tags."""
    return rename_tags((prefill or "") + text, {own: usual for usual, own in (tag_names or {}).items()})


def _render_block(block: Block) -> str:
    paths = "".join(f"<Path>{path}</Path>" for path in block.paths)
    return f"<Parallel>{paths}</Parallel>\n<Summary>{block.summary}</Summary>"
