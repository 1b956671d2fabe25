import socket
import threading
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from anabranch.clients import endpoint
from anabranch.clients import http as calls
from anabranch.clients.chat import ChatReply, ChatRequest, Failure
from anabranch.core.problem import Problem
from anabranch.core.settings import EndpointSettings, Prompt, Sampling
from anabranch.errors import AnabranchError

KEY = "made-up-key-123"


def ask(url, count=1, sampling=None, prompt=None, **settings):
    settings = EndpointSettings(**{"backoff": 0, "retries": 2} | settings)
    prompt = prompt or Prompt(template="{problem}")
    chat = endpoint.EndpointChat(url, "teacher", prompt, sampling or Sampling(), settings)
    return [outcome for _, outcome in chat.ask(ChatRequest(Problem("0", "Why?"), sample) for sample in range(count))]


@pytest.fixture
def waits(monkeypatch):
    """The pauses between attempts, which are noted and not taken."""
    noted = []
    event = SimpleNamespace(wait=noted.append, set=lambda: None)
    monkeypatch.setattr(calls, "threading", SimpleNamespace(Thread=threading.Thread, Event=lambda: event))
    return noted


def test_only_the_settings_that_were_given_are_sent(server):
    assert ask(server.url) == [ChatReply("Hello.")]
    assert server.bodies == [{"model": "teacher", "messages": [{"role": "user", "content": "Why?"}], "temperature": 1}]
    assert server.keys == [None]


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
    ],
)
def test_a_passing_fault_is_retried_and_a_lasting_one_is_a_failure(server, fault, reason):
    server.script(fault, fault, "At last.", fault, fault, fault)
    reply, failure = ask(server.url, 2, concurrency=1)
    assert (reply, failure.reason, len(server.bodies)) == (ChatReply("At last."), reason, 6)


def test_a_silent_server_and_one_that_sends_only_spaces_time_out(server):
    def spaces():
        while not server.closing.wait(0.02):
            yield " "

    server.script(lambda: server.closing.wait() and None, (200, {}, spaces()))
    assert ask(server.url, timeout=0.3, retries=1) == [Failure("timed out")]


def test_waits_double_and_honour_retry_after(server, waits):
    date = formatdate(time.time() + 800, usegmt=True)
    busy = [(429, {"Retry-After": "120"}, ""), (503, {"Retry-After": date}, "")]
    server.script((500, {}, ""), (500, {}, ""), *busy, "Done.")
    assert ask(server.url, retries=4, backoff=1) == [ChatReply("Done.")]
    assert 1 <= waits[0] <= 1.5 < 2 <= waits[1] <= 3
    assert waits[2] == 120 < waits[3] <= 800


def test_a_bad_request_fails_alone_and_never_shows_the_key(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    server.script((400, {}, f"too long for {KEY}"), "Fine.")
    assert ask(server.url, 2, concurrency=1) == [Failure("HTTP 400", "too long for [key]"), ChatReply("Fine.")]
    assert server.keys == [f"Bearer {KEY}"] * 2


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, {}, f"bad key {KEY}"), "Check the key in the variable OPENAI_API_KEY"),
        ((403, {}, ""), "refused access"),
        ((404, {}, KEY), "no model 'teacher'"),
        ((400, {}, "The model `teacher` does not exist"), "no model 'teacher'"),
        ((429, {}, '{"code": "insufficient_quota"}'), "no credit"),
        ((429, {"Retry-After": "86400"}, ""), "pause of 86400 seconds"),
    ],
)
def test_a_fault_that_every_request_would_meet_stops_at_once(server, monkeypatch, answer, message):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.respond = lambda body: answer
    with pytest.raises(AnabranchError, match=message) as error:
        ask(server.url, 50, concurrency=1)
    assert len(server.bodies) == 1
    assert KEY not in str(error.value)


def test_a_server_that_is_down_stops_the_run(server):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(AnabranchError, match="Cannot reach"):
            ask(f"http://127.0.0.1:{deaf.getsockname()[1]}", 50)


def test_thinking_that_used_the_whole_budget_is_a_reply(server):
    server.script({"message": {"content": None, "reasoning_content": "Hmm"}, "finish_reason": "length"})
    assert ask(server.url) == [ChatReply("<think>Hmm</think>", "length")]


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
    assert ask(server.url, 12, concurrency=3, retries=0) == [ChatReply("Yes.")] * 12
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
        ask(server.url)
    assert not server.bodies
