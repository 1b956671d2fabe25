"""SGLang, through its own `/generate`."""

from pathlib import Path

from anabranch.clients.backend import Order, Piece, Server, checked
from anabranch.clients.http import Caller, Transient
from anabranch.core.settings import Decoding
from anabranch.core.trace import LogprobKind

# It refuses an infinite bias.
_BAN = -1e9
# The room that it keeps free after a prompt.
_MARGIN = 6


class Sglang(Server):
    kind = "sglang"

    def write(self, caller: Caller, order: Order) -> Piece:
        parameters = {
            "max_new_tokens": order.tokens,
            "stop_token_ids": sorted(order.stops),
            "no_stop_trim": True,
            "logit_bias": dict.fromkeys(order.banned, _BAN),
            "sampling_seed": order.seed,
            "temperature": order.decoding.temperature,
            "top_k": order.decoding.top_k or -1,
            "top_p": order.decoding.top_p,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
        }
        body = {"input_ids": order.context, "sampling_params": parameters, "return_logprob": True}
        reply = self.address.call(caller, "/generate", body)["meta_info"]
        if reply["finish_reason"]["type"] not in ("stop", "length"):
            raise Transient("aborted generation")
        return checked((token, logprob) for logprob, token, *_ in reply["output_token_logprobs"])

    def logprob_kind(self, decoding: Decoding) -> LogprobKind:
        return "tempered"

    def text_of(self, caller: Caller, ids: list[int]) -> str:
        return self.address.call(caller, "/detokenize", {"tokens": ids, "skip_special_tokens": False})["text"]

    def examine(self, caller: Caller) -> None:
        self.context = self.context and self.context - _MARGIN

    def load(self, caller: Caller, folder: Path) -> None:
        body = {"model_path": str(folder), "flush_cache": True}
        if not self.address.call(caller, "/update_weights_from_disk", body, admin=True)["success"]:
            raise Transient("weights not replaced")
