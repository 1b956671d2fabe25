"""A user's grader decides the verdict everywhere."""

import json

import pytest

import anabranch
import forked
import tiny
from anabranch import AnabranchError, Problem, Trace
from anabranch.grading.verdicts import TraceGrader
from anabranch.storage import files

MINE = """
def long(trace, problem):
    return len(trace.text) > problem.extra["least"]

def even(trace, problem):
    return int(trace.extracted) % problem.extra["base"] == 0
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grader")
    tiny.model(num_hidden_layers=1).save(folder / "model")
    (folder / "mine.py").write_text(MINE)
    files.write_lines(folder / "rows.jsonl", [{"problem": f"{i}+1", "least": 6} for i in range(6)])
    return folder


def verdicts(grader, gold, *texts, question="?"):
    problem = Problem("1", question, gold)
    with TraceGrader(grader) as loaded:
        return [(t.verdict, t.extracted) for t in loaded.grade((Trace.of_text(t, problem), problem) for t in texts)]


def test_each_kind_of_grader():
    texts = "Final Answer: 0.5", "Final Answer:  1/2 ", "I give up"
    unmarked = ("no_answer", None)
    assert verdicts("math", "1/2", *texts) == [("correct", "0.5"), ("correct", "1/2"), unmarked]
    assert verdicts("exact", "1/2", *texts) == [("wrong", "0.5"), ("correct", "1/2"), unmarked]
    assert verdicts(lambda t, p: "." in t.text, None, *texts) == [
        ("correct", "0.5"),
        ("wrong", "1/2"),
        ("wrong", None),
    ]
    assert verdicts(lambda t, p: True, None, texts[2]) == [("correct", None)]
    assert verdicts("math", None, texts[0]) == verdicts("exact", None, texts[0]) == [(None, "0.5")]


def test_the_maths_grader_reads_the_problem_and_the_others_keep_the_marked_text():
    text, question = "Final Answer: move 1 to peg 3", "Where does disc 1 go?"
    assert verdicts("math", "3", text, question=question) == [("correct", "3")]
    assert verdicts("math", None, text, question=question) == [(None, "3")]
    for grader in ("exact", lambda trace, problem: trace.extracted == problem.answer):
        assert verdicts(grader, "move 1 to peg 3", text, question=question) == [("correct", "move 1 to peg 3")]
    assert verdicts("exact", "red", "red", question="Pick.\nA. red\nB. blue") == [("correct", "red")]


@pytest.mark.parametrize("result", [None, 0.5, "yes", [True]])
def test_a_grader_must_say_true_or_false(result):
    with pytest.raises(AnabranchError, match=r"on problem 1 .*True or False"):
        verdicts(lambda *_: result, None, "text")


def test_a_response_from_elsewhere_has_its_blocks():
    problem = Problem("1", "?")
    assert Trace.of_text(forked.BLOCK, problem).blocks[0].paths == ("1", "2")
    assert Trace.of_text("<Parallel><Path>cut", problem).parts == ["<Parallel><Path>cut"]


def assert_graded_by_length(rows):
    assert {row["verdict"] == "correct" for row in rows} == {True, False}
    assert all((row["verdict"] == "correct") == (len(row["text"]) > 6) for row in rows)


def test_the_commands(cli, folder, tmp_path):
    def run(*command):
        code, _, error = cli(*command, "--grader", f"{folder}/mine.py:long")
        assert code == 0, error

    data, sampling = folder / "rows.jsonl", ("--model", folder / "model", "--samples", 6, "--max-tokens", 8)
    run("generate", "--data", data, *sampling, "--out", tmp_path / "generated.jsonl")
    run("grade", tmp_path / "generated.jsonl", "--out", tmp_path / "graded.jsonl")
    run("eval", "--data", data, *sampling, "--out", tmp_path / "eval")
    run("offline", "sample", data, *sampling, "--out", tmp_path / "samples.jsonl")
    run("offline", "verify", tmp_path / "samples.jsonl", "--out", tmp_path / "verified.jsonl")
    run("offline", "select", tmp_path / "samples.jsonl", "--out", tmp_path / "hard.jsonl")
    for name in ("generated", "graded", "eval/traces", "verified"):
        assert_graded_by_length(list(files.read_lines(tmp_path / f"{name}.jsonl")))
    assert anabranch.data.load_problems(tmp_path / "hard.jsonl", need_answer=False)[0].extra["least"] == 6


def test_plain_rows_and_demonstrations(cli, folder, tmp_path):
    rows = [{"problem": f"p{n}", "response": f"{forked.BLOCK}\nFinal Answer: {n}", "base": 2} for n in (2, 3, 4)]
    files.write_lines(tmp_path / "rows.jsonl", rows)
    grader = "--grader", f"{folder}/mine.py:even", "--json"
    counts = json.loads(cli("grade", tmp_path / "rows.jsonl", "--out", tmp_path / "o.jsonl", *grader)[1])
    assert (counts["correct"], counts["wrong"]) == (2, 1)
    report = json.loads(cli("data", "check", tmp_path / "rows.jsonl", "--out", tmp_path / "kept.jsonl", *grader)[1])
    assert (report["usable"], report["rejected"]) == (2, {"wrong answer": 1})
    assert json.loads(cli("data", "check", tmp_path / "kept.jsonl", *grader)[1])["usable"] == 2


@pytest.mark.parametrize("where", ["grader", "stage.rl.grader"])
def test_a_run_trains_and_evaluates_by_it(folder, tmp_path, where):
    common = {"data": str(folder / "rows.jsonl"), "steps": 1, "batch": 4, "samples": 6, "lr": 1e-4}
    mine = f"{folder}/mine.py:long"
    recipe = {
        "model": {"name": str(folder / "model")},
        "sampling": {"max_tokens": 8},
        "stage": [{"name": "rl", "kind": "grpo", **common}, {"kind": "offline", "pilot": 4, "grader": mine, **common}],
        "eval": {"data": [common["data"]], "samples": 4},
    }
    with forked.without_reports():
        done = anabranch.run(recipe, out=tmp_path, changes={where: mine})
    for pattern in ("rollouts/rl/*.jsonl", "evals/base/traces.jsonl", "offline/*/verified.jsonl"):
        assert_graded_by_length(list(files.read_lines(next(tmp_path.glob(pattern)))))
    step = forked.metrics(tmp_path)[0]
    assert step["reward"] == pytest.approx(2 * step["accuracy"] - 1)
    for [score] in done.results.values():
        assert score.reward == pytest.approx(2 * score.accuracy.value - 1)
    with pytest.raises(AnabranchError, match=r"another stage\.rl\.grader"):
        anabranch.run(recipe, out=tmp_path, changes={where: lambda trace, problem: True})


def test_exact_needs_golds(folder):
    with pytest.raises(AnabranchError, match="no gold answer"):
        anabranch.evaluate(folder / "model", folder / "rows.jsonl", grader="exact")
