"""From a teacher's reply to a piece of a demonstration, and the result that it reached."""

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
_TAG = re.compile(r"</?(?:Parallel|Path|Summary|Plan|Next|answer)>|<\|", re.IGNORECASE)
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d+(?:,\d{3})*(?:[./]\d+)?|\.\d+)%?")
_SENTENCE_END = re.compile(r"(?<=[.!?] )|(?<=\n)")


class Solution(NamedTuple):
    text: str
    result: str
    """Short enough for a summary to quote. Under the maths grader, a right solution has the gold here."""
    correct: bool


def piece_of(reply: Trace) -> str:
    """The text after any thinking, if it can stand between tags."""
    text = after_thinking(as_read(reply))
    check_finished(reply, text)
    if _TAG.search(text):
        raise FormatError("holds tags")
    return text


def result_of(text: str, problem: Problem) -> str:
    stated = extract(text, problem.text) or _concluding_number(text)
    if stated is None:
        raise FormatError("no final answer")
    return " ".join(stated.split())


def read_solution(reply: Trace, problem: Problem, grader: TraceGrader) -> Solution:
    """Raises `FormatError` for a reply that cannot be a path, or of which a summary could not speak with certainty."""
    result = result_of(text := piece_of(reply), problem)
    marked = text if extract(text, problem.text) else f"Final Answer: {result}"
    [trace] = grader.grade([(Trace.of_text(marked, problem), problem)])
    if trace.verdict not in ("correct", "wrong"):
        raise FormatError(VERDICT_FAULTS[trace.verdict or "no_answer"])
    if grader.is_maths:
        gold = " ".join((problem.answer or "").split())
        result = gold if trace.correct else _quotable(result, gold)
    return Solution(text, result, trace.correct)


def is_sound(text: str, problem: Problem, grader: TraceGrader) -> bool:
    """Whether a solution is right and has worked for its result. One that opens with its answer has guessed."""
    markers = find_markers(text)
    if markers and not any(map(str.isalnum, text[: markers[0].start])):
        return False
    try:
        return read_solution(Trace.of_text(text, problem), problem, grader).correct
    except FormatError:
        return False


def _concluding_number(text: str) -> str | None:
    """Small models seldom mark an answer. Their last sentence counts where it can mean only one number."""
    last = _SENTENCE_END.split(text)[-1]
    return _only_number(last.rpartition("=")[2]) if "=" in last or last.endswith(".") else None


def _only_number(sentence: str) -> str | None:
    number = quantity(value_in(normalize(sentence))).text
    return number if _NUMBER.fullmatch(number) else None


def _quotable(stated: str, gold: str) -> str:
    """A wrong result. One that mentions the gold may be right in other words, so it is not held up as wrong."""
    numbers = _NUMBER.findall(stated)
    result = _only_number(stated) or stated
    mentions_gold = canonical(gold) in (canonical(number.rstrip("%")) for number in numbers)
    if mentions_gold or len(result) > _LONGEST_RESULT or (not numbers and _NUMBER.search(gold)):
        raise FormatError("an unclear result")
    return result
