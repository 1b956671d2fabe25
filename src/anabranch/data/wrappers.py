"""Instructions that data sets wrap around a problem, known by their shape.

An instruction speaks of how to respond and not of the subject. Whatever might be part of the problem stays.
"""

import re

_WORKING = r"step[ -]by[ -]step|think(?:ing)? (?:carefully|first)|reasoning (?:process|chain)"
_MARKER = r"(?:final )?answer\W{0,2}:|\\boxed\s*\{+\s*\}+|####|</?answer>"
_ABOUT_RESPONDING = re.compile(f"{_WORKING}|{_MARKER}", re.IGNORECASE)
_OPENING = re.compile(
    r"(?:please )?(?:solve|answer|work (?:out|through)) (?:the|this) (?:following |given )?(?:\w+ ){0,2}?"
    r"(?:problem|question)(?: below)?(?: step[ -]by[ -]step| carefully)?[.:]",
    re.IGNORECASE,
)
_LABEL = re.compile(r"\n\n(?:Problem|Question):\s*")
# One closing sentence, made only of words, the marker and its punctuation: a digit or a formula may be the problem's.
_CLOSING = re.compile(
    r"(?<=\s)(?:Let'?s|Let us|Please|Remember|Think|Reason|Put|Output|(?:End|Write|Give) your)\b"
    rf"(?i:{_MARKER}|step-by-step|[a-z ,'\"`]){{,200}}+[.!]?\Z"
)
_CLOSING_REACH = 240
# Not `str.strip`, which would take the form feed that a damaged `\frac` starts with.
_SPACE = " \t\r\n\xa0"


def unwrap(prompt: str) -> str:
    """The problem alone."""
    whole = prompt.strip(_SPACE)
    return _without_closing(_without_opening(whole)) or whole


def _without_opening(text: str) -> str:
    if not _OPENING.match(text):
        return text
    label = _LABEL.search(text)
    if label and _is_instruction(text[: label.start()]):
        return text[label.end() :]
    head, _, rest = text.partition("\n\n")
    return rest.lstrip(_SPACE) if rest and _is_instruction(head) else text


def _is_instruction(text: str) -> bool:
    return bool(_ABOUT_RESPONDING.search(text)) and not re.search(r"[\d=]|\\(?!boxed)[a-zA-Z]", text)


def _without_closing(text: str) -> str:
    for _ in range(3):
        closing = _CLOSING.search(text, max(0, len(text) - _CLOSING_REACH))
        if not closing or not _ABOUT_RESPONDING.search(closing[0]):
            break
        text = text[: closing.start()].rstrip(_SPACE)
    return text
