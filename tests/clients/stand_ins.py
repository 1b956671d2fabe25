"""Stand-ins for vLLM 0.36 and SGLang 1.0: loopback HTTP servers that sample from a tiny model.

Their routes, fields, defaults and refusals follow those releases' source. A field that the real server would ignore is
refused here, so that a misspelt one shows.
"""

import contextlib
import functools
import json
import math
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

HANG_UP = object()
ADMIN_KEY = "made-up-admin-key"
# What a model's generation_config.json might say. Both servers take from it whatever a request leaves out.
MAKERS_CHOICE = {"temperature": 0.6, "top_k": 5, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.3}


class Refused(Exception):
    def __init__(self, message, status=400):
        super().__init__(message)
        self.status = status


def require(condition, message, status=400):
    if not condition:
        raise Refused(message, status)


_LOADING = threading.Lock()


def read_model(folder):
    """Transformers patches its classes while it loads, and two loads at once would leave them patched."""
    with _LOADING:
        return AutoModelForCausalLM.from_pretrained(folder)


@functools.cache
def read_once(folder):
    return AutoTokenizer.from_pretrained(folder), read_model(folder)


class StandIn(ThreadingHTTPServer):
    """`before(number)` runs ahead of each generation, and may block, raise `Refused`, or return a reply of its own."""

    request_queue_size = 128

    def __init__(self, folder, *, port=0, name="tiny", context=1024, key=None, admin_key=ADMIN_KEY):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.name, self.context, self.key, self.admin_key = name, context, key, admin_key
        self.tokenizer, self.weights = read_once(folder)
        self.rows = self.weights.config.vocab_size
        self.cached_from = None
        """The weights whose KV is in the prefix cache, and which therefore go on being heard."""
        self.before = lambda number: None
        self.before_event = lambda number: None
        """This runs ahead of each event of a stream, and may block, or return an event of its own or `HANG_UP`."""
        self.hang_ups = 0
        """How many streams their clients have left."""
        self.obeys = True
        self.aborts = set()
        self.bodies, self.routes = [], []
        self.active = self.most_active = 0
        self.dead = threading.Event()
        self.counting, self.computing = threading.Lock(), threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def die(self):
        """Stop listening, and cut off the requests in progress."""
        if not self.dead.is_set():
            self.dead.set()
            self.shutdown()
            self.socket.close()

    def die_after(self, generations):
        self.before = lambda number: self.die() if number == generations else None

    def generation(self, body, produce):
        with self.counting:
            number = len(self.bodies)
            self.bodies.append(body)
            self.active += 1
            self.most_active = max(self.most_active, self.active)
        try:
            return self.before(number) or produce(number in self.aborts)
        finally:
            with self.counting:
                self.active -= 1

    @torch.inference_mode()
    def write(self, prompt, count, stops, biases, seed, settings, report):
        """Ids, their log-probabilities at the stage that `report` names, and the finish."""
        require(prompt and all(0 <= token < self.rows for token in prompt), "Token id is out of vocabulary")
        require(all(0 <= int(token) < self.rows for token in [*biases, *stops]), "out-of-vocab token ids")
        require(len(prompt) + count <= self.context, f"This model's maximum context length is {self.context} tokens")
        require(0 < settings["top_p"] <= 1 and settings["temperature"] >= 0, "top_p or temperature is out of range")
        bias, generator = torch.zeros(self.rows), torch.Generator().manual_seed(seed)
        if self.obeys:
            bias[list(map(int, biases))] = torch.tensor(list(biases.values()), dtype=torch.float32)
            stops = {*stops, self.tokenizer.eos_token_id}
        else:
            stops, count = (), count + 3
        ids, logprobs = [], []
        with self.computing:
            weights = self.cached_from = self.cached_from or self.weights
            while len(ids) < count and not (ids and ids[-1] in stops):
                raw = weights(torch.tensor([prompt + ids]), use_cache=False).logits[0, -1]
                tempered = raw + bias
                tempered[prompt + ids] -= math.log(settings["repetition_penalty"])
                tempered /= settings["temperature"] or 1
                narrowed = narrow(tempered, settings) if settings["temperature"] else tempered
                drawn = narrowed.softmax(0).multinomial(1, generator=generator)
                ids.append(int(drawn if settings["temperature"] else tempered.argmax()))
                logits = {"raw": raw, "tempered": tempered, "narrowed": narrowed}[report]
                logprobs.append(logits.log_softmax(0)[ids[-1]].item())
        return ids, logprobs, "stop" if ids[-1] in stops else "length"

    def read_weights(self, folder):
        require((Path(folder) / "model.safetensors").exists(), f"Cannot find any model weights with `{folder}`")
        weights = read_model(folder)
        require(weights.config.vocab_size == self.rows, "The shape of the embedding differs")
        # The file may be mapped, and the trainer is free to write it again.
        weights.load_state_dict({name: value.clone() for name, value in weights.state_dict().items()}, assign=True)
        return weights

    def models(self):
        card = {"id": self.name, "object": "model", "owned_by": self.owner, "max_model_len": self.context}
        return {"object": "list", "data": [card]}


def narrow(logits, settings):
    top, order = logits.softmax(0).sort(descending=True)
    if settings["top_k"] > 0:
        top[settings["top_k"] :] = 0
    dropped = (top == 0) | (top < settings["min_p"] * top[0])
    if settings["top_p"] < 1:
        dropped |= top.cumsum(0) - top >= settings["top_p"] * top.sum()
    return logits.index_fill(0, order[dropped], -math.inf)


def only(body, known):
    require(not (unknown := set(body) - {*known.split(), *MAKERS_CHOICE}), f"unknown fields {unknown}")


class Vllm(StandIn):
    owner = "vllm"

    def __init__(self, folder, *, processed=True, dev_mode=True, **options):
        self.processed, self.dev_mode, self.paused = processed, dev_mode, False
        self.lost_resumes = 0
        """This many calls of /resume meet a broken connection while the server is paused."""
        super().__init__(folder, **options)

    def answer(self, route, query, body, key):
        require(key == self.key or not route.startswith("/v1"), "Unauthorized", 401)
        require(body.get("model", self.name) == self.name, f"The model `{body.get('model')}` does not exist.", 404)
        if route == "/v1/models":
            return self.models()
        if route == "/detokenize":
            return {"prompt": self.tokenizer.decode(body["tokens"])}
        if route == "/v1/completions":
            require(not self.paused, "The engine is paused", 503)
            if max(body.get("logit_bias", {}).values(), default=0) > 0:
                return self.complete(body, False)  # The client's look at log-probabilities is not counted as work.
            return self.generation(body, lambda abort: self.complete(body, abort))
        require(self.dev_mode, "Not Found", 404)
        if route == "/resume" and self.paused and self.lost_resumes:
            self.lost_resumes -= 1
            return HANG_UP
        if route in ("/pause", "/resume"):
            require(route == "/resume" or query.get("mode") == ["wait"], "this would abort others' requests")
            self.paused = route == "/pause"
            return {"status": "paused" if self.paused else "resumed"}
        if route == "/reset_prefix_cache":
            self.cached_from = None
            return {"success": True}
        require(route == "/collective_rpc", "Not Found", 404)
        try:
            require(self.paused and body["method"] == "reload_weights", "not now")
            self.weights = self.read_weights(body["kwargs"]["weights_path"])
        except Refused as refusal:
            raise Refused(f"Call to collective_rpc method failed: {refusal}", 500) from None
        return {"results": [None]}

    def complete(self, body, abort):
        only(
            body,
            "model prompt max_tokens stop_token_ids logit_bias seed presence_penalty frequency_penalty watermarking "
            "logprobs return_token_ids return_tokens_as_token_ids stream",
        )
        settings, count = MAKERS_CHOICE | body, body.get("max_tokens", 16)
        require(count >= 1, f"max_tokens must be at least 1, got {count}.")
        require(settings["temperature"] <= 2, f"temperature must be in [0, 2], got {settings['temperature']}.")
        biases = {token: min(100, max(-100, bias)) for token, bias in body.get("logit_bias", {}).items()}
        require(len(biases) <= 1024, "Too many logit bias tokens")
        report = "narrowed" if self.processed else "raw"
        stops, seed = body.get("stop_token_ids", []), body.get("seed", 0)
        ids, logprobs, finish = self.write(body["prompt"], count, stops, biases, seed, settings, report)
        choice = {
            "text": "",
            "token_ids": ids if body.get("return_token_ids") else None,
            "logprobs": None if body.get("logprobs") is None else {"token_logprobs": logprobs},
            "finish_reason": finish,
        }
        if abort:  # With a log-probability that would be noticed in a trace.
            choice |= {"token_ids": ids[:1], "logprobs": {"token_logprobs": [-99.0]}, "finish_reason": "abort"}
        if not body.get("stream") or abort:
            return iter([{"choices": [choice]}]) if body.get("stream") else {"choices": [choice]}
        events = [
            {"token_ids": [token], "logprobs": {"token_logprobs": [logprob]}, "finish_reason": None}
            for token, logprob in zip(ids, logprobs, strict=True)
        ]
        events[-1]["finish_reason"] = finish
        return ({"choices": [event]} for event in events)


class Sglang(StandIn):
    owner = "sglang"

    def __init__(self, folder, *, deterministic=True, incremental=False, **options):
        self.incremental = incremental
        self.deterministic = deterministic
        """None stands for a front end that does not say."""
        super().__init__(folder, **options)

    def answer(self, route, query, body, key):
        if route == "/update_weights_from_disk":
            require(self.admin_key, "The server has no admin key. Restart with --admin-api-key to enable.", 403)
            require(key == self.admin_key, "Unauthorized", 401)
            self.weights, self.name = self.read_weights(body["model_path"]), body["model_path"]
            if body.get("flush_cache", True):
                self.cached_from = None
            return {"success": True, "message": "Succeeded to update model weights.", "num_paused_requests": 0}
        require(key == self.key, "Unauthorized", 401)
        if route == "/v1/models":
            return self.models()
        if route == "/detokenize":
            skip = body.get("skip_special_tokens", True)
            return {"text": self.tokenizer.decode(body["tokens"], skip_special_tokens=skip)}
        if route == "/server_info" and self.deterministic is not None:
            return {"enable_deterministic_inference": self.deterministic}
        require(route == "/generate", "Not Found", 404)
        return self.generation(body, lambda abort: self.generate(body, abort))

    def generate(self, body, abort):
        only(body, "input_ids sampling_params return_logprob watermark stream")
        require(body.get("watermark") == {"enabled": False}, "this server would watermark the text")
        given = body["sampling_params"]
        only(
            given,
            "max_new_tokens stop_token_ids no_stop_trim logit_bias sampling_seed presence_penalty frequency_penalty",
        )
        settings, biases = MAKERS_CHOICE | given, given.get("logit_bias", {})
        require(settings["top_k"] == -1 or settings["top_k"] >= 1, "top_k must be -1 (disable) or at least 1")
        require(all(abs(bias) <= 1e30 for bias in biases.values()), "logit_bias values must be finite numbers")
        count, stops = given.get("max_new_tokens", 128), given.get("stop_token_ids", [])
        if (seed := given.get("sampling_seed")) is None:
            seed = len(self.bodies) if self.deterministic is False else 42
        ids, logprobs, finish = self.write(body["input_ids"], count, stops, biases, seed, settings, "tempered")
        if abort:
            ids, logprobs, finish = ids[:1], [-99.0], "abort"
        rows = [[logprob, token, None] for logprob, token in zip(logprobs, ids, strict=True)]

        def reply(start, stop):
            about = {"finish_reason": {"type": finish} if stop == len(ids) else None, "completion_tokens": stop}
            if body.get("return_logprob"):
                about["output_token_logprobs"] = rows[start:stop]
            return {"text": "", "output_ids": ids[start:stop], "meta_info": about}

        if not body.get("stream"):
            return reply(0, len(ids))
        return (reply(start * self.incremental, min(start + 2, len(ids))) for start in range(0, len(ids), 2))


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        url, server = urlsplit(self.path), self.server
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        key = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        server.routes.append(url.path)
        try:
            require((self.command == "GET") == (url.path in ("/v1/models", "/server_info")), "Method Not Allowed", 405)
            status, reply = 200, server.answer(url.path, parse_qs(url.query), body, key)
        except Refused as refusal:
            status, reply = refusal.status, {"error": {"message": str(refusal)}}
        if reply is not HANG_UP and not server.dead.is_set():
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                if isinstance(reply, Iterator):
                    self.stream(reply)
                else:
                    self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    def stream(self, events):
        try:
            for number, event in enumerate(events):
                if (event := self.server.before_event(number) or event) is HANG_UP or self.server.dead.is_set():
                    return
                data = f"data: {json.dumps(event)}\n\n".encode()
                self.wfile.write(data[:9])  # A network may split an event anywhere.
                self.wfile.write(data[9:])
        except ConnectionError:
            self.server.hang_ups += 1
            raise
        self.wfile.write(b"data: [DONE]\n\n")

    do_GET = do_POST

    def log_message(self, *_):
        pass
