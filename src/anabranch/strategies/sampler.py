"""A sampler that answers each request through a strategy, on top of the local engine or of servers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from anabranch.core.trace import Trace
from anabranch.engine.request import Request, Sampler
from anabranch.strategies.driver import StrategyDriver

_PROBLEMS_AT_ONCE = 128  # These fill a batch, and their prompts stay cached from one wave to the next.


@dataclass(frozen=True)
class StrategySampler:
    sampler: Sampler
    driver_for: Callable[[Request], StrategyDriver]

    def sample(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Trace]]:
        """Every driver is made before any sampling, so that a problem which has no room fails at once."""
        waiting = [(request, self.driver_for(request)) for request in requests]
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
