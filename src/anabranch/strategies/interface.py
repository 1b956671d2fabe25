"""What a strategy is. It does no sampling itself, so the same one runs in a batch, on servers and in our own.

A strategy is a generator. It yields a wave of requests, is sent their candidates in the same order, and at last
returns the winner. So what it decides never depends on which response happened to finish first.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace

from anabranch.core.decision import Candidate
from anabranch.engine.request import Request
from anabranch.grading.verdicts import TraceGrader

WAVE = 4
"""How many candidates are sampled at a time where later ones may not be needed."""


@dataclass(frozen=True, kw_only=True)
class Brief:
    """All that a strategy is given for one problem."""

    request: Request
    samples: int
    rounds: int
    grader: TraceGrader
    """It says only which answers are the same. A strategy never sees a verdict."""
    context: int
    prompt_with_note: Callable[[str], list[int]]
    """The problem's prompt, in which the problem is followed by a note and then stated again."""

    def requests(self, numbers: Iterable[int], min_confidence: float | None = None) -> list[Request]:
        step = self.request.step + self.request.sample  # A prompt that comes again gets other random numbers.
        return [replace(self.request, step=step, sample=number, min_confidence=min_confidence) for number in numbers]

    def tally(self, candidates: Iterable[Candidate]) -> list[tuple[float, Candidate]]:
        """The votes for each answer, with the first candidate that gave it. The leader comes first.

        A vote weighs as much as its confidence, where that was measured. A tie goes to the earlier answer.
        """
        voters: defaultdict[str, list[Candidate]] = defaultdict(list)
        for each in candidates:
            answer = each.extracted if self.grader.is_maths else each.extracted or each.text.strip()
            if answer and not each.stopped:
                voters[self.grader.answer_key(answer)].append(each)
        totals = [(sum(each.confidence or 1 for each in same), same[0]) for same in voters.values()]
        return sorted(totals, key=lambda total: -total[0])

    def leader(self, candidates: list[Candidate]) -> Candidate:
        """If no candidate has an answer, this is the first."""
        totals = self.tally(candidates)
        return totals[0][1] if totals else candidates[0]


Waves = Generator[list[Request], list[Candidate], Candidate]
Strategy = Callable[[Brief], Waves]
