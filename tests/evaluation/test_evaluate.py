import json
import string
from dataclasses import replace

import pytest
import torch

import tiny
from anabranch import AnabranchError, Problem, Sampling, Score, evaluate, generate, read_traces
from anabranch.engine.engine import Engine
from anabranch.evaluation import scores
from anabranch.evaluation.settings import EvalSettings
from anabranch.tokenizer.demonstration import trace_of
from anabranch.tokenizer.tokenizer import Tokenizer

ROWS = [{"problem": f"{i}+1", "answer": i + 1, "data_source": "odd" if i % 2 else "even"} for i in range(6)]


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate")
    model.save(folder / "model")
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return folder


def test_figures_of_traces_worked_out_by_hand():
    tokenizer = Tokenizer(tiny.tokenizer(string.printable.replace("?", ""))).with_tags()

    def trace(problem, sample, extracted, verdict, text="123456789"):
        made = trace_of(Problem(problem, "x", response=text), tokenizer, tiny.BARE, Sampling())
        return replace(made, sample=sample, extracted=extracted, verdict=verdict)

    block = "<Parallel><Path>{}</Path><Path>{}</Path></Parallel>\n<Summary></Summary>"
    traces = [
        trace("a", 0, "2", "wrong"),
        trace("a", 1, "0.5", "correct", block.format("so 1/2", "is 0.5")),
        trace("a", 2, "1/2", "correct", block.format("3", "4")),
        *(trace("b", sample, None, "no_answer") for sample in range(3)),
    ]
    found = scores.score("set", traces, k=2)
    assert (found.accuracy.value, found.pass_at_k.value, found.majority.value) == pytest.approx((1 / 3, 0.5, 0.5))
    assert (found.parallel_ratio, found.no_answer, found.path_disagreement) == pytest.approx((1 / 3, 0.5, 0.5))
    assert found.total_tokens - found.critical_tokens == pytest.approx((8 + 3) / 6)
    assert found.by_length == [
        {"from": 8, "to": 15, "responses": 5, "accuracy": 0.2},
        {"from": 16, "to": 31, "responses": 1, "accuracy": 1},
    ]
    assert Score.from_row(json.loads(json.dumps(found.to_row()))) == found
    within_budget = scores.score("set", traces, vote_tokens=20)
    assert (within_budget.majority.value, within_budget.votes) == (0, 1.5)
    assert scores.average([found, scores.score("other", traces[1:2])]).accuracy.value == pytest.approx(2 / 3)


def test_an_interrupted_evaluation_resumes_and_repeats_nothing(model, tmp_path, monkeypatch):
    whole = evaluate(model, ROWS, samples=3, out=tmp_path)
    assert [(score.data, score.problems, score.responses) for score in whole.scores] == [("even", 3, 9), ("odd", 3, 9)]
    lines = (tmp_path / "traces.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "traces.jsonl").write_text("".join(lines[:7]) + lines[7][:40])
    drawn, original = [], Engine.trace
    monkeypatch.setattr(Engine, "trace", lambda engine, job: drawn.append(job) or original(engine, job))
    resumed = evaluate(model, ROWS, samples=3, out=tmp_path)
    assert len(drawn) == 11
    assert [trace.ids for trace in resumed.traces] == [trace.ids for trace in whole.traces]
    assert len(list(read_traces(tmp_path / "traces.jsonl"))) == 18


def test_a_folder_is_not_mixed_with_another_model_setting_or_problem(model, tmp_path):
    evaluate(model, ROWS, out=tmp_path)
    with pytest.raises(AnabranchError, match=r"sampling\.temperature"):
        evaluate(model, ROWS, sampling=Sampling(temperature=0.5), out=tmp_path)
    with pytest.raises(AnabranchError, match="another model"):
        evaluate(tiny.model(seed=1), ROWS, out=tmp_path)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: tiny.model(rope_parameters={"rope_type": "default", "rope_theta": 10.0}), "model.config"),
        (lambda: tiny.model(precision=torch.bfloat16), "model.precision"),
        (lambda: tiny.model(words=tiny.tokenizer(tiny.LETTERS[::-1])), "model.tokenizer"),
    ],
)
def test_the_same_weights_under_other_inputs_are_another_model(model, tmp_path, change, named):
    first = evaluate(model, ROWS, under=tmp_path)
    with pytest.raises(AnabranchError, match=named):
        evaluate(change(), ROWS, out=first.folder)
    assert evaluate(change(), ROWS, under=tmp_path).folder != first.folder


def test_edited_data_gives_what_a_fresh_evaluation_would_and_samples_only_what_is_new(model, tmp_path, monkeypatch):
    edited = [row | {"answer": 0} for row in ROWS[2:]] + [ROWS[0] | {"problem": "9+9"}]
    first, fresh = evaluate(model, ROWS, out=tmp_path), evaluate(model, edited)
    asked, original = [], Engine.sample
    monkeypatch.setattr(Engine, "sample", lambda engine, requests: asked.extend(requests) or original(engine, requests))
    again = evaluate(model, edited, out=tmp_path)
    assert [request.problem.text for request in asked] == ["9+9"]
    assert [(t.id, t.answer, t.ids) for t in again.traces] == [(t.id, t.answer, t.ids) for t in fresh.traces]
    assert list(read_traces(tmp_path / "traces.jsonl")) == again.traces
    assert (evaluate(model, ROWS, out=tmp_path).traces, len(asked)) == (first.traces, 1)


def test_a_reward_evaluates_tasks_that_have_no_gold(model):
    rows = [{"problem": "1", "weight": 2}, {"problem": "2", "weight": 4}]
    (score,) = evaluate(model, rows, reward=lambda trace, problem: problem.extra["weight"]).scores
    assert (score.reward, score.accuracy) == (3, None)


def test_generate_and_evaluate_draw_the_same_responses(model):
    rows = ROWS[::2]
    assert [t.ids for t in generate(model, data=rows, samples=2)] == [
        t.ids for t in evaluate(model, rows, samples=2).traces
    ]


def test_protocols_give_the_papers_settings_and_yield_to_the_users():
    paper = EvalSettings(protocol="parallel-r1")
    assert [paper.samples_for(data.label) for data in paper.sources] == [16, 16, 16, 1]
    changed = EvalSettings(protocol="pcl-reasoner", sampling={"max_tokens": 9})
    found = Sampling(**changed.sampling_changes)
    assert (changed.samples_for("aime24"), found.temperature, found.top_k, found.top_p, found.max_tokens) == (
        32,
        0.6,
        40,
        0.95,
        9,
    )


@pytest.mark.parametrize(
    ("names", "samples"),
    [
        (["math", "MATH-500", "math500_test", "APO_MATH300", "lighteval/MATH", "hendrycks_math"], 1),
        (["minerva_math", "mathvista", "deepmath", "my-math", "math/APO_AIME25", "omnimath500"], 16),
    ],
)
def test_only_math_itself_gets_one_sample(names, samples):
    assert {EvalSettings(protocol="parallel-r1").samples_for(name) for name in names} == {samples}


def test_the_eval_command(cli, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = "eval", "--model", folder / "model", "--data", folder / "rows.jsonl", "arithmetic", "--limit", 4
    code, out, _ = cli(*command, "--samples", 2, "--fork", "never", "--json")
    rows = json.loads(out)
    assert (code, [row["data"] for row in rows]) == (0, ["even", "odd", "arithmetic", "average"])
    assert {row["parallel_ratio"] for row in rows} == {0}
    code, out, _ = cli(*command, "--samples", 2, "--fork", "never")
    assert (code, "majority vote" in out, len(list(tmp_path.glob("runs/*/traces.jsonl")))) == (0, True, 1)
    code, _, error = cli(*command, "--k", 2)
    assert (code, "pass@2 needs at least 2 samples" in error) == (2, True)


def test_the_generate_command(cli, folder, tmp_path):
    command = "generate", "--model", folder / "model", "--fork", "always", "--paths", 3, "--join", "reencode"
    code, _, _ = cli(
        *command, "--data", folder / "rows.jsonl", "--limit", 2, "--samples", 2, "--out", tmp_path / "t.jsonl"
    )
    traces = list(read_traces(tmp_path / "t.jsonl"))
    assert (code, [(t.problem, t.sample) for t in traces]) == (0, [("0+1", 0), ("0+1", 1), ("1+1", 0), ("1+1", 1)])
    assert {(trace.join, len(trace.blocks[0].paths)) for trace in traces} == {("reencode", 3)}
    assert cli(*command, "0+1")[1] == traces[0].text + "\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a PROMPT or --data"),
        (["1", "--paths", 17], "paths"),
        (["1", "--prompt", "paralel"], "Did you mean 'parallel'"),
        (["1", "--max-tokens", 5000], "context"),
        (["--data", "missing.jsonl"], "missing.jsonl"),
    ],
)
def test_a_mistake_exits_2_with_one_message(cli, folder, arguments, message):
    code, out, error = cli("generate", "--model", folder / "model", *arguments)
    assert (code, out, message in error, len(error.splitlines())) == (2, "", True, 1)
