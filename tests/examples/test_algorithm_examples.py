import runpy
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest

import anabranch
import forked
import tiny
from edited import with_tokens

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_own_loop_teaches_a_model_that_guesses_and_saves_it(tmp_path):
    guesser = forked.write_study(tmp_path)["model"]["name"]
    model = anabranch.load_model(guesser)
    model.sampling = model.sampling.replace(max_tokens=4)
    model.save(tmp_path / "guesser")
    rows = [{"problem": str(i), "answer": 1} for i in range(8)]
    train = runpy.run_path(str(EXAMPLES / "own_loop.py"))["train"]
    accuracies = train(tmp_path / "guesser", tmp_path / "out", rows, steps=6, batch=8, lr=3e-3)
    assert accuracies[0] < 0.7 and accuracies[-1] > 0.9
    assert fmean(trace.correct for trace in anabranch.generate(tmp_path / "out", data=rows, samples=8)) > 0.9


def test_the_path_advantage_credits_each_path_for_its_own_result(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "path_advantage.py"))
    model = tiny.model(words=tiny.tokenizer("1234+= \n<>/"))
    model.save(tmp_path / "start")
    changes = {"stage.grpo.steps": 1, "stage.grpo.batch": 4, "stage.grpo.limit": 4, "eval.limit": 2}
    changes |= {"sampling": {"fork": "always", "max_tokens": 40}, "stage.grpo.data": [{"problem": "1+2", "answer": 3}]}
    with forked.without_reports():
        done = example["train"](str(tmp_path / "start"), tmp_path / "run", changes)
    (row,) = forked.metrics(done.folder)
    assert row["reward"] == -1 and row["grad_norm"] > 0  # Equal rewards, so only the paths can have taught anything.

    text = "<Parallel><Path>1+2=3</Path><Path>4</Path></Parallel>\n<Summary>3</Summary>"
    trace = with_tokens(replace(done.example, text=text, answer="3"), model.tokenizer.encode(text))
    right, wrong = example["by_path"]([replace(trace, reward=1.0), replace(trace, reward=0.0)])
    assert right == pytest.approx([0.5] + [1] * 7 + [-1] * 3 + [0.5] * 5)
    assert wrong == pytest.approx([-0.5] + [1] * 7 + [-1] * 3 + [-0.5] * 5)
