"""The remote sampler: the local engine's `ResponseBuilder`, filled in a piece at a time by servers."""

import hashlib
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from anabranch.clients.backend import Order, Piece, Server
from anabranch.clients.fleet import Fleet, Link
from anabranch.clients.http import Caller, Transient, Workers
from anabranch.clients.remote_model import ServedModel
from anabranch.core import scoring
from anabranch.core.grammar import State
from anabranch.core.graph import Segment
from anabranch.core.response import Branch, ResponseBuilder
from anabranch.core.settings import Remote, Sampling
from anabranch.core.trace import Provenance, Trace
from anabranch.engine.request import Request, trace_of
from anabranch.engine.sampler import request_key
from anabranch.errors import AnabranchError
from anabranch.model.model import Model

# So that a time-out means the same for any `max_tokens`, and a dying server takes little with it.
_LONGEST_PIECE = 2048
# vLLM takes 1,024 biases. An id beyond the tokenizer that is drawn all the same is discarded here.
_MOST_SPARE_BANS = 1000
_REDRAWS = 8
_PROBE_SAMPLES, _PROBE_TOKENS = 4, 32


@dataclass(eq=False)
class _Job:
    request: Request
    response: ResponseBuilder
    ordered: set[Branch] = field(default_factory=set)
    link: Link | None = None
    """Where its last piece was written, and so where its context is cached."""


class _Task(NamedTuple):
    job: _Job
    branch: Branch
    order: Order


class RemoteSampler:
    """A `Sampler` on other servers. The package's docstring says how a trainer uses it."""

    def __init__(self, model: Model | str | Path, settings: Remote, *, training: bool = False) -> None:
        self.model = ServedModel(model)
        self._settings = settings
        self._fleet = Fleet(self.model, settings, training)
        self._pushed: list[Link] = []
        servers = list(self._fleet.run_on_all(lambda _, server: server).values())
        self.model.served_as = servers[0].kind if training else servers[0].identity
        self._context = min(server.context or self.model.context for server in servers)
        size, rows = self.model.tokenizer.size, servers[0].rows or self.model.rows
        self._spare = frozenset(range(size, min(rows, size + _MOST_SPARE_BANS)))

    def check(self, sampling: Sampling) -> None:
        if sampling.join == "merge" and self.model.tokenizer.grammar.can_fork(sampling, used=0, blocks=0):
            raise AnabranchError(
                "A server takes no attention mask or positions, so it cannot join paths by 'merge'. Use the local "
                "engine, fork = 'never', or join = 'reencode', which suits a model that was trained for it."
            )

    def sample(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Trace]]:
        requests = list(requests)
        for request in requests:
            self._check_request(request)
        fresh, begun = (task for request in requests for task in self._tasks(self._job(request))), deque[_Task]()
        with Caller(self._settings) as caller:
            workers = Workers(partial(self._fetch, caller), self._settings.concurrency * len(self._fleet.links))
            while True:
                # Responses that have begun go first, so that few are lost when a run ends early.
                while workers.free and (task := begun.popleft() if begun else next(fresh, None)):
                    workers.start(task)
                if workers.idle:
                    return
                (job, branch, _), (link, piece, provenance) = workers.take()
                job.link = link
                for token, logprob in piece:
                    job.response.push(branch, token, logprob)
                job.ordered.remove(branch)
                begun += self._tasks(job)
                if not job.response.open:
                    yield job.request, trace_of(job.request, job.response, self.model.tokenizer, provenance)

    def release(self) -> None:
        """Nothing here is derived from the weights, and `push` clears the servers' caches."""

    def push(self, folder: str | Path) -> None:
        """Make every server that can be reached load a saved model's folder. Call `probe` next."""
        path = Path(folder).resolve()

        def load(caller: Caller, server: Server) -> None:
            server.check_trainable()
            server.load(caller, path)

        try:
            self._pushed = list(self._fleet.run_on_all(load))
        except AnabranchError as error:
            raise AnabranchError(
                f"Cannot push the weights. {error}\nA server must be able to read {path}, and have been started on a "
                f"model of the same shapes, with {self.model.rows} rows in its embedding."
            ) from None

    def probe(
        self, request: Request, score: Callable[[list[scoring.Example]], Sequence[Tensor]], max_gap: float = 0.1
    ) -> float:
        """Compare each server's log-probabilities with those that `score` gives, and admit the servers to sampling."""
        tokens = min(request.sampling.max_tokens, _PROBE_TOKENS)
        sampling = request.sampling.replace(fork="never", max_tokens=tokens, top_k=0, top_p=1.0)
        asked = [replace(request, sampling=sampling, stage="probe", step=0, sample=i) for i in range(_PROBE_SAMPLES)]

        def draw(caller: Caller, server: Server) -> list[Trace]:
            jobs = [self._job(each) for each in asked]
            for job in jobs:
                while job.response.open:
                    for token, logprob in self._write(caller, server, self._order(job, job.response.trunk)):
                        job.response.push(job.response.trunk, token, logprob)
            return [trace_of(job.request, job.response, self.model.tokenizer) for job in jobs]

        # One that missed the last push might pass, since a small update hides in rounding.
        drawn = self._fleet.run_on_all(draw, self._pushed)
        scores = iter(score([scoring.as_sampled(trace) for traces in drawn.values() for trace in traces]))
        gaps = {}
        for link, traces in drawn.items():
            theirs = torch.tensor([logprob for trace in traces for logprob in trace.logprobs])
            gaps[link] = (torch.cat([next(scores).float().cpu() for _ in traces]) - theirs).abs().mean().item()
            link.admitted = gaps[link] <= max_gap
        for link, gap in gaps.items():
            if not link.admitted:
                raise AnabranchError(
                    f"The server at {link.address} failed the probe: its log-probabilities and the trainer's differ by "
                    f"{gap:.2g} on average, and {max_gap:g} is allowed. It may hold other weights."
                )
        return max(gaps.values())

    def _check_request(self, request: Request) -> None:
        self.check(request.sampling)
        if len(request.prompt_ids) + request.sampling.max_tokens > self._context:
            raise AnabranchError(
                f"Problem {request.problem.id} has a prompt of {len(request.prompt_ids)} tokens, and with max_tokens = "
                f"{request.sampling.max_tokens} that passes the server's context of {self._context}. Lower max_tokens, "
                "or start the server with a longer context."
            )

    def _job(self, request: Request) -> _Job:
        *prefix, last = request.prompt_ids
        return _Job(request, ResponseBuilder(Segment(prefix), last, self.model.tokenizer.grammar, request.sampling))

    def _tasks(self, job: _Job) -> list[_Task]:
        """One for each open branch that is not being written."""
        branches = [branch for branch in job.response.open if branch not in job.ordered]
        job.ordered.update(branches)
        return [_Task(job, branch, self._order(job, branch)) for branch in branches]

    def _order(self, job: _Job, branch: Branch) -> Order:
        request, response = job.request, job.response
        grammar, allowed, used = response.grammar, response.allowed(branch), len(branch.ids)
        if branch.state is State.MAIN:
            # A server keeps its bans for a whole request, and ours change at `min_tokens` and where no block fits.
            room = bisect_left(
                range(used, branch.limit),
                True,
                key=lambda at: grammar.allowed(State.MAIN, request.sampling, at, response.blocks) != allowed,
            )
        else:
            room = branch.limit - used - 1  # The closing tag is forced after it.
        stops = frozenset(token for token, needs in grammar.needs.items() if needs & allowed)
        key = repr((request_key(request), response.blocks, branch.path, used)).encode()
        return Order(
            context=request.prompt_ids + response.trunk.ids + ([] if branch is response.trunk else branch.ids),
            tokens=min(room, _LONGEST_PIECE),
            stops=stops,
            banned=self._spare | (grammar.needs.keys() - stops),
            decoding=request.sampling,
            seed=int.from_bytes(hashlib.blake2b(key, digest_size=4).digest()) >> 1,
        )

    def _fetch(self, caller: Caller, task: _Task) -> tuple[Link, Piece, Provenance]:
        def write(server: Server) -> tuple[Piece, Provenance]:
            piece = self._write(caller, server, task.order)
            return piece, Provenance(server.kind, server.logprob_kind(task.order.decoding))

        link, written = self._fleet.run(caller, write, task.job.link)
        return link, *written

    def _write(self, caller: Caller, server: Server, order: Order) -> Piece:
        """As much of a server's piece as keeps to the order. What follows it is ordered again, with a new seed."""
        for redraw in range(_REDRAWS):
            piece = []
            for token, logprob in server.write(caller, replace(order, seed=order.seed ^ redraw))[: order.tokens]:
                if token in order.banned or token >= self.model.tokenizer.size:
                    break
                piece.append((token, logprob))
                if token in order.stops:
                    break
            if piece:
                return piece
        raise Transient("no token that the grammar allows")
