import json
import socket

import pytest
import serving
from serving import ask, chat, prefilled

from anabranch import AnabranchError, Sampling
from anabranch.server import access
from anabranch.server.settings import ServerSettings

TOOL_CALL = {"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}


@pytest.fixture(scope="module")
def running():
    with serving.start(max_body_bytes=20_000, max_context=100, max_queue=4) as server:
        yield server


def refusal(answer):
    status, body = answer
    assert set(body["error"]) == {"message", "type", "param", "code"}
    return status, body["error"]["message"]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b"", "not valid JSON"),
        (b"\xff\xfe{}", "not valid JSON"),
        (b"[]", "JSON object"),
        pytest.param(b'{"metadata":' + b"[" * 5000 + b"]" * 5000 + b"}", "not valid JSON", id="deep"),
        (chat("\ud800"), "not valid JSON"),
        (chat(temperature=float("nan")), "not valid JSON"),
        (json.dumps(chat(temperature=0.5)).replace("0.5", "1e999").encode(), "temperature"),
        (chat(temperature=1e-40), "temperature"),
        (chat(temperature=-1), "temperature"),
        (chat(temperature=1e300), "temperature"),
        (chat(top_p=-1), "top_p"),
        (chat(moderation={"model": "m", "policy": {"output": {"mode": "block"}}}), "does not moderate"),
        (chat("1" * 90, fork="always"), "too few to fork with paths = 2. Shorten it."),
        (chat(temperature="1"), "temperature"),
        (chat(seed=10**40), "seed"),
        (chat(top_k=10**20), "top_k"),
        (chat(max_tokens=0), "max_tokens"),
        (chat(max_tokens=True), "max_tokens"),
        (chat(max_tokens=99), "maximum context length is 100"),
        (chat("1" * 100), "maximum context length is 100"),
        (chat("<Path>" * 1000), "characters"),
        (chat(n=5), "queue holds 4"),
        (chat(paths=17), "paths"),
        (chat(fork="always", max_tokens=5), "needs room"),
        (chat(stop=[1]), "stop"),
        (chat(stream_options=[]), "stream_options"),
        (chat(stream_paths=True), "needs stream"),
        (chat(stream=True, stream_paths=True, stop="x"), "cannot go with stop"),
        (chat(top_logprobs=2), "needs logprobs"),
        (chat(tools=[{"type": "function"}], tool_choice="required"), '\'tool_choice\', except as "none" or "auto"'),
        (chat(tool_choice={"type": "function", "function": {"name": "f"}}), "does not support 'tool_choice'"),
        (chat(functions=[{"name": "f"}], function_call={"name": "f"}), "does not support 'function_call'"),
        (chat(frequency_penalty=2.5), "frequency_penalty"),
        (chat(repeat_penalty=0), "repetition_penalty"),
        (chat(chat_template_kwargs=[]), "chat_template_kwargs"),
        (chat(chat_template_kwargs={"chat_template": "1"}), "and not 'chat_template'"),
        (chat(chat_template_kwargs={"tokenize": True}), "and not 'tokenize'"),
        (chat(continue_final_message=True), "continue a last message that is the assistant's"),
        (chat(add_generation_prompt=False), "continue a last message that is the assistant's"),
        (prefilled("1", continue_final_message=True, add_generation_prompt=True), "Either"),
        (prefilled("1<Parallel><Path>2"), "inside a block"),
        (chat(None), "messages.0.content"),
        ({"messages": [*chat()["messages"], {"role": "system", "content": "1"}]}, "last message"),
        (chat(response_format={"type": "json_object"}), "does not support 'response_format'"),
        (chat(temprature=1), "Did you mean 'temperature'?"),
        (chat([{"type": "image_url"}]), "only parts of the type 'text'"),
        (chat(7), "messages.0.content"),
        ({}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["1"]}, "messages.0"),
        ({"messages": [{"role": "function", "content": ""}]}, "role"),
        ({"messages": [*chat()["messages"], {"role": "tool", "content": ""}]}, "must follow one of the assistant's"),
        ({"messages": [TOOL_CALL, *chat()["messages"]]}, "tool_calls.0.function: Field required"),
        ({"messages": [{"role": "assistant", "content": "1"}]}, "last message"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [1, 999]}, "Token ids"),
        ({"prompt": [-1]}, "Token ids"),
        ({"prompt": [1, "1"]}, "a list of either"),
        ({"prompt": ["1", "2"], "n": 100}, "128 choices"),
        ({"prompt": "1", "logprobs": 21}, "logprobs"),
        ({"prompt": "1", "echo": True}, "does not support 'echo'"),
    ],
)
def test_a_bad_body_is_refused_with_its_reason(running, body, reason):
    path = "/v1/completions" if isinstance(body, dict) and "prompt" in body else "/v1/chat/completions"
    status, message = refusal(ask(running, body, path))
    assert status == 400 and reason in message


@pytest.mark.parametrize(
    "edge",
    [{"temperature": 1e-30}, {"temperature": 1e30}, {"top_p": 1e-300}, {"seed": 2**64 - 1}, {"top_k": 2**64 - 1}],
)
def test_the_most_extreme_values_that_are_accepted_work(running, edge):
    assert ask(running, chat(logprobs=True, top_logprobs=20, max_tokens=4, **edge))[0] == 200


def test_the_servers_own_max_tokens_gives_way_to_a_long_prompt(running):
    _, answer = ask(running, chat("1" * 90, min_tokens=50))
    assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (100, "length")


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 5}])
def test_the_advice_for_a_long_prompt_works(running, limit):
    _, message = refusal(ask(running, {"prompt": "1" * 100, **limit}, "/v1/completions"))
    assert "prompt alone has 100" in message and "max_tokens" not in message
    _, message = refusal(ask(running, {"prompt": "1" * 97, "max_tokens": 5}, "/v1/completions"))
    assert "lower max_tokens to 3." in message
    assert ask(running, {"prompt": "1" * 97, "max_tokens": 3}, "/v1/completions")[0] == 200


def test_a_limit_is_to_be_raised_only_if_the_context_has_room_for_that(running):
    assert "Raise it" in ask(running, chat(max_tokens=10))[1]["warning"]
    for limits in ({}, {"max_tokens": 5}, {"max_critical_tokens": 5}):
        _, answer = ask(running, chat("1" * 85, **limits))
        assert answer["warning"].endswith("Shorten it.") and answer["room"] == 100 - answer["usage"]["prompt_tokens"]


def test_a_body_past_the_limit_is_refused_without_waiting_for_its_end(running):
    assert refusal(ask(running, b"", headers={"Content-Length": str(10**10)}))[0] == 413
    assert refusal(ask(running, iter([b" " * 1000] * 21)))[0] == 413
    assert ask(running, iter([b" " * 1000, json.dumps(chat(max_tokens=1)).encode()]))[0] == 200


def test_a_request_for_too_many_alternatives_is_refused():
    with serving.start() as server:
        status, message = refusal(ask(server, chat(n=128, max_tokens=900, logprobs=True, top_logprobs=20)))
    assert status == 400 and "alternative tokens" in message


def test_a_body_that_never_arrives_times_out():
    with serving.start(client_timeout=0.05) as server:
        assert refusal(ask(server, b"{", headers={"Content-Length": "2"}))[0] == 408


def test_unknown_routes_and_methods_are_in_the_same_shape(running):
    assert refusal(ask(running, chat(), "/chat/completions"))[0] == 404
    assert refusal(ask(running, None, "/v1/completions"))[0] == 405


def test_a_full_queue_refuses_until_there_is_room(running):
    with serving.stalled(running):
        first = serving.send(running, chat(n=3, max_tokens=2))
        serving.wait_for(lambda: serving.metric(running, "responses_waiting") == 3)
        assert refusal(ask(running, chat(n=2, stream=True)))[0] == 429
    assert first.getresponse().status == 200
    serving.wait_until_whole(running)
    assert ask(running, chat(n=4, max_tokens=2))[0] == 200


def test_without_a_key_other_web_pages_are_refused(running):
    body = chat(max_tokens=1)
    for origin in ("https://page.example", "null", "http://127.0.0.1:1"):
        assert refusal(ask(running, body, headers={"Origin": origin}))[0] == 403
    rebound = {"Host": "page.example:8000", "Origin": "http://page.example:8000"}
    assert refusal(ask(running, body, headers=rebound))[0] == 403
    for own in ({"Origin": running.url}, {"Host": "localhost:1"}, {"Host": "[::1]:1"}):
        assert ask(running, body, headers=own)[0] == 200


def test_the_playground_may_run_only_its_own_scripts(running):
    policy = serving.send(running, None, "/").getresponse().getheader("Content-Security-Policy")
    assert policy.startswith("default-src 'none'; script-src 'self';")


def test_a_key_guards_all_but_the_page_and_health_and_lets_other_pages_in():
    with serving.start(api_key="secret", sampling=Sampling(seed=9)) as server:
        for wrong in ("", "Bearer", "Bearer secret2", "Basic secret", "Bearer sécret"):
            for request in ((chat(),), (None, "/v1/models"), (None, "/metrics")):
                assert refusal(ask(server, *request, headers={"Authorization": wrong}))[0] == 401
        assert (ask(server, None, "/health"), ask(server, None, "/")[0]) == ((200, {"status": "ok"}), 200)
        headers = {"Authorization": "Bearer secret", "Origin": "https://page.example", "Host": "lab.example"}
        answer = serving.send(server, chat(max_tokens=3, min_tokens=3), headers=headers).getresponse()
        assert (answer.getheader("access-control-allow-origin"), json.load(answer)["seed"]) == ("*", 9)
        assert "anabranch_completion_tokens_total 3.0" in ask(server, None, "/metrics", headers)[1]


def test_an_address_that_others_can_reach_needs_a_key_or_the_flag():
    assert access.resolve(ServerSettings())[1] == ("127.0.0.1", 8000)
    with pytest.raises(AnabranchError, match="--api-key"):
        access.resolve(ServerSettings(host="0.0.0.0"))
    for permission in ({"api_key": "k"}, {"allow_keyless": True}):
        assert access.resolve(ServerSettings(host="0.0.0.0", **permission))[1] == ("0.0.0.0", 8000)


def test_a_port_in_use_or_an_empty_key_is_an_error_before_the_model_loads(cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, error = cli("serve", "--model", "./missing", "--port", taken.getsockname()[1])
    assert code == 2 and "is in use" in error
    monkeypatch.setenv("ANABRANCH_API_KEY", "")
    code, _, error = cli("serve", "--model", "./missing", "--port", 0)
    assert code == 2 and "at least one character" in error
