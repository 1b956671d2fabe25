"""From an ordinary solution to a path: its working without the final-answer line, and the result that it reached."""

import re
from typing import NamedTuple

from anabranch.clients.chat import after_thinking
from anabranch.coldstart.checks import VERDICT_FAULTS, check_finished
from anabranch.core.grammar import FormatError
from anabranch.core.problem import Problem
from anabranch.core.trace import Trace
from anabranch.grading import canonical, extract
from anabranch.grading.markers import find_markers
from anabranch.grading.notation import normalize
from anabranch.grading.sentences import value_in
from anabranch.grading.values import quantity
from anabranch.grading.verdicts import TraceGrader, as_read

_LONGEST_RESULT = 30
_TAG = re.compile(r"</?(?:Parallel|Path|Summary|answer)>|<\|", re.IGNORECASE)
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d+(?:,\d{3})*(?:[./]\d+)?|\.\d+)%?")
_SENTENCE_END = re.compile(r"(?<=[.!?] )|(?<=\n)")
_LABEL = "\0"
"""Stands for a marker such as "Final Answer:", so that its sentence can be dropped."""


class Solution(NamedTuple):
    working: str
    result: str
    """Short enough for a summary to quote. Under the maths grader, a right solution has the gold here."""
    correct: bool


def read_solution(reply: Trace, problem: Problem, grader: TraceGrader) -> Solution:
    """Raises `FormatError` for a reply that cannot be a path, or of which a summary could not speak with certainty."""
    text = after_thinking(as_read(reply))
    check_finished(reply, text)
    if _TAG.search(text):
        raise FormatError("holds tags")
    marked = extract(text, problem.text)
    stated = marked or _concluding_number(text)
    if stated is None:
        raise FormatError("no final answer")
    working = _working(text)
    if not working:
        raise FormatError("no working")
    if extract(working) is not None:
        raise FormatError("an answer inside the working")
    [trace] = grader.grade([(Trace.of_text(text if marked else f"Final Answer: {stated}", problem), problem)])
    if trace.verdict not in ("correct", "wrong"):
        raise FormatError(VERDICT_FAULTS[trace.verdict or "no_answer"])
    if grader.is_maths:
        gold = problem.answer or ""
        stated = gold if trace.correct else _quotable(stated, gold)
    result = " ".join(stated.split())
    if not _ends_on(working, result):
        working += f"\nThis gives {result}."
    return Solution(working, result, trace.correct)


def _concluding_number(text: str) -> str | None:
    """Small models seldom mark an answer. Their last sentence counts where it can mean only one number."""
    last = _SENTENCE_END.split(text)[-1]
    return _only_number(last.rpartition("=")[2]) if "=" in last or last.endswith(".") else None


def _only_number(sentence: str) -> str | None:
    number = quantity(value_in(normalize(sentence))).text
    return number if _NUMBER.fullmatch(number) else None


def _working(text: str) -> str:
    """What comes before the last announcement of an answer, without earlier ones and without boxes."""
    for start, end, boxed in reversed(find_markers(text)):
        text = text[:start] + (boxed or _LABEL) + text[end:]
    before, label, _ = text.rpartition(_LABEL)
    sentences = _SENTENCE_END.split(before + label or text)
    return "".join(sentence for sentence in sentences if _LABEL not in sentence).strip()


def _quotable(stated: str, gold: str) -> str:
    """A wrong result. One that mentions the gold may be right in other words, so it is not held up as wrong."""
    numbers = _NUMBER.findall(stated)
    result = _only_number(stated) or stated
    mentions_gold = canonical(gold) in (canonical(number.rstrip("%")) for number in numbers)
    if mentions_gold or len(result) > _LONGEST_RESULT or (not numbers and _NUMBER.search(gold)):
        raise FormatError("an unclear result")
    return result


def _ends_on(working: str, result: str) -> bool:
    number = _concluding_number(working)
    return number is not None and canonical(number) == canonical(result)
