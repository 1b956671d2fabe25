"""Choose the final answer of a response, in time linear in its length.

A hedge offers a second answer beside the first. Both are extracted, as in "12 or 15", so that neither earns a reward.
"""

import re

from anabranch.grading.markers import (
    BARE_NUMBER,
    NEAR,
    Marker,
    answer_after,
    find_boxes,
    find_markers,
    line_end,
    trim,
    value_follows,
)
from anabranch.grading.visible import visible_text

_CORRECTION = re.compile(r"\b(?:wait|actually|mistake|correction|corrected|oops|wrong|instead|sorry)\b", re.IGNORECASE)
_START_OF_WORKING = re.compile(r"(?:Let|First|To|We|Step)\b")
_DIGIT_OR_SIGN = re.compile(r"\d|-\$*$")
_PROSE_OR_WORKING = re.compile(r"[=\n]|(?<![\\a-z])[a-z]{3}|box|approx")

# The next three patterns read the gap between two marked answers. Formatting includes a name such as "x =".
_FORMATTING = re.compile(r"\\(?:text|mathrm|q?quad)|\\[][(),; ]|[$*{}]|\b[a-zA-Z](?:_\{?\w\}?)? ?=")
_OR = re.compile(r"(?i)\b(?:or|maybe|perhaps|possibly|alternatively|if|otherwise|(?:could|might|may) (?:also )?be)\b")
_AND = re.compile(r"[\s,;/&-]*|(?: ?[a-z]+){0,2} ?(?:,|,? ?and)(?: the [a-z ]{1,24} is)?")
_MAX_PARTS = 64

# "54 or" and "is not", just before a box.
_QUALIFIER = re.compile(r"(?:\d[$)\\ ,]{1,5}or(?: [a-z]+){0,2}|(?:\bnot|n't|\bcannot)(?: be| equal(?: to)?)?) ?$")
_SECOND_THOUGHT = re.compile(
    r"""[$\\\])]*+(?:(?:[ ][a-z]++){1,2}(?=,?[ ]or\b))?[\s$*.,;(\\\])]*+        # the answer's unit and punctuation
    (?P<doubt>(?:(?:but|(?:al)?though|however|no),?[ ])?
        (?:or|alternatively|maybe|perhaps|possibly|(?:wait|actually)(?=,?[ ]it)
            |(?:it|the[ ]answer)[ ](?:could|might|may))
        (?:,?[ ](?:it|it's|is|could|might|should|also|be|maybe|perhaps|possibly|rather|even|the|answer)\b){0,6}
        [ ,:$*\\(]{1,6}(?:-?\d|frac|sqrt)[^\n]*)                                # the other value""",
    re.IGNORECASE | re.VERBOSE,
)
# "If the ends count, then 15", just after an answer.
_OTHER_CASE = re.compile(r"[$*.,; ]{1,6}(?P<doubt>(?:If|if|unless|Unless) [^\n.]{1,60}(?:then|it is|it's) \$?-?\d+)")
_LEADING_OR = re.compile(r"^\W*(?:or\b)?", re.IGNORECASE)


def extract(response: str) -> str | None:
    """Return the last answer that is marked as one, outside blocks and thinking, with its hedges and all its parts."""
    text = visible_text(response)
    answer = final_answer(text)
    if not answer and BARE_NUMBER.fullmatch(text.strip()):
        return text.strip()
    return answer


def final_answer(text: str, *, hedges: bool = True) -> str | None:
    """Return the last marked answer in visible text. Without `hedges`, the prose around it is not read."""
    explicit, phrase = find_markers(text)
    boxes = find_boxes(text)
    markers = explicit if _explicit_wins(text, explicit, boxes) else boxes
    if phrase and (not markers or _phrase_wins(text, phrase, markers)):
        markers = [phrase]
    if not markers:
        return None
    answer, end = _content(text, markers[-1], len(text))
    if not answer:
        return None
    answer, first = _with_earlier_parts(text, markers, answer)
    if not hedges:
        return answer
    return _qualifier_before(text, first) + answer + _doubt_after(text, end)


def _explicit_wins(text: str, explicit: list[Marker], boxes: list[Marker]) -> bool:
    """Whether the last explicit marker follows the last box, or its answer holds that box as only one part."""
    if not explicit or not boxes:
        return not boxes
    marker, box = explicit[-1], boxes[-1]
    if marker.kind == "tag":
        return box.start <= marker.end
    if marker.start > box.start:
        return True
    if box.start - marker.answer_start > NEAR:
        return False
    around_box = text[marker.answer_start : box.start] + text[box.end : line_end(text, box.end, len(text))]
    return bool(_DIGIT_OR_SIGN.search(around_box)) and not _PROSE_OR_WORKING.search(around_box)


def _phrase_wins(text: str, phrase: Marker, markers: list[Marker]) -> bool:
    """A phrase overrides a marked answer only where it corrects that answer, or the marker only headed the working."""
    marker = markers[-1]
    if marker.kind == "tag" or phrase.start <= marker.answer_start or not value_follows(text, phrase):
        return False
    answer, _ = _with_earlier_parts(text, markers, _content(text, marker, len(text))[0])
    if marker.kind == "label" and _START_OF_WORKING.match(answer):
        return True
    return bool(_CORRECTION.search(text, marker.answer_start, phrase.start))


def _with_earlier_parts(text: str, markers: list[Marker], answer: str) -> tuple[str, Marker]:
    """Join the last marker's answer to those offered alongside it, and return the first of their markers too."""
    parts = [answer]
    first = markers[-1]
    for marker in reversed(markers[-_MAX_PARTS:-1]):
        earlier, earlier_end = _content(text, marker, first.start)
        if marker.kind != first.kind or first.start - earlier_end > NEAR or not earlier:
            break
        gap = " ".join(_FORMATTING.sub(" ", text[earlier_end : first.start]).split())
        if _CORRECTION.search(gap) or not (_OR.search(gap) or _AND.fullmatch(gap)):
            break
        if earlier not in parts:
            parts = [earlier, " or " if _OR.search(gap) else ", ", *parts]
        first = marker
    return "".join(parts), first


def _qualifier_before(text: str, marker: Marker) -> str:
    if "box" not in marker.kind:
        return ""
    before = text[max(0, marker.start - NEAR) : marker.start].rstrip("$\\([* ").rpartition("\n")[2]
    qualifier = _QUALIFIER.search(before)
    if not qualifier:
        return ""
    word_start = before.rfind(" ", 0, qualifier.start() + 1) + 1
    return before[word_start:].replace(r"\)", "").replace("$", "") + " "


def _doubt_after(text: str, end: int) -> str:
    match = _SECOND_THOUGHT.match(text, end) or _OTHER_CASE.match(text, end)
    return " or " + _LEADING_OR.sub("", match["doubt"]).strip(" .)") if match else ""


def _content(text: str, marker: Marker, limit: int) -> tuple[str, int]:
    """Return the answer that a marker points at, and where that ends."""
    if marker.kind == "tag":
        inside = text[marker.answer_start : marker.end - len("</answer>")] if marker.end <= limit else ""
        return final_answer(inside) or trim(inside), marker.end
    if "box" in marker.kind:
        return text[marker.answer_start : marker.end].removesuffix("}").strip(), marker.end
    return answer_after(text, marker, limit)
