"""The one parser of token ids, for responses that were not built here: demonstrations, and traces of version 1."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from anabranch.core.grammar import (
    CALL_TAGS,
    FREE_STATES,
    NEXT,
    PARALLEL,
    PATH,
    PLAN,
    FormatError,
    Grammar,
    State,
    advance,
)
from anabranch.core.structure import TokenRecord, TokenRole


def parse_ids(
    grammar: Grammar, ids: Iterable[int | list[int]], *, has_item_copies: bool
) -> Iterator[tuple[int, TokenRecord]]:
    """Yield each token with its role, and with the source that it would have had in sampling.

    Where the ids lack the copy of its plan item that starts each path, it is put in. The runtime copies ids, and the
    item's text might be cut into other tokens there. A tag that is out of place raises `FormatError`. A list among
    the ids came from the outside.
    """
    state, block, path = State.MAIN, 0, 0
    items: list[list[int]] = []
    text = TokenRecord(TokenRole("main", 0, 0), "model")
    tokens: Iterator[Any] = iter(ids)
    for token in tokens:
        if isinstance(token, list):
            if state is State.PLAN:
                raise FormatError("a call inside a plan")
            yield from ((each, TokenRecord(text.role._replace(part="result"), "outside")) for each in token)
            continue
        tag = grammar.tag_of.get(token)
        if tag is None or tag in CALL_TAGS:
            if state is State.PLAN:
                items[-1].append(token)
            yield token, text
            continue
        state = advance(state, tag)
        if tag == PARALLEL:
            block, path, items = block + 1, 0, []
        elif tag in (PLAN, NEXT):
            items.append([])
        elif tag == PATH:
            path += 1
        role = _role_in(state, block, len(items) if state is State.PLAN else path)
        yield token, text if text.role.part else TokenRecord(role, "runtime")
        text = TokenRecord(role, "model" if state in FREE_STATES else "runtime")
        if tag == PATH and path <= len(items):
            copy = grammar.item_copy(items[path - 1])
            for copied in islice(tokens, len(copy)) if has_item_copies else copy:
                yield copied, TokenRecord(TokenRole(None, block, path), "runtime")


def _role_in(state: State, block: int, number: int) -> TokenRole:
    match state:
        case State.MAIN:
            return TokenRole("main", block, 0)
        case State.PLAN:
            return TokenRole("plan", block, number)
        case State.PATH:
            return TokenRole("path", block, number)
        case State.SUMMARY:
            return TokenRole("summary", block, 0)
    return TokenRole(None, block, 0)
