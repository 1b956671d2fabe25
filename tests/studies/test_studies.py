import json
import shutil
from unittest import mock

import pytest
import tomli_w
import torch
from safetensors.torch import load_file

import anabranch
import forked
from anabranch import AnabranchError
from anabranch.recipes.recipe import Recipe
from anabranch.recipes.toml import load_recipe
from anabranch.report.folders import read_folder
from anabranch.storage import files
from anabranch.studies import sharing
from anabranch.studies.study import STUDIES, Arm, load_study
from anabranch.training.rl.grpo import Grpo
from anabranch.training.sft import Sft

ROWS = [{"problem": f"{i}+1", "answer": i + 1, "response": f"{forked.BLOCK}{i + 1}"} for i in range(8)]
COMMON = {"data": "rows.jsonl", "steps": 2, "batch": 4, "lr": 1e-2, "save_every": 1}
RECIPE = {
    "model": {"prompt": "{problem}", "scratch": {"layers": 1, "width": 16, "heads": 2, "data": ["rows.jsonl"]}},
    "sampling": {"max_tokens": 30},
    "stage": [
        {"name": "plain", "kind": "sft", "sampling": {"fork": "never"}, **COMMON},
        {"name": "cold", "kind": "sft", **COMMON},
        {"name": "rl", "kind": "grpo", "reward": "mine.py:odd", "samples": 2, **COMMON},
    ],
    "eval": {"data": ["arithmetic:easy"], "limit": 3},
}
STUDY = {
    "seeds": [0, 1],
    "recipe": "recipe.toml",
    "arm": [
        {"name": "merge"},
        {"name": "slow", "set": {"stage": {"rl": {"lr": 1e-3}}}},
        {"name": "seen", "stages": ["plain", "cold"], "set": {"model.join": "reencode"}},
        {"name": "start", "like": "seen", "stages": ["plain"]},
        {"name": "votes", "like": "merge", "set": {"eval.samples": 3}},
        {"name": "untrained", "untrained": True},
    ],
    "question": [
        {"name": "rate", "arms": ["slow", "merge"]},
        {"name": "vote", "arms": ["merge", "votes"], "vote": True},
    ],
}


@pytest.fixture(autouse=True, scope="module")
def _no_reports():
    with forked.without_reports():
        yield


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    files.write_lines(folder / "rows.jsonl", ROWS)
    (folder / "mine.py").write_text("def odd(trace, problem):\n    return trace.sample % 2")
    (folder / "recipe.toml").write_text(tomli_w.dumps(RECIPE))
    (folder / "study.toml").write_text(tomli_w.dumps(STUDY))
    return folder / "study.toml"


def counting(trainer):
    return mock.patch.object(trainer, "step", autospec=True, side_effect=trainer.step)


@pytest.fixture(scope="module")
def found(study):
    with counting(Sft) as sft, counting(Grpo) as grpo:
        findings = anabranch.run_study(study, out=study.parent / "out")
    # For each seed: `plain` once, `cold` once for each join, and `rl` once for each rate.
    assert (sft.call_count, grpo.call_count) == (2 * 3 * 2, 2 * 2 * 2)
    return findings


def assert_same_run(one, other):
    assert forked.metrics(one) == forked.metrics(other)
    weights = [load_file(each / "model" / "model.safetensors") for each in (one, other)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    results = ([row | {"seconds": 0} for row in files.read_json(each / "results.json")] for each in (one, other))
    assert next(results) == next(results)
    assert files.read_json(one / "model/anabranch.json") == files.read_json(other / "model/anabranch.json")


def test_it_ends_in_a_comparison_for_each_question(found):
    assert {name: each.baseline for name, each in found.comparisons.items()} == {
        "all": "merge",
        "rate": "slow",
        "vote": "merge",
    }
    everyone = found.comparisons["all"]
    assert [(score.group, score.seeds) for score in everyone.scores] == [(arm["name"], 2) for arm in STUDY["arm"]]
    assert everyone.groups["untrained"] == [found.folder / f"seed-{seed}/untrained/evals/base" for seed in (0, 1)]
    assert not (found.folder / "seed-0/untrained/stages").exists()
    assert "majority vote" in found.comparisons["vote"].page.read_text()
    assert files.read_json(found.folder / "comparisons.json")["rate"] == found.comparisons["rate"].to_json()


def test_an_untrained_arm_is_finished_once_it_is_evaluated(cli, found, tmp_path):
    untrained, trained = (found.folder / "seed-0" / arm for arm in ("untrained", "merge"))
    code, out, error = cli("compare", untrained, trained, "--out", tmp_path / "compare.html")
    assert (code, "has not finished" in out + error) == (0, False)
    assert read_folder(untrained).stages == []


def test_without_base_evaluations_only_an_untrained_arm_has_one_and_nothing_else_changes(study, found, tmp_path):
    arms = ["start", "seen", "untrained"]
    skipping = anabranch.run_study(study, out=tmp_path, seeds=[0], arms=arms, changes={"eval.base": False})
    assert [path.parts[-3] for path in tmp_path.glob("*/*/evals/base")] == ["untrained"]
    whole = anabranch.run_study(study, out=shutil.copytree(found.folder, tmp_path / "whole"), seeds=[0], arms=arms)
    assert skipping.comparisons["all"].scores == whole.comparisons["all"].scores
    with mock.patch("anabranch.studies.run.run_in", None):
        anabranch.run_study(study, out=tmp_path, seeds=[0], arms=arms, changes={"eval.base": False})


def test_an_untrained_arm_can_be_trained_after_all(found, tmp_path):
    folder = shutil.copytree(found.folder / "seed-0/untrained", tmp_path / "run")
    anabranch.run(folder / "recipe.toml", out=folder)
    assert [stage["name"] for stage in read_folder(folder).stages] == ["plain", "cold", "rl"]
    assert_same_run(folder, found.folder / "seed-0/merge")


@pytest.mark.parametrize("arm", ["slow", "seen", "start", "votes"])
def test_an_arm_that_shares_stages_is_the_run_that_it_would_have_been_alone(found, arm, tmp_path):
    shared = found.folder / "seed-1" / arm
    assert_same_run(anabranch.run(shared / "recipe.toml", out=tmp_path).folder, shared)


def test_it_resumes_and_takes_new_arms(cli, study, found, tmp_path):
    step = Grpo.step
    with (
        mock.patch.object(Grpo, "step", lambda self, n: step(self, n) if n == 1 else 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        anabranch.run_study(study, out=tmp_path, seeds=[1], arms=["slow"])
    with counting(Sft) as sft, counting(Grpo) as grpo:
        assert list(anabranch.run_study(study, out=tmp_path, seeds=[1], arms=["slow"]).comparisons) == ["all"]
        code, out, _ = cli("study", study, "--out", tmp_path, "--seed", 1, "--arm", "merge", "--arm", "slow", "--json")
    assert (code, sft.call_count, grpo.call_count, list(json.loads(out))) == (0, 0, 1 + 2, ["all", "rate"])
    for arm in ("merge", "slow"):
        assert_same_run(tmp_path / "seed-1" / arm, found.folder / "seed-1" / arm)


def test_a_moved_study_only_compares_and_a_changed_one_is_refused_before_any_work(cli, study, found, tmp_path):
    moved = shutil.copytree(found.folder, tmp_path / "moved")
    code, out, error = cli("study", study, "--out", moved)
    assert (code, "Run 1" in error) == (0, False)
    assert "== rate ==" in out
    assert error.count("differ in the number of samples") == 1
    code, _, error = cli("study", study, "--out", moved, "--seed", 5, "--seed", 0, "--set", "stage.rl.batch=2")
    assert (code, (moved / "seed-5").exists()) == (2, False)
    assert "another stage.rl.batch" in error


def test_a_dry_run_sizes_the_chosen_arms_and_writes_nothing(cli, study, tmp_path):
    arguments = ("study", study, "--out", tmp_path / "out", "--arm", "merge", "--arm", "slow", "--dry-run")
    code, out, _ = cli(*arguments)
    assert (code, "merge/rl: grpo" in out, "slow/rl: grpo" in out) == (0, True, True)
    assert list(json.loads(cli(*arguments, "--json")[1])) == ["merge", "slow"]
    assert not (tmp_path / "out").exists()


def test_a_dry_run_counts_only_one_evaluation_for_an_untrained_arm(cli, study):
    [row] = json.loads(cli("study", study, "--arm", "untrained", "--dry-run", "--json")[1])["untrained"]
    assert (row["kind"], row["sampled_tokens"]) == ("eval", 3 * 30)


def test_a_last_stage_that_was_shared_can_be_lengthened(study, found, tmp_path):
    moved = shutil.copytree(found.folder, tmp_path / "moved")
    stored = (moved / "comparisons.json").read_text()
    anabranch.run_study(study, out=moved, seeds=[0], arms=["merge", "votes"], changes={"stage.rl.steps": 3})
    assert forked.metrics(moved / "seed-0/votes") == forked.metrics(moved / "seed-0/merge")
    assert forked.metrics(moved / "seed-0/votes")[-1]["step"] == 3
    assert (moved / "comparisons.json").read_text() == stored


def on_two_ranks(study, out):
    with forked.without_reports():
        anabranch.run_study(study, out=out, seeds=[0], arms=["merge", "slow"])


def test_two_ranks_run_a_study_as_one_does(study, found, tmp_path):
    forked.call(on_two_ranks, study, tmp_path, ranks=2)
    assert forked.metrics(tmp_path / "seed-0/slow")[:4] == forked.metrics(tmp_path / "seed-0/merge")[:4]
    losses = ([row["loss"] for row in forked.metrics(each / "seed-0/slow")[:4]] for each in (tmp_path, found.folder))
    assert next(losses) == pytest.approx(next(losses), rel=1e-3)
    assert (tmp_path / "partial/all.html").exists()


def shared_stages(changes, base=None):
    recipes = [load_recipe("quickstart", (base or {}) | own) for own in ({}, changes)]
    return sharing.overlap(*(sharing.Trial(Arm(name="a"), recipe, None) for recipe in recipes)).trained - 1


@pytest.mark.parametrize(
    ("changes", "base", "stages"),
    [
        ({"description": "", "stage.easy.save_every": 1, "engine.max_responses": 3, "eval.limit": 1}, None, 4),
        ({"stage.easy.reward": lambda *_: 1}, {"stage.easy.reward": lambda *_: 0}, 2),
        ({"stage.easy.sampling.temperature": 0.5}, None, 2),
        ({"model.join": "reencode"}, None, 1),
        ({"model.join": "reencode"}, {"model.name": "may/have-tags"}, 0),
        ({"model.prompt": "baseline"}, None, 0),
        ({"seed": 1}, None, -1),
        ({"stage.hard.data": "parts"}, None, -1),  # The tokenizer learns from it.
        ({"stage.hard.data": "parts"}, {"model.scratch.data": ["parts"]}, 3),
        ({"eval.data": ["parts"]}, {"model.name": "a/model", "stage.easy.data.decontaminate": True}, 2),
        ({"eval.data": [{"source": "arithmetic:easy", "holdout": 0.1}]}, {"model.name": "a/model"}, 2),
    ],
)
def test_a_stage_is_shared_only_where_nothing_that_it_learns_from_differs(changes, base, stages):
    assert shared_stages(changes, base) == stages


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"arm": [{"name": "a"}, {"name": "a"}]}, "arm 'a' is already taken"),
        ({"arm": [{"name": "a", "like": "a"}]}, "not an earlier arm"),
        ({"arm": [{"name": "a", "stages": ["hrad"]}]}, "Arm a: .* Did you mean 'hard'"),
        ({"arm": [{"name": "a", "set": {"stage.hard.lrr": 1}}]}, "Arm a: .* Did you mean 'lr'"),
        ({"arm": [{"name": "a", "stages": ["easy"], "set": {"stage.hard.lr": 1}}]}, "no entry is called 'hard'"),
        ({"set": {"stage.hrad.lr": 1}}, "no arm has that stage"),
        ({"set": {"seed": 1}}, "seeds"),
        ({"set": {"eval.data": []}}, "nothing to compare"),
        ({"recipe": None}, "no recipe"),
        ({"question": [{"name": "q", "arms": ["a", "b"]}]}, "no arm is called 'b'"),
        ({"arm": [{"name": "a"}, {"name": "b", "set": {"stage.hard.data": "lost.jsonl"}}]}, "lost.jsonl"),
    ],
)
def test_mistakes_show_before_any_work(changes, message, tmp_path):
    with pytest.raises(AnabranchError, match=message):
        anabranch.run_study({"recipe": "quickstart", "arm": [{"name": "a"}]} | changes, out=tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", STUDIES.descriptions())
def test_built_in_studies_load_and_no_two_arms_are_the_same(cli, name):
    design = load_study(name)
    arms = [(Recipe.parse(design.recipes[arm.name]), arm.untrained) for arm in design.study.arm]
    assert all(arms.count(arm) == 1 for arm in arms)
    assert name in cli("studies")[1]
    assert cli("studies", name)[1] == STUDIES.text(name)


def test_the_miniature_has_every_arm_and_question_of_the_full_study():
    full, mini = (load_study(name).study for name in ("papers", "papers-mini"))
    assert {arm.name for arm in full.arm} - {arm.name for arm in mini.arm} == {
        "grpo-one-pass"
    }  # As `unseen-s1` is there.
    assert [each.name for each in full.question] == [each.name for each in mini.question]
