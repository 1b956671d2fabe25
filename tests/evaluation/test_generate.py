"""Chats, prefills and keywords for `generate`, and `stream`."""

import asyncio
import json
from urllib.request import Request, urlopen

import pytest

import tiny
from anabranch import AnabranchError, EngineSettings, Sampling, Server, ServerSettings, evaluate, generate, stream
from anabranch.engine.engine import Engine
from anabranch.engine.stream import joined

CHAT = [
    {"role": "developer", "content": "00"},
    {"role": "user", "content": "1+1"},
    {"role": "assistant", "content": "<Parallel><Path>2</Path></Parallel>\n<Summary>2</Summary>"},
    {"role": "user", "content": [{"type": "text", "text": "<Path>"}, {"type": "text", "text": "3+4"}]},
]
PREFILLED = [*CHAT, {"role": "assistant", "content": "3+4="}]
FORKED = {"fork": "always", "paths": 3, "max_tokens": 60, "seed": 4}


@pytest.fixture(scope="module")
def model():
    return tiny.model(num_hidden_layers=1)


@pytest.fixture(scope="module")
def served(model):
    with Server(model, ServerSettings(port=0), engine=EngineSettings(pool_tokens=2000)) as server:
        yield server.url


@pytest.mark.parametrize("messages", [CHAT, PREFILLED])
def test_a_chat_gets_the_response_and_the_pieces_that_the_server_gives(model, served, messages, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    added, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda engine, request: added.append(request) or add(engine, request))
    body = json.dumps({"messages": messages, "stream": True, "stream_paths": True} | FORKED).encode()
    with urlopen(Request(f"{served}/v1/chat/completions", body, {"Content-Type": "application/json"})) as events:
        choices = [json.loads(line[5:])["choices"][0] for line in events if line.startswith(b"data: {")]
    (trace,), pieces = generate(model, messages, **FORKED), list(stream(model, messages, **FORKED))
    assert trace.prompt_ids == added[0].prompt_ids
    assert model.tokenizer.decode(trace.prompt_ids).endswith("3+4=") == (messages is PREFILLED)
    assert trace.text == "".join(choice["delta"].get("content", "") for choice in choices)
    sent = [type(pieces[0])(**piece) for choice in choices for piece in choice.get("pieces", ())]
    assert joined(pieces) == joined(sent)
    paths = [piece for piece in pieces if (piece.block, piece.part) == (1, "path")]
    assert [piece.path for piece in paths[:3]] == [1, 2, 3]
    assert tuple(piece.text for piece in joined(paths)) == trace.blocks[0].paths


def test_a_prefill_that_is_still_thinking_is_continued_as_thinking(model):
    pieces = stream(model, [CHAT[1], {"role": "assistant", "content": "<think>1"}], fork="never", min_tokens=9)
    assert next(pieces).part == "thinking"


def test_several_problems_get_a_trace_each_in_order(model):
    problems = [CHAT, "1+1", CHAT[:2], CHAT]
    traces = generate(model, problems, max_tokens=9)
    assert [(trace.id, trace.sample) for trace in traces] == [("0", 0), ("1", 0), ("2", 0), ("3", 1)]
    assert [trace.ids for trace in traces[:3]] == [generate(model, each, max_tokens=9)[0].ids for each in problems[:3]]


@pytest.mark.parametrize("problem", [[], [CHAT[0]], [{"problem": "1+1"}], CHAT[1], [CHAT, 7]])
def test_what_is_no_problem_is_refused(model, problem):
    for function in (generate, stream):
        with pytest.raises(AnabranchError, match="A problem is a string, or a list of messages"):
            function(model, problem)


def test_a_keyword_replaces_that_key_of_the_sampling_alone(model):
    given = {"sampling": Sampling(top_k=3, temperature=2), "temperature": 0.5}
    (trace,) = generate(model, "1+1", **given)
    assert trace.sampling == model.sampling.replace(top_k=3, temperature=0.5)
    assert evaluate(model, [{"problem": "1+1", "answer": 2}], **given).traces[0].ids == trace.ids


@pytest.mark.parametrize("function", [generate, stream, evaluate])
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"temprature": 1}, "no keyword 'temprature'. Did you mean 'temperature'"),
        ({"promt": "raw"}, "Did you mean 'prompt'"),
        ({"top_p": 2}, "top_p: Input should be less than or equal to 1"),
    ],
)
def test_a_bad_keyword_is_refused_before_the_model_is_sought(function, keywords, message):
    with pytest.raises(AnabranchError, match=message):
        function("./missing", "arithmetic", **keywords)


def test_a_stream_runs_inside_an_event_loop_and_leaving_it_frees_the_engine(model, monkeypatch):
    calls = []
    for name in ("step", "release"):
        method = getattr(Engine, name)
        monkeypatch.setattr(Engine, name, lambda engine, method=method: calls.append(method.__name__) or method(engine))

    async def leave_early():
        for _ in stream(model, "1+1", **FORKED):
            break
        assert calls == ["step", "release"]

    asyncio.run(leave_early())
