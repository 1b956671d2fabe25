import json
import threading
from dataclasses import replace

import pytest
import torch
from remote_checks import branching_model, connect, gap, sample
from stand_ins import HANG_UP, Refused, Sglang, Vllm

import tiny
from anabranch.clients import remote_sampler, router
from anabranch.core.graph import Segment
from anabranch.core.response import ResponseBuilder
from anabranch.core.trace import Provenance, Trace
from anabranch.errors import AnabranchError

both = pytest.mark.parametrize("kind", [Vllm, Sglang])
PATIENCE = 300


def test_a_deadline_and_stop_strings_hold_on_a_server(start, model):
    sampler = connect(model, start(Vllm))
    limits = {"max_critical_tokens": 40, "min_tokens": 200, "max_tokens": 200}
    timed = sample(sampler, tiny.requests(model, 2, 2, fork="always", paths=3, **limits))
    assert {trace.critical_tokens for trace in timed} == {40} and gap(model, timed) < 1e-4
    assert all(replayed(trace) == (trace.ids, trace.logprobs, trace.finish) for trace in timed)
    stopped = sample(sampler, tiny.requests(model, 2, 4, fork="never", stop=["1", "2"]))
    assert not any({"1", "2"} & set(trace.text[:-1]) for trace in stopped)
    assert any(trace.text.endswith(("1", "2")) for trace in stopped)


def replayed(trace):
    """What the local runtime makes of the trace's sampled tokens."""
    response = ResponseBuilder(Segment(trace.prompt_ids[:-1]), trace.prompt_ids[-1], trace.grammar, trace.sampling)
    for token, logprob in zip(trace.ids, trace.logprobs, strict=True):
        if logprob is not None:
            response.push(response.open[0], token, logprob)
    assert not response.open
    return response.trunk.ids, response.trunk.logprobs, response.finish


@both
def test_traces_are_the_runtimes_and_score_as_they_were_sampled(start, model, kind):
    requests = tiny.requests(model, 2, 1, fork="always", temperature=0.7, max_tokens=90, min_tokens=70, paths=3)
    requests += tiny.requests(model, 2, 3, temperature=1.4)
    traces = sample(connect(model, start(kind)), requests)
    assert gap(model, traces) < 1e-4
    assert all(replayed(trace) == (trace.ids, trace.logprobs, trace.finish) for trace in traces)
    assert all(70 <= trace.total_tokens <= 90 for trace in traces[:2])
    assert {trace.finish for trace in traces} == {"stop", "length"}
    assert any(trace.logprobs[span.start] for trace in traces for span in trace.spans), "no block was the model's own"
    assert {trace.remote for trace in traces} == {Provenance(kind.owner, "tempered")}
    assert Trace.from_row(json.loads(json.dumps(traces[0].to_row()))) == traces[0]


@both
def test_servers_write_plans_too(start, kind, tmp_path):
    model = branching_model(plan=True)
    model.save(tmp_path / "model")
    requests = tiny.requests(model, 2, 3, fork="always", max_tokens=120, paths=3)
    traces = sample(connect(model, start(kind, tmp_path / "model")), requests)
    assert gap(model, traces) < 1e-4
    assert all(replayed(trace) == (trace.ids, trace.logprobs, trace.finish) for trace in traces)
    assert len({len(trace.blocks[0].plan) for trace in traces}) > 1


@both
def test_greedy_decoding_writes_what_the_local_engine_does(start, model, kind):
    requests = tiny.requests(model, 2, 1, fork="always", temperature=0)
    for remote, local in zip(sample(connect(model, start(kind)), requests), tiny.sample(model, requests), strict=True):
        assert replace(remote, logprobs=[], remote=None) == replace(local, logprobs=[])
        assert remote.logprobs == pytest.approx(local.logprobs, abs=1e-4)


def test_a_trace_says_what_its_logprobs_mean(start, model):
    requests = tiny.requests(model, 1, 1, fork="never", temperature=0.5, top_k=3, min_tokens=8, max_tokens=8)
    [raw] = sample(connect(model, start(Vllm, processed=False)), requests)
    assert raw.remote.logprobs == "raw"
    stock = tiny.stock(model)(torch.tensor([raw.prompt_ids + raw.ids])).logits[0, -9:-1].log_softmax(1)
    assert raw.logprobs == pytest.approx(stock[range(8), raw.ids].tolist(), abs=1e-4)
    narrowed = sample(connect(model, start(Vllm)), requests)
    assert narrowed[0].remote.logprobs == "narrowed"
    assert gap(model, narrowed) > 0.01
    assert gap(model, sample(connect(model, start(Sglang)), requests)) < 1e-4


def test_a_trace_without_the_key_is_local(model):
    [trace] = tiny.sample(model, tiny.requests(model, 1, 1, max_tokens=3))
    row = trace.to_row()
    assert row.pop("remote") is None
    assert Trace.from_row(row) == trace


@pytest.mark.parametrize("deterministic", [True, None])
def test_paths_are_written_at_once_and_each_has_its_own_seed(start, model, deterministic):
    server, together = start(Sglang, deterministic=deterministic), threading.Barrier(3, timeout=PATIENCE)
    server.before = lambda number: number < 3 and together.wait() < 0
    [trace] = sample(connect(model, server), tiny.requests(model, 1, 1, fork="always", paths=3, max_tokens=48))
    assert len(set(trace.blocks[0].paths)) == 3
    assert len({body["sampling_params"]["sampling_seed"] for body in server.bodies}) == len(server.bodies)


def test_an_sglang_that_is_not_deterministic_gets_no_seed(start, model):
    server = start(Sglang, deterministic=False)
    sample(connect(model, server), tiny.requests(model, 1, 2, max_tokens=3))
    assert {body["sampling_params"]["sampling_seed"] for body in server.bodies} == {None}


def test_servers_share_the_work_within_their_bounds(start, model):
    servers, full = [start(Vllm), start(Vllm)], threading.Barrier(4, timeout=PATIENCE)
    for server in servers:
        server.before = lambda number: number < 2 and full.wait() < 0
    requests = tiny.requests(model, 3, 4, max_tokens=5)
    spread = sample(connect(model, *servers, concurrency=2), requests)
    assert [server.most_active for server in servers] == [2, 2]
    assert spread == sample(connect(model, servers[0], concurrency=1), requests)


def test_a_long_run_of_text_takes_several_completions(start, model, monkeypatch):
    monkeypatch.setattr(remote_sampler, "_MAX_COMPLETION_TOKENS", 4)
    server = start(Vllm)
    traces = sample(connect(model, server), tiny.requests(model, 1, 1, fork="never", min_tokens=10, max_tokens=10))
    assert [body["max_tokens"] for body in server.bodies] == [4, 4, 2]
    assert gap(model, traces) < 1e-4


@both
def test_traces_are_well_formed_when_a_server_ignores_bans_stops_and_lengths(start, model, kind):
    server = start(kind)
    sampler, server.obeys = connect(model, server, retries=5), False
    for trace in sample(sampler, tiny.requests(model, 1, 1, fork="always", max_tokens=30)):
        assert replayed(trace) == (trace.ids, trace.logprobs, trace.finish)
        assert gap(model, [trace]) < 5  # A banned token would score minus infinity.


def reply(ids, logprobs):
    return {"choices": [{"token_ids": ids, "logprobs": {"token_logprobs": logprobs}, "finish_reason": "stop"}]}


def test_faults_are_retried_and_leave_no_mark(start, model):
    server, requests = start(Vllm), tiny.requests(model, 1, 1, fork="never", max_tokens=6)
    sampler = connect(model, server, retries=20)
    expected = sample(sampler, requests)
    faults = [HANG_UP, b"<html>", {"choices": []}, reply([1, 2], [-1]), reply([1], [None]), reply(["1"], [-1])]
    faults += [reply([1], [3.5]), reply([1], [float("nan")]), reply([-1], [-1]), Refused("busy", 503)]

    def fail(number):
        if faults and isinstance(faults[-1], Refused):
            raise faults.pop()
        return faults and faults.pop()

    server.before = fail
    assert sample(sampler, requests) == expected
    assert not faults


@both
def test_an_aborted_generation_is_drawn_again(start, model, kind):
    server, requests = start(kind), tiny.requests(model, 1, 1, fork="always")
    server.aborts = {0, 3}
    assert gap(model, sample(connect(model, server), requests)) < 1e-4
    server.aborts = range(1000)
    with pytest.raises(AnabranchError, match="aborted generation"):
        sample(connect(model, server), requests)


def test_a_server_that_writes_nothing_usable_is_given_up(start, model):
    server = start(Vllm)
    server.before = lambda number: reply([model.tokenizer.size], [-1.0]) if number % 2 else reply([], [])
    with pytest.raises(AnabranchError, match="no token that the grammar allows"):
        sample(connect(model, server, retries=0), tiny.requests(model, 1, 1))


def test_a_server_that_hangs_times_out(start, model):
    server = start(Sglang)
    server.before = lambda number: server.dead.wait(PATIENCE) and HANG_UP
    sampler = connect(model, server)
    sampler._settings = sampler._settings.replace(timeout=0.05, retries=1)  # Opening it may take longer.
    with pytest.raises(AnabranchError, match=f"{server.url} .timed out"):
        sample(sampler, tiny.requests(model, 1, 1))


@both
def test_work_moves_when_one_of_two_servers_dies(start, model, kind, caplog):
    dying, steady = start(kind), start(kind)
    requests = tiny.requests(model, 2, 2, fork="always", max_tokens=30)
    dying.die_after(2)
    steady.before = lambda number: not dying.dead.wait(PATIENCE)
    traces = sample(connect(model, dying, steady, retries=0, concurrency=2), requests)
    assert gap(model, traces) < 1e-4
    assert steady.most_active <= 2
    assert f"A request to {dying.url} failed" in caplog.text


def test_a_server_that_starts_late_is_used(start, model, monkeypatch):
    monkeypatch.setattr(router, "_REST_SECONDS", 0)
    late, steady = start(Vllm), start(Vllm)
    late.die()
    sampler = connect(model, late, steady)
    again = start(Vllm, port=late.server_port)
    assert gap(model, sample(sampler, tiny.requests(model, 2, 2, max_tokens=4))) < 1e-4
    assert again.bodies


def test_what_a_server_cannot_do_is_refused_before_any_work(start, model):
    server = start(Vllm, context=64)
    sampler = connect(model, server)
    with pytest.raises(AnabranchError, match=r"no attention mask.*'merge'"):
        sample(sampler, tiny.requests(model, 1, 1, join="merge"))
    with pytest.raises(AnabranchError, match="frequency_penalty needs the local engine"):
        sample(sampler, tiny.requests(model, 1, 1, max_tokens=3, frequency_penalty=1))
    with pytest.raises(AnabranchError, match="the server's context of 64"):
        sample(sampler, tiny.requests(model, 1, 1, max_tokens=3) + tiny.requests(model, 1, 1, max_tokens=60))
    assert not server.bodies
    assert sample(sampler, tiny.requests(model, 1, 1, join="merge", fork="never", max_tokens=3))


def test_a_refusal_is_passed_on_and_not_retried(start, model):
    server = start(Vllm)
    with pytest.raises(AnabranchError, match=r"refused /v1/completions \(HTTP 400: temperature must be"):
        sample(connect(model, server), tiny.requests(model, 1, 1, temperature=3))
    assert len(server.bodies) == 1


@both
def test_a_server_with_another_model_is_refused(start, model, kind, tmp_path):
    branching_model(words=tiny.tokenizer(tiny.LETTERS[::-1])).save(tmp_path / "other")
    branching_model(tags=False).save(tmp_path / "base")
    for name in ("other", "base"):
        with pytest.raises(AnabranchError, match="has another model"):
            connect(model, start(kind, tmp_path / name))


def test_servers_must_be_known_alike_and_named_rightly(start, model):
    vllm, sglang, renamed = start(Vllm), start(Sglang), start(Vllm, name="big")
    for other in (sglang, renamed):
        with pytest.raises(AnabranchError, match="must be alike"):
            connect(model, vllm, other)
    with pytest.raises(AnabranchError, match="Did you mean 'tiny'"):
        connect(model, vllm, served_model="tinny")
    renamed.owner = "someone"
    with pytest.raises(AnabranchError, match="is not vLLM, SGLang or llama"):
        connect(model, renamed)


@pytest.mark.parametrize(("kind", "owner"), [(Vllm, "vllm-frontend-rs"), (Vllm, "vLLM"), (Sglang, "sglang_router")])
def test_a_servers_other_front_ends_are_accepted(start, model, kind, owner):
    server = start(kind)
    server.owner = owner
    [trace] = sample(connect(model, server), tiny.requests(model, 1, 1, max_tokens=2))
    assert trace.remote.server == kind.owner


def test_the_key_comes_from_the_environment(start, model, monkeypatch):
    server = start(Vllm, key="made-up-key")
    with pytest.raises(AnabranchError, match="Put its key in the variable ANABRANCH_REMOTE_KEY"):
        connect(model, server)
    monkeypatch.setenv("ANABRANCH_REMOTE_KEY", "made-up-key")
    assert sample(connect(model, urls=f"{server.url}/v1/"), tiny.requests(model, 1, 1, max_tokens=2))
