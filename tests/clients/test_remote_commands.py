import json
import shutil
import sys

import pytest
from remote_checks import branching_model, gap
from stand_ins import Sglang, Vllm

import tiny
from anabranch import Trace, read_traces
from anabranch.cli import live
from anabranch.clients.remote_model import ServedModel
from anabranch.clients.weight_check import PROBE_SAMPLES
from anabranch.core.settings import EngineSettings
from anabranch.storage import files


@pytest.fixture
def data(tmp_path):
    rows = [{"id": each.id, "problem": each.text, "answer": each.answer} for each in tiny.problems(3)]
    files.write_lines(tmp_path / "problems.jsonl", rows)
    return tmp_path / "problems.jsonl"


def test_generate_needs_no_weights(cli, start, model, bare, tmp_path, caplog):
    remote = ["--remote", start(Vllm).url, "--remote", start(Vllm).url, "--concurrency", 1]
    code, out, _ = cli("generate", "--model", bare, "1+2", "--fork", "always", *remote, "--out", tmp_path / "t.jsonl")
    [trace] = read_traces(tmp_path / "t.jsonl")
    assert (code, out) == (0, trace.text + "\n")
    assert trace.blocks and trace.remote.server == "vllm"
    assert gap(model, [trace]) < 1e-4
    assert "Nothing checks that the servers hold the weights" in caplog.text


@pytest.mark.parametrize("strategy", ["vote", "confidence", "aggregate"])
def test_a_strategy_runs_on_a_server(cli, start, model, bare, strategy):
    flags = ["--remote", start(Vllm).url, "--fork", "never", "--min-tokens", 24, "--max-tokens", 24, "--json"]
    code, out, _ = cli("generate", "--model", bare, "1+2", "--strategy", strategy, "--samples", 8, *flags)
    trace = Trace.from_row(json.loads(out))
    assert code == 0 and gap(model, [trace]) < 1e-4
    assert len(trace.decision.candidates) == (24 if strategy == "aggregate" else 8)
    assert any(each.total_tokens < 24 for each in trace.decision.candidates) == (strategy == "confidence")


def test_an_evaluation_outlives_its_only_server(cli, start, bare, data, tmp_path):
    def evaluate(out, *more):
        return cli("eval", "--model", bare, "--data", data, "--samples", 3, "--max-tokens", 5, "--out", out, *more)

    def stored(out):
        return sorted((trace.id, trace.sample, trace.ids) for trace in read_traces(out / "traces.jsonl"))

    dying, quick = start(Sglang), ["--concurrency", 1, "--retries", 1, "--backoff", 0]
    dying.die_after(5)
    code, _, error = evaluate(tmp_path / "cut", "--remote", dying.url, *quick)
    assert code == 2 and f"No server is usable: {dying.url} (no connection" in error
    kept = len(stored(tmp_path / "cut")) if (tmp_path / "cut/traces.jsonl").exists() else 0

    server = start(Sglang)
    assert evaluate(tmp_path / "cut", "--remote", server.url)[0] == 0
    assert len(server.bodies) == 9 - kept
    assert evaluate(tmp_path / "whole", "--remote", server.url)[0] == 0
    assert stored(tmp_path / "cut") == stored(tmp_path / "whole")

    code, _, error = evaluate(tmp_path / "cut", "--remote", start(Vllm).url)
    assert code == 2 and "holds an evaluation with another model" in error


def test_a_remote_evaluation_does_not_go_on_locally(cli, start, folder, data, tmp_path):
    command = ["eval", "--model", folder, "--data", data, "--max-tokens", 5, "--out", tmp_path / "out"]
    assert cli(*command, "--remote", start(Sglang).url)[0] == 0
    code, _, error = cli(*command)
    assert code == 2 and "holds an evaluation with another model" in error


def test_new_weights_under_an_old_name_are_another_model(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert ServedModel(copy).fingerprint() == ServedModel(folder).fingerprint()
    branching_model(seed=1).save(copy)
    assert ServedModel(copy).fingerprint() != ServedModel(folder).fingerprint()


def test_offline_sample_resumes_and_keeps_local_traces_apart(cli, start, folder, data, tmp_path):
    command = ["offline", "sample", data, "--model", folder, "--out", tmp_path / "s.jsonl", "--max-tokens", 5, "--json"]
    dying = start(Vllm)
    dying.die_after(PROBE_SAMPLES + 4)
    assert cli(*command, "--samples", 2, "--remote", dying.url, "--concurrency", 1, "--retries", 0)[0] == 2
    code, out, _ = cli(*command, "--samples", 2, "--remote", start(Vllm).url)
    assert (code, json.loads(out)["notes"]) == (0, {"problems": 3, "sampled now": 2, "there already": 4})
    code, _, error = cli(*command)
    assert code == 2 and "another model" in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--timeout", 5], "--timeout needs --remote"),
        (["--remote", "127.0.0.1"], "http or https address"),
        (["--remote", "URL", "--device", "cpu"], "the server's to choose"),
        (["--remote", "URL", "--concurrency", 0], "remote.concurrency"),
        (["--remote", "URL", "--join", "merge"], "cannot join paths by 'merge'"),
    ],
)
def test_mistakes_get_one_message(cli, start, folder, flags, message):
    flags = [start(Vllm).url if flag == "URL" else flag for flag in flags]
    code, out, error = cli("generate", "--model", folder, "1+2", *flags)
    assert (code, out) == (2, "") and message in error


def test_a_recipe_names_servers_briefly_or_in_full():
    for written in ("http://a", ["http://a"], {"urls": "http://a"}, {"urls": ["http://a"]}):
        assert EngineSettings.parse({"remote": written}).remote.urls == ["http://a"]


def test_one_local_response_is_shown_live_on_a_terminal_only(cli, folder, monkeypatch):
    steps = []
    monkeypatch.setattr(live, "show", lambda _, tokens: steps.extend(tokens))
    command = ["generate", "--model", folder, "1+2", "--fork", "always", "--kernel", "plain", "--pool-tokens", 500]
    _, piped, _ = cli(*command)
    assert piped.startswith("<Parallel><Path>") and not steps
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: True, raising=False)
    _, shown, _ = cli(*command)
    assert "path 2" in shown
    assert sum(len(token.text) for tokens in steps for token in tokens) == len(piped) - 1
