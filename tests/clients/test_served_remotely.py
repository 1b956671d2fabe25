"""Our server in front of the stand-ins."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest
from remote_checks import branching_model
from stand_ins import HANG_UP, Refused, Sglang, Vllm

import anabranch
import forked
from anabranch import AnabranchError, EngineSettings, Sampling, Server, ServerSettings

PATIENCE = 300
FORKED = {"fork": "always", "seed": 1, "min_tokens": 40}
PLAIN = {"fork": "never", "seed": 1, "min_tokens": 12, "max_tokens": 12}


@contextmanager
def serving(model, *remotes, **settings):
    engine = EngineSettings(remote={"urls": [each.url for each in remotes], "backoff": 0} | settings)
    with Server(model, ServerSettings(port=0), engine=engine) as server:
        yield server


def ask(server, stream=False, **fields):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=PATIENCE)
    messages = [{"role": "user", "content": "1+2"}]
    return client.chat.completions.create(model="any", messages=messages, stream=stream, extra_body=fields)


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content for chunk in chunks)


def responses(server, state):
    return server._engine_loop.metrics.registry.get_sample_value(f"anabranch_responses_{state}")


@pytest.mark.parametrize(("kind", "options"), [(Vllm, {}), (Sglang, {}), (Sglang, {"incremental": True})])
def test_a_folder_without_weights_streams_what_generate_draws(start, bare, kind, options):
    remote = start(kind, **options)
    [trace] = anabranch.generate(bare, "1+2", sampling=Sampling(**FORKED), engine=EngineSettings(remote=remote.url))
    with serving(bare, remote) as server:
        chunks, whole = list(ask(server, stream=True, stream_paths=True, **FORKED)), ask(server, **FORKED)
    assert text_of(chunks) == whole.choices[0].message.content == trace.text
    assert (whole.usage.completion_tokens, whole.usage.critical_tokens) == (trace.total_tokens, trace.critical_tokens)
    pieces = [piece for chunk in chunks[1:] for piece in chunk.choices[0].pieces if piece["block"] == 1]
    paths = ["".join(each["text"] for each in pieces if each["path"] == path) for path in (1, 2)]
    assert tuple(paths) == trace.blocks[0].paths


def test_a_token_arrives_before_the_next_is_made_and_a_client_that_leaves_is_hung_up_on(start, bare):
    remote, may_go_on = start(Vllm), threading.Semaphore()
    remote.before_event = lambda number: not may_go_on.acquire(timeout=PATIENCE)
    with serving(bare, remote) as server:
        with ask(server, stream=True, temperature=0, **PLAIN | {"min_tokens": 300, "max_tokens": 300}) as chunks:
            assert next(filter(None, (chunk.choices[0].delta.content for chunk in chunks)))
        forked.wait_for(lambda: not responses(server, "running"))
        forked.wait_for(lambda: may_go_on.release() or remote.hang_ups)
        assert len(remote.bodies) == 1


def test_requests_are_in_flight_at_once_up_to_the_bound_and_the_rest_wait(start, bare):
    remote, go = start(Vllm), threading.Event()
    remote.before = lambda number: not go.wait(PATIENCE)
    with serving(bare, remote, concurrency=10) as server, ThreadPoolExecutor() as pool:
        answers = [pool.submit(ask, server, n=6, max_tokens=2, fork="never") for _ in range(2)]
        forked.wait_for(
            lambda: (remote.active, responses(server, "running"), responses(server, "waiting")) == (10, 10, 2)
        )
        go.set()
        assert [len(answer.result().choices) for answer in answers] == [6, 6]
    assert remote.most_active == 10


@pytest.mark.parametrize("fault", [HANG_UP, {"error": {"message": "engine died", "code": 500}}, {"choices": []}])
def test_a_broken_stream_goes_on_from_its_last_token(start, bare, fault):
    remote = start(Vllm)
    with serving(bare, remote) as server:
        wanted = text_of(ask(server, stream=True, temperature=0, **PLAIN))
        remote.before_event = lambda number: number == 5 and fault
        assert text_of(ask(server, stream=True, temperature=0, **PLAIN)) == wanted
    assert [body["max_tokens"] for body in remote.bodies] == [12, 12, 7, 2]
    assert len({body["seed"] for body in remote.bodies[1:]}) == 3


def test_a_remote_that_dies_fails_its_clients_until_it_is_back(start, bare, caplog):
    remote = start(Vllm)
    remote.before_event = lambda number: remote.die() if number == 3 else None
    with serving(bare, remote) as server:
        with pytest.raises(openai.APIError, match="down or overloaded"):
            list(ask(server, stream=True, **PLAIN))
        with pytest.raises(openai.APIStatusError) as refusal:
            ask(server, n=2, **FORKED)
        assert refusal.value.status_code == 503
        assert remote.url in caplog.text and remote.url not in refusal.value.response.text
        start(Vllm, port=remote.server_port)
        assert ask(server, **PLAIN).usage.completion_tokens == 12


def test_a_request_that_the_remote_turns_away_harms_no_other(start, bare):
    remote, go = start(Vllm), threading.Event()

    def before(number):
        if number:
            raise Refused("Too many requests", 429)
        go.wait(PATIENCE)

    remote.before = before
    with serving(bare, remote) as server, ThreadPoolExecutor() as pool:
        first = pool.submit(ask, server, **PLAIN)
        forked.wait_for(lambda: remote.active)
        with pytest.raises(openai.InternalServerError, match="down or overloaded"):
            ask(server, **PLAIN)
        go.set()
        assert first.result().usage.completion_tokens == 12
    assert len(remote.bodies) == 4


def test_what_a_remote_cannot_do_is_the_clients_fault(start, bare):
    remote = start(Vllm, context=64)
    refused = {
        "no attention mask": {"join": "merge"},
        "needs the local engine": {"presence_penalty": 1},
        "no alternative tokens": {"logprobs": True, "top_logprobs": 2},
        "context length is 64": {"max_tokens": 64},
        "temperature must be in": {"temperature": 3},
    }
    with serving(bare, remote) as server:
        for reason, fields in refused.items():
            with pytest.raises(openai.BadRequestError, match=reason):
                ask(server, **fields)
        remote.before_event = lambda number: {"error": {"message": "a late refusal", "code": 400}}
        with pytest.raises(openai.BadRequestError, match="a late refusal"):
            ask(server)


@pytest.mark.parametrize("strategy", ["vote", "confidence", "aggregate"])
def test_strategies_decide(start, bare, strategy):
    with serving(bare, start(Vllm)) as server:
        [choice] = ask(server, strategy=strategy, n=2, max_tokens=8, seed=1).choices
        assert choice.message.content == choice.candidates[choice.winner]["text"]
        assert httpx.get(f"{server.url}/v1/models").json()["data"][0]["has_tags"]


def test_a_huge_top_k_is_not_passed_on(start, model):
    remote = start(Vllm)
    with serving(model, remote) as server:
        ask(server, top_k=2**40, max_tokens=1)
    assert remote.bodies[-1]["top_k"] == model.tokenizer.size


def test_merge_and_other_weights_are_refused_at_the_start(start, bare, cli, tmp_path):
    remote = start(Vllm)
    code, _, errors = cli("serve", "--model", bare, "--port", 0, "--remote", remote.url, "--join", "merge")
    assert code and "no attention mask" in " ".join(errors.split()) and not remote.routes
    branching_model(seed=1).save(tmp_path / "other")
    with pytest.raises(AnabranchError, match="holds other weights"), serving(tmp_path / "other", remote):
        pass
