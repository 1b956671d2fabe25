"""Evaluation during a stage, callbacks, and the warnings of a run."""

import os
import random
import signal
from unittest import mock

import pytest
import torch

import anabranch
import forked
import tiny
from anabranch import AnabranchError, StopStage
from anabranch.evaluation.scorer import Scorer
from anabranch.report.run_page import write_report
from anabranch.storage import files
from anabranch.storage.run_folder import RunFolder

ROWS = [{"problem": f"{i}+1", "answer": i + 1, "response": f"{i + 1}"} for i in range(12)]


def parts(trace, problem):
    return {"ids": sum(token % 2 for token in trace.ids)} | ({"odd": 1} if trace.sample % 2 else {})


def mostly_even(trace, problem):
    """The reward is for odd ids, so later steps score worse."""
    return 2 * sum(token % 2 for token in trace.ids) <= len(trace.ids)


pytestmark = pytest.mark.usefixtures("no_reports")


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    start = tmp_path_factory.mktemp("monitor") / "start"
    tiny.model(num_hidden_layers=1).save(start)
    common = {"data": ROWS, "batch": 3, "lr": 1e-3, "save_every": 3}
    return {
        "grader": mostly_even,
        "model": {"name": str(start)},
        "sampling": {"max_tokens": 6},
        "engine": {"pool_tokens": 2000, "kernel": "plain"},
        "stage": [
            {"name": "cold", "kind": "sft", "steps": 2, "eval_every": 1, **common},
            {"name": "rl", "kind": "grpo", "steps": 6, "eval_every": 2, "samples": 4, "reward": parts, **common},
        ],
        "eval": {"data": [ROWS[:5]], "samples": 4},
    }


@pytest.fixture(scope="module")
def whole(recipe, tmp_path_factory):
    seen = []
    with forked.without_reports():
        return anabranch.run(recipe, out=tmp_path_factory.mktemp("whole"), callbacks=[seen.append]), seen


def results(folder):
    return [row | {"seconds": 0} for row in files.read_json(folder / "results.json")]


def places(folder):
    return [(row["stage"], row.get("step")) for row in results(folder)]


def stop_at_five(row):
    if row.get("kind") == "grpo" and row["step"] == 5:
        raise StopStage


def test_every_nth_step_is_evaluated_and_callbacks_get_every_row(whole):
    done, seen = whole
    cold, rl = [("cold", 1), ("cold", 2), ("cold", None)], [("rl", 2), ("rl", 4), ("rl", 6), ("rl", None)]
    assert places(done.folder) == [("base", None), *cold, *rl]
    assert {stage: len(scores) for stage, scores in done.results.items()} == {"base": 1, "cold": 1, "rl": 1}
    *_, last, final = results(done.folder)
    assert last == final | {"step": 6} and final["reward_low"] < final["reward"] < final["reward_high"]
    assert [row for row in seen if "data" in row] == files.read_json(done.folder / "results.json")
    assert [row for row in seen if "kind" in row] == list(files.read_lines(done.folder / "metrics.jsonl"))
    step = forked.metrics(done.folder)[-1]
    assert (step["reward_odd"], step["reward_ids"]) == (0.5, pytest.approx(step["reward"] - 0.5))


def test_evaluating_changes_no_weight_and_may_begin_on_a_resume(recipe, whole, tmp_path):
    anabranch.run(recipe, out=tmp_path, changes={"stage.rl.eval_every": None, "stage.rl.steps": 3})
    anabranch.run(recipe, out=tmp_path)
    forked.assert_same_run(tmp_path, whole[0].folder)
    assert results(tmp_path)[-3:] == results(whole[0].folder)[-3:] and ("rl", 2) not in places(tmp_path)


def test_a_stopped_stage_is_finished_and_its_points_survive_more_steps(recipe, whole, tmp_path):
    for callbacks in ([stop_at_five], []):
        anabranch.run(recipe, out=tmp_path, callbacks=callbacks)
        assert (forked.metrics(tmp_path)[-1]["step"], places(tmp_path)[-2:]) == (5, [("rl", 4), ("rl", None)])
    anabranch.run(recipe, out=tmp_path, changes={"stage.rl.steps": 7})
    assert results(tmp_path)[:-1] == results(whole[0].folder)[:-1]


def test_keep_best_hands_on_the_model_of_the_best_evaluation(recipe, whole, tmp_path):
    curve = {row["step"]: row for row in results(whole[0].folder) if row["stage"] == "rl" and "step" in row}
    best = max(reversed(curve), key=lambda step: curve[step]["accuracy"])
    assert best < 6
    anabranch.run(recipe, out=tmp_path / "best", changes={"stage.rl.keep": "best", "stage.rl.keep_checkpoints": 1})
    anabranch.run(recipe, out=tmp_path / "short", changes={"stage.rl.steps": best})
    torch.testing.assert_close(forked.weights(tmp_path / "best"), forked.weights(tmp_path / "short"), atol=0, rtol=0)
    assert results(tmp_path / "best")[-1] | {"step": best} == curve[best] | {"kept_step": best}
    with pytest.raises(AnabranchError, match="eval_every"):
        anabranch.run(recipe, out=tmp_path / "best", changes={"stage.rl.keep": "best", "stage.rl.eval_every": 3})


def test_a_run_may_skip_its_base_evaluation_and_make_it_later(recipe, whole, tmp_path):
    best, skipping = {"stage.rl.keep": "best"}, {"stage.rl.keep": "best", "eval.base": False}
    with mock.patch.object(Scorer, "score", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        anabranch.run(recipe, out=tmp_path / "late", changes=best)
    assert list(anabranch.run(recipe, out=tmp_path / "late", changes=skipping).results) == ["cold", "rl"]
    anabranch.run(recipe, out=tmp_path / "usual", changes=best)
    assert results(tmp_path / "late") == results(tmp_path / "usual")[1:]
    assert "has not finished" not in write_report(tmp_path / "late").read_text()
    compared = anabranch.compare([tmp_path / "usual", tmp_path / "late"], out=tmp_path / "page.html")
    assert (compared.scores[1].difference.value, compared.warnings) == (0, [])
    assert "eval.base" not in compared.page.read_text()
    anabranch.run(recipe, out=tmp_path / "late", changes=best)
    assert results(tmp_path / "late") == results(tmp_path / "usual")


def test_base_results_from_before_it_was_skipped_do_not_go_stale(recipe, tmp_path):
    changes = {"stage.rl.steps": 2}
    anabranch.run(recipe, out=tmp_path, changes=changes)
    changes |= {"eval.base": False, "eval.grader": lambda trace, problem: True}
    assert anabranch.run(recipe, out=tmp_path, changes=changes).results["base"][0].accuracy.value == 1


def test_earlier_points_follow_a_new_grader_but_not_new_problems(recipe, tmp_path):
    files.write_lines(tmp_path / "test.jsonl", ROWS[:5])
    changes = {"eval.data": [str(tmp_path / "test.jsonl")], "stage.rl.steps": 2}
    anabranch.run(recipe, out=tmp_path / "run", changes=changes)
    anabranch.run(recipe, out=tmp_path / "run", changes=changes | {"eval.grader": lambda trace, problem: True})
    assert [row["accuracy"] for row in results(tmp_path / "run")] == [1] * 6
    files.write_lines(tmp_path / "test.jsonl", ROWS[5:])
    with pytest.raises(AnabranchError, match=r"eval\.data"):
        anabranch.run(recipe, out=tmp_path / "run", changes=changes)


def test_a_fault_between_steps_saves_the_step(recipe, whole, tmp_path):
    with pytest.raises(AnabranchError, match=r"(?s)callback .*ZeroDivisionError.*test_monitor.py.*from step 3"):
        anabranch.run(recipe, out=tmp_path, callbacks=[lambda row: 1 / (row.get("kind") != "grpo" or row["step"] < 2)])
    anabranch.run(recipe, out=tmp_path)
    forked.assert_same_run(tmp_path, whole[0].folder)
    assert results(tmp_path) == results(whole[0].folder)


def test_a_signal_during_an_evaluation_loses_no_point(recipe, whole, tmp_path):
    original, calls = Scorer.score, []

    def signalled(*arguments):
        calls.append(1)
        if len(calls) == 6:
            signal.raise_signal(signal.SIGTERM)
        return original(*arguments)

    with mock.patch.object(Scorer, "score", signalled), pytest.raises(KeyboardInterrupt):
        anabranch.run(recipe, out=tmp_path)
    assert (tmp_path / "checkpoints/rl/4").exists()
    anabranch.run(recipe, out=tmp_path)
    assert results(tmp_path) == results(whole[0].folder)


BEST = {"stage.rl.keep": "best"}


def run_until_killed(recipe, out, at_rename):
    """Every stored file gets its name by a rename, so these are all the states that a kill can leave."""
    original, renames = os.replace, []

    def replace(*arguments, **keywords):
        renames.append(1)
        if len(renames) == at_rename:
            os.kill(os.getpid(), signal.SIGKILL)
        original(*arguments, **keywords)

    with forked.without_reports(), mock.patch.object(os, "replace", replace):
        anabranch.run(recipe, out=out, changes=BEST, callbacks=[stop_at_five])
    return len(renames)


@pytest.fixture(scope="module")
def stopped(recipe, tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped")
    return out, run_until_killed(recipe, out, None)


@pytest.mark.parametrize("kill", range(8 if forked.FULL else 3))
def test_a_killed_run_resumes_to_the_same_rows_and_weights(recipe, stopped, tmp_path, kill):
    expected, renames = stopped
    with forked.started(run_until_killed, recipe, tmp_path, random.Random(kill).randint(1, renames)) as processes:
        assert forked.exit_codes(processes) == [-signal.SIGKILL]
    run_until_killed(recipe, tmp_path, None)
    forked.assert_same_run(tmp_path, expected)
    assert results(tmp_path) == results(expected)


def test_two_ranks_evaluate_stop_and_keep_alike(recipe, stopped, tmp_path):
    forked.call(run_until_killed, recipe, tmp_path, None, ranks=2)
    assert results(tmp_path) == results(stopped[0])
    assert RunFolder(tmp_path).steps_logged() == {"cold": 2, "rl": 5}


def test_stages_that_hold_out_the_same_problems_make_one_benchmark(recipe):
    problems = [{"problem": row["problem"], "answer": row["answer"]} for row in ROWS]
    changes = {"eval.data": [], "stage.rl.data": problems, "stage.rl.holdout": 0.4, "stage.cold.holdout": 0.4}
    assert [row["kind"] for row in anabranch.dry_run(recipe, changes=changes)] == ["sft", "grpo", "eval"]
    changes["stage.rl.data"] = [row | {"problem": f"0+{row['problem']}"} for row in problems]
    assert [row["kind"] for row in anabranch.dry_run(recipe, changes=changes)] == ["sft", "grpo", "eval", "eval"]


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({}, None),
        ({"stage.rl.batch": 13}, "rl has a batch of 13, which is larger than its data of 12"),
        ({"stage.cold.steps": 348}, "cold makes 87 epochs"),
    ],
)
def test_a_dry_run_warns_of_too_little_data(recipe, caplog, changes, warning):
    anabranch.dry_run(recipe, changes=changes)
    assert warning in caplog.text if warning else "Stage" not in caplog.text


@pytest.mark.parametrize(
    ("sampling", "cause"),
    [({"max_tokens": 2, "min_tokens": 2}, "ran out of tokens"), ({"max_tokens": 300}, "no answer")],
)
def test_the_warning_of_no_signal_names_the_cause(recipe, tmp_path, caplog, sampling, cause):
    stage = {"kind": "grpo", "data": ROWS, "steps": 1, "batch": 2, "samples": 4, "lr": 1e-3}
    anabranch.run({"model": recipe["model"], "sampling": sampling, "stage": [stage]}, out=tmp_path)
    assert "taught nothing" in caplog.text and cause in caplog.text
