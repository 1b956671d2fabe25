"""What a strategy is. It does no sampling itself, so the same one runs in a batch, on servers and in our own.

A strategy is a generator. It yields a wave of requests, is sent their candidates in the same order, and at last
returns those that vote. So what it decides never depends on which response happened to finish first.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace

from anabranch.core.decision import Candidate
from anabranch.core.problem import Problem
from anabranch.engine.request import Request
from anabranch.grading.verdicts import TraceGrader
from anabranch.tokenizer.prompts import restated, with_note


@dataclass(frozen=True, kw_only=True)
class StrategyInputs:
    """All that a strategy is given for one problem."""

    request: Request
    samples: int
    rounds: int
    grader: TraceGrader
    """It only reads answers, and says which are the same. A strategy never sees a verdict."""
    context: int
    prompt_with_note: Callable[[str], list[int]]
    """The problem's prompt, in which a note stands between two statements of the problem. An endpoint's has no ids."""

    def requests(self, numbers: Iterable[int], min_confidence: float | None = None) -> list[Request]:
        step = self.request.step + self.request.sample  # A prompt that comes again gets other random numbers.
        return [replace(self.request, step=step, sample=number, min_confidence=min_confidence) for number in numbers]

    def tally(self, candidates: Iterable[Candidate]) -> list[list[Candidate]]:
        """The voters for each answer, with the greatest weight first. A tie goes to the earlier answer."""
        voters: defaultdict[str, list[Candidate]] = defaultdict(list)
        for each in candidates:
            answer = each.extracted if self.grader.is_maths else each.extracted or each.text.strip()
            if answer and not each.stopped:
                voters[self.grader.answer_key(answer)].append(each)
        return sorted(voters.values(), key=weight, reverse=True)


def noted(problem: Problem, note: str) -> Problem:
    messages = problem.messages and tuple(with_note(problem.messages, note))
    return replace(problem, text=restated(problem.text, note), messages=messages)


def weight(voters: Iterable[Candidate]) -> float:
    """A vote weighs as much as its confidence, where that was measured."""
    return sum(each.confidence or 1 for each in voters)


Waves = Generator[list[Request], list[Candidate], list[Candidate]]
Strategy = Callable[[StrategyInputs], Waves]
