"""Evaluations of a model behind OpenAI's chat API: our own server, and a stand-in for any other."""

import json
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

import tiny
from anabranch import (
    AnabranchError,
    EndpointSettings,
    EngineSettings,
    Server,
    ServerSettings,
    compare,
    evaluate,
    read_traces,
    write_report,
)

ROWS = [{"problem": f"{i}+1", "answer": i + 1} for i in range(6)]
AT_ONCE = EndpointSettings(retries=0, concurrency=1)
BLOCK = "<Parallel><Path>1</Path><Path>2</Path><Path>2</Path></Parallel>\n<Summary>2</Summary>"


def asked(body):
    return body["messages"][-1]["content"].rpartition("Problem: ")[2]


def solve(body):
    return f"Final Answer: {int(asked(body)[0]) + 1}"


def counted(text, tokens, **more):
    choice = {"message": {"content": text}, "finish_reason": "stop", **more}
    return 200, {}, json.dumps({"choices": [choice], "usage": {"completion_tokens": tokens}})


def on(server, rows=ROWS, **options):
    return evaluate("made-up", rows, endpoint=server.url, **{"requests": AT_ONCE} | options)


@pytest.fixture(scope="module")
def model():
    model = tiny.model(num_hidden_layers=1)
    model.prompt = model.prompt.replace(template="{problem}=")
    model.sampling = model.sampling.replace(temperature=0.8, max_tokens=60)
    return model


def serving(model):
    return Server(model, ServerSettings(port=0, name="tiny"), engine=EngineSettings(pool_tokens=5000))


@pytest.fixture(scope="module")
def ours(model):
    with pytest.MonkeyPatch.context() as patch, serving(model) as server:
        patch.setenv("no_proxy", "127.0.0.1")
        yield server.url


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fork": "always", "paths": 3, "seed": 5},
        {"fork": "never", "max_tokens": 9},
        {"temperature": 0, "samples": 2, "strategy": "vote"},
        {"temperature": 0, "samples": 2, "strategy": "aggregate", "fork": "never", "max_tokens": 9},
    ],
)
def test_our_own_server_scores_as_a_local_evaluation_does(model, ours, options):
    options = options | {"grader": lambda trace, problem: "7" in trace.text, "reward": "shaped"}
    local, served = evaluate(model, ROWS, **options), evaluate("tiny", ROWS, endpoint=ours, **options)
    assert [(each.problem, each.text) for each in served.traces] == [(each.problem, each.text) for each in local.traces]
    without_ids = {"block_position": None, "path_similarity": None, "seconds": served.scores[0].seconds}
    assert served.scores == [replace(local.scores[0], **without_ids)]


def test_prompts_that_are_too_long_for_our_server_are_counted_as_they_are_locally(model, ours, caplog):
    long = [{"problem": str(digit) * model.context, "answer": 1} for digit in range(2)]
    rows = [*ROWS[:2], long[0]]
    local, served = evaluate(model, rows, samples=2), evaluate("tiny", rows, samples=2, endpoint=ours)
    assert [(each.average.responses, each.average.too_long) for each in (local, served)] == [(4, 1)] * 2
    assert "again" not in caplog.text
    with pytest.raises(AnabranchError, match="Most problems"):
        evaluate("tiny", [ROWS[0], *long], endpoint=ours)


def test_figures_that_an_endpoint_does_not_give_are_absent_everywhere(server, tmp_path):
    server.respond = lambda body: BLOCK + solve(body)
    uncounted = on(server, samples=2, out=tmp_path / "uncounted")
    (score,) = uncounted.scores
    assert (score.accuracy.value, score.parallel_ratio, score.width, score.path_disagreement) == (1, 1, 3, 1)
    assert (score.total_tokens, score.critical_tokens, score.cut_paths, score.by_length) == (None, None, None, [])
    row = json.loads((uncounted.folder / "traces.jsonl").read_text().splitlines()[0])
    assert (row["total_tokens"], row["join"], row["sampling"]) == (None, None, {"temperature": 1})
    page = write_report(uncounted.folder).read_text().partition("<main>")[2].partition("</main>")[0]
    assert "path 3 of 3" in page and not any(word in page for word in ("0 tokens", "max_tokens", "Critical path"))

    server.respond = lambda body: counted(solve(body), 7)
    assert on(server, samples=2, out=tmp_path / "counted").average.total_tokens == 7
    folders = [tmp_path / "counted", tmp_path / "uncounted"]
    compared = compare(folders, out=tmp_path / "page.html")
    assert [(each.total_tokens, each.parallel_ratio) for each in compared.scores] == [(7, 0), (None, 1)]
    assert "The endpoint of counted chose its own max_tokens, top_k, top_p." in compared.warnings
    with pytest.raises(AnabranchError, match="needs their counts"):
        compare(folders, vote=True)
    for options in ({"vote_tokens": 9}, {"reward": "latency"}, {"reward": "cutoff:5"}):
        with pytest.raises(AnabranchError, match="of tokens"):
            on(server, out=uncounted.folder, **options)


def test_one_uncounted_candidate_leaves_a_strategys_tokens_unknown(server):
    server.script(counted("Final Answer: 1", 7), "Final Answer: 1")
    evaluation = on(server, ROWS[:1], samples=2, strategy="vote")
    assert [each.total_tokens for each in evaluation.traces[0].decision.candidates] == [7, None]
    assert (evaluation.average.total_tokens, evaluation.average.critical_tokens) == (None, None)


@pytest.mark.parametrize(("options", "again"), [({}, 2), ({"strategy": "vote"}, 2), ({"strategy": "aggregate"}, 6)])
def test_a_failed_request_is_never_scored_and_only_it_is_asked_again(server, tmp_path, options, again):
    server.respond = lambda body: (500, {}, "") if asked(body) == "3+1" else solve(body)
    with pytest.raises(AnabranchError, match="Nothing is scored"):
        on(server, samples=2, out=tmp_path, **options)
    assert not (tmp_path / "results.json").exists()
    server.respond, server.bodies = solve, []
    for _ in range(2):
        assert on(server, samples=2, out=tmp_path, **options).average.accuracy.value == 1
        assert [asked(body)[:3] for body in server.bodies] == ["3+1"] * again


def test_an_empty_response_whose_tokens_were_counted_is_the_models_own(server):
    server.respond = lambda body: counted("", 1)
    assert on(server).average.no_answer == 1


def test_dialogues_with_the_same_last_turn_are_kept_apart(server):
    def row(number):
        turns = [("user", f"Think of {number}."), ("assistant", "Yes."), ("user", "Which?")]
        return {"messages": [{"role": role, "content": text} for role, text in turns], "answer": number}

    server.respond = lambda body: f"Final Answer: {body['messages'][0]['content'][-2]}"
    assert [trace.extracted for trace in on(server, [row(1), row(2)]).traces] == ["1", "2"]


def test_confidence_weighs_by_the_endpoints_logprobs_and_needs_them(server):
    replies = [("1", -2), ("1", -2), ("2", -0.1), ("1", -3)]
    server.script(*(counted(f"Answer: {a}", 1, logprobs={"content": [{"logprob": p}]}) for a, p in replies), "No.")
    (trace,) = on(server, ROWS[:1], samples=4, strategy="confidence").traces
    assert (trace.extracted, [each.stopped for each in trace.decision.candidates]) == ("2", [False] * 3 + [True])
    with pytest.raises(AnabranchError, match="needs logprobs"):
        on(server, ROWS[:1], samples=2, strategy="confidence")


def test_a_mistyped_name_leaves_the_folder_usable(server, tmp_path):
    server.respond = lambda body: solve(body) if body["model"] == "made-up" else (404, {}, "No such model")
    with pytest.raises(AnabranchError, match="Cannot ask the model 'mad-up'"):
        evaluate("mad-up", ROWS, endpoint=server.url, out=tmp_path)
    assert on(server, out=tmp_path).average.accuracy.value == 1


def test_the_command_resumes_after_a_kill_and_keeps_the_key_to_itself(server, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OWN_KEY", "made-up-key-123")
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-this-host")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    command = ["eval", "--model", "made-up", "--endpoint", f"{server.url}?key=in-the-address", "--data", "rows.jsonl"]
    command += ["--concurrency", "1", "--json"]
    hanging = threading.Event()
    server.respond = lambda body: hanging.set() if asked(body) == "4+1" else solve(body)
    process = subprocess.Popen([sys.executable, "-m", "anabranch", *command, "--backoff", "60"])
    try:
        assert hanging.wait(600)
    finally:
        process.kill()
    assert (process.wait(), set(server.keys)) == (-signal.SIGKILL, {None})
    server.respond, server.bodies = solve, []
    code, out, error = cli(*command, "--key-variable", "OWN_KEY")
    assert (code, json.loads(out)[0]["accuracy"], list(map(asked, server.bodies))) == (0, 1, ["4+1", "5+1"])
    assert server.keys[-1] == "Bearer made-up-key-123"
    (traces,) = tmp_path.glob("runs/*/traces.jsonl")
    assert len(list(read_traces(traces))) == 6
    written = out + error + "".join(path.read_text() for path in traces.parent.iterdir())
    assert "made-up-key" not in written and "in-the-address" not in written
    assert "--endpoint" in cli(*command, "--precision", "bf16")[2]
