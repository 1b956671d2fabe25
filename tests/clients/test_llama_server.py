"""Against the real llama-server, where it is on PATH."""

import copy
import runpy
import shutil
from pathlib import Path

import httpx
import openai
import pytest
import torch
from remote_checks import gap, sample

import tiny
from anabranch import Server, ServerSettings
from anabranch.clients.llama_cpp import _aligned
from anabranch.clients.opening import open_sampler
from anabranch.clients.remote_sampler import RemoteSampler
from anabranch.core import scoring
from anabranch.core.grammar import PARALLEL
from anabranch.core.settings import EngineSettings, Remote, Sampling
from anabranch.errors import AnabranchError
from anabranch.model.scratch import scratch_model


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A random model that writes tags, digits, and bytes that only sometimes make a character."""
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not on PATH")
    shape = {"layers": 1, "width": 32, "heads": 2, "vocabulary": 260}
    model = scratch_model(["ab ab"], **shape, seed=0, device="cpu", precision="fp32")
    model.add_tags()
    model.prompt, model.sampling = tiny.BARE, Sampling(join="reencode", max_tokens=40)
    transformer, grammar = model.network.transformer, model.tokenizer.grammar
    with torch.no_grad():  # The first feature is made large and steady, so that the head's first column is a bias.
        transformer.get_input_embeddings().weight[:, 0] = 1
        model.network.output.weight[[*model.tokenizer.encode("0123456789é"), *grammar.tags, *grammar.ends], 0] = 1.2
    model.save(folder := tmp_path_factory.mktemp("llama") / "model")
    with pytest.MonkeyPatch.context() as patch:
        benchmarks = Path(__file__).parents[2] / "benchmarks"
        patch.syspath_prepend(benchmarks)
        patch.setenv("no_proxy", "127.0.0.1")
        with runpy.run_path(str(benchmarks / "llama_server.py"))["serving"](folder) as url:
            yield model, Remote(urls=[url], concurrency=4, retries=1, backoff=0)


def test_logprobs_are_the_local_scorers(served):
    model, remote = served
    requests = tiny.requests(model, 1, 6, temperature=0.8, fork="always") + tiny.requests(model, 2, 1, min_tokens=9)
    traces = sample(RemoteSampler(model, remote), requests)
    assert {trace.remote.logprobs for trace in traces} == {"tempered"}
    assert gap(model, traces) < 1e-3
    assert any("é" in trace.text for trace in traces) and any("\ufffd" in trace.text for trace in traces)
    assert any(trace.logprobs[path[-1]] for trace in traces for span in trace.spans for path in span.paths)


def test_narrowed_sampling_gives_raw_logprobs(served):
    model, remote = served
    greedy = tiny.requests(model, 1, 1, temperature=0, fork="always", max_tokens=28)
    traces = sample(RemoteSampler(model, remote), greedy + tiny.requests(model, 1, 1, top_k=5, max_tokens=12))
    assert {trace.remote.logprobs for trace in traces} == {"raw"}
    assert gap(model, traces, scoring.as_offline) < 1e-3
    assert [trace.ids for trace in traces[:1]] == [trace.ids for trace in tiny.sample(model, greedy)]


def test_our_server_streams_from_it(served):
    model, remote = served
    greedy = {"temperature": 0, "fork": "always", "min_tokens": 90, "max_tokens": 90}
    [request] = tiny.requests(model, 1, 1, **greedy)
    with Server(model, ServerSettings(port=0), engine=EngineSettings(remote=remote)) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        messages = [{"role": "user", "content": request.problem.text}]
        chunks = client.chat.completions.create(model="any", messages=messages, stream=True, extra_body=greedy)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == tiny.sample(model, [request])[0].text


def test_a_plain_request_ends_at_the_fork(served):
    model, remote = served
    fork = model.tokenizer.grammar.id_of(PARALLEL)
    body = {"prompt": model.tokenizer.encode("1+2"), "logit_bias": [[fork, 100]], "n_predict": 5, "return_tokens": True}
    assert httpx.post(f"{remote.urls[0]}/completion", json=body, timeout=600).json()["tokens"] == [fork]


def test_training_and_another_model_are_refused(served):
    model, remote = served
    with pytest.raises(AnabranchError, match="cannot take new weights"):
        RemoteSampler(model, remote, training=True)
    with pytest.raises(AnabranchError, match="has another model"):
        RemoteSampler(tiny.model(), remote)


def test_its_weights_are_checked(served, caplog):
    model, remote = served
    open_sampler(model, EngineSettings(remote=remote))
    assert "differ" not in caplog.text
    other = copy.deepcopy(model)
    other.network.output.weight.data[:, 0] *= -1
    with pytest.raises(AnabranchError, match="holds other weights"):
        open_sampler(other, EngineSettings(remote=remote))


def test_a_row_that_could_be_either_of_two_tokens_goes_to_neither():
    rows = [{"id": 1}, {"id": 8}, {"id": 2}]
    assert _aligned([1, 7, 8, 8, 2, 9], rows) == [rows[0], None, None, None, rows[2], None]
