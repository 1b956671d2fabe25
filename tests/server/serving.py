"""A tiny model behind a real server, and ways to look inside it."""

import http.client
import json
import time
from contextlib import contextmanager
from functools import cache
from urllib.parse import urlsplit

from tokenizers import decoders, pre_tokenizers

import tiny
from anabranch import EngineSettings, Prompt, Sampling
from anabranch.core.problem import Problem
from anabranch.engine.request import requests_for
from anabranch.server.server import Server
from anabranch.server.settings import ServerSettings

PATIENCE = 300


@cache
def model():
    """Its tokens are bytes, so it writes characters in parts, and some that are invalid."""
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((letters, _),) = as_bytes.pre_tokenize_str("123+ \n<>éü€")
    words = tiny.tokenizer(dict.fromkeys(letters))
    words.backend_tokenizer.pre_tokenizer, words.backend_tokenizer.decoder = as_bytes, decoders.ByteLevel()
    made = tiny.model(words=words, num_hidden_layers=1)
    made.prompt, made.sampling = Prompt(template="3 {problem}"), Sampling(max_tokens=48)
    return made


def start(served=None, sampling=None, engine=None, **settings):
    engine = EngineSettings(**{"pool_tokens": 2000, "kernel": "plain"} | (engine or {}))
    return Server(served or model(), ServerSettings(port=0, **settings), sampling=sampling, engine=engine)


def expected(*asked):
    """For each (problem, sampling), the trace that the engine draws with no server around it."""
    made = model()
    requests = [
        requests_for(made, [Problem("0", text)], made.prompt, made.sampling.replace(**sampling), 1)[0]
        for text, sampling in asked
    ]
    return tiny.sample(made, requests, kernel="plain")


def chat(text="1+2", **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def prefilled(start, **fields):
    return {"messages": [*chat()["messages"], {"role": "assistant", "content": start}], **fields}


def send(server, body=None, path="/v1/chat/completions", headers=None):
    """A connection whose answer has not been read. An iterator is sent in chunks, with no length."""
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=PATIENCE)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers or {})
    return connection


def ask(server, *request, **options):
    connection = send(server, *request, **options)
    answer = connection.getresponse()
    text = answer.read().decode()
    connection.close()
    return answer.status, json.loads(text) if "json" in answer.getheader("content-type") else text


def events(stream):
    *chunks, done, end = stream.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


def metric(server, name, **labels):
    return server._engine_loop.metrics.registry.get_sample_value(f"anabranch_{name}", labels) or 0


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait_until_whole(server):
    """Until every response has left. Then only prompts that can be dropped hold slots."""
    wait_for(lambda: not any(metric(server, f"responses_{state}") for state in ("queued", "running", "waiting")))
    cache = server._engine_loop.engine.scheduler.cache
    assert cache.is_consistent() and cache.make_room(cache.capacity)


@contextmanager
def stalled(server, after=0):
    """Inside the block, the engine takes `after` steps and then makes no progress."""
    engine, left = server._engine_loop.engine, iter(range(after))
    step = engine.step
    engine.step = lambda: step() if next(left, None) is not None else time.sleep(0.01) or []
    try:
        yield
    finally:
        engine.step = step


@contextmanager
def writing(server, text):
    """Inside the block, each response is this text, a token a step. It yields the prompts that were answered."""
    loop, tokenizer = server._engine_loop, server._engine_loop.engine.model.tokenizer
    scripts, prompts, step = {}, [], loop.engine.step

    def scripted():
        for sequence in loop._unfinished:
            if sequence not in scripts:
                scripts[sequence] = iter(tokenizer.encode(text))
                prompts.append(tokenizer.decode_verbatim(sequence.request.prompt_ids))
            token = next(scripts[sequence], tokenizer.grammar.ends[0])
            sequence.response.push(sequence.response.open[0], token, -1.0)
        return list(loop._unfinished)

    loop.engine.step = scripted
    try:
        yield prompts
    finally:
        loop.engine.step = step
