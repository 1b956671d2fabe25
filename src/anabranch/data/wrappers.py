"""Removes the instructions that data sets wrap around a problem, which it knows by their shape.

An instruction speaks of how to respond and not of the subject. Whatever might be part of the problem stays.
"""

import re

from anabranch.data.cells import SPACE

_MARKER = r"(?:final )?answer\W{0,2}:|\\boxed\s?\{+\s?\}+|####|</?answer>"
_DIRECTIVE = re.compile(rf"step[ -]by[ -]step|{_MARKER}", re.IGNORECASE)
_OF_RESPONDING = re.compile(r"\b(?:answer|respon[sd]|reason|think|step[ -]by|solution|parallel\b)|</?[a-z]+>", re.I)
_FORMULA = re.compile(r"[\d=]|\\(?!boxed)[a-zA-Z]")
_OPENING = re.compile(
    r"(?:please )?(?:solve|answer|work (?:out|through)|(?:reason|think) (?:about|through))"
    r" (?:the|this) (?:following |given )?(?:\w+ ){0,2}?"
    r"(?:problem|question)(?: below)?(?: step[ -]by[ -]step| (?:one )?step at a time| carefully)?[.:]",
    re.IGNORECASE,
)
_LABEL = re.compile(r"\n\r?\n(?:Problem|Question):[ \r\n]*")
_PARAGRAPH = re.compile(r"\n\r?\n")
_CLOSING_START = re.compile(r"(?<=[\s.?$])(?:Let|Please|Remember|Think|Reason|Put|Output|End|Write|Give)\b")
# Any other word, as in "give the answer in \boxed{} as a percentage", says something about the problem.
_CLOSING_WORD = (
    r"let['’]?s|let|us|please|remember|think|reason|step|by|carefully|first|then|and|put|output|write|give|end|enclose"
    r"|your|the|a|its|own|final|last|answer|result|response|line|tags?|format|to|on|in|inside|within|after|with|using"
    r"|starting|followed"
)
_CLOSING = re.compile(rf"(?:{_MARKER}|(?:{_CLOSING_WORD})\b|[\s,.!'\"“”`$*-])++", re.IGNORECASE)
_CLOSING_REACH = 240


def unwrap(prompt: str) -> str:
    """Return the problem alone, without an instruction before or after it."""
    whole = prompt.strip(SPACE)
    return _without_closing(_without_opening(whole)) or whole


def _without_opening(text: str) -> str:
    opening = _OPENING.match(text)
    if not opening:
        return text
    label = _LABEL.search(text)
    if label and _is_instruction(text[: label.start()], _PARAGRAPH.split(text[opening.end() : label.start()])):
        return text[label.end() :]
    head, *rest = _PARAGRAPH.split(text, maxsplit=1)
    if rest and _is_instruction(head, re.split(r"\.\s|\n", head[opening.end() :])):
        return rest[0].lstrip(SPACE)
    return text


def _is_instruction(text: str, parts: list[str]) -> bool:
    every_part = all(_OF_RESPONDING.search(part) for part in parts if part.strip())
    return every_part and bool(_DIRECTIVE.search(text)) and not _FORMULA.search(text)


def _without_closing(text: str) -> str:
    for start in _CLOSING_START.finditer(text, max(0, len(text) - _CLOSING_REACH)):
        if _CLOSING.fullmatch(text, start.start()) and _DIRECTIVE.search(text, start.start()):
            return text[: start.start()].rstrip(SPACE)
    return text
