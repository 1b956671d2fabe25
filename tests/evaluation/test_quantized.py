"""`--quantize` reaches every command that loads a model for inference."""

import json

import httpx
import pytest

import tiny
from anabranch import Server, ServerSettings, load_model
from anabranch.engine.engine import Engine
from anabranch.model import freezing


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    tiny.model(num_hidden_layers=1, max_position_embeddings=4096).save("model")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"problem": "1+1", "answer": 2, "response": "It is two."}))
    return "model"


@pytest.mark.parametrize(
    "command",
    [
        "generate 1+1 --max-tokens 2 --model model",
        "eval --data rows.jsonl --max-tokens 2 --model model",
        "data coldstart rows.jsonl --out out.jsonl --max-tokens 2 --prompt as-is --model model",
        "offline verify rows.jsonl --out out.jsonl --by judge --judge model",
    ],
)
def test_the_engine_gets_int8_weights_and_an_endpoint_refuses_the_flag(folder, cli, monkeypatch, command):
    quantized, add = set(), Engine.add

    def noted(engine, request):
        quantized.add(freezing.is_quantized(engine.model.network))
        return add(engine, request)

    monkeypatch.setattr(Engine, "add", noted)
    words = [*command.split(), "--quantize", "int8"]
    cli(*words)
    assert quantized == {True}
    code, _, error = cli(*words, "--remote" if words[0] == "generate" else "--endpoint", "http://127.0.0.1:1")
    assert code == 2 and "server" in error and "127.0.0.1" not in error


def test_a_client_can_tell_that_a_server_went_over_to_int8(folder):
    def fingerprint(**options):
        with Server(load_model(folder, **options), ServerSettings(port=0)) as server:
            return httpx.get(f"{server.url}/v1/models").json()["data"][0]["fingerprint"]

    assert fingerprint() == fingerprint() != fingerprint(quantize="int8")
