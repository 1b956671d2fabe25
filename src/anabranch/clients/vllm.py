"""vLLM, through `/v1/completions`. Its routes for new weights exist under `VLLM_SERVER_DEV_MODE=1`."""

from pathlib import Path
from typing import Any

from anabranch.clients.backend import (
    Backend,
    Completion,
    CompletionRequest,
    RefusedError,
    is_narrowed,
    parse_completion,
    sampling_fields,
)
from anabranch.clients.http import HttpClient, TransientError
from anabranch.core.settings import Decoding
from anabranch.core.trace import LogprobKind
from anabranch.errors import AnabranchError

_LARGEST_BIAS = 100


class Vllm(Backend):
    kind = "vllm"
    _processed_logprobs = False

    def complete(self, client: HttpClient, request: CompletionRequest) -> Completion:
        return parse_completion(self._post(client, request, dict.fromkeys(request.banned, -_LARGEST_BIAS)))

    def logprob_kind(self, decoding: Decoding) -> LogprobKind:
        if not self._processed_logprobs:
            return "raw"
        return "narrowed" if decoding.temperature and is_narrowed(decoding) else "tempered"

    def detokenize(self, client: HttpClient, ids: list[int]) -> str:
        return self.address.call(client, "/detokenize", {"model": self.name, "tokens": ids})["prompt"]

    def detect_options(self, client: HttpClient) -> None:
        """Force a token with a bias. Its log-probability is 0 only if the server reports it after the biases."""
        request = CompletionRequest(self.tokenizer.encode("1"), 1, frozenset(), frozenset(), Decoding(), seed=0)
        [(_, logprob)] = self._post(client, request, {self.tokenizer.grammar.ends[0]: _LARGEST_BIAS})
        self._processed_logprobs = abs(logprob) < 1e-4

    def check_trainable(self) -> None:
        if not self._processed_logprobs:
            raise AnabranchError(
                f"The vLLM at {self.address} reports log-probabilities from before the bans and the temperature, and "
                "training needs those that it sampled from. Start it with --logprobs-mode processed_logprobs."
            )

    def load_weights(self, client: HttpClient, folder: Path) -> None:
        try:
            self._reload(client, folder)
        except RefusedError as refusal:
            raise RefusedError(f"{refusal} To take new weights, vLLM needs VLLM_SERVER_DEV_MODE=1.") from None

    def _reload(self, client: HttpClient, folder: Path) -> None:
        try:
            # Without `wait`, the requests of the server's other clients would be aborted.
            self.address.call(client, "/pause?mode=wait", {})
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            self.address.call(client, "/collective_rpc", reload)
            # An empty reply does not say whether it worked, so the probe must find out.
            reset = self.address.call(client, "/reset_prefix_cache", {})
            if reset and not reset.get("success", True):
                raise TransientError("prefix cache still in use")
        finally:
            self.address.call(client, "/resume", {})

    def _post(self, client: HttpClient, request: CompletionRequest, biases: dict[int, int]) -> list[Any]:
        body = {
            "model": self.name,
            "prompt": request.prompt_ids,
            "max_tokens": request.max_tokens,
            "stop_token_ids": sorted(request.stops),
            "logit_bias": biases,
            "seed": request.seed,
            "top_k": request.decoding.top_k,
            **sampling_fields(request.decoding),
            "watermarking": False,
            "logprobs": 0,
            "return_token_ids": True,
            # The server's tokenizer may be older than the tags, and unable to spell them.
            "return_tokens_as_token_ids": True,
        }
        choice = self.address.call(client, "/v1/completions", body)["choices"][0]
        if choice["finish_reason"] not in ("stop", "length"):
            raise TransientError("aborted generation")
        return list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))
