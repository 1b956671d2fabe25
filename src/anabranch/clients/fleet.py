"""Several servers as one: what they serve, which takes the next request, and where work goes when one fails."""

import re
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from anabranch.clients.backend import Address, Refusal, Server
from anabranch.clients.http import BAD_JSON, MALFORMED, UNREACHABLE, Caller, Key, Transient, Workers, parse_address
from anabranch.clients.llama_cpp import LlamaCpp
from anabranch.clients.remote_model import ServedModel
from anabranch.clients.sglang import Sglang
from anabranch.clients.vllm import Vllm
from anabranch.core.progress import log
from anabranch.core.settings import Remote, suggest
from anabranch.errors import AnabranchError

_BY_OWNER: dict[str, type[Server]] = {"vllm": Vllm, "sglang": Sglang, "llamacpp": LlamaCpp}
_REST_SECONDS = 10
_TOKENS_COMPARED = 200

Result = TypeVar("Result")


@dataclass(eq=False)
class Link:
    """One address, and how it has been doing."""

    address: Address
    admitted: bool
    """It may be sampled. In training, that takes a probe since it was last out of reach."""
    server: Server | None = None
    """None until it has said what it serves, and again once it has been out of reach."""
    busy: int = 0
    fault: Transient | None = None
    """How its last request failed, if it did."""
    failed_at: float = 0


class Fleet:
    def __init__(self, model: ServedModel, settings: Remote, training: bool) -> None:
        self._model, self._settings, self._training = model, settings, training
        key, admin = Key.read(settings), Key.read(settings, "admin_key_variable")
        keys = key, Key(admin.variable, admin.value or key.value)
        urls = [
            url.copy_with(path=url.path.rstrip("/").removesuffix("/v1") or "/")
            for url in map(parse_address, settings.urls)
        ]
        self.links = [Link(Address(url, *keys), admitted=not training) for url in dict.fromkeys(urls)]
        self._room = threading.Condition()
        self._first: Server | None = None

    def run(self, caller: Caller, work: Callable[[Server], Result], preferred: Link | None) -> tuple[Link, Result]:
        """Do `work` on one of the servers, with retries. An attempt has failed once it has on all of them."""

        def attempt() -> tuple[Link, Result]:
            untried, fault = list(self.links), Transient("no server")
            while link := self._acquire(caller, untried, preferred):
                untried.remove(link)
                try:
                    return link, self._on(caller, link, work)
                except Transient as error:
                    fault = error
                finally:
                    with self._room:
                        link.busy -= 1
                        self._room.notify_all()
            # Only a probe admits a server again, so waiting would not help.
            raise fault if any(link.admitted for link in self.links) else self._none_left()

        try:
            return caller.persist(attempt)
        except Transient:
            raise self._none_left() from None

    def run_on_all(self, work: Callable[[Caller, Server], Result], links: Sequence[Link] = ()) -> dict[Link, Result]:
        """Do `work` on each of the links at once; by default on all. Those that fail are left out, unless all do."""
        links = links or self.links

        def insist(link: Link) -> list[Result]:
            def attempt() -> Result:
                return self._on(caller, link, lambda server: work(caller, server))

            try:
                # One that was gone already gets a single try, or every training step would wait for its retries.
                gone = link.fault and link.server is None and any(other.server for other in self.links)
                return [attempt() if gone else caller.persist(attempt)]
            except Transient:
                link.admitted = not self._training
                return []

        with Caller(self._settings) as caller:
            workers = Workers(insist, len(links))
            for link in links:
                workers.start(link)
            finished = dict(workers.take() for _ in links)
        if not any(finished.values()):
            raise self._none_left()
        for link in links:
            if not finished[link]:
                log.warning(f"Going on without {link.address} for now ({link.fault}).")
        return {link: result for link in links for result in finished[link]}

    def _acquire(self, caller: Caller, links: Sequence[Link], preferred: Link | None) -> Link | None:
        """Wait for room on the preferred link, which has the context cached, or else on the least busy."""
        with self._room:
            while (usable := [link for link in links if link.admitted]) and not caller.stopped.is_set():
                sound = [link for link in usable if not link.fault]
                ready = [link for link in sound or usable if link.busy < self._settings.concurrency]
                # After a rest, one that failed gets a single request to show that it is back.
                rested = time.monotonic() - _REST_SECONDS
                ready += [link for link in usable if link.fault and not link.busy and link.failed_at < rested]
                if ready:
                    link = preferred if preferred and preferred in ready else min(ready, key=lambda each: each.busy)
                    link.busy += 1
                    return link
                self._room.wait()
        return None

    def _on(self, caller: Caller, link: Link, work: Callable[[Server], Result]) -> Result:
        try:
            try:
                link.server = server = link.server or self._greet(caller, link.address)
                result = work(server)
            except BAD_JSON:
                raise Transient(MALFORMED) from None
        except Transient as fault:
            if not caller.stopped.is_set():
                self._note(link, fault)
            raise
        link.fault = None
        return result

    def _note(self, link: Link, fault: Transient) -> None:
        with self._room:
            if not link.fault and time.monotonic() - link.failed_at > _REST_SECONDS:
                log.warning(f"A request to {link.address} failed ({fault}).")
            link.fault, link.failed_at = fault, time.monotonic()
            if fault.reason == UNREACHABLE:
                link.server, link.admitted = None, not self._training

    def _none_left(self) -> AnabranchError:
        states = "; ".join(f"{link.address} ({link.fault or 'it has not passed the probe'})" for link in self.links)
        return AnabranchError(f"No server is usable: {states}. Run the same command again once one is back.")

    def _greet(self, caller: Caller, address: Address) -> Server:
        """Ask a server what it is, and refuse one that is not serving this model, as far as that can be told."""
        cards = {card["id"]: card for card in address.call(caller, "/v1/models")["data"]}
        wanted = self._settings.served_model
        if wanted and wanted not in cards and not self._training:
            raise AnabranchError(f"The server at {address} has no model '{wanted}'. {suggest(wanted, cards)}")
        # SGLang renames its model after each folder that it is pushed.
        card: dict[str, Any] = cards.get(wanted) or next(iter(cards.values()), {})
        if card.get("owned_by") not in _BY_OWNER:
            raise AnabranchError(
                f"The server at {address} is not vLLM, SGLang or llama.cpp. Sampling needs one that takes token ids."
            )
        server = _BY_OWNER[card["owned_by"]](address, card, self._model.tokenizer)
        with self._room:
            first = self._first = self._first or server
        if server.kind != first.kind or (server.identity != first.identity and not self._training):
            raise AnabranchError(
                f"The servers must be alike, and {first.address} is {first.identity}, while {address} is "
                f"{server.identity}."
            )
        self._compare_tokens(caller, server)
        server.examine(caller)
        if self._training:
            server.check_trainable()
        return server

    def _compare_tokens(self, caller: Caller, server: Server) -> None:
        tokenizer = self._model.tokenizer
        if server.rows is not None and server.rows < tokenizer.size:
            raise AnabranchError(
                f"The server at {server.address} has another model: its '{server.name}' has {server.rows} tokens, and "
                f"the tokenizer has {tokenizer.size}."
            )
        added = tokenizer.hf.added_tokens_decoder
        spread = (
            token for token in range(0, tokenizer.size, tokenizer.size // _TOKENS_COMPARED + 1) if token not in added
        )
        # Servers differ in how they spell parts of characters, and in the spaces that they put around words.
        ids = [token for token in spread if re.fullmatch(r" ?[A-Za-z0-9]+", tokenizer.hf.decode([token]))]
        # In training only the weights are replaced, so a server's tokenizer may never learn the tags.
        ids += () if self._training else tokenizer.grammar.tags
        try:
            found = server.text_of(caller, ids)
        except Refusal:
            log.warning(f"The server at {server.address} does not show its tokens, so its model cannot be checked.")
            return
        if "".join(found.split()) != "".join(tokenizer.hf.decode(ids).split()):
            raise AnabranchError(
                f"The server at {server.address} has another model: its '{server.name}' does not have the tokens"
                f"{' and tags' if tokenizer.grammar.tags and not self._training else ''} of "
                f"{tokenizer.hf.name_or_path or 'this one'}."
            )
