"""Choose the final answer of a response, in time linear in its length."""

import re

from anabranch.grading.hedges import (
    conjunction,
    conjunction_in_solution,
    contradicts,
    corrects,
    hedge_after,
    hedge_before,
    is_doubtful,
)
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
from anabranch.grading.run_on import before_run_on
from anabranch.grading.visible import visible_text

_START_OF_WORKING = re.compile(r"(?:Let|First|To|We|Step)\b")
_DIGIT_OR_SIGN = re.compile(r"\d|-\$*$")
_PROSE_OR_WORKING = re.compile(r"[=\n]|(?<![\\a-z])[a-z]{3}|box|approx")
_DESCRIPTION = re.compile(r"(?:a|[a-z]{2,}) [a-z]{2}")
_LETTER = re.compile(r"(?:\\\w+\{)?\(?[A-Z]\)?\}?")
_MAX_PARTS = 64
_CONTEXT = 1000


def extract(response: str) -> str | None:
    """Return the last answer that is marked as one, outside blocks and thinking, with its hedges and all its parts."""
    text = before_run_on(visible_text(response), _has_answer)
    answer = final_answer(text)
    if not answer and BARE_NUMBER.fullmatch(text.strip()):
        return text.strip()
    return answer


def _has_answer(text: str) -> bool:
    """Whether the text marks a value. "The answer is the sum of the parts" only describes one."""
    answer = final_answer(text)
    return answer is not None and not _is_working(answer) and not _DESCRIPTION.match(answer)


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
    after = text[end : end + _CONTEXT]
    answer, first = _with_earlier_answers(text, markers, answer, after, hedges)
    if not hedges:
        return answer
    rival = ""
    if "box" in first.kind:
        rival = hedge_before(text[max(0, first.start - 2 * NEAR) : first.start], answer, after)
    every_marker = [*explicit, *boxes, phrase] if phrase else [*explicit, *boxes]
    if not rival and len(every_marker) > 1:
        rival = _rival(text, every_marker, first, after)
    second_thought = hedge_after(answer, after)
    if phrase and phrase.start >= end and not second_thought:
        later, _ = _content(text, phrase, len(text))
        second_thought = f" or {later}" if contradicts(later, answer) else ""
    return rival + answer + second_thought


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
    if marker.kind == "label" and _is_working(_content(text, marker, len(text))[0]):
        return True
    return corrects(text[marker.answer_start : phrase.start])


def _is_working(answer: str) -> bool:
    """Whether a marker only heads the working, as in "Answer: First, we add the parts"."""
    return bool(_START_OF_WORKING.match(answer)) or answer.endswith(":")


def _with_earlier_answers(
    text: str, markers: list[Marker], answer: str, after: str, hedges: bool
) -> tuple[str, Marker]:
    """Join the last marker's answer to those that it does not replace, and return the first of their markers too."""
    parts = [answer]
    first = markers[-1]
    for marker in reversed(markers[-_MAX_PARTS:-1]):
        earlier, earlier_end = _content(text, marker, first.start)
        if not earlier or marker.kind != first.kind or _is_working(earlier):
            break
        gap = text[earlier_end : first.start]
        if hedges:
            before = text[max(0, marker.start - NEAR) : marker.start]
            # A letter and a value are no rivals, since the letter names the choice that has the value.
            concludes = "box" not in first.kind or bool(_LETTER.fullmatch(earlier)) != bool(_LETTER.fullmatch(parts[0]))
            joint = conjunction(before, earlier, gap, after, concludes=concludes)
        else:
            joint = conjunction_in_solution(earlier, gap, parts[0])
        if not joint:
            break
        if earlier not in parts:
            parts = [earlier, joint, *parts]
        first = marker
        after = ""
    return "".join(parts), first


def _rival(text: str, markers: list[Marker], first: Marker, after: str) -> str:
    """Return "4 or " where a marker of another kind gave 4 just before, and the response doubts which is right."""
    earlier = [marker for marker in markers if marker.start < first.start]
    marker = max(earlier, key=lambda marker: marker.start, default=first)
    if marker.kind == first.kind or not ("box" in marker.kind or value_follows(text, marker)):
        return ""
    answer, end = _content(text, marker, first.start)
    is_rival = answer and end < first.start and answer != _content(text, first, len(text))[0]
    return f"{answer} or " if is_rival and is_doubtful(text[end : first.start], after) else ""


def _content(text: str, marker: Marker, limit: int) -> tuple[str, int]:
    """Return the answer that a marker points at, and where that ends."""
    if marker.kind == "tag":
        inside = text[marker.answer_start : marker.end - len("</answer>")] if marker.end <= limit else ""
        return final_answer(inside) or trim(inside), marker.end
    if "box" in marker.kind:
        return text[marker.answer_start : marker.end].removesuffix("}").strip(), marker.end
    return answer_after(text, marker, limit)
