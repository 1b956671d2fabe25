"""Takes one problem through a strategy, for a batch and for the server alike, and keeps the record of it."""

from collections.abc import Sequence
from dataclasses import replace

from anabranch.core.decision import Candidate, Decision, StrategyName
from anabranch.core.trace import Trace
from anabranch.engine.request import Request
from anabranch.strategies.aggregate import aggregate
from anabranch.strategies.confidence import confidence
from anabranch.strategies.interface import Strategy, StrategyInputs
from anabranch.strategies.vote import vote

STRATEGIES: dict[StrategyName, Strategy] = {"vote": vote, "confidence": confidence, "aggregate": aggregate}


class StrategyDriver:
    """Sample the requests in `wave` and pass their traces to `advance`, until that returns the winner."""

    def __init__(self, strategy: StrategyName, inputs: StrategyInputs) -> None:
        self._strategy = strategy
        self._inputs = inputs
        self._waves = STRATEGIES[strategy](inputs)
        self._traces: list[Trace] = []
        self._candidates: list[Candidate] = []
        self.wave = next(self._waves)
        self.decision: Decision | None = None
        self.tally: list[list[Candidate]] = []
        """The voters for each answer in the final vote, with the winner's first."""

    def advance(self, traces: Sequence[Trace]) -> Trace | None:
        traces = [replace(trace, problem=self._inputs.request.problem.text) for trace in traces]  # It has no note.
        number = self._candidates[-1].wave + 1 if self._candidates else 1
        new = [self._candidate(request, trace, number) for request, trace in zip(self.wave, traces, strict=True)]
        self._traces += traces
        self._candidates += new
        try:
            self.wave = self._waves.send(new)
        except StopIteration as end:
            return self._decide(end.value)
        return None

    def _decide(self, voters: list[Candidate]) -> Trace:
        """If no voter has an answer, the first one wins."""
        self.tally = self._inputs.tally(voters)
        leader = self.tally[0][0] if self.tally else voters[0]
        winner = next(index for index, each in enumerate(self._candidates) if each is leader)
        request = self._inputs.request
        self.decision = Decision(self._strategy, request.prompt_ids, self._candidates, winner, request.sample)
        return replace(self._traces[winner], decision=self.decision)

    def _candidate(self, request: Request, trace: Trace, wave: int) -> Candidate:
        stopped = (trace.confidence or 0) < (request.min_confidence or 0)
        return Candidate(
            wave=wave,
            text=trace.text,
            extracted=None if stopped else self._inputs.grader.extract(trace),
            total_tokens=trace.total_tokens or None,
            critical_tokens=trace.critical_tokens or None,
            confidence=trace.confidence,
            stopped=stopped,
        )
