"""SGLang, through its own `/generate`. It takes new weights only if it was started with `--admin-api-key`."""

from contextlib import suppress
from pathlib import Path

from anabranch.clients.backend import Backend, Completion, CompletionRequest, parse_completion, sampling_fields
from anabranch.clients.http import HttpClient, NoReplyError, RefusedError
from anabranch.core.settings import Decoding
from anabranch.core.trace import LogprobKind

_BAN = -1e9  # SGLang refuses an infinite bias.
_MARGIN = 6  # SGLang keeps this many tokens of its context free.


class Sglang(Backend):
    kind = "sglang"
    _needs_seeds = True

    def complete(self, client: HttpClient, request: CompletionRequest) -> Completion:
        parameters = {
            "max_new_tokens": request.max_tokens,
            "stop_token_ids": sorted(request.stops),
            "no_stop_trim": True,
            "logit_bias": dict.fromkeys(request.banned, _BAN),
            "sampling_seed": request.seed if self._needs_seeds else None,
            "top_k": request.decoding.top_k or -1,
            **sampling_fields(request.decoding),
        }
        body = {"input_ids": request.prompt_ids, "sampling_params": parameters, "return_logprob": True}
        body |= {"stream": request.streams, "watermark": {"enabled": False}}
        seen = 0
        for reply in self.address.replies(client, "/generate", body):
            about = reply["meta_info"]
            finish, rows, total = about["finish_reason"], about["output_token_logprobs"], about["completion_tokens"]
            if finish and finish["type"] not in ("stop", "length"):
                raise NoReplyError("aborted generation")
            # By default an event repeats the rows of those before it.
            yield from parse_completion((token, logprob) for logprob, token, *_ in rows[len(rows) + seen - total :])
            seen = total
            if finish:
                return

    def logprob_kind(self, decoding: Decoding) -> LogprobKind:
        return "tempered"

    def detokenize(self, client: HttpClient, ids: list[int]) -> str:
        return self.address.call(client, "/detokenize", {"tokens": ids, "skip_special_tokens": False})["text"]

    def prepare(self, client: HttpClient, training: bool) -> None:
        self.context = self.context and self.context - _MARGIN
        # One seed slows its whole batch down. But a deterministic server gives all unseeded requests the same one, so
        # that sibling paths would be alike, and a server that does not say what it is may be deterministic.
        with suppress(RefusedError):
            self._needs_seeds = self.address.call(client, "/server_info").get("enable_deterministic_inference", True)

    def load_weights(self, client: HttpClient, folder: Path) -> None:
        body = {"model_path": str(folder), "flush_cache": True}
        reply = self.address.call(client, "/update_weights_from_disk", body, admin=True)
        if not reply["success"]:
            raise NoReplyError("weights not replaced", self.address.admin_key.printable(reply.get("message", "")))
