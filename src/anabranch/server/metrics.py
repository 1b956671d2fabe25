"""The figures at `/metrics`."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from anabranch.clients.remote_sampler import RemoteEngine
from anabranch.engine.engine import Engine

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class ServerMetrics:
    """The metrics have a registry of their own, so that one process can hold several servers."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        counter = partial(Counter, namespace="anabranch", registry=self.registry)
        gauge = partial(Gauge, namespace="anabranch", registry=self.registry)
        seconds = partial(Histogram, namespace="anabranch", unit="seconds", buckets=_SECONDS, registry=self.registry)
        self.requests = counter("requests", "Requests by their outcome; 499 where the client left.", ["status"])
        self.prompt_tokens = counter("prompt_tokens", "Tokens in the prompts of finished requests.")
        self.completion_tokens = counter("completion_tokens", "Tokens in the responses of finished requests.")
        self.critical_tokens = counter("critical_tokens", "Those of the completion tokens on a critical path.")
        self.computed_tokens = counter("computed_tokens", "Tokens that passed through the model; a shared prefix once.")
        self.step_failures = counter("step_failures", "Forward passes that raised an error.")
        self.running = gauge("responses_running", "Responses in the batch.")
        self.waiting = gauge("responses_waiting", "Responses that wait for a place in the batch.")
        self.queued = gauge("responses_queued", "Responses that count towards max_queue.")
        self.kv_capacity = gauge("kv_capacity_tokens", "Slots in the KV pool.")
        self.kv_used = gauge("kv_used_tokens", "Slots in use, with prompts that are kept until the room is needed.")
        self.first_token = seconds("first_token", "From accepting a request to its first token.")
        self.duration = seconds("request", "From accepting a request to its last token.")

    def record(self, engine: Engine | RemoteEngine) -> None:
        if isinstance(engine, RemoteEngine):
            self.running.set(running := len(engine.unfinished.keys() & engine.fetching.values()))
            self.waiting.set(len(engine.unfinished) - running)
            return
        scheduler = engine.scheduler
        self.running.set(len(scheduler.running))
        self.waiting.set(len(scheduler.waiting))
        self.kv_capacity.set(scheduler.cache.capacity)
        self.kv_used.set(scheduler.cache.capacity - scheduler.cache.free)

    def record_request(self, usage: dict[str, int], seconds: float) -> None:
        self.prompt_tokens.inc(usage["prompt_tokens"])
        self.completion_tokens.inc(usage["completion_tokens"])
        self.critical_tokens.inc(usage["critical_tokens"])
        self.duration.observe(seconds)
