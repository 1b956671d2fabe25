"""Find the markers, such as a box or "Final Answer:", with which a response points at an answer."""

import re
from functools import reduce
from typing import NamedTuple

# Text whose braces balance. A limit on their depth keeps the search linear where boxes never close.
_BALANCED = reduce(lambda inner, _: rf"(?:[^{{}}\\]++|\\[\s\S]|\{{{inner}\}})*+", range(20), "")
_MARKER = re.compile(
    r"""(?=[<\\#"acfinw最答]|^)(?:<answer>(?P<tag>(?:(?!</?answer>)[\s\S])*+)</answer>
    | \\(?:boxed|fbox|framebox)(?![a-z])\s{0,9}(?:\{(?P<box>BALANCED)\} | (?P<unclosed>\{)
        # Without braces, a box holds a number, or a symbol that ends the formula. Among words, it is only a word.
        | (?P<bare>-?\.?\d(?:[\w.]*\w)?+(?![ ][a-z]{2})|(?:[a-z]|\\[a-z]+\d*)(?=[ ]?(?:\$|\\[)\]]|\.?$))))
    | (?P<label>(?:\bfinal[ _-]answers?|^[ \t>#*_-]{0,12}(?:[a-z]{2,9}[ ](?=answer:))?answers?|"answer|(?:最终)?答案)
        (?:[ ]\([^()\n]{1,30}\))?[*_}" \t]{0,6}(?:[:：=]|[-–—][ ]|$)                # **Final Answer (in cm):**
        | ^[ \t]{0,8}(?-i:A):(?=.*+\s*+\Z))
    | (?P<hashes>(?<!\#)\#{4}(?!\#|[ ]\w{1,3}[.):][ *]+[a-z].{0,200}+\n))           # but not "#### 2. Check"
    | (?P<unasserted>(?:\bif|whether|(?:not|n't)[ ]\w{1,9})[ ](?:that[ ])?the[ ]answer)
    | (?P<phrase>(?:\b(?:answer(?:[ ]to[ ][a-z ]{1,30}?)?|correct[ ](?:option|choice))[*_]{0,2}
        (?:[ ](?:is|[a-z]{2,3}ld[ ]be|must[ ]be)\b|s[ ]are\b|(?=:))|答案[是为])[*_ ]{0,3}[:：]?)
    )""".replace("BALANCED", _BALANCED),
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_HINTS = ("nswer", "NSWER", "\\boxed", "\\fbox", "\\framebox", "####", "A:", "答案", "t option", "t choice")
# What a box holds where the response only quotes its instruction or its problem.
_PLACEHOLDER = re.compile(r"(?i)(?:\\text|\\phantom\{\w*|\\[lc]?dots|\\q?quad|your|final|answer|here|[\s.…?<>{}\\_])*+")
# White space, stray emphasis, a bullet, and the opening of code or a display may stand before a label's answer.
_PADDING = re.compile(r"(?:\s|[*_]{2,}(?=\s)|- (?=\*\*)|\}|(?:[*_]|-{3,}+|```\w*|\\\[|\$\$)(?= *\n))*+")
_VALUE_START = re.compile(r"[*_`]*+(?:[a-z]+ly )?(?:[-−+$€£(\[\\]|\.?\d|[A-J]\b(?! [a-z]))")


class Marker(NamedTuple):
    start: int
    end: int
    content: str | None
    """What a box or a tag holds. Other markers are labels, whose answer is the rest of their sentence."""


def first_hint(text: str) -> int:
    """Return a position near the first marker. A search for plain strings skips the working many times faster."""
    return min([found for found in map(text.find, _HINTS) if found >= 0], default=len(text))


def find_markers(text: str) -> list[Marker]:
    """Return the markers in order. One that may be mere prose, as in "the answer is right", counts only if alone."""
    last_line = text.rfind("\n")
    markers: list[Marker] = []
    doubtful: list[Marker] = []
    for match in _MARKER.finditer(text, max(0, first_hint(text) - 30)):
        kind, (start, end) = match.lastgroup, match.span()
        if kind == "unclosed":
            # A box that is cut short replaces the answers before it, and cannot be read.
            markers, doubtful = [], []
        elif kind in ("box", "bare", "tag"):
            if not _PLACEHOLDER.fullmatch(match[kind]):
                markers.append(Marker(start, end, match[kind].strip()))
        elif kind != "unasserted" and (padding := _PADDING.match(text, end)) and padding.end() < len(text):
            label = Marker(start, padding.end(), None)
            # "To check the answer:" points at nothing, and four hashes may also start a heading.
            has_value = _VALUE_START.match(text, label.end, label.end + 20) and not text.startswith("answer:", start)
            if kind == "label" or has_value or (kind == "hashes" and text[label.end].islower()):
                markers.append(label)
            elif kind == "phrase" or start > last_line:
                doubtful = [label]
    return markers or doubtful
