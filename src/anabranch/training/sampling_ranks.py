"""Ranks that only sample. The first training rank sends them weights and requests, and each runs an engine."""

import io
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch

from anabranch.core.settings import EngineSettings
from anabranch.core.trace import Trace
from anabranch.distributed import interrupts
from anabranch.distributed.link import Link
from anabranch.distributed.mesh import Mesh
from anabranch.distributed.ranks import Ranks
from anabranch.engine.engine import Engine, pool_tokens
from anabranch.engine.request import Request
from anabranch.errors import AnabranchError
from anabranch.kernels.cpu import allocators
from anabranch.model import lora
from anabranch.model.inference import choose_kernel
from anabranch.model.model import Model
from anabranch.tools.toolbox import Toolbox
from anabranch.training import memory

EngineChoices = dict[str, Any]

SAMPLING_ADVICE = "Lower engine.pool_tokens or engine.max_pass_tokens, or sample on other servers (engine.remote)."
_REQUESTS_AT_ONCE = 4096  # For each rank. An evaluation that is cut short loses at most these.


def engine_choices(model: Model, reserved_bytes: int = 0) -> EngineChoices:
    """The kernel and the size of the KV pool that suit this rank."""
    return {"kernel": choose_kernel(model.network), "pool_tokens": pool_tokens(model, reserved_bytes)}


class _End(NamedTuple):
    outcome: Any


class _Sampler:
    """What one sampling rank holds. Each question is one of these methods."""

    def __init__(self, link: Link, device: torch.device) -> None:
        self._link = link
        self._device = device
        self._engine: Engine | None = None

    def take_model(self, saved: bytes, is_adapted: bool) -> None:
        self._drop_engine()
        self._model: Model = torch.load(io.BytesIO(saved), self._device, weights_only=False)
        network = self._model.network
        empty = {name: torch.empty_like(each, device=self._device) for name, each in network.named_parameters()}
        self._network = network.with_weights(empty)
        self._is_adapted = is_adapted

    def take_weights(self) -> None:
        self._drop_engine()
        for weight in self._network.parameters():
            self._link.broadcast(weight.data)
        self._model.network = lora.with_plain_embeddings(self._network) if self._is_adapted else self._network

    def choose(self) -> EngineChoices:
        return engine_choices(self._model)

    def sample(self, requests: list[Request], settings: EngineSettings, interruptible: bool) -> list[Trace]:
        self._engine = self._engine or Engine(self._model, settings)
        with interrupts.allowed() if interruptible else nullcontext():
            traces = dict(self._engine.sample(requests))
        return [traces[request] for request in requests]

    def _drop_engine(self) -> None:
        if self._engine:
            self._engine.release()
        self._engine = None


def serve(mesh: Mesh) -> Any:
    """Answer the first rank until the run ends. Return what the run returns, or raise what it raises."""
    assert mesh.link is not None
    allocators.tune(mesh.link, with_arena=False)
    sampler = _Sampler(mesh.link, mesh.device)
    with interrupts.deferred():
        while not isinstance(question := mesh.link.question(), _End):
            try:
                with memory.advising("sampling", SAMPLING_ADVICE):
                    answer = question(sampler)
            except (AnabranchError, interrupts.Stopped) as error:
                answer = error
            mesh.link.answer(answer)
    return _unless_error(question.outcome)


def served(mesh: Mesh, work: Callable[[], Any]) -> Any:
    """Do the work on a training rank, and then let any sampling ranks go."""
    try:
        outcome = work()
    except (AnabranchError, interrupts.Stopped) as error:
        if not mesh.world.all_raise(error):
            raise
        outcome = error
    if mesh.link and mesh.world.first:
        mesh.link.ask([_End(outcome)] * mesh.link.samplers)
    return _unless_error(outcome)


def _unless_error(outcome: Any) -> Any:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def _check_sendable(toolbox: Toolbox | None) -> None:
    try:
        pickle.dumps(toolbox)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise AnabranchError(
            f"Tools run on the sampling ranks, so each must be defined at the top level of a file ({error})."
        ) from None


class SamplingRanks:
    """A `Sampler` for one model. All training ranks `push` together, and only the first may have anything to sample."""

    def __init__(self, link: Link, model: Model) -> None:
        self.settings = EngineSettings()
        self._link = link
        self._model = model
        empty = model.holding({name: weight.to("meta") for name, weight in model.whole_weights(for_sampling=True)})
        torch.save(empty, saved := io.BytesIO())
        take = partial(_Sampler.take_model, saved=saved.getvalue(), is_adapted=bool(model.adapter))
        model.mesh.world.on_first(lambda: self._ask_all(take))

    def push(self) -> None:
        """The weights go one at a time, so no training rank needs room for them all."""
        world = self._model.mesh.world
        with interrupts.deferred():
            if world.first:
                self._link.ask([_Sampler.take_weights] * self._link.samplers)
            for _, weight in self._model.whole_weights(for_sampling=True):
                if world.first:
                    self._link.broadcast(weight.contiguous())
            world.on_first(self._answers)

    def choices(self) -> list[EngineChoices]:
        return self._model.mesh.world.on_first(lambda: self._ask_all(_Sampler.choose))

    def sample(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Trace]]:
        """A signal cuts it short only in the main thread. Any other samples for a step that must then be saved."""
        count, pending = self._link.samplers, iter(requests)
        interruptible = threading.current_thread() is threading.main_thread()
        while batch := list(islice(pending, count * _REQUESTS_AT_ONCE)):
            _check_sendable(batch[0].problem.toolbox)
            shares = [Ranks(rank, count).share(batch, lambda request: request.problem.id) for rank in range(count)]
            sampling = partial(_Sampler.sample, settings=self.settings, interruptible=interruptible)
            answers = self._ask([partial(sampling, requests=share) for share in shares])
            for share, traces in zip(shares, answers, strict=True):
                yield from zip(share, traces, strict=True)
            interrupts.check()

    def _ask_all(self, question: Callable[[_Sampler], Any]) -> list[Any]:
        return self._ask([question] * self._link.samplers)

    def _ask(self, questions: Sequence[Callable[[_Sampler], Any]]) -> list[Any]:
        with interrupts.deferred():  # Otherwise an answer would be left for the next question.
            self._link.ask(questions)
            return self._answers()

    def _answers(self) -> list[Any]:
        return [*map(_unless_error, self._link.answers())]
