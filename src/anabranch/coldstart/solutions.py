"""From an ordinary solution to a path: its working without the final-answer line, and the result that it reached."""

import re
from typing import NamedTuple

from anabranch.clients.chat import after_thinking
from anabranch.coldstart.checks import VERDICT_FAULTS, check_finished
from anabranch.core.grammar import FormatError
from anabranch.core.problem import Problem
from anabranch.core.trace import Trace
from anabranch.grading import canonical, extract
from anabranch.grading.verdicts import TraceGrader, as_read

_LONGEST_RESULT = 30
_TAG = re.compile(r"</?(?:Parallel|Path|Summary|answer)>|<\|", re.IGNORECASE)
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d+(?:,\d{3})*(?:[./]\d+)?|\.\d+)%?")
_EQUALS = re.compile(rf"=[ \\$*]*({_NUMBER.pattern})[ a-zA-Z$*.]*$")
_CHANGES_A_NUMBER = re.compile(r"[\\^√π]|\d[a-z]|\d (?:hundred|thousand|[mb]illion|dozen)|n[o']t\b")
_SENTENCE_END = re.compile(r"(?<=[.!?] )|(?<=\n)")
_ANNOUNCES = re.compile(
    r"\bfinal[ _-]answer[*_ ]*(?:[:=]|$)|\banswer[*_]*(?::| is\b)|^[ #*]*answer[ *]*$|####[ $-]*\d[\d,./]*\s*$|^A:",
    re.IGNORECASE,
)
_BOX = re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")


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
    if (equals := _EQUALS.search(last)) and not _CHANGES_A_NUMBER.search(last, equals.start(1)):
        return equals[1]
    return _only_number(last) if last.endswith(".") else None


def _only_number(text: str) -> str | None:
    numbers = _NUMBER.findall(text)
    return numbers[0] if len(numbers) == 1 and not _CHANGES_A_NUMBER.search(text) else None


def _working(text: str) -> str:
    """What comes before the last announcement of an answer, without earlier ones and without boxes."""
    sentences = _SENTENCE_END.split(_BOX.sub(r"\1", text))
    announcing = {index for index, sentence in enumerate(sentences) if _ANNOUNCES.search(sentence)}
    before = sentences[: max(announcing, default=None)]
    return "".join(sentence for index, sentence in enumerate(before) if index not in announcing).strip()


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
