import runpy
from dataclasses import replace
from pathlib import Path

import anabranch
import forked
import tiny
from anabranch.data import load_problems

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_gym_task_is_scored_by_the_gym_and_trains(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "gym_task.py"))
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
