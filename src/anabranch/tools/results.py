"""Puts text from the outside into a response, cut to the room that is left."""

from collections.abc import Callable, Sequence

from anabranch.core.grammar import RESULT, RESULT_END
from anabranch.core.markup import ANY_TAG_PATTERN
from anabranch.core.response import Branch
from anabranch.tokenizer.detokenizer import WORD_JOINER, break_matches
from anabranch.tokenizer.tokenizer import Tokenizer

_CUT_MARK = "[cut]"
_SHARE_OF_ROOM = 0.75
_MAX_CHARACTERS_A_TOKEN = 16

Frame = Callable[[Sequence[str]], list[int]]
"""It makes the ids that put some results into a response."""


def room_for(frame: Frame, results: int, left: int) -> int | None:
    """The most tokens for some results, which leaves the model room to use them. None if not even their marks fit."""
    room = int(_SHARE_OF_ROOM * left)
    return room if len(frame([_CUT_MARK] * results)) <= room else None


def insert(branch: Branch, frame: Frame, texts: Sequence[str], room: int, tokenizer: Tokenizer) -> list[str]:
    """Insert the results, with the longest cut to fit, and return them as the model reads them."""
    most = _MAX_CHARACTERS_A_TOKEN * room
    while len(ids := frame(results := [cut(text, most) for text in texts])) > room:
        most = int(min(most, max(map(len, texts))) * 0.95 * room / len(ids))
    shown = (RESULT + break_matches(ANY_TAG_PATTERN, result, WORD_JOINER) + RESULT_END for result in results)
    branch.receive(ids, "".join(shown) + tokenizer.prefill(ids, {}))
    return results


def cut(text: str, most: int) -> str:
    """A lone surrogate, which no tokenizer takes, becomes a question mark."""
    return (text if len(text) <= most else text[:most] + _CUT_MARK).encode(errors="replace").decode()
