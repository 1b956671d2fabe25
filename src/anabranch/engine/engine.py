"""The local sampler: continuous batching of every path, summary and main chain over one KV pool."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from anabranch.core.response import Branch
from anabranch.core.settings import EngineSettings
from anabranch.core.trace import Trace
from anabranch.distributed.devices import free_bytes
from anabranch.engine.model_runner import ModelRunner
from anabranch.engine.request import Request, trace_of
from anabranch.engine.sampler import Choice
from anabranch.engine.scheduler import Job, Scheduler
from anabranch.model.inference import choose_kernel, has_room_to_pack, usable
from anabranch.model.model import Model

_POOL_SHARE = 0.5
_MAX_POOL_TOKENS = 2**22


class Drawn(NamedTuple):
    """A token that the model wrote. Any tokens that it made the runtime force are in the job's response already."""

    job: Job
    branch: Branch
    choice: Choice
    finished: bool


class Engine:
    """A `Sampler` that computes with the model's own weights."""

    def __init__(self, model: Model, settings: EngineSettings | None = None) -> None:
        self.model = model
        self.settings = settings = settings or EngineSettings()
        network, asked = model.network, settings.kernel
        self.kernel = choose_kernel(network) if asked == "auto" else usable(network, asked)
        self.computed_tokens = 0
        self._live: tuple[Scheduler, ModelRunner] | None = None

    @property
    def scheduler(self) -> Scheduler:
        return self._start()[0]

    def sample(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Trace]]:
        if self.scheduler.running or self.scheduler.waiting:
            self.release()  # An earlier call was cut short, perhaps between reserving slots and writing them.
        scheduler, pending = self.scheduler, iter(requests)
        while True:
            for request in islice(pending, max(self.settings.max_responses - len(scheduler.waiting), 0)):
                scheduler.add(request)
            if not scheduler.running and not scheduler.waiting:
                return
            yield from [(each.job.request, self.trace(each.job)) for each in self.step() if each.finished]

    def step(self) -> list[Drawn]:
        """Run one forward pass over the scheduler's jobs, and return the tokens that it drew."""
        scheduler, runner = self._start()
        work = scheduler.schedule()
        assert work.rows, "the oldest response always advances"
        self.computed_tokens += work.rows
        return [
            Drawn(draw.job, draw.branch, choice, scheduler.advance(draw, choice.token, choice.logprob))
            for draw, choice in zip(work.draws, runner.run(work, scheduler.cache.slots), strict=True)
        ]

    def release(self) -> None:
        self._live = None

    def _start(self) -> tuple[Scheduler, ModelRunner]:
        if self._live is None:
            settings = self.settings
            capacity = settings.pool_tokens or pool_tokens(self.model)
            scheduler = Scheduler(
                self.model.tokenizer.grammar, capacity, settings.max_responses, settings.max_pass_tokens
            )
            self._live = scheduler, ModelRunner(self.model, self.kernel, capacity)
        return self._live

    def trace(self, job: Job) -> Trace:
        return trace_of(job.request, job.response, self.model.tokenizer)


def pool_tokens(model: Model, reserved_bytes: int = 0) -> int:
    """How many tokens fit in half of the memory that is free once the sampler has its copy of the weights."""
    network, config = model.network, model.network.transformer.config
    width = network.heads.groups * network.heads.width
    size = network.precision.itemsize
    copied = has_room_to_pack(network) or network.output.weight.dtype != network.precision
    free = free_bytes(network.device) - reserved_bytes - copied * size * sum(p.numel() for p in network.parameters())
    return max(1, min(int(_POOL_SHARE * free / (2 * config.num_hidden_layers * width * size)), _MAX_POOL_TOKENS))
