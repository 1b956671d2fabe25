"""Sampling on vLLM, SGLang or llama.cpp. A response is built as in the local engine, from several completions."""

import hashlib
import math
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from queue import Empty, SimpleQueue
from weakref import WeakKeyDictionary

from anabranch.clients.backend import MAX_GAP, Backend, Completion, CompletionRequest
from anabranch.clients.http import HttpClient, NoReplyError, RefusedError
from anabranch.clients.remote_model import ServedModel
from anabranch.clients.router import Router, Work
from anabranch.clients.weight_check import PROBE_SAMPLES, Score, mean_gaps
from anabranch.core import progress
from anabranch.core.budget import Budget
from anabranch.core.grammar import Grammar
from anabranch.core.graph import Segment
from anabranch.core.response import Branch
from anabranch.core.settings import Remote, Sampling
from anabranch.core.trace import Provenance, Trace
from anabranch.engine.request import Request, check_context, numbered
from anabranch.engine.sequence import Sequence, episode_of
from anabranch.errors import AnabranchError
from anabranch.model.model import Model

# With this limit, the time-out suits any `max_tokens`, and little is lost when a server dies.
_MAX_COMPLETION_TOKENS = 2048
# vLLM takes 1,024 biases. If a server samples another id beyond the tokenizer, that id is discarded here.
_MAX_PADDING_BANS = 1000
_MAX_RESAMPLES = 8
_WAIT_SECONDS = 0.01

Outcome = Provenance | Exception
"""Where a response's new tokens came from, or why it failed."""


def check_remote(grammar: Grammar, sampling: Sampling) -> None:
    if sampling.penalties:
        raise AnabranchError(
            f"{sampling.penalties[0]} needs the local engine. A server writes a response in several parts, and "
            "would count other tokens against each."
        )
    if sampling.join == "merge" and Budget(grammar, sampling).can_fork():
        raise AnabranchError(
            "A server takes no attention mask or positions, so it cannot join paths by 'merge'. Use the local "
            "engine, fork = 'never', or join = 'reencode', which suits a model that was trained for it."
        )


class RemoteSampler:
    """A `Sampler` on other servers.

    With `training=True`, servers must take new weights and report the distribution that they sampled from. The trainer
    calls `push` and then `probe` after each update. A server is sampled only once it has passed the probe, and one
    that misses a push or goes away is left out until the next. Outside training, `check` may refuse a server.
    """

    def __init__(
        self, model: Model | str | Path, settings: Remote, *, training: bool = False, check: Work[None] | None = None
    ) -> None:
        self.model = ServedModel(model)
        self._settings = settings
        self._router = Router(self.model, settings, training, check)
        self.pushed: list[int] = []
        """The places of the servers that took the last push. Another rank's sampler must be told them."""
        backends = list(self._router.run_on_all(lambda _, backend: backend).values())
        self.model.served_as = backends[0].kind if training else backends[0].identity
        self.context = min(backend.context or self.model.context for backend in backends)
        self._places = settings.concurrency * len(self._router.replicas)
        size = self.model.tokenizer.size
        padded_size = backends[0].vocab_size or self.model.rows
        self._padding_ids = frozenset(range(size, min(padded_size, size + _MAX_PADDING_BANS)))

    def sample(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Trace]]:
        requests = list(requests)
        for request in requests:
            check_remote(self.model.tokenizer.grammar, request.sampling)
            check_context(self.context, request.problem, request.prompt_ids, request.sampling, "the server's context")
        engine, pending = RemoteEngine(self), iter(requests)
        try:
            while True:
                for request in islice(pending, self._places - len(engine.unfinished)):
                    engine.add(request)
                if not engine.unfinished:
                    return
                for sequence, outcome in engine.step().items():
                    if isinstance(outcome, Exception):
                        raise outcome
                    if sequence.finished:
                        yield sequence.request, sequence.trace(self.model.tokenizer, outcome)
        finally:
            engine.release()

    def push(self, folder: str | Path) -> None:
        """Make the servers load a plain Hugging Face folder. It may be deleted afterwards. Call `probe` next."""
        path = Path(folder).resolve()
        try:
            loaded = self._router.run_on_all(lambda client, backend: backend.load_weights(client, path))
            self.pushed = [*map(self._router.replicas.index, loaded)]
        except AnabranchError as error:
            if isinstance(error, RefusedError) and error.status in (401, 403):
                raise AnabranchError(f"Cannot push the weights. {error}") from None
            raise AnabranchError(
                f"Cannot push the weights. {error}\nA server must be able to read {path}, and have been started on a "
                f"model of the same shapes, with {self.model.rows} rows in its embedding."
            ) from None

    def probe(self, request: Request, score: Score, max_gap: float = MAX_GAP) -> float:
        """Sample short responses on each server, and admit it if its log-probabilities are close to those of `score`.

        `score` is called exactly once. The result is the largest of the servers' mean absolute differences.
        """

        def sample(client: HttpClient, backend: Backend) -> list[Trace]:
            sequences = [self._sequence(each) for each in numbered([request], PROBE_SAMPLES)]
            for sequence in sequences:
                trunk = sequence.response.trunk
                while not sequence.finished:
                    completion = self._complete(client, backend, self._next_request(sequence, trunk))
                    self._append(sequence, trunk, completion)
            return [sequence.trace(self.model.tokenizer) for sequence in sequences]

        # A server that missed the last push is not probed. It might pass, since a small update hides in rounding.
        sampled = self._router.run_on_all(sample, [self._router.replicas[place] for place in self.pushed])
        gaps = dict(zip(sampled, mean_gaps(sampled.values(), score), strict=True))
        for replica in self._router.replicas:
            replica.admitted = replica in gaps and gaps[replica] <= max_gap
        if failed := next((replica for replica in gaps if not replica.admitted), None):
            raise AnabranchError(
                f"The server at {failed.address} failed the probe: its log-probabilities and the trainer's differ by "
                f"{gaps[failed]:.2g} on average, and {max_gap:g} is allowed. It may hold other weights."
            )
        return max(gaps.values())

    def _sequence(self, request: Request) -> Sequence:
        tokenizer = self.model.tokenizer
        return Sequence(request, Segment(request.prompt_ids[:-1]), tokenizer.grammar, episode_of(request, tokenizer))

    def _next_request(self, sequence: Sequence, branch: Branch) -> CompletionRequest:
        response, grammar, sampling = sequence.response, sequence.response.grammar, sequence.request.sampling
        allowed, room = branch.upcoming.allowed, branch.limit - len(branch.ids)
        if sequence.confidence and sequence.request.min_confidence:  # A server is stopped only between completions.
            room = min(room, sequence.confidence.window)
        stops = frozenset(token for token, needs in grammar.needs.items() if needs & allowed)
        path_ids = [] if branch is response.trunk else branch.ids
        digest = hashlib.blake2b(repr(sequence.random_key(branch)).encode(), digest_size=4).digest()
        return CompletionRequest(
            prompt_ids=sequence.request.prompt_ids + response.trunk.ids + path_ids,
            max_tokens=min(room, _MAX_COMPLETION_TOKENS),
            stops=stops,
            banned=self._padding_ids | (grammar.needs.keys() - stops),
            decoding=sampling.replace(top_k=min(sampling.top_k, self.model.tokenizer.size)),  # Servers use 32 bits.
            seed=int.from_bytes(digest) >> 1,
        )

    def _complete(self, client: HttpClient, backend: Backend, request: CompletionRequest) -> Completion:
        """Keep as much of a server's completion as obeys the request. If nothing does, ask again with a new seed."""
        for attempt in range(_MAX_RESAMPLES):
            completion = backend.complete(client, replace(request, seed=request.seed ^ attempt))
            kept = 0
            for token, logprob in islice(completion, request.max_tokens):
                if token in request.banned or token >= self.model.tokenizer.size:
                    break
                yield token, logprob
                kept += 1
                if token in request.stops:
                    break
            if kept:
                return
        raise NoReplyError("no token that the grammar allows")

    def _append(self, sequence: Sequence, branch: Branch, completion: Completion) -> None:
        for token, logprob in completion:
            sequence.response.push(branch, token, logprob)
            if sequence.confidence:  # A server reports no alternatives, so the token's own probability stands in.
                sequence.confidence.add(branch, math.exp(logprob))
            if finish := sequence.due_end(self.model.tokenizer):
                sequence.response.cut_short(finish)
            if not branch.limit:
                break


class RemoteEngine:
    """A sampler's responses in progress, which are served oldest first. One thread drives it, like an `Engine`."""

    def __init__(self, sampler: RemoteSampler, *, streams: bool = False) -> None:
        self.model = sampler.model
        self.unfinished: OrderedDict[Sequence, None] = OrderedDict()
        self.fetching: dict[Branch, Sequence] = {}
        """Each of these branches has a thread, whose last arrival has no outcome."""
        self._arrivals: SimpleQueue[tuple[Branch, list[tuple[int, float]], Outcome | None]] = SimpleQueue()
        self._provenances: WeakKeyDictionary[Sequence, Outcome] = WeakKeyDictionary()
        self._sampler = sampler
        self._client = HttpClient(sampler._settings)
        self._streams = streams

    def add(self, request: Request) -> Sequence:
        sequence = self._sampler._sequence(request)
        self.unfinished[sequence] = None
        return sequence

    def abort(self, sequence: Sequence) -> None:
        """Its threads see that it has ended, and hang up on their servers."""
        sequence.response.end(sequence.response.finish)
        self.unfinished.pop(sequence, None)

    def release(self) -> None:
        self._client.__exit__()

    def step(self) -> dict[Sequence, Outcome]:
        """Take in what has arrived. This waits only briefly, so that the caller can add and abort sequences."""
        outcomes: dict[Sequence, Outcome] = {}
        for sequence in [each for each in self.unfinished if each.episode and each.response.ready]:
            sequence.response.poll()
            outcomes[sequence] = self._provenances[sequence]
            if sequence.finished:
                self.abort(sequence)
        tasks = ((sequence, branch) for sequence in self.unfinished for branch in sequence.response.open)
        idle = ((sequence, branch) for sequence, branch in tasks if branch not in self.fetching)
        for sequence, branch in islice(idle, self._sampler._places - len(self.fetching)):
            self.fetching[branch] = sequence
            threading.Thread(target=self._fetch, args=(sequence, branch), daemon=True).start()
        with suppress(Empty):
            for _ in range(self._arrivals.qsize() or 1):
                branch, tokens, outcome = self._arrivals.get(timeout=_WAIT_SECONDS)
                if outcome is None:
                    del self.fetching[branch]
                elif not (sequence := self.fetching[branch]).finished and branch.limit:
                    outcomes[sequence] = self._provenances[sequence] = outcome
                    progress.count_tokens(len(tokens), self._sampler._places)
                    self._sampler._append(sequence, branch, tokens)
                    if sequence.finished or isinstance(outcome, Exception):
                        self.abort(sequence)
        return outcomes

    def _fetch(self, sequence: Sequence, branch: Branch) -> None:
        """Get the branch's next completion. A retry goes on from the tokens that have arrived."""
        request: CompletionRequest

        def complete(client: HttpClient, backend: Backend) -> None:
            nonlocal request
            provenance = Provenance(backend.kind, backend.logprob_kind(request.decoding))
            completion = iter(self._sampler._complete(client, backend, request))
            while not sequence.finished and (tokens := list(islice(completion, 1 if self._streams else None))):
                self._arrivals.put((branch, tokens, provenance))
                ids, left = request.prompt_ids + [token for token, _ in tokens], request.max_tokens - len(tokens)
                request = replace(request, prompt_ids=ids, max_tokens=left, seed=request.seed + len(tokens))

        try:
            request = replace(self._sampler._next_request(sequence, branch), streams=self._streams)
            self._sampler._router.run(self._client, complete, sequence)
        except Exception as error:
            self._arrivals.put((branch, [], error))
        self._arrivals.put((branch, [], None))
