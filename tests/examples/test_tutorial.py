"""The tutorial's files and commands, taken out of its page."""

import re
import runpy
import shlex
from contextlib import chdir
from pathlib import Path

import pytest

import anabranch
import forked
from anabranch.storage import files

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
BLOCKS = dict(re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL))


@pytest.fixture(scope="module")
def countdown(tmp_path_factory):
    folder = tmp_path_factory.mktemp("countdown")
    (folder / "task.py").write_text(BLOCKS["python"])
    (folder / "countdown.toml").write_text(BLOCKS["toml"])
    with chdir(folder):
        runpy.run_path("task.py", run_name="__main__")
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
    [("5-4+3", "correct"), ("3 + 5 - 4", "correct"), ("4", "wrong"), ("5+4-3", "wrong"), ("5-4+3+0", "wrong")],
)
def test_the_grader_takes_any_sum_that_uses_each_number_once(countdown, tmp_path, answer, verdict):
    row = {"problem": "Make 4 from 5 4 3", "numbers": [5, 4, 3], "target": 4, "response": f"Final Answer: {answer}"}
    files.write_lines(tmp_path / "one.jsonl", [row])
    counts = anabranch.grade_file(tmp_path / "one.jsonl", tmp_path / "out.jsonl", grader=f"{countdown}/task.py:solves")
    assert counts[verdict] == 1


def test_the_commands_run_to_a_report_with_a_held_out_curve(countdown, cli, monkeypatch):
    tiny = ["stage.cold-start.steps=2", "stage.cold-start.limit=50", "eval.limit=2", "eval.samples=2"]
    tiny += ["stage.rl.steps=2", "stage.rl.batch=2", "stage.rl.eval_every=1"]
    monkeypatch.chdir(countdown)
    write_data, *commands = map(shlex.split, BLOCKS["sh"].splitlines())
    assert write_data == ["python", "task.py"]
    for _, command, *arguments in commands:
        limits = [f"--set={change}" for change in tiny] if command == "run" else []
        code, _, errors = cli(command, *arguments, *limits)
        assert code == 0, errors
    run = countdown / "runs" / "countdown"
    assert [row.get("step") for row in files.read_json(run / "results.json")] == [None, None, 1, 2, None]
    assert "peak" in (run / "report.html").read_text()
