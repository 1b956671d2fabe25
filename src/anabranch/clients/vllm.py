"""vLLM, through `/v1/completions`. Its routes for new weights exist under `VLLM_SERVER_DEV_MODE=1`."""

from pathlib import Path
from typing import Any

from anabranch.clients.backend import Order, Piece, Refusal, Server, checked, is_narrowed
from anabranch.clients.http import Caller, Transient
from anabranch.core.settings import Decoding
from anabranch.core.trace import LogprobKind
from anabranch.errors import AnabranchError

_LARGEST_BIAS = 100


class Vllm(Server):
    kind = "vllm"
    _processed = False

    def write(self, caller: Caller, order: Order) -> Piece:
        return checked(self._complete(caller, order, dict.fromkeys(order.banned, -_LARGEST_BIAS)))

    def logprob_kind(self, decoding: Decoding) -> LogprobKind:
        if not self._processed:
            return "raw"
        return "narrowed" if decoding.temperature and is_narrowed(decoding) else "tempered"

    def text_of(self, caller: Caller, ids: list[int]) -> str:
        return self.address.call(caller, "/detokenize", {"model": self.name, "tokens": ids})["prompt"]

    def examine(self, caller: Caller) -> None:
        """Only a log-probability that is taken after the biases is 0 for a token that a bias forces."""
        order = Order(self.tokenizer.encode("1"), 1, frozenset(), frozenset(), Decoding(), seed=0)
        [(_, logprob)] = self._complete(caller, order, {self.tokenizer.grammar.ends[0]: _LARGEST_BIAS})
        self._processed = abs(logprob) < 1e-4

    def check_trainable(self) -> None:
        if not self._processed:
            raise AnabranchError(
                f"The vLLM at {self.address} reports log-probabilities from before the bans and the temperature, and "
                "training needs those that it sampled from. Start it with --logprobs-mode processed_logprobs."
            )

    def load(self, caller: Caller, folder: Path) -> None:
        try:
            self._reload(caller, folder)
        except Refusal as refusal:
            raise Refusal(f"{refusal} To take new weights, vLLM needs VLLM_SERVER_DEV_MODE=1.") from None

    def _reload(self, caller: Caller, folder: Path) -> None:
        try:
            # Without `wait`, the requests of the server's other clients would be aborted.
            self.address.call(caller, "/pause?mode=wait", {})
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            self.address.call(caller, "/collective_rpc", reload)
            # An empty reply says nothing either way, and leaves it to the probe.
            if not (self.address.call(caller, "/reset_prefix_cache", {}) or {}).get("success", True):
                raise Transient("prefix cache still in use")
        finally:
            self.address.call(caller, "/resume", {})

    def _complete(self, caller: Caller, order: Order, biases: dict[int, int]) -> list[Any]:
        body = {
            "model": self.name,
            "prompt": order.context,
            "max_tokens": order.tokens,
            "stop_token_ids": sorted(order.stops),
            "logit_bias": biases,
            "seed": order.seed,
            "temperature": order.decoding.temperature,
            "top_k": order.decoding.top_k,
            "top_p": order.decoding.top_p,
            "min_p": 0,
            "repetition_penalty": 1,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "watermarking": False,
            "logprobs": 0,
            "return_token_ids": True,
            # The server's tokenizer may be older than the tags, and unable to spell them.
            "return_tokens_as_token_ids": True,
        }
        choice = self.address.call(caller, "/v1/completions", body)["choices"][0]
        if choice["finish_reason"] not in ("stop", "length"):
            raise Transient("aborted generation")
        return list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))
