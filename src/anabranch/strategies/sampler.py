"""A sampler that answers each request through a strategy, on top of the local engine or of servers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from anabranch.core.decision import StrategyName
from anabranch.core.problem import Problem
from anabranch.core.settings import Prompt
from anabranch.core.trace import Trace
from anabranch.engine.request import ModelInfo, Request, Sampler
from anabranch.grading.verdicts import TraceGrader
from anabranch.strategies.driver import StrategyDriver
from anabranch.strategies.interface import StrategyInputs
from anabranch.tokenizer.prompts import restated, with_note

_PROBLEMS_AT_ONCE = 128  # These fill a batch, and their prompts stay cached from one wave to the next.


@dataclass(frozen=True, kw_only=True)
class StrategySampler:
    sampler: Sampler
    model: ModelInfo
    prompt: Prompt
    grader: TraceGrader
    strategy: StrategyName
    samples_for: Callable[[str], int]
    """The most candidates in a round, for the problems of a benchmark."""
    rounds: int

    def sample(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Trace]]:
        """Every driver is made before any sampling, so that a problem which has no room fails at once."""
        waiting = [(request, self._driver(request)) for request in requests]
        while waiting:
            running, waiting = dict(waiting[:_PROBLEMS_AT_ONCE]), waiting[_PROBLEMS_AT_ONCE:]
            owners = {each: request for request, driver in running.items() for each in driver.wave}
            traces: dict[Request, Trace] = {}
            for finished, trace in self.sampler.sample(owners):
                traces[finished] = trace
                request = owners[finished]
                wave = running[request].wave
                if any(each not in traces for each in wave):
                    continue
                if winner := running[request].advance([traces.pop(each) for each in wave]):
                    del running[request]
                    yield request, winner
            waiting = [*running.items(), *waiting]

    def release(self) -> None:
        self.sampler.release()

    def _driver(self, request: Request) -> StrategyDriver:
        inputs = StrategyInputs(
            request=request,
            samples=self.samples_for(request.problem.benchmark or ""),
            rounds=self.rounds,
            grader=self.grader,
            context=self.model.context,
            prompt_with_note=partial(self._prompt_with_note, request.problem),
        )
        return StrategyDriver(self.strategy, inputs)

    def _prompt_with_note(self, problem: Problem, note: str) -> list[int]:
        messages = problem.messages and tuple(with_note(problem.messages, note))
        noted = replace(problem, text=restated(problem.text, note), messages=messages)
        return self.model.tokenizer.encode_prompt(noted, self.prompt)
