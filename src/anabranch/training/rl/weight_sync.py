"""Gives a sampler the weights that are being trained. The local engine gets a whole copy, and servers get files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from anabranch.clients.backend import MAX_GAP
from anabranch.clients.remote_sampler import RemoteSampler
from anabranch.clients.weight_check import PROBE
from anabranch.core.progress import log
from anabranch.core.settings import EngineSettings, Remote
from anabranch.distributed.sharding import local
from anabranch.engine.engine import Engine, pool_tokens
from anabranch.engine.request import ModelInfo, Request, Sampler
from anabranch.errors import AnabranchError
from anabranch.model.inference import choose_kernel
from anabranch.model.model import Model
from anabranch.storage import files
from anabranch.training import memory, passes

EngineChoices = dict[str, Any]

REMOTE_GAP = MAX_GAP
_PROBE_PASS_TOKENS = 2048


class Samplers:
    """Opens the samplers of one stage or evaluation.

    `exchange` is a folder that the servers can read. `remember` returns the kernel and the size of the KV pool that a
    run has stored, or else chooses and stores them. The pool leaves room for `spare_copies` of the trained weights,
    which AdamW and a reference policy need.
    """

    def __init__(
        self,
        settings: EngineSettings,
        exchange: Path | None = None,
        remember: Callable[[Callable[[], EngineChoices]], EngineChoices] = lambda choose: choose(),
        spare_copies: int = 2,
    ) -> None:
        self.remote = settings.remote
        self._settings = settings
        self._exchange = exchange
        self._remember = remember
        self._spare_copies = spare_copies
        self._engine_settings: EngineSettings | None = None
        self._servers: RemoteSampler | None = None

    @contextmanager
    def on(
        self, model: Model, max_gap: float | None = None, allocated_copies: int = 0
    ) -> Iterator[tuple[ModelInfo, Sampler]]:
        """A sampler of the weights as they are now. All ranks enter together, and then need not wait for each other.

        `max_gap` lets servers differ more from the trainer. `allocated_copies` of the spare copies exist already.
        """
        if self.remote:
            servers = self._update_servers(model, self.remote, max(max_gap or 0, REMOTE_GAP))
            yield servers.model, servers
            return
        advice = "Lower engine.pool_tokens or engine.max_pass_tokens, or sample on other servers (engine.remote)."
        with memory.advising("sampling", advice):
            unsharded = model.for_sampling()
            if self._engine_settings is None:
                self._engine_settings = self._choose(model, unsharded, max(self._spare_copies - allocated_copies, 0))
            engine = Engine(unsharded, self._engine_settings)
            try:
                yield model, engine
            finally:
                engine.release()

    def leave_on_servers(self, model: Model) -> None:
        """Give any servers a run's final weights. The run is complete without that, so a failure is only a warning."""
        if self.remote:
            try:
                self._update_servers(model, self.remote, REMOTE_GAP)
            except AnabranchError as error:
                log.warning(f"The run is complete, but the servers may not hold its final weights. {error}")

    def _choose(self, model: Model, unsharded: Model, copies: int) -> EngineSettings:
        """Timing and free memory vary, so the choice is made once for a run and all its ranks."""
        ranks = model.mesh.world
        on_cpu = model.device.type == "cpu"
        reserved = copies * sum(local(each).nbytes for each in model.network.parameters() if each.requires_grad)
        if model.mesh.sharding.offload and not on_cpu:
            reserved = 0
        ranks_on_device = ranks.per_node if on_cpu else 1
        free_tokens = min(ranks.gather(pool_tokens(unsharded, reserved * ranks_on_device)))

        def choose() -> EngineChoices:
            return {"kernel": choose_kernel(unsharded.network), "pool_tokens": max(free_tokens // ranks_on_device, 1)}

        choices = ranks.on_first(lambda: self._remember(choose))
        return self._settings.replace(**choices | self._settings.model_dump(exclude_defaults=True))

    def _update_servers(self, model: Model, settings: Remote, max_gap: float) -> RemoteSampler:
        """Send them the weights, and check on a short response that they now agree with the trainer."""
        ranks = model.mesh.world

        def connect() -> None:
            self._servers = self._servers or RemoteSampler(model, settings, training=True)

        ranks.together(connect)
        servers, exchange = self._servers, self._exchange
        assert servers is not None and exchange is not None
        model.save_for_servers(exchange)
        ranks.on_first(lambda: _push(servers, exchange))
        sampling = model.sampling.replace(temperature=model.sampling.temperature or 1.0)
        request = Request(PROBE, model.tokenizer.encode_prompt(PROBE, model.prompt), sampling)
        score = partial(passes.score, model, max_tokens=_PROBE_PASS_TOKENS)
        ranks.together(lambda: servers.probe(request, score, max_gap))
        return servers


def _push(servers: RemoteSampler, folder: Path) -> None:
    try:
        servers.push(folder)
    finally:
        files.remove(folder)
