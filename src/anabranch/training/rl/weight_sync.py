"""Samplers for a model whose weights change: the local engine on a whole copy, or servers that are sent the weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from anabranch.clients.remote_sampler import RemoteSampler
from anabranch.core.problem import Problem
from anabranch.core.settings import EngineSettings, Remote
from anabranch.distributed.sharding import local
from anabranch.engine.engine import Engine, pool_tokens
from anabranch.engine.request import ModelInfo, Request, Sampler
from anabranch.model.inference import choose_kernel
from anabranch.model.model import Model
from anabranch.storage import files
from anabranch.training import memory, passes

Choices = dict[str, Any]

REMOTE_GAP = 0.1
_PROBE = Problem("probe", "1+2")
_PROBE_PASS_TOKENS = 2048


class Samplers:
    """For one stage or evaluation. Servers can read `exchange`; `remember` may know the engine's choices already."""

    def __init__(
        self,
        settings: EngineSettings,
        exchange: Path | None = None,
        remember: Callable[[Callable[[], Choices]], Choices] = lambda choose: choose(),
        spare_copies: int = 2,
    ) -> None:
        self.remote = settings.remote
        self.spare_copies = spare_copies
        """How many more copies of the trained weights the KV pool must leave room for: AdamW's, and a reference."""
        self._settings = settings
        self._exchange = exchange
        self._remember = remember
        self._chosen: EngineSettings | None = None
        self._servers: RemoteSampler | None = None

    @contextmanager
    def on(self, model: Model, max_gap: float | None = None) -> Iterator[tuple[ModelInfo, Sampler]]:
        """A sampler of the weights as they are now. All ranks enter together, and then need not wait for each other.

        `max_gap` lets servers differ from the trainer by more than they usually may.
        """
        if self.remote:
            remote = self._updated(model, self.remote, max(max_gap or 0, REMOTE_GAP))
            yield remote.model, remote
            return
        advice = "Lower engine.pool_tokens or engine.max_pass_tokens, or sample on other servers (engine.remote)."
        with memory.advising("sampling", advice):
            whole = model.for_sampling()
            self._chosen = self._chosen or self._choose(model, whole)
            engine = Engine(whole, self._chosen)
            try:
                yield model, engine
            finally:
                engine.release()

    def _choose(self, model: Model, whole: Model) -> EngineSettings:
        """Timing and free memory vary, so the choice is made once for a run and all its ranks."""
        ranks = model.mesh.world
        trained = sum(local(each).nbytes for each in model.network.parameters() if each.requires_grad)
        reserved = self.spare_copies * trained
        if model.shards and model.shards.mesh.sharding.offload and model.device.type != "cpu":
            reserved = 0
        sharing = ranks.per_node if model.device.type == "cpu" else 1
        pool = max(min(ranks.gather(pool_tokens(whole, reserved * sharing))) // sharing, 1)
        choices = ranks.on_first(
            partial(self._remember, lambda: {"kernel": choose_kernel(whole.network), "pool_tokens": pool})
        )
        return self._settings.replace(**choices | self._settings.model_dump(exclude_defaults=True))

    def _updated(self, model: Model, settings: Remote, max_gap: float) -> RemoteSampler:
        def connect() -> None:
            self._servers = self._servers or RemoteSampler(model, settings, training=True)

        model.mesh.world.together(connect)
        ranks, exchange, sampler = model.mesh.world, self._exchange, self._servers
        assert exchange is not None and sampler is not None
        model.save_for_servers(exchange)
        ranks.on_first(lambda: sampler.push(exchange))
        ranks.on_first(lambda: files.remove(exchange))
        sampling = model.sampling.replace(temperature=model.sampling.temperature or 1.0)
        request = Request(_PROBE, model.tokenizer.encode_prompt(_PROBE, model.prompt), sampling)
        score = partial(passes.score, model, max_tokens=_PROBE_PASS_TOKENS)
        ranks.together(lambda: sampler.probe(request, score, max_gap))
        return sampler
