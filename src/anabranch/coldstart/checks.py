"""Which responses are fit to imitate: the paper's stack check, then our grammar, then the answer."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from anabranch.clients.chat import after_thinking
from anabranch.core import markup
from anabranch.core.grammar import PARALLEL, PLAN, SUMMARY_END, FormatError
from anabranch.core.problem import Problem
from anabranch.core.trace import Trace
from anabranch.grading import extract
from anabranch.grading.verdicts import TraceGrader, as_read

VERDICT_FAULTS = {"wrong": "wrong answer", "no_answer": "no final answer", "timeout": "grader timed out"}
_PLANNED = re.compile(rf"{PARALLEL}\s*{PLAN}")


@dataclass(frozen=True)
class CheckReport:
    responses: int
    passed_stack_check: int
    without_block: int
    """Of those that passed, the ones with no block, in which the stack check finds nothing to object to."""
    usable: int
    rejected: dict[str, int]
    """Each response that is not usable, under its first fault."""
    pass_rate: float
    """The paper's figure."""
    usable_rate: float


def check_finished(reply: Trace, text: str) -> None:
    if reply.finish == "length":
        raise FormatError("cut short")
    if not text:
        raise FormatError("nothing after the thinking part" if reply.text.strip() else "empty")


def screen(
    candidates: Sequence[tuple[Problem, Trace]],
    grader: TraceGrader,
    *,
    need_block: bool,
    check_answer: bool,
    plan: bool | None = None,
    unwritten: Mapping[str, int] | None = None,
) -> tuple[list[Problem], CheckReport]:
    """The usable replies as demonstrations in the normal form, in order. Without `plan`, each may plan or not.

    `unwritten` counts further responses, by the fault that kept them from being finished.
    """
    kept: list[Problem] = []
    rejected = Counter(unwritten)
    responses = len(candidates) + rejected.total()
    passed = without_block = 0
    for problem, reply in candidates:
        text = after_thinking(as_read(reply))
        if text and markup.passes_stack_check(text):
            passed += 1
            without_block += PARALLEL not in text
        try:
            check_finished(reply, text)
            response = _normal_form(text, need_block, bool(_PLANNED.search(text)) if plan is None else plan)
            if grader.needs_gold and not _ends_with_answer(response):  # A user's grader may read any other form.
                raise FormatError("no final answer")
            if check_answer and grader.needs_gold and problem.answer is None:
                raise FormatError("no gold answer")
        except FormatError as fault:
            rejected[str(fault)] += 1
        else:
            kept.append(replace(problem, response=response))
    if check_answer:
        traces = grader.grade((Trace.of_text(each.response or "", each), each) for each in kept)
        verdicts = [trace.verdict or "" for trace in traces]
        rejected.update(VERDICT_FAULTS[verdict] for verdict in verdicts if verdict != "correct")
        kept = [each for each, verdict in zip(kept, verdicts, strict=True) if verdict == "correct"]
    rates = (count / max(responses, 1) for count in (passed, len(kept)))
    return kept, CheckReport(responses, passed, without_block, len(kept), dict(rejected.most_common()), *rates)


def _normal_form(text: str, need_block: bool, plan: bool) -> str:
    if not markup.passes_stack_check(text):
        raise FormatError("unmatched tags")
    parts = markup.parse_demonstration(text, plans=plan)
    markup.check_plans(parts, plan)
    blocks = [part for part in parts if isinstance(part, markup.Block)]
    if need_block and not blocks:
        raise FormatError("no block")
    if any(len(block.paths) < 2 for block in blocks):
        raise FormatError("a block with one path")
    if not all(piece.strip() for block in blocks for piece in (*block.paths, block.summary)):
        raise FormatError("an empty path or summary")
    if not all(item.strip() for block in blocks for item in block.plan):
        raise FormatError("an empty item in a plan")
    return markup.render(parts)


def _ends_with_answer(response: str) -> bool:
    return extract(response.rpartition(SUMMARY_END)[2]) is not None
