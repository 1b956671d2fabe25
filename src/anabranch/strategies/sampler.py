"""A sampler that answers each request through a strategy, on top of the local engine, servers or an endpoint."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from anabranch.clients.http import NoReplyError
from anabranch.core.trace import Trace
from anabranch.engine.request import Request, SamplerOf
from anabranch.strategies.driver import StrategyDriver

_PROBLEMS_AT_ONCE = 128  # These fill a batch, and their prompts stay cached from one wave to the next.

Outcome = TypeVar("Outcome", Trace, Trace | NoReplyError)


@dataclass(frozen=True)
class StrategySampler(Generic[Outcome]):
    """A request fails if any of its candidates does, since the others alone might decide otherwise."""

    sampler: SamplerOf[Outcome]
    driver_for: Callable[[Request], StrategyDriver]

    def sample(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Outcome]]:
        """Every driver is made before any sampling, so that a problem which has no room fails at once."""
        waiting: list[tuple[Request, StrategyDriver]] = [(request, self.driver_for(request)) for request in requests]
        while waiting:
            running: dict[Request, StrategyDriver] = dict(waiting[:_PROBLEMS_AT_ONCE])
            owners = {each: request for request, driver in running.items() for each in driver.wave}
            traces: dict[Request, Trace] = {}
            for finished, trace in self.sampler.sample(owners):
                request = owners[finished]
                if request not in running:
                    continue
                if isinstance(trace, NoReplyError):
                    del running[request]
                    yield request, trace
                    continue
                traces[finished] = trace
                wave = running[request].wave
                if any(each not in traces for each in wave):
                    continue
                if winner := running[request].advance([traces.pop(each) for each in wave]):
                    del running[request]
                    yield request, winner
            waiting = [*running.items(), *waiting[_PROBLEMS_AT_ONCE:]]
