"""Turns token ids into text as they arrive, so that only a tag's id ever reads as that tag."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from anabranch.tokenizer.tokenizer import Tokenizer

REPLACEMENT_CHARACTER = "\ufffd"  # An incomplete character decodes as this.
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece writes a character that it lacks as such tokens.
WORD_JOINER = "\u2060"  # It is invisible, and keeps ordinary tokens that spell a tag from reading as one.


class Detokenizer:
    """Decodes a token at a time, and holds text back for as long as a later token could change it.

    If the text continues another, `after` is the token that comes before its first.
    """

    def __init__(self, tokenizer: "Tokenizer", after: int | None = None) -> None:
        self._tokenizer = tokenizer
        # Tokens are decoded after the ones before them, since a text's first token loses its leading space.
        self._context = [] if after is None else [after]
        self._pending: list[int] = []
        self._held = ""

    def add(self, token: int) -> str:
        """The text that is certain once this token has come."""
        tokenizer = self._tokenizer
        if token in tokenizer.hidden:
            return ""
        if token in tokenizer.grammar.tag_of:
            prose = self.flush()
            self._pending = [token]
            tag = self._pending_text()
            self._consume_pending()
            return prose + tag
        self._pending.append(token)
        text = self._pending_text()
        # Byte tokens decode as a run, and one bad byte at its end spoils the characters before it.
        is_byte = BYTE_TOKEN.fullmatch(tokenizer.hf.convert_ids_to_tokens(token) or "")
        if is_byte or text.endswith(REPLACEMENT_CHARACTER):
            return ""
        self._consume_pending()
        return self._release(text, tokenizer.tags)

    def skip(self, token: int) -> str:
        """Pass over a token whose text is not wanted. Return what was held back before it."""
        text = self.flush()
        self._context = [token]
        return text

    def flush(self) -> str:
        """The text that is still held back, once no token follows."""
        text = ""
        if self._pending:
            text = self._pending_text()
            self._consume_pending()
        return self._release(text, ())

    def _pending_text(self) -> str:
        decode = self._tokenizer.decode_verbatim
        return decode(self._context + self._pending)[len(decode(self._context)) :]

    def _consume_pending(self) -> None:
        self._context, self._pending = self._pending, []

    def _release(self, text: str, awaited: Sequence[str]) -> str:
        text = break_matches(self._tokenizer.tag_pattern, self._held + text, WORD_JOINER)
        settled = settled_length(text, awaited)
        self._held = text[settled:]
        return text[:settled]


def settled_length(text: str, awaited: Sequence[str]) -> int:
    """How much of the text comes before an ending that may yet grow into one of the awaited strings."""
    longest = max(map(len, awaited), default=0)
    for start in range(max(len(text) - longest, 0), len(text)):
        if any(string.startswith(text[start:]) for string in awaited):
            return start
    return len(text)


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches any of the strings, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, strings)) or "(?!)")


def break_matches(pattern: re.Pattern[str], text: str, mark: str) -> str:
    """Put a mark after the first character of each match, so that it no longer matches."""
    return pattern.sub(lambda match: match[0][0] + mark + match[0][1:], text)
