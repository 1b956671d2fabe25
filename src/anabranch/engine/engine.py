"""The local engine, which batches every open path, summary and main chain continuously over one KV pool."""

import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice

import torch

from anabranch.core import progress
from anabranch.core.response import Branch
from anabranch.core.settings import EngineSettings
from anabranch.core.trace import Trace
from anabranch.distributed.devices import free_bytes
from anabranch.engine.drafter import Drafter, drafts_pay
from anabranch.engine.model_runner import ModelRunner
from anabranch.engine.request import Request
from anabranch.engine.scheduler import Scheduler, SchedulerOutput
from anabranch.engine.sequence import Sequence, episode_of
from anabranch.engine.stream import TokenStream, Watch
from anabranch.model.inference import choose_kernel, copied_bytes, usable
from anabranch.model.model import Model

_HOST_SHARE = 0.5
_GPU_SHARE = 0.9
_PASS_BYTES = 2e9
_MAX_POOL_TOKENS = 2**22
_POLL_SECONDS = 0.001


class Engine:
    """Callers `add` requests, call `step` until their sequences are finished, and may `abort` any of them.

    `sample` is that loop for a batch of requests, and the server runs its own.
    """

    def __init__(self, model: Model, settings: EngineSettings | None = None) -> None:
        self.model = model
        self.settings = settings or EngineSettings()
        kernel = self.settings.kernel
        self.kernel = choose_kernel(model.network) if kernel == "auto" else usable(model.network, kernel)
        self.computed_tokens = 0
        self.watch: Watch | None = None
        """If this is set, `sample` shows it the new tokens of each step."""
        self._started: tuple[Scheduler, ModelRunner, Drafter | None] | None = None

    def add(self, request: Request) -> Sequence:
        return self.scheduler.add(request, episode_of(request, self.model.tokenizer))

    def step(self) -> list[Sequence]:
        """Run one forward pass, and return the sequences that got tokens, from the model or from a tool.

        If all of them wait for tools, it pauses for a moment instead.
        If this raises, the KV pool may be half written, and `release` must be called before the next step.
        """
        scheduler, runner, drafter = self._start()
        answered = scheduler.poll()
        batch = scheduler.schedule()
        if not batch.rows:
            assert answered or scheduler.paused, "the oldest sequence always advances"
            time.sleep(0 if answered else _POLL_SECONDS)
        elif drafter and batch.branches and batch.rows < drafter.free_rows:
            self._speculate(batch, runner, drafter)
        else:
            self._append(batch.branches, runner.run(batch, scheduler.cache.slots))
        self.computed_tokens += batch.rows
        return list(dict.fromkeys([*answered, *(sequence for sequence, _ in batch.branches)]))

    def abort(self, sequence: Sequence) -> None:
        """Stop a sequence and free its slots. It keeps its tokens. Aborting a finished one does nothing."""
        self.scheduler.remove(sequence)

    def resume(self, sequence: Sequence) -> None:
        """Queue an unfinished sequence again after `abort` or `release`. Its keys and values are recomputed."""
        self.scheduler.queue(sequence)

    def release(self) -> None:
        """Abort every sequence, and free the KV pool and the runner's copy of the weights."""
        if self._started:
            self._started[1].release()
        self._started = None

    def sample(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Trace]]:
        """Yield each request with its trace as soon as it is finished."""
        if self.scheduler.running or self.scheduler.waiting:
            self.release()  # An earlier call was cut short, perhaps between reserving slots and writing them.
        scheduler = self.scheduler
        pending = iter(requests)
        streams: dict[Sequence, TokenStream] = {}
        while True:
            room = max(self.settings.max_responses - len(scheduler.waiting), 0)
            for request in islice(pending, room):
                sequence = self.add(request)
                if self.watch:
                    streams[sequence] = TokenStream(sequence, self.model.tokenizer)
            if not scheduler.running and not scheduler.waiting:
                return
            advanced = self.step()
            if self.watch:
                self.watch({sequence.request: streams[sequence].read() for sequence in advanced})
            for sequence in advanced:
                if sequence.finished:
                    streams.pop(sequence, None)
                    yield sequence.request, self.trace(sequence)

    def trace(self, sequence: Sequence) -> Trace:
        return sequence.trace(self.model.tokenizer)

    @property
    def scheduler(self) -> Scheduler:
        return self._start()[0]

    def _append(self, branches: list[tuple[Sequence, Branch]], sampled: list[tuple[int, float]]) -> None:
        scheduler = self.scheduler
        for (sequence, branch), (token, logprob) in zip(branches, sampled, strict=True):
            scheduler.append_token(sequence, branch, token, logprob)
            if sequence.may_end_early and (finish := sequence.due_end(self.model.tokenizer)):
                scheduler.change(sequence, partial(sequence.response.cut_short, finish))
        progress.count_tokens(len(sampled), at_once=len(scheduler.running))

    def _speculate(self, batch: SchedulerOutput, runner: ModelRunner, drafter: Drafter) -> None:
        """Run the pass with drafts. Each branch goes on drawing, a place at a time, while it draws one of them."""
        cache = self.scheduler.cache
        drafts = drafter.draft(batch, room=min(cache.free, self.settings.max_pass_tokens - batch.rows))
        self.scheduler.add_drafts(batch, drafts.values())
        reached = {(sequence, branch): branch.segment for sequence, branch in batch.branches}
        logits = dict(zip([*reached.values(), *drafts.values()], runner.logits(batch, cache.slots), strict=True))
        while reached:
            sampled = runner.draw(list(reached), torch.stack([logits[segment] for segment in reached.values()]))
            self._append(list(reached), sampled)
            for ((sequence, branch), segment), (token, _) in zip(list(reached.items()), sampled, strict=True):
                if (segment, token) in drafts and branch.limit:
                    reached[sequence, branch] = draft = drafts.pop((segment, token))
                    cache.absorb(branch.segment, draft)
                else:
                    drafter.remember(branch, logits[segment], token)
                    del reached[sequence, branch]
        for rejected in drafts.values():
            cache.drop(rejected)

    def _start(self) -> tuple[Scheduler, ModelRunner, Drafter | None]:
        if self._started is None:
            settings, grammar = self.settings, self.model.tokenizer.grammar
            capacity = settings.pool_tokens or pool_tokens(self.model)
            network = self.model.network
            max_states = capacity * network.token_bytes // network.shapes.state_bytes if network.is_recurrent else None
            scheduler = Scheduler(grammar, capacity, settings.max_responses, settings.max_pass_tokens, max_states)
            # In PyTorch's own products, a few rows can take several times as long as one.
            drafter = (
                Drafter(network) if settings.speculate and self.kernel != "plain" and drafts_pay(network) else None
            )
            self._started = scheduler, ModelRunner(self.model, self.kernel, capacity), drafter
        return self._started


def pool_tokens(model: Model, reserved_bytes: int = 0) -> int:
    """How many tokens fit in the pool's share of what is free once the runner has its copy of the weights."""
    network = model.network
    free = free_bytes(network.device) - reserved_bytes - copied_bytes(network)
    on_host = network.device.type in ("cpu", "mps")  # That memory has other users. A GPU needs only room for a pass.
    room = _HOST_SHARE * free if on_host else max(_GPU_SHARE * free - _PASS_BYTES, free / 2)
    token_bytes = network.token_bytes * (2 if network.is_recurrent else 1)  # States get as much room as the pool has.
    return max(1, min(int(room / token_bytes), _MAX_POOL_TOKENS))
