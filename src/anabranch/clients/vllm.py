"""vLLM, through `/v1/completions`. Its routes for new weights exist under `VLLM_SERVER_DEV_MODE=1`."""

from contextlib import suppress
from pathlib import Path

from anabranch.clients.backend import (
    Backend,
    Completion,
    CompletionRequest,
    is_narrowed,
    parse_completion,
    sampling_fields,
)
from anabranch.clients.http import HttpClient, NoReplyError, RefusedError
from anabranch.core.settings import Decoding
from anabranch.core.trace import LogprobKind
from anabranch.errors import AnabranchError

_LARGEST_BIAS = 100
_RESUME_RETRIES = 2


class Vllm(Backend):
    kind = "vllm"
    _processed_logprobs = False

    def complete(self, client: HttpClient, request: CompletionRequest) -> Completion:
        return self._post(client, request, dict.fromkeys(request.banned, -_LARGEST_BIAS))

    def logprob_kind(self, decoding: Decoding) -> LogprobKind:
        if not self._processed_logprobs:
            return "raw"
        return "narrowed" if decoding.temperature and is_narrowed(decoding) else "tempered"

    def detokenize(self, client: HttpClient, ids: list[int]) -> str:
        return self.address.call(client, "/detokenize", {"model": self.name, "tokens": ids})["prompt"]

    def prepare(self, client: HttpClient, training: bool) -> None:
        if training:
            self._resume(client)  # A push that was cut off leaves the server paused.
        # A token that a bias forces has log-probability 0 only if the server reports it after the biases.
        request = CompletionRequest(self.tokenizer.encode("1"), 1, frozenset(), frozenset(), Decoding(), seed=0)
        try:
            [(_, logprob)] = self._post(client, request, {self.tokenizer.grammar.ends[0]: _LARGEST_BIAS})
        except NoReplyError as error:
            if "paused" in error.detail:
                error.detail += " If a run was cut off, run it again, or POST to /resume."
            raise
        self._processed_logprobs = abs(logprob) < 1e-4
        if training and not self._processed_logprobs:
            raise AnabranchError(
                f"The vLLM at {self.address} reports log-probabilities from before the bans and the temperature, and "
                "training needs those that it sampled from. Start it with --logprobs-mode processed_logprobs."
            )

    def load_weights(self, client: HttpClient, folder: Path) -> None:
        try:
            # Without `wait`, the requests of the server's other clients would be aborted.
            self.address.call(client, "/pause?mode=wait", {})
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            self.address.call(client, "/collective_rpc", reload)
            # An empty reply does not say whether it worked, so the probe must find out.
            reset = self.address.call(client, "/reset_prefix_cache", {})
            if reset and not reset.get("success", True):
                raise NoReplyError("prefix cache still in use")
        except Exception:
            with suppress(NoReplyError, AnabranchError):  # A second error would hide the cause.
                self._resume(client)
            raise
        self._resume(client)

    def _resume(self, client: HttpClient) -> None:
        """A paused server refuses all its clients, so this tries again even where other requests get no retries."""
        try:
            client.retry(lambda: self.address.call(client, "/resume", {}), _RESUME_RETRIES)
        except RefusedError as refusal:
            raise RefusedError(f"{refusal} To take new weights, vLLM needs VLLM_SERVER_DEV_MODE=1.") from None

    def _post(self, client: HttpClient, request: CompletionRequest, biases: dict[int, int]) -> Completion:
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
            "stream": request.streams,
            "logprobs": 0,
            "return_token_ids": True,
            # The server's tokenizer may be older than the tags, and unable to spell them.
            "return_tokens_as_token_ids": True,
        }
        for reply in self.address.replies(client, "/v1/completions", body):
            [choice] = reply["choices"]
            if choice["finish_reason"] not in ("stop", "length", None):
                raise NoReplyError("aborted generation")
            yield from parse_completion(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))
            if choice["finish_reason"]:
                return
