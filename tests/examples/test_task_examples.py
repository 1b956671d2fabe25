import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import anabranch
import forked
import tiny
from anabranch.data import load_problems
from anabranch.storage import files

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def countdown(tmp_path_factory):
    folder = tmp_path_factory.mktemp("countdown")
    for name in ("task.py", "countdown.toml"):
        shutil.copy(EXAMPLES / "countdown" / name, folder)
    runpy.run_path(folder / "task.py", run_name="__main__")
    return folder


def test_a_model_that_echoes_the_target_scores_nothing(countdown, tmp_path):
    rows = [row for row in files.read_lines(countdown / "validation.jsonl") if row["target"] < 10][:4]
    echoes = [row | {"response": f"Final Answer: {row['target']}"} for row in rows]
    recipe = {
        "model": {"prompt": "{problem}", "scratch": {"layers": 1, "width": 32, "heads": 2}},
        "sampling": {"fork": "never", "temperature": 0, "max_tokens": 20},
        "stage": [{"kind": "sft", "data": echoes, "steps": 150, "batch": 4, "lr": 1e-2}],
    }
    with forked.without_reports():
        echoing = anabranch.run(recipe, out=tmp_path).model
    assert anabranch.evaluate(echoing, rows).average.accuracy.value == 1  # The maths grader takes the target as gold.
    assert anabranch.evaluate(echoing, rows, grader=f"{countdown}/task.py:solves").average.accuracy.value == 0


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [("5-4+3", "correct"), ("(3 + 5) - 4", "correct"), ("4", "wrong"), ("5+4-3", "wrong"), ("5-4+3+0", "wrong")],
)
def test_countdown_takes_any_expression_that_uses_each_number_once(countdown, tmp_path, answer, verdict):
    row = {"problem": "Make 4 from 5 4 3", "numbers": [5, 4, 3], "target": 4, "response": f"Final Answer: {answer}"}
    files.write_lines(tmp_path / "one.jsonl", [row])
    counts = anabranch.grade_file(tmp_path / "one.jsonl", tmp_path / "out.jsonl", grader=f"{countdown}/task.py:solves")
    assert counts[verdict] == 1


def test_countdowns_recipe_runs_to_a_report_with_a_held_out_curve(countdown, tmp_path):
    changes = {"stage.cold-start.steps": 2, "stage.cold-start.limit": 50, "eval.limit": 2, "eval.samples": 2}
    changes |= {"stage.rl.steps": 2, "stage.rl.batch": 2, "stage.rl.eval_every": 1}
    anabranch.run(countdown / "countdown.toml", out=tmp_path, changes=changes)
    assert [row.get("step") for row in files.read_json(tmp_path / "results.json")] == [None, None, 1, 2, None]
    assert "peak" in (tmp_path / "report.html").read_text()


def test_the_gym_task_is_scored_by_the_gym_and_trains(tmp_path):
    example = runpy.run_path(EXAMPLES / "gym_task.py")
    (problem,) = load_problems(example["rows"]("chain_sum", 1, seed=0), need_answer=False)
    (trace,) = anabranch.generate(tiny.model(), "1")
    for extracted, solved in ((problem.extra["entry"]["answer"], True), ("none", False), (None, False)):
        assert example["is_solved"](replace(trace, extracted=extracted), problem) == solved

    tiny.model(num_hidden_layers=1).save(tmp_path / "start")
    changes = {"stage.grpo.steps": 1, "stage.grpo.batch": 2, "sampling.max_tokens": 4, "eval.limit": 2}
    with forked.without_reports():
        done = example["train"](str(tmp_path / "start"), tmp_path / "run", changes=changes)
    assert {"reward_score", "reward_marked"} <= forked.metrics(done.folder)[0].keys()
    assert done.results["grpo"][0].accuracy.value == 0
