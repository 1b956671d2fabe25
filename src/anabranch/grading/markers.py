"""Find the markers, such as a box or "Final Answer:", with which a response points at an answer."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from anabranch.grading.prose import is_lead_in

NEAR = 80
"""How many characters around a marker are searched for words that qualify it."""
BARE_NUMBER = re.compile(r"[-−*• $]{0,4}\d[\d,./]*+[$*%]{0,3}")

_MARKER = re.compile(
    r"""(?P<tag><answer>)
    | (?P<label>(?:\bfinal[ _-]answers?|^[ \t>#*_-]{0,12}answers?|最终答案|答案)    # **Final Answer (in cm):**
        (?:[ ]\([^()\n]{1,30}\))?[*_} \t]{0,6}(?:[:：=]|[-–—][ ]|$))
    | (?P<hashes>(?<!\#)\#{4}(?!\#))
    | (?P<phrase>(?:\b(?P<final>final[ ])?answer(?:[ ]to[ ][a-z ]{1,30}?)?[*_]{0,2}   # the answer to this must be
        (?:[ ](?:is|would[ ]be|should[ ]be|must[ ]be)\b|s[ ]are\b|:)|答案[是为])[*_ ]{0,3}[:：]?)
    | (?P<letter>^[ \t]{0,8}(?-i:A):)""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_MARKER_HINTS = ("nswer", "NSWER", "####", "A:", "答案")
_END_TAG = re.compile(r"</answer>", re.IGNORECASE)
_BOX_HINT = re.compile(r"\\(?:boxed|fbox|framebox)")
_BOX_TOKEN = re.compile(
    r"""\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s{0,9}
        (?:(?P<brace>\{)
        # Without braces, a box holds a number, or a symbol that ends the formula. Among words, it is only a word.
        |(?P<bare>-?\.?\d(?:[\w.]*\w)?+(?![ ][a-z]{2})|(?:[a-zA-Z]|\\[a-z]+\d*)(?=[ ]?(?:\$|\\[)\]]|\.?$))))
    | \\. | [{}]        # Escaped characters and braces are found so that braces can be counted.""",
    re.DOTALL | re.VERBOSE,
)
# What a box holds where the response only quotes its instruction.
_PLACEHOLDER = re.compile(r"(?i)(?:\\text|\\phantom\{\w*|\\[lc]?dots|\\q?quad|your|final|answer|here|[\s.…<>{}\\_])*+")
_VALUE_START = re.compile(r"[\s*_`]*+(?:[-−+$€£(\[]|\.?\d|\\)")
_NUMBERED_HEADING = re.compile(r"\s*\d+[.):][ *]+[A-Za-z]")
# "If the answer is" and "I don't think the answer is" assert nothing.
_UNASSERTED = re.compile(r"(?:\b(?:if|whether|suppose|assume|doubt)|(?:not|n't) \w+)(?: that)? the $", re.IGNORECASE)

# White space, stray emphasis, a bullet and a code fence may stand between a marker and its answer.
_PADDING = re.compile(r"(?:\s|[*_]{2,}(?=\s)|[*_](?=\n)|- (?=\*\*)|\}|```\w*(?=\n))*+")
_DISPLAY_MATH = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$|[^\n]*?\\begin\{.*\\end\{\w+\*?\}[^\n]*", re.DOTALL)
_MAX_DISPLAY_LENGTH = 2000
# A full stop before a capital letter, unless it ends an abbreviation such as "p.m." or "Mr.".
SENTENCE_END = re.compile(
    r"[.!。](?<!\b[a-z]\.[a-z].)(?<!\bsq.)(?<!\bMrs.)(?<!\b[MD]r.)(?<!\bMs.)[*_$]{0,2} +(?=[A-Z])"
)
_BULLETS = re.compile(r"\n?(?:\n *+[-*•] .+)++")
_DIGIT = re.compile(r"\d")
_CHOICE_LABELS = ("A.", "B.", "C.", "D.", "E.")


class Marker(NamedTuple):
    kind: str
    """The name of a group in `_MARKER`, or "box", or "bare box" for one without braces."""
    start: int
    answer_start: int
    end: int = -1
    """Only boxes and tags have an end. After the other kinds, the answer runs to the end of its sentence."""


def find_boxes(text: str) -> list[Marker]:
    """Return the outermost boxes that are closed and hold something."""
    first = _BOX_HINT.search(text)
    if not first:
        return []
    boxes: list[Marker] = []
    depth = start = answer_start = 0
    for token in _BOX_TOKEN.finditer(text, first.start()):
        if token["brace"] and not depth:
            start, answer_start = token.span()
            depth = 1
        elif token["bare"] and not depth:
            boxes.append(Marker("bare box", token.start(), token.start("bare"), token.end()))
        elif depth and (token["brace"] or token[0] == "{"):
            depth += 1
        elif depth and token[0] == "}":
            depth -= 1
            if not depth and not _PLACEHOLDER.fullmatch(text, answer_start, token.start()):
                boxes.append(Marker("box", start, answer_start, token.end()))
    # A box that is cut short is the final answer, and it cannot be read.
    return [] if depth else boxes


def find_markers(text: str) -> tuple[list[Marker], Marker | None]:
    """Return the explicit markers other than boxes, and the last mere phrase, such as "the answer is"."""
    explicit: list[Marker] = []
    phrase = None
    text = text.rstrip("*_ \t\n")
    last_line = text.rfind("\n")
    end_tag = _END_TAG.search(text) if "</" in text else None
    for match in _marker_matches(text):
        marker = Marker(match.lastgroup or "", match.start(), match.end())
        if marker.answer_start == len(text):
            continue
        if marker.kind == "phrase" and _UNASSERTED.search(text, max(0, marker.start - NEAR), marker.start):
            continue
        has_value = value_follows(text, marker)
        if marker.kind == "tag":
            if end_tag and end_tag.start() < marker.answer_start:
                end_tag = _END_TAG.search(text, marker.answer_start)
            if end_tag:
                explicit.append(marker._replace(end=end_tag.end()))
        elif explicit and marker.start < explicit[-1].end:
            continue
        elif marker.kind == "hashes":
            # Four hashes also start a heading in Markdown.
            if has_value and not _NUMBERED_HEADING.match(text, marker.answer_start, marker.answer_start + NEAR):
                explicit.append(marker)
            elif marker.start > last_line:
                phrase = phrase or marker
        elif marker.kind == "letter":
            if marker.start > last_line:
                explicit.append(marker)
        elif marker.kind == "label" or (match["final"] and has_value):
            explicit.append(marker)
        elif has_value or not phrase or not value_follows(text, phrase):
            phrase = marker
    return explicit, phrase


def value_follows(text: str, marker: Marker) -> bool:
    """Whether the marker's answer starts like a number or a formula, and not with a word."""
    return bool(_VALUE_START.match(text, marker.answer_start, marker.answer_start + NEAR))


def answer_after(text: str, marker: Marker, limit: int) -> tuple[str, int]:
    """Return the answer that follows a label or a phrase, and where it ends, which is no later than `limit`."""
    answer, end = _answer_at(text, marker.answer_start, limit)
    if end < limit and text[end] == "\n" and is_lead_in(answer):
        value, value_end = _items_at(text, end, limit)
        # If more numbers follow, the lead-in opened the working and not the answer.
        if value and not _DIGIT.search(text, value_end, min(limit, value_end + _MAX_DISPLAY_LENGTH)):
            return value, value_end
    return _with_column(text, answer, end, limit)


def _items_at(text: str, start: int, limit: int) -> tuple[str, int]:
    if bullets := _BULLETS.match(text, start, limit):
        return ", ".join(trim(line.strip()[2:]) for line in bullets[0].strip().splitlines()), bullets.end()
    return _with_column(text, *_answer_at(text, start, limit), limit)


def _answer_at(text: str, start: int, limit: int) -> tuple[str, int]:
    if padding := _PADDING.match(text, start, limit):
        start = padding.end()
    end = line_end(text, start, limit)
    line = text[start:end]
    opens_display = line.count("\\begin") > line.count("\\end") or line.count("$$") == 1 or line.startswith("\\[")
    display = _DISPLAY_MATH.match(text, start, min(limit, start + _MAX_DISPLAY_LENGTH)) if opens_display else None
    if display:
        end = max(end, display.end())
    elif stop := SENTENCE_END.search(text, start + 2 if line.startswith(_CHOICE_LABELS) else start, end):
        return trim(text[start : stop.start()]), stop.start()
    return trim(text[start:end]), end


def _with_column(text: str, answer: str, end: int, limit: int) -> tuple[str, int]:
    """A column of bare numbers is one answer with several parts."""
    parts = [answer]
    while end < limit and text[end] == "\n":
        next_end = line_end(text, end + 1, limit)
        line = text[end:next_end].strip()
        if not BARE_NUMBER.fullmatch(line):
            break
        parts.append(line)
        end = next_end
    if len(parts) > 1:
        parts = [part.removeprefix("- ") for part in parts]
    return ", ".join(dict.fromkeys(parts)), end


def line_end(text: str, start: int, limit: int) -> int:
    end = text.find("\n", start, limit)
    return limit if end < 0 else end


def trim(answer: str) -> str:
    """Remove the Markdown and the full stop around an answer."""
    answer = answer.strip("*_` \t\n")
    if answer.endswith("}") and answer.count("}") > answer.count("{"):
        answer = answer[:-1]
    return answer if answer.endswith("...") else answer.rstrip("*_`.。 \t\n")


def _marker_matches(text: str) -> Iterator[re.Match[str]]:
    """Nearly all lines hold no marker, and a search for plain strings skips them many times faster."""
    lines = set()
    for hint in _MARKER_HINTS:
        end = 0
        while (found := text.find(hint, end)) >= 0:
            end = line_end(text, found, len(text))
            lines.add((text.rfind("\n", 0, found) + 1, end))
    for start, end in sorted(lines):
        yield from _MARKER.finditer(text, start, end)
