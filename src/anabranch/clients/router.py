"""Spreads requests over several servers of the same model, and moves work away from those that fail."""

import re
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from anabranch.clients import http
from anabranch.clients.backend import Address, Backend
from anabranch.clients.http import HttpClient, NoReplyError, RefusedError
from anabranch.clients.keys import ApiKey
from anabranch.clients.llama_cpp import LlamaCpp
from anabranch.clients.remote_model import ServedModel
from anabranch.clients.sglang import Sglang
from anabranch.clients.threads import as_finished
from anabranch.clients.vllm import Vllm
from anabranch.core.progress import log
from anabranch.core.settings import Remote, suggest
from anabranch.errors import AnabranchError

_REST_SECONDS = 10
_TOKENS_COMPARED = 200

Result = TypeVar("Result")
Work = Callable[[HttpClient, Backend], Result]


@dataclass(eq=False)
class Replica:
    """One of the servers, and its health."""

    address: Address
    admitted: bool
    """Whether it may be sampled. In training, it must have passed a probe since it was last out of reach."""
    backend: Backend | None = None
    """This is None until the server has said what it serves, and again once it has been out of reach."""
    in_flight: int = 0
    error: NoReplyError | None = None
    """How its last request failed, if it did."""
    failed_at: float = 0


class Router:
    """`check` is run on each server when it is first reached, and again whenever it has been out of reach."""

    def __init__(self, model: ServedModel, settings: Remote, training: bool, check: Work[None] | None) -> None:
        self._check = check
        self._model = model
        self._settings = settings
        self._training = training
        key = ApiKey.read(settings)
        admin_key = ApiKey.read(settings, "admin_key_variable")
        admin_key = admin_key._replace(value=admin_key.value or key.value)
        urls = map(http.parse_address, settings.urls)
        roots = dict.fromkeys(url.copy_with(path=url.path.rstrip("/").removesuffix("/v1") or "/") for url in urls)
        self.replicas = [Replica(Address(url, key, admin_key), admitted=not training) for url in roots]
        self._room = threading.Condition()
        self._first: Backend | None = None
        self._last_for: WeakKeyDictionary[object, Replica] = WeakKeyDictionary()
        """The server that each response last used."""

    def run(self, client: HttpClient, work: Work[Result], response: object) -> Result:
        """Do `work` on one of the servers, with retries. An attempt fails only when it has failed on all of them."""

        def attempt() -> Result:
            untried = list(self.replicas)
            last_error = NoReplyError("no server")
            while replica := self._acquire(client, untried, self._last_for.get(response)):
                untried.remove(replica)
                self._last_for[response] = replica
                try:
                    return self._run_on(client, replica, work)
                except NoReplyError as error:
                    last_error = error
                finally:
                    with self._room:
                        replica.in_flight -= 1
                        self._room.notify_all()
            # Only a probe admits a server again, so with none admitted a retry would not help.
            raise last_error if any(replica.admitted for replica in self.replicas) else self._none_left()

        try:
            return client.retry(attempt)
        except NoReplyError:
            raise self._none_left() from None

    def run_on_all(self, work: Work[Result], replicas: Sequence[Replica] = ()) -> dict[Replica, Result]:
        """Do `work` on the replicas at once, by default on all. Those that fail are left out, unless all of them do."""
        replicas = replicas or self.replicas
        results: dict[Replica, Result] = {}

        def run_on(replica: Replica) -> None:
            attempt = partial(self._run_on, client, replica, work)
            # A server that was gone already gets a single try, or every training step would wait for its retries.
            gone = replica.error and replica.backend is None and any(other.backend for other in self.replicas)
            try:
                results[replica] = attempt() if gone else client.retry(attempt)
            except NoReplyError:
                replica.admitted = not self._training

        # A server may drop a connection after an error, just as the next request starts on it.
        with HttpClient(self._settings, keep_alive=False) as client:
            list(as_finished(run_on, replicas, len(replicas)))
        if not results:
            raise self._none_left()
        for replica in replicas:
            if replica not in results:
                log.warning(f"Going on without {replica.address} for now ({replica.error}).")
        return {replica: results[replica] for replica in replicas if replica in results}

    def _acquire(self, client: HttpClient, replicas: Sequence[Replica], preferred: Replica | None) -> Replica | None:
        """Wait for room on the preferred replica, which has the prompt cached, or else on the least busy one."""
        with self._room:
            while not client.stopped.is_set():
                admitted = [each for each in replicas if each.admitted]
                if not admitted:
                    break
                healthy = [each for each in admitted if not each.error]
                ready = [each for each in healthy or admitted if each.in_flight < self._settings.concurrency]
                # After a rest, a server that failed gets a single request to show that it is back.
                rested = time.monotonic() - _REST_SECONDS
                ready += [each for each in admitted if each.error and not each.in_flight and each.failed_at < rested]
                if ready:
                    replica = min(ready, key=lambda each: (each is not preferred, each.in_flight))
                    replica.in_flight += 1
                    return replica
                self._room.wait()
        return None

    def _run_on(self, client: HttpClient, replica: Replica, work: Work[Result]) -> Result:
        try:
            replica.backend = backend = replica.backend or self._connect(client, replica.address)
            result = work(client, backend)
        except (NoReplyError, *http.BAD_JSON) as error:
            failure = error if isinstance(error, NoReplyError) else NoReplyError(http.MALFORMED)
            if not client.stopped.is_set():
                self._record_failure(replica, failure)
            raise failure from None
        replica.error = None
        return result

    def _record_failure(self, replica: Replica, error: NoReplyError) -> None:
        with self._room:
            if not replica.error and time.monotonic() - replica.failed_at > _REST_SECONDS:
                log.warning(f"A request to {replica.address} failed ({error}).")
            replica.error = error
            replica.failed_at = time.monotonic()
            if error.reason == http.UNREACHABLE:
                replica.backend = None
                replica.admitted = not self._training

    def _none_left(self) -> AnabranchError:
        states = "; ".join(f"{each.address} ({each.error or 'it has not passed the probe'})" for each in self.replicas)
        return AnabranchError(f"No server is usable: {states}. Try again once one is back.")

    def _connect(self, client: HttpClient, address: Address) -> Backend:
        """Ask a server what it is, and refuse one that is not serving this model, as far as that can be told."""
        cards = {card["id"]: card for card in address.call(client, "/v1/models")["data"]}
        wanted = self._settings.served_model
        if wanted and wanted not in cards and not self._training:
            raise AnabranchError(f"The server at {address} has no model '{wanted}'. {suggest(wanted, cards)}")
        # SGLang renames its model after each folder that it loads.
        card: dict[str, Any] = cards.get(wanted) or next(iter(cards.values()), {})
        backend = _backend_class(address, str(card.get("owned_by")))(address, card, self._model.tokenizer)
        with self._room:
            first = self._first = self._first or backend
        if backend.kind != first.kind or (backend.identity != first.identity and not self._training):
            raise AnabranchError(
                f"The servers must be alike, and {first.address} is {first.identity}, while {address} is "
                f"{backend.identity}."
            )
        self._compare_tokens(client, backend)
        backend.prepare(client, self._training)
        if self._check:
            self._check(client, backend)
        return backend

    def _compare_tokens(self, client: HttpClient, backend: Backend) -> None:
        tokenizer = self._model.tokenizer
        if backend.vocab_size is not None and backend.vocab_size < tokenizer.size:
            raise AnabranchError(
                f"The server at {backend.address} has another model: its '{backend.name}' has {backend.vocab_size} "
                f"tokens, and the tokenizer has {tokenizer.size}."
            )
        added = tokenizer.hf.added_tokens_decoder
        stride = tokenizer.size // _TOKENS_COMPARED + 1
        spread = [token for token in range(0, tokenizer.size, stride) if token not in added]
        # Servers differ in how they spell parts of characters, and in the spaces that they put around words.
        ids = [token for token in spread if re.fullmatch(r" ?[A-Za-z0-9]+", tokenizer.hf.decode([token]))]
        # In training only the weights are replaced, so a server's tokenizer may never learn the tags.
        tags = () if self._training else tuple(tokenizer.grammar.tag_of)
        ids += tags
        try:
            found = backend.detokenize(client, ids)
        except RefusedError:
            log.warning(f"The server at {backend.address} does not show its tokens, so its model cannot be checked.")
            return
        if "".join(found.split()) != "".join(tokenizer.hf.decode(ids).split()):
            raise AnabranchError(
                f"The server at {backend.address} has another model: its '{backend.name}' does not have the tokens"
                f"{' and tags' if tags else ''} of {tokenizer.hf.name_or_path or 'this one'}."
            )


def _backend_class(address: Address, owner: str) -> type[Backend]:
    """A server's other front ends add to its name, as in "vllm-frontend-rs"."""
    for backend in (Vllm, Sglang, LlamaCpp):
        if backend.kind.replace(".", "") in re.sub("[^a-z]", "", owner.lower()):
            return backend
    raise AnabranchError(
        f"The server at {address} is not vLLM, SGLang or llama.cpp. Sampling needs one that takes token ids."
    )
