"""A user's advantage and objective, and the built-in algorithms that use the same door, on one rank and on two."""

import os
import signal
from unittest import mock

import pytest
import torch

import anabranch
import forked
import tiny
from anabranch import AnabranchError
from anabranch.storage import files
from anabranch.training.rl.grpo import Grpo

MINE = """
import os, sys
import torch

def varied(trace, problem):
    return (sum(trace.ids) % 7 - 4) * (problem.text < "5")

def spoilt(result, role):
    faults = {"exit": lambda: sys.exit(1), "nan": lambda: result * torch.nan, "shape": lambda: result[:, None]}
    faulty, _, fault = os.environ.get("FAULT", "").partition(" ")
    return faults[fault]() if faulty == role else result

def group(traces):
    rewards = torch.tensor([trace.reward for trace in traces], dtype=torch.float64)
    return spoilt((rewards - rewards.mean()) / (rewards.std() + 1e-6), "advantage")

def clip(batch):
    ratio = (batch.logprobs - batch.old_logprobs).exp()
    loss = -torch.minimum(ratio * batch.advantages, ratio.clamp(0.8, 1.2) * batch.advantages)
    has_updated = (ratio - 1).abs().max() > 1e-3  # The step's first update must then be undone.
    return spoilt(loss, "objective") if has_updated else loss
"""
# They strike one run in turn. The first, after an update, writes the checkpoint from which all the others start.
FAULTS = {
    "objective nan": r"objective function returned a loss of nan on problem \d",
    "advantage exit": r"advantage function called sys.exit\(1\) on problem \d.*mine.py, line 9",
    "advantage nan": r"advantage function returned nan on problem \d",
    "advantage shape": r"advantage function returned an array of length 1 on problem \d",
    "objective exit": r"objective function called sys.exit\(1\) on .*problems? \d.*mine.py, line 9",
    "objective shape": r"objective function returned a tensor of shape \(\d+, 1\) on .*problems? \d",
    "gap": "passes max_logprob_gap",
}
LORA = {"model.lora.rank": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("algorithm")
    tiny.model(num_hidden_layers=1).save(folder / "start")
    tiny.model(seed=1).save(folder / "teacher")
    (folder / "mine.py").write_text(MINE)
    return folder


def recipe(folder):
    stage = {"name": "rl", "kind": "grpo", "data": [{"problem": str(i)} for i in range(7)], "steps": 2, "lr": 1e-2}
    stage |= {"reward": f"{folder}/mine.py:varied", "batch": 5, "samples": 4, "mini_batches": 2}
    return {
        "model": {"name": str(folder / "start")},
        "sampling": {"max_tokens": 36, "fork": "always"},
        "stage": [stage | {"micro_batch_tokens": 90}],
    }


def variants(folder):
    advantage = {"stage.rl.advantage": f"{folder}/mine.py:group"}
    objective = {"stage.rl.objective": f"{folder}/mine.py:clip"}
    return {
        "built-in": {},
        "advantage": advantage,
        "objective": objective,
        "built-in, lora": LORA | {"stage.rl.kl": 0.1},
        "both, lora": LORA | {"stage.rl.kl": 0.1} | advantage | objective,
        "path-credit": {"stage.rl.advantage": "path-credit"},
        "pass-at-k": {"stage.rl.advantage": "pass-at-k", "stage.rl.dynamic_sampling": 1},
        "distill": LORA | {"stage.rl.advantage": "distill", "stage.rl.teacher": str(folder / "teacher")},
    }


def faulty_in_step_two(fault):
    """Only the last rank meets a user's fault."""
    original = Grpo.step

    def step(trainer, number):
        world = trainer.learner.model.mesh.world
        if number == 2 and fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if number == 2 and fault == "gap":
            trainer._stage = trainer._stage.replace(max_logprob_gap=1e-30)
        with mock.patch.dict(os.environ, FAULT=fault if number == 2 and world.rank == world.size - 1 else ""):
            return original(trainer, number)

    return mock.patch.object(Grpo, "step", step)


def run_until_killed(folder, out):
    with faulty_in_step_two("kill"):
        forked.run_all(recipe(folder), {out / "killed": variants(folder)["both, lora"] | {"stage.rl.save_every": 1}})


def run_everything(folder, out):
    jobs = {out / name: changes for name, changes in variants(folder).items()}
    forked.run_all(recipe(folder), jobs | {out / "killed": variants(folder)["both, lora"]})
    job = {out / "faulty": variants(folder)["advantage"] | variants(folder)["objective"]}
    for fault, complaint in FAULTS.items():
        with faulty_in_step_two(fault), pytest.raises(AnabranchError, match=f"(?s){complaint}.*goes on from step 2"):
            forked.run_all(recipe(folder), job)
        assert [path.name for path in (out / "faulty" / "checkpoints" / "rl").iterdir()] == ["1"]
    forked.run_all(recipe(folder), job)


def runs_on(ranks, folder):
    out = folder / str(ranks)
    with forked.started(run_until_killed, folder, out, ranks=ranks) as processes:
        assert -signal.SIGKILL in forked.exit_codes(processes)
    forked.call(run_everything, folder, out, ranks=ranks)
    return out


@pytest.fixture(scope="module")
def one(folder):
    return runs_on(1, folder)


@pytest.fixture(scope="module")
def two(folder):
    return runs_on(2, folder)


@pytest.fixture(params=["one", "two"])
def runs(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    ("restated", "built_in"), [("advantage", "built-in"), ("objective", "built-in"), ("both, lora", "built-in, lora")]
)
def test_a_function_that_restates_a_built_in_one_gives_its_gradients(one, runs, restated, built_in):
    assert forked.gradient_error(runs / restated, one / built_in) < 1e-5
    assert all(row["clip_share"] > 0 and 0 < row["no_signal"] < 1 for row in forked.metrics(one / built_in))


@pytest.mark.parametrize("name", ["path-credit", "pass-at-k", "distill"])
def test_two_ranks_give_the_gradients_and_the_metrics_of_one(one, two, name):
    assert forked.gradient_error(two / name, one / name) < 1e-5
    forked.assert_close_runs(two / name, one / name)


@pytest.mark.parametrize(("stopped", "built_in"), [("killed", "built-in, lora"), ("faulty", "built-in")])
def test_after_a_kill_or_faults_the_second_step_has_the_built_in_gradients(one, runs, stopped, built_in):
    resumed, (_, _, *expected) = forked.gradients(runs / stopped), forked.gradients(one / built_in)
    assert all(tiny.relative_error(*pair) < 1e-5 for pair in zip(resumed, expected, strict=True))


def test_a_killed_run_resumes_to_the_same_rows_and_weights(runs):
    forked.assert_same_run(runs / "killed", runs / "both, lora")


def test_only_a_users_functions_are_digested(one):
    def stored(name):
        return files.read_json(one / name / "run.json")["stages"]["rl"].keys()

    assert stored("both, lora") - stored("built-in") == {"advantage", "objective"}
    assert not {"advantage", "objective", "teacher"} & stored("built-in")


@pytest.mark.parametrize(("key", "parameter"), [("advantage", "traces"), ("objective", "batch")])
def test_a_wrong_signature_is_refused_before_anything_is_sampled_or_written(folder, tmp_path, key, parameter):
    for function in (torch.nn.functional.mse_loss, f"{folder}/mine.py:varied"):
        changes, complaint = {f"stage.rl.{key}": function}, rf"The {key} function must take \({parameter}\)"
        with pytest.raises(AnabranchError, match=complaint):
            anabranch.dry_run(recipe(folder), changes=changes)
        with pytest.raises(AnabranchError, match=complaint):
            anabranch.run(recipe(folder), out=tmp_path, changes=changes)
    assert not list(tmp_path.iterdir())
