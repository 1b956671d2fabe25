"""Cut a response where it runs on into a question that it invented, as a model does when nothing stops it."""

import re
from collections.abc import Callable
from itertools import islice

from anabranch.grading.hedges import corrects

_ASKS = (
    r"(?:\b(?:[Hh]ow[ ]m|[Ww]hat[ ](?!about|if)).*\?|\b(?:Find|Solve|Compute|Calculate|Evaluate|Simplify|Determine)\b)"
)
_NEW_QUESTION = re.compile(
    rf"""(?:^|\n{{1,2}}|\.[ ]?(?=[A-Z]))[ #*\[]{{0,9}}+(?i:(?:next|new|another|practice|follow-up)[ ])?
        (?P<heading>Q|问题|题目|(?i:question|problem|exercise|example|instruction|task|input|human|user))
        (?:[ ]?\#?\d+[*\]]*[:.)\n]|[*\]]*[:：\n])    # A heading, such as "### Question 2:".
    # A problem with no heading is a paragraph that asks about numbers of its own, or that a solution follows.
    | \n\n(?=[A-Z])(?=[^\n]{{1,600}}+(?<=[.?$])\n)(?=.*\d)(?=.*{_ASKS})(?!.*\b(?:I|me|[Ww]e|[Ww]ait|[Hh]mm)\b)
    | \n\n(?=[^\n]{{20,600}}+\n{{1,2}}[ #*]{{0,5}}Solution\**:)
    | You[ ]are[ ]an?[ ](?:AI|helpful)""",
    re.VERBOSE,
)
_ANSWERED = re.compile(r"\s*+[^\n\d]*+\d[^\n]*+\s++[#* ]{0,5}(?:Answer|Solution|A)\**:")
_CONCLUSION = re.compile(r"^(?!Let|Here|To |I )(?=.*\d).*[^:\s]\s*+\Z", re.MULTILINE)
_FIRST_PERSON = re.compile(r"\b(?:I|[Mm]y|[Ww]e|[Ww]ait)\b")
# A question can be run on into only where two of these stand. Counting them is much faster than the patterns.
_HINTS = ("nswer", "NSWER", "\\boxed", "fbox", "####", "A:", "答案", "\n\nQ", "\n\nProblem")
_MAX_QUESTIONS = 8
_CONTEXT = 1000


def before_run_on(text: str, has_answer: Callable[[str], bool]) -> str:
    """Return the text up to the first new question that follows an answer, or else all of it."""
    if sum(map(text.count, _HINTS)) < 2:
        return text
    for count, question in enumerate(islice(_NEW_QUESTION.finditer(text), _MAX_QUESTIONS)):
        own, rest = text[: question.start() + question[0].startswith((".", "\n"))], text[question.end() :]
        concludes = "final answer" in rest.lower() and "final answer" not in own.lower()
        if has_answer(own):
            # A response may set itself questions as steps towards its final answer.
            are_steps = concludes and (count or not question["heading"])
            return text if are_steps or _admits_mistake(rest) else own
        # The answer to an invented question must not stand in for one that the response left unmarked.
        is_worked = not count and question["heading"] and _CONCLUSION.search(own[-_CONTEXT:])
        if is_worked and not concludes and _ANSWERED.match(rest):
            return own
    return text


def _admits_mistake(rest: str) -> bool:
    """Whether a heading only points at a slip, as in "Problem: I forgot the tax"."""
    line = rest.lstrip()[:_CONTEXT].partition("\n")[0]
    return bool(_FIRST_PERSON.search(line)) and corrects(line) and not re.search(_ASKS, line)
