import json
import socket
import threading
import time
from types import SimpleNamespace

import pytest

from anabranch.clients import http as calls
from anabranch.clients.chat import endpoint_chat
from anabranch.clients.http import NoReplyError
from anabranch.core.problem import Problem
from anabranch.core.settings import EndpointSettings, Prompt, Sampling
from anabranch.errors import AnabranchError

KEY = "made-up-key-123"


def ask(url, count=1, sampling=None, prompt=None, **settings):
    settings = EndpointSettings(**{"backoff": 0, "retries": 2} | settings)
    prompt = prompt or Prompt(template="{problem}")
    chat = endpoint_chat(url, "teacher", prompt, sampling or Sampling(), settings)
    outcomes = [outcome for _, outcome in chat.sampler.sample(chat.requests_for([Problem("0", "Why?")], count))]
    return [each if isinstance(each, NoReplyError) else said(each.text, each.finish) for each in outcomes]


def said(text, finish="stop"):
    return text, finish


def error(status, message, **more):
    return status, {}, json.dumps({"error": {"message": message, **more}})


def ended(finish_reason, **more):
    return {"message": {"content": "Half of a"}, "finish_reason": finish_reason, **more}


@pytest.fixture
def waits(monkeypatch):
    """The pauses between attempts, which are noted and not taken."""
    noted = []
    event = SimpleNamespace(wait=noted.append, set=lambda: None)
    monkeypatch.setattr(calls, "threading", SimpleNamespace(Thread=threading.Thread, Event=lambda: event))
    return noted


def test_only_the_settings_that_were_given_are_sent(server):
    assert ask(server.url) == [said("Hello.")]
    assert server.bodies == [{"model": "teacher", "messages": [{"role": "user", "content": "Why?"}], "temperature": 1}]
    assert server.keys == [None]


def test_a_penalty_that_was_given_is_sent_even_if_it_only_turns_the_servers_off(server):
    ask(server.url, sampling=Sampling(presence_penalty=1.5, repetition_penalty=1))
    sent = {key: value for key, value in server.bodies[0].items() if "penalty" in key}
    assert sent == {"presence_penalty": 1.5, "repetition_penalty": 1}


def test_each_sample_has_its_own_seed(server):
    prompt = Prompt(system="Be brief.", chat_arguments={"enable_thinking": False})
    ask(server.url, 3, Sampling(seed=1, max_tokens=9), prompt)
    assert len({body["seed"] for body in server.bodies}) == 3
    body = server.bodies[0]
    assert (body["max_tokens"], body["chat_template_kwargs"]) == (9, {"enable_thinking": False})
    assert body["messages"][0] == {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize("ending", ["", "/", "/v1/", "/v1/chat/completions"])
def test_the_address_may_be_written_in_several_ways(server, ending):
    ask(server.url.removesuffix("/v1") + ending)
    assert server.paths == ["/v1/chat/completions"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ((429, {}, "slow down"), "HTTP 429"),
        ((500, {}, "oops"), "HTTP 500"),
        ((503, {"Retry-After": "soon"}, ""), "HTTP 503"),
        (" \n", "empty reply"),
        ({"message": {"content": None}}, "empty reply"),
        ({"message": {"content": 5}}, "malformed reply"),
        ((200, {}, "<html>"), "malformed reply"),
        ((200, {}, '{"choices": []}'), "malformed reply"),
        ((200, {"Content-Length": "99"}, "{"), "broken connection"),
        (None, "broken connection"),
        (ended("error"), "unfinished reply"),
        (ended("insufficient_system_resource"), "unfinished reply"),
        (ended("aborted"), "unfinished reply"),
        (ended("a reason that is new"), "unfinished reply"),
        (ended("stop", error={"code": 502, "message": "Provider down"}), "error in the reply"),
        (error(200, "Slow down", code="429"), "error in the reply"),
    ],
)
def test_a_passing_fault_is_retried_and_a_lasting_one_is_a_failure(server, fault, reason):
    server.script(fault, fault, "At last.", fault, fault, fault)
    reply, failure = ask(server.url, 2, concurrency=1)
    assert (reply, failure.reason, len(server.bodies)) == (said("At last."), reason, 6)


@pytest.mark.parametrize(
    ("finish_reason", "finish"), [(None, "stop"), ("eos", "stop"), ("STOP", "stop"), ("model_length", "length")]
)
def test_other_names_for_a_finish_are_known(server, finish_reason, finish):
    server.script(ended(finish_reason))
    assert ask(server.url) == [said("Half of a", finish)]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (error(403, "Flagged for", metadata={"reasons": ["violence"], "flagged_input": "A key"}), "violence"),
        (error(200, "Your input was flagged", code=403), "Your input was flagged"),
        (error(200, "The provider went away"), "The provider went away"),
        (error(400, "Provider returned error", metadata={"raw": "The prompt is too long"}), "too long"),
        (error(400, "temperature must be at most 2", param="temperature", code="above_max_value"), "at most 2"),
        (ended("error", error={"code": 502, "message": "The provider went away"}), "The provider went away"),
        ((200, {}, '{"error": "Out of memory"}'), "Out of memory"),
        ((200, {}, '{"status": {"text": "Out of memory"}}'), "Out of memory"),
        ((403, {}, "<html>Blocked by a firewall</html>"), "firewall</html> No key was sent"),
        ({"message": {"content": None, "refusal": "I cannot help."}}, "refused: I cannot help."),
        (ended("content_filter"), "refused: content_filter"),
    ],
)
def test_one_request_fails_alone_with_the_servers_reason(server, answer, words):
    server.script(answer, "Fine.")
    failure, reply = ask(server.url, 2, concurrency=1, retries=0)
    assert isinstance(failure, NoReplyError) and words in str(failure)
    assert reply == said("Fine.")


@pytest.mark.parametrize(("field", "code"), [("temperature", "unsupported_value"), ("seed", "unsupported_parameter")])
def test_a_field_that_the_model_rejects_is_left_out_from_then_on(server, caplog, field, code):
    server.respond = lambda body: error(400, "Not here.", param=field, code=code) if field in body else "Fine."
    sampling = Sampling(temperature=0, top_k=5, seed=1)
    assert ask(server.url, 9, sampling, concurrency=3, retries=0) == [said("Fine.")] * 9
    assert len(server.bodies) <= 12
    assert server.bodies[-1].keys() == {"model", "messages", "temperature", "top_k", "seed"} - {field}
    assert caplog.text.count(f"Going on without {field}") == 1


def test_a_limit_on_tokens_is_renamed_and_never_dropped(server):
    server.respond = lambda body: error(400, "It is not supported.", param="max_tokens", code="unsupported_parameter")
    [failure] = ask(server.url, sampling=Sampling(max_tokens=9))
    assert "not supported" in failure.detail
    assert [(body.get("max_tokens"), body.get("max_completion_tokens")) for body in server.bodies] == [
        (9, None),
        (None, 9),
    ]


def test_a_silent_server_and_one_that_sends_only_spaces_time_out(server):
    def spaces():
        while not server.closing.wait(0.02):
            yield " "

    server.script(lambda: server.closing.wait() and None, (200, {}, spaces()))
    assert ask(server.url, timeout=0.3, retries=1) == [NoReplyError("timed out")]


def test_waits_double_and_honour_retry_after(server, waits):
    busy = [(429, {"Retry-After": "120"}, ""), (503, {"Retry-After": "800.5"}, "")]
    server.script((500, {}, ""), (500, {}, ""), *busy, "Done.")
    assert ask(server.url, retries=4, backoff=1) == [said("Done.")]
    assert 1 <= waits[0] <= 1.5 < 2 <= waits[1] <= 3
    assert waits[2:] == [120, 800.5]


def test_a_bad_request_fails_alone_and_never_shows_the_key(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    server.script((400, {}, f"too long for {KEY} or {KEY[:10]}..."), "Fine.")
    assert ask(server.url, 2, concurrency=1) == [NoReplyError("HTTP 400", "too long for [key] or [key]"), said("Fine.")]
    assert server.keys == [f"Bearer {KEY}"] * 2


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, {}, f"bad key {KEY}"), "Check the key in the variable OPENAI_API_KEY"),
        (error(401, f"Wrong: {KEY[:4]}****{KEY[-4:]}"), r"\(HTTP 401\)"),
        (error(402, "Add credits"), "HTTP 402: Add credits"),
        ((404, {}, KEY), "Cannot ask the model 'teacher'.*/v1/chat/completions"),
        ((307, {"Location": "/elsewhere"}, ""), "HTTP 307"),
        (error(429, "No quota is left", code="insufficient_quota"), "No quota is left"),
        ((429, {"Retry-After": "86400"}, ""), "pause of 86400 seconds"),
    ],
)
def test_a_fault_that_every_request_would_meet_stops_at_once(server, monkeypatch, answer, message):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.respond = lambda body: answer
    with pytest.raises(AnabranchError, match=message) as error:
        ask(server.url, 50, concurrency=1, key_variable="OPENAI_API_KEY")
    assert len(server.bodies) == 1
    assert KEY not in str(error.value)


def test_a_server_that_is_down_stops_the_run(server):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(AnabranchError, match="Cannot reach"):
            ask(f"http://127.0.0.1:{deaf.getsockname()[1]}", 50)


def test_thinking_that_used_the_whole_budget_is_a_reply(server):
    server.script({"message": {"content": None, "reasoning_content": "Hmm"}, "finish_reason": "length"})
    assert ask(server.url) == [said("<think>Hmm", "length")]


def test_concurrency_is_reached_and_never_passed(server):
    together, inside, seen = threading.Barrier(3, timeout=30), [], []

    def respond(body):
        inside.append(body)
        together.wait()
        time.sleep(0.02)
        seen.append(len(inside))
        inside.pop()
        return "Yes."

    server.respond = respond
    assert ask(server.url, 12, concurrency=3, retries=0) == [said("Yes.")] * 12
    assert max(seen) == 3


def test_mistakes_are_refused_before_any_request(server, monkeypatch):
    for message, url, arguments in [
        ("http or https", server.url.removeprefix("http://"), {}),
        ("a user or a password", server.url.replace("//", f"//me:{KEY}@"), {}),
        ("must name an environment variable", server.url, {"key_variable": KEY}),
        ("fork cannot be", server.url, {"sampling": Sampling(fork="always")}),
        ("cannot be 'raw'", server.url, {"prompt": Prompt(template="raw")}),
    ]:
        with pytest.raises(AnabranchError, match=message) as error:
            ask(url, **arguments)
        assert KEY not in str(error.value)
    monkeypatch.setenv("OPENAI_API_KEY", "two\nlines")
    with pytest.raises(AnabranchError, match="characters that a key cannot have"):
        ask(server.url, key_variable="OPENAI_API_KEY")
    assert not server.bodies
