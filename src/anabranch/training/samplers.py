"""Gives a sampler the weights that are being trained. An engine gets a whole copy, and servers get files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from anabranch.clients.backend import MAX_GAP
from anabranch.clients.remote_sampler import RemoteSampler
from anabranch.clients.weight_check import PROBE, mean_gaps, probe_request
from anabranch.core import scoring
from anabranch.core.progress import log
from anabranch.core.settings import EngineSettings, Remote
from anabranch.distributed.link import Link
from anabranch.engine.engine import Engine
from anabranch.engine.request import ModelInfo, Sampler
from anabranch.errors import AnabranchError
from anabranch.model.model import Model
from anabranch.model.shards import local
from anabranch.storage import files
from anabranch.training import memory, passes
from anabranch.training.sampling_ranks import SAMPLING_ADVICE, EngineChoices, SamplingRanks, engine_choices

_PROBE_PASS_TOKENS = 2048


class Samplers:
    """Opens the samplers of one stage or evaluation.

    `exchange` is a folder that the servers can read. `remember` returns the kernel and the size of the KV pool that the
    stage has stored, or else chooses and stores them. That happens when it first samples, so any teacher or reference
    policy is in memory by then. With a `link`, the ranks at its other end do the sampling.
    """

    def __init__(
        self,
        settings: EngineSettings,
        exchange: Path | None = None,
        remember: Callable[[Callable[[], EngineChoices]], EngineChoices] = lambda choose: choose(),
        link: Link | None = None,
    ) -> None:
        self.remote = settings.remote
        self.are_apart = bool(settings.remote or link)
        """Whether they can sample while this rank trains."""
        self.optimizer: torch.optim.Optimizer | None = None
        """The stage's, once it has one. Until AdamW's two moments exist, the pool leaves room for them."""
        self._link = link
        self._ranks: SamplingRanks | None = None
        self._servers_gap = 0.0
        self._settings = settings
        self._exchange = exchange
        self._remember = remember
        self._engine_settings: EngineSettings | None = None
        self._servers: RemoteSampler | None = None

    @contextmanager
    def on(self, model: Model, max_gap: float | None = None) -> Iterator[tuple[ModelInfo, Sampler]]:
        """A sampler of the weights as they are now. All ranks enter together, and then need not wait for each other.

        `max_gap` lets servers differ more from the trainer.
        """
        if self.remote:
            servers = self._update_servers(model, self.remote, max(max_gap or 0, MAX_GAP))
            yield servers.model, servers
            return
        if self._link:
            yield model, self._update_ranks(model, self._link)
            return
        with memory.advising("sampling", SAMPLING_ADVICE):
            unsharded = model.for_sampling()
            if self._engine_settings is None:
                own = engine_choices(unsharded, self._reserved_bytes(model))
                self._engine_settings = self._settle(model, model.mesh.world.gather(own))
            engine = Engine(unsharded, self._engine_settings)
            try:
                yield model, engine
            finally:
                engine.release()

    def probe(self, model: Model, sampler: Sampler) -> float:
        """How far an open sampler is from the trainer, on a short response. All ranks call it together."""
        if self.remote:
            return self._servers_gap
        world, request = model.mesh.world, probe_request(model)
        count = self._link.samplers if self._link else 1  # Each sampling rank gets a problem of its own.
        requests = [replace(request, problem=replace(PROBE, id=str(rank))) for rank in range(count)]
        if self._link and not world.first:  # Only the first rank can ask them.
            requests = []
        with world.failing_together():
            groups = [[trace] for _, trace in sampler.sample(requests)]
        gaps = mean_gaps(groups, partial(_score, model))
        return torch.tensor([gap for own in world.gather(gaps) for gap in own]).max().item()

    def leave_on_servers(self, model: Model) -> None:
        """Give any servers a run's final weights. The run is complete without that, so a failure is only a warning."""
        if self.remote:
            try:
                self._update_servers(model, self.remote, MAX_GAP)
            except AnabranchError as error:
                log.warning(f"The run is complete, but the servers may not hold its final weights. {error}")

    def _reserved_bytes(self, model: Model) -> int:
        """What this rank's training has yet to allocate on its device."""
        is_elsewhere = model.mesh.sharding.offload and model.device.type != "cpu"
        if is_elsewhere or (self.optimizer and self.optimizer.state):
            return 0
        return 2 * sum(local(each).nbytes for each in model.network.parameters() if each.requires_grad)

    def _settle(self, model: Model, by_rank: list[EngineChoices]) -> EngineSettings:
        """Free memory varies, so the choices of the rank that has the least are stored for the whole stage."""

        def choose() -> EngineChoices:
            choices = min(by_rank, key=lambda each: each["pool_tokens"])
            # Such a pool is not stored, since the stage would then never get a larger one.
            if choices["pool_tokens"] < model.sampling.max_tokens and not self._settings.pool_tokens:
                raise AnabranchError(
                    "Out of memory while making room for one response. Lower max_tokens, or set sharding.samplers. "
                    "`run --dry-run` estimates the need."
                )
            return choices

        choices = model.mesh.world.on_first(lambda: self._remember(choose))
        return self._settings.replace(**choices | self._settings.model_dump(exclude_defaults=True))

    def _update_ranks(self, model: Model, link: Link) -> SamplingRanks:
        self._ranks = ranks = self._ranks or SamplingRanks(link, model)
        ranks.push()
        ranks.settings = self._engine_settings = self._engine_settings or self._settle(model, ranks.choices())
        return ranks

    def _update_servers(self, model: Model, settings: Remote, max_gap: float) -> RemoteSampler:
        """Send them the weights, and check on a short response that they now agree with the trainer."""
        ranks = model.mesh.world

        def connect() -> None:
            self._servers = self._servers or RemoteSampler(model, settings, training=True)

        ranks.together(connect)
        servers, exchange = self._servers, self._exchange
        assert servers is not None and exchange is not None
        model.save_for_servers(exchange)
        servers.pushed = ranks.on_first(lambda: _push(servers, exchange))
        request = probe_request(model)
        self._servers_gap = max(ranks.together(lambda: servers.probe(request, partial(_score, model), max_gap)))
        return servers


def _score(model: Model, examples: list[scoring.Example]) -> list[Tensor]:
    """Ranks that split the layers must make the same passes, so they all score each one's examples in turn."""
    model.mesh.world.together(lambda: None)  # A rank whose servers gave it nothing to score reports that here.
    peers = model.mesh.tensor
    by_rank = [passes.score(model, share, _PROBE_PASS_TOKENS) for share in peers.gather(examples)]
    return by_rank[peers.rank]


def _push(servers: RemoteSampler, folder: Path) -> list[int]:
    try:
        servers.push(folder)
        return servers.pushed
    finally:
        files.remove(folder)
