"""Sampling on ranks that are set aside, in turn with training or beside it."""

import os
import signal
from unittest import mock

import pytest

import anabranch
import forked
from anabranch import AnabranchError
from anabranch.storage import files
from anabranch.training import sampling_ranks
from anabranch.training.learner import Learner

APART = {"sharding.samplers": 1}
LAG = {"stage.rl.lag": 1, "stage.rl.steps": 5, "stage.rl.lr": 1e-2, "stage.rl.dynamic_sampling": 1, "eval.data": []}
LORA = {"model.lora.rank": 3, "eval.data": []}
JOBS = {"plain": {}, "lag": LAG, "lora": LORA, "int8": LORA | {"model.quantize": "int8", "stage.rl.lag": 1}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("samplers")


@pytest.fixture(scope="module")
def recipe(folder):
    recipe = forked.write_study(folder)
    forked.run_all(recipe, {folder / name: changes for name, changes in JOBS.items()})
    return recipe


def test_a_run_with_a_sampling_rank_equals_one_ranks_bit_for_bit(recipe, folder, tmp_path):
    forked.call(forked.run_all, recipe, {tmp_path / name: changes | APART for name, changes in JOBS.items()}, ranks=2)
    for name in ("plain", "lag", "lora"):
        forked.assert_same_run(tmp_path / name, folder / name)
    forked.assert_close_runs(tmp_path / "int8", folder / "int8")  # A sampling rank multiplies the scales in first.
    scores = [[row["accuracy"] for row in files.read_json(each / "plain/results.json")] for each in (tmp_path, folder)]
    assert scores[0] == scores[1]


@forked.full
@pytest.mark.parametrize("layout", [{"sharding.samplers": 2}, {"sharding.samplers": 1, "sharding.tensor": 2}])
def test_several_ranks_of_either_kind_come_close_to_that(layout, recipe, folder, tmp_path):
    jobs = {tmp_path / name: JOBS[name] | layout for name in ("plain", "lora")}
    forked.call(forked.run_all, recipe, jobs, ranks=2 + layout["sharding.samplers"])
    for run in jobs:
        forked.assert_close_runs(run, folder / run.name)


def test_under_lag_the_probe_is_exact_and_the_drift_is_logged_apart(recipe, folder):
    first, *later = [row for row in forked.metrics(folder / "lag") if row["stage"] == "rl"]
    assert max(row["logprob_gap"] for row in (first, *later)) < 1e-5
    assert first["logprob_drift"] < 1e-5 < 1e-3 < min(row["logprob_drift"] for row in later)
    assert all("capped_share" in row for row in later)


def signalled_in_step_4(recipe, out, victim, number):
    """A checkpoint was written after step 2."""
    update, sample = Learner.update, sampling_ranks._Sampler.sample

    def updating(learner, step):
        if victim == 0 and learner.steps == 5 and step == 4:
            os.kill(os.getpid(), number)
        return update(learner, step)

    def sampling(sampler, requests, **how):
        if victim == 1 and requests and (requests[0].stage, requests[0].step) == ("rl", 5):
            os.kill(os.getpid(), number)
        return sample(sampler, requests, **how)

    sampling.__module__, sampling.__qualname__ = sample.__module__, sample.__qualname__  # It is sent by name.
    with mock.patch.object(Learner, "update", updating), mock.patch.object(sampling_ranks._Sampler, "sample", sampling):
        forked.run_all(recipe, {out: LAG | APART})


@pytest.mark.parametrize(
    ("victim", "number", "saved"),
    [(0, signal.SIGKILL, 2), (1, signal.SIGKILL, 2), (0, signal.SIGTERM, 4), (1, signal.SIGTERM, 4)],
)
def test_under_lag_it_resumes_to_the_same_weights_after_either_rank_is_stopped(
    victim, number, saved, recipe, folder, tmp_path
):
    with forked.started(signalled_in_step_4, recipe, tmp_path / "run", victim, number, ranks=2) as ranks:
        assert all(forked.exit_codes(ranks))
    assert max(int(each.name) for each in (tmp_path / "run/checkpoints/rl").glob("[0-9]")) == saved
    forked.call(forked.run_all, recipe, {tmp_path / "run": LAG | APART}, ranks=2)
    forked.assert_same_run(tmp_path / "run", folder / "lag")


def with_stale_weights(recipe, out):
    push, pushes = sampling_ranks.SamplingRanks.push, iter([True, False])
    with (
        mock.patch.object(sampling_ranks.SamplingRanks, "push", lambda ranks: next(pushes) and push(ranks)),
        pytest.raises(AnabranchError, match=r"At step 2 of stage rl.*max_logprob_gap"),
    ):
        forked.run_all(recipe, {out: LAG | APART})


def test_under_lag_stale_weights_stop_the_run_on_every_rank(recipe, tmp_path):
    forked.call(with_stale_weights, recipe, tmp_path / "run", ranks=2)


@pytest.mark.parametrize(
    ("changes", "message"), [({}, "needs 2 ranks"), ({"engine.remote": "http://127.0.0.1:1"}, "set only one")]
)
def test_sampling_ranks_that_cannot_be_had_are_refused(changes, message, recipe, tmp_path):
    with pytest.raises(AnabranchError, match=message):
        anabranch.run(recipe, out=tmp_path / "run", changes=APART | changes)
