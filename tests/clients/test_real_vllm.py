"""Against the real vLLM. ANABRANCH_TEST_VLLM is the command that starts it, with `{model}` and `{port}` in it."""

import os
import shlex
import signal
import socket
import subprocess
import time
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import httpx
import openai
import pytest
from remote_checks import branching_model, connect, gap, sample, score

import anabranch
import forked
import tiny
from anabranch import AnabranchError, EngineSettings, Server, ServerSettings

COMMAND = os.environ.get("ANABRANCH_TEST_VLLM")
START_SECONDS = 900

pytestmark = pytest.mark.skipif(not COMMAND, reason="ANABRANCH_TEST_VLLM does not give a command that starts vLLM")


@pytest.fixture(scope="module")
def running(folder, tmp_path_factory):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}", tmp_path_factory.mktemp("vllm") / "log"
    command = [word.replace("{model}", str(folder)).replace("{port}", str(port)) for word in shlex.split(COMMAND)]
    with pytest.MonkeyPatch.context() as patch, log.open("w") as output:
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("VLLM_SERVER_DEV_MODE", "1")
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_ready(url):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
                time.sleep(1)
            yield SimpleNamespace(url=url)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture
def vllm(running, model, folder):
    """The server, with the weights that it started on."""
    connect(model, running, training=True).push(folder)
    return running


def is_ready(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").is_success
    return False


def is_paused(server):
    return httpx.get(f"{server.url}/is_paused").json()["is_paused"]


def probe(sampler, model):
    return sampler.probe(tiny.requests(model, 1, 1, temperature=0.7, max_tokens=4)[0], partial(score, model))


def by_sample(trace, problem):
    return trace.sample


def test_its_samples_score_as_they_were_drawn(vllm, model):
    requests = tiny.requests(model, 1, 2, fork="always", temperature=0.7) + tiny.requests(model, 2, 1, max_tokens=12)
    traces = sample(connect(model, vllm), requests)
    assert {(trace.remote.server, trace.remote.logprobs) for trace in traces} == {("vllm", "tempered")}
    assert all(trace.blocks for trace in traces[:2])
    assert gap(model, traces) < 1e-4


def test_our_server_streams_what_it_samples(vllm, model):
    fields = {"fork": "always", "seed": 1, "min_tokens": 40}
    engine = EngineSettings(remote=vllm.url)
    [trace] = anabranch.generate(model, "1+2", sampling=anabranch.Sampling(**fields), engine=engine)
    with Server(model, ServerSettings(port=0), engine=engine) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        messages = [{"role": "user", "content": "1+2"}]
        chunks = client.chat.completions.create(model="any", messages=messages, stream=True, extra_body=fields)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == trace.text


def test_it_takes_new_weights(vllm, tmp_path):
    trained = branching_model(seed=1)
    trained.save(tmp_path / "trained")
    sampler = connect(trained, vllm, training=True)
    with pytest.raises(AnabranchError, match="failed the probe"):
        probe(sampler, trained)
    sampler.push(tmp_path / "trained")
    assert probe(sampler, trained) < 1e-4


def test_a_failed_push_shows_its_cause_and_leaves_it_running(vllm, model, tmp_path):
    (tmp_path / "empty").mkdir()
    sampler = connect(model, vllm, training=True, retries=0)
    for _ in range(16):  # After an error it drops the connection, which only some of the next requests would meet.
        with pytest.raises(AnabranchError, match="Cannot find any model weights"):
            sampler.push(tmp_path / "empty")
        assert not is_paused(vllm)
    branching_model(spare_rows=200).save(tmp_path / "larger")
    with pytest.raises(AnabranchError, match=r"(?s)HTTP 500.*the same shapes"):
        sampler.push(tmp_path / "larger")
    assert probe(sampler, model) < 1e-4


def test_a_run_resumes_it_and_leaves_the_final_weights_there(vllm, folder, tmp_path, caplog):
    httpx.post(f"{vllm.url}/pause").raise_for_status()
    rows = [{"problem": str(i), "answer": 1} for i in range(2)]
    stage = {"kind": "grpo", "data": rows, "reward": by_sample, "steps": 2, "batch": 2, "samples": 2, "lr": 3e-2}
    recipe = {"model": {"name": str(folder)}, "sampling": {"max_tokens": 6}, "engine": {"remote": vllm.url}}
    with forked.without_reports():
        done = anabranch.run(recipe | {"stage": [stage]}, out=tmp_path)
    assert [row["logprob_gap"] < 1e-4 for row in forked.metrics(tmp_path)] == [True, True]
    traces = anabranch.generate(done.model, "1+2", engine=EngineSettings(remote=vllm.url))
    assert gap(anabranch.load_model(done.model), traces) < 1e-4
    assert "differ" not in caplog.text
    with pytest.raises(AnabranchError, match="holds other weights"):
        anabranch.generate(folder, "1+2", engine=EngineSettings(remote=vllm.url))
