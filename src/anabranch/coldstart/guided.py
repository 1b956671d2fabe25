"""Demonstrations that a teacher writes a piece at a time. It never sees a tag, so it cannot misplace one."""

import re
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from random import Random

from anabranch.coldstart.solutions import piece_of, result_of
from anabranch.core import markup
from anabranch.core.grammar import FormatError
from anabranch.core.problem import Problem
from anabranch.core.settings import Sampling
from anabranch.core.trace import Trace
from anabranch.grading import canonical

_WAYS = (
    "Work forward from what is given, one quantity at a time.",
    "Name the unknown, write an equation for it, and solve the equation.",
    "Start from what is asked, and work out what that needs.",
    "Write the whole calculation as one expression, and simplify it.",
)
_ENDING = 'End with a line that begins with "Final Answer:".'
_PATH = "Problem: {problem}\n\nSolve the problem in this way: {way} Be brief. " + _ENDING
_PLAN = (
    "Problem: {problem}\n\nDo not solve the problem yet. Name {count} quantities that its solution needs, each of "
    "which can be worked out from the problem alone, without the others. Reply with one short line for each, and "
    "nothing else."
)
_PART = "Problem: {problem}\n\nDo not solve the whole problem. Work out only this, briefly, and then stop: {item}"
_JOIN = "Problem: {problem}\n\n{paths}\n\n{task} Write two or three sentences and no more. " + _ENDING
_WEIGH = (
    "Say whether these solutions agree, and if not, which result is right and why. They are in no order, so name a "
    "solution only by the result that it found."
)
_CONFIRM = "Every solution reached this same result, so only one is shown. Say that they agree, and check the result."
_COMBINE = "Put these results together to finish the problem. Name each by what it is, since they are in no order."
_BULLET = re.compile(r"^\s*(?:[-*•]|\d+[.)])\s")
_FINAL_LINE = re.compile(r"[*#\s]*final answer[*\s]*:", re.IGNORECASE)
_ORDINALS = ("first", "second", "third", "fourth")
_ORDINAL = "|".join(_ORDINALS)
_PATH_NOUN = "solution|path|attempt|approach|method"
_NUMBERED = rf"(?:{_PATH_NOUN}) #?\d(?![.,/]\d)"
_BY_PLACE = re.compile(rf"\b(?:(?:{_ORDINAL}|last) (?:{_PATH_NOUN})|{_NUMBERED}|the latter)\b", re.I)
_COUNTING = re.compile(rf"\bthe (?:{_ORDINAL}|former)\b", re.I)

_Writer = Generator[list[str], list[Trace], str]
"""Yields questions, is sent their replies, and returns a response."""


def guide(
    ask: Callable[[list[Problem]], list[list[Trace]]], problems: Sequence[Problem], samples: int, sampling: Sampling
) -> tuple[list[tuple[Problem, Trace]], Counter[str]]:
    """The responses that were written to the end, and the faults of the others. One with a failed request is neither.

    Each round asks the questions of all the responses together, so that a local teacher has full batches.
    """
    owners = [(problem, sample) for problem in problems for sample in range(samples)]
    writers = [_write(each, sampling, Random(f"{sampling.seed} {each.text!a} {sample}")) for each, sample in owners]
    questions = {place: next(writer) for place, writer in enumerate(writers)}
    written, faults = dict[int, str](), Counter[str]()
    while questions:
        replies = iter(ask([replace(owners[place][0], text=text) for place, own in questions.items() for text in own]))
        for place in list(questions):
            own = [next(replies) for _ in questions.pop(place)]
            try:
                if all(own):
                    questions[place] = writers[place].send([reply for [reply] in own])
            except StopIteration as end:
                written[place] = end.value
            except FormatError as fault:
                faults[str(fault)] += 1
    return [(owners[place][0], Trace.of_text(written[place], owners[place][0])) for place in sorted(written)], faults


def _write(problem: Problem, sampling: Sampling, random: Random) -> _Writer:
    plan: list[str] = []
    if sampling.plan:
        count = f"from 2 to {sampling.paths}" if sampling.paths > 2 else "2"
        [reply] = yield [_PLAN.format(problem=problem.text, count=count)]
        lines = (_BULLET.sub("", line).strip() for line in piece_of(reply).splitlines())
        plan = [line for line in lines if line and not line.endswith(":")]
        if not 2 <= len(plan) <= sampling.paths:
            raise FormatError("a plan with too few or too many parts")
        replies = yield [_PART.format(problem=problem.text, item=item) for item in plan]
    else:
        ways = random.sample(_WAYS, len(_WAYS))
        replies = yield [_PATH.format(problem=problem.text, way=ways[i % len(ways)]) for i in range(sampling.paths)]
    paths = [piece_of(reply) for reply in replies]
    results = [] if plan else [result_of(path, problem) for path in paths]
    task, titled = (_COMBINE, list(zip(plan, paths, strict=True))) if plan else _weighing(paths, results)
    shown = "\n\n".join(f"## {title}\n{path}" for title, path in titled)
    [reply] = yield [_JOIN.format(problem=problem.text, paths=shown, task=task)]
    ending = piece_of(reply)
    summary = _without_places(_FINAL_LINE.split(ending)[0], results if task == _WEIGH else [], problem)
    block = markup.Block(tuple(paths), summary, tuple(plan))
    return markup.render([block, f"\nFinal Answer: {result_of(ending, problem)}"])


def _weighing(paths: Sequence[str], results: Sequence[str]) -> tuple[str, list[tuple[str, str]]]:
    """The task, and the titled paths to show. Shown several that agree, a teacher would name them by place."""
    titled = [(f"A solution that finds {result}", path) for result, path in zip(results, paths, strict=True)]
    return (_WEIGH, titled) if len(set(map(canonical, results))) > 1 else (_CONFIRM, titled[-1:])


def _without_places(summary: str, results: Sequence[str], problem: Problem) -> str:
    """Under `merge` a model cannot tell which path is the first, so the summary must call each by its result.

    A teacher counts them whatever it is told. Once it has, "the second" alone may mean a path too.
    """
    names = {place: f'"{result}"' for place, result in zip(_ORDINALS, results, strict=False)}
    # Where a result is 2, "the solution 2" may mean that.
    names |= {str(number): f'"{result}"' for number, result in enumerate(results, 1) if str(number) not in results}

    def is_problems(phrase: str) -> bool:
        return phrase.lower() in problem.text.lower()

    def renamed(phrase: re.Match[str]) -> str:
        if is_problems(phrase[0]):
            return phrase[0]
        return " ".join(names.get(word.lower().lstrip("#"), word) for word in phrase[0].split())

    rewritten = _BY_PLACE.sub(renamed, summary)
    still_counts = rewritten != summary and _COUNTING.search(rewritten)
    if still_counts or not all(map(is_problems, _BY_PLACE.findall(rewritten))):
        raise FormatError("a summary that names a path by its place")
    return rewritten
