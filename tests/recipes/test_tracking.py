import sys
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import anabranch
import forked
import tiny
from anabranch import AnabranchError
from anabranch.distributed.interrupts import Stopped
from anabranch.recipes.toml import load_recipe, resolved
from anabranch.recipes.tracking import Trackers
from anabranch.storage.run_folder import RunFolder
from anabranch.training.sft import Sft

ROWS = [{"problem": str(i), "answer": 1, "response": "1"} for i in range(4)]


@pytest.fixture
def recipe(tmp_path):
    tiny.model().save(tmp_path / "start")
    stage = {"kind": "sft", "data": ROWS, "steps": 4, "batch": 2, "lr": 1e-2, "save_every": 2}
    evaluation = {"data": [ROWS], "samples": 1, "sampling": {"max_tokens": 3}}
    with forked.without_reports():
        yield {"model": {"name": str(tmp_path / "start")}, "stage": [stage], "eval": evaluation}


@pytest.fixture
def wandb(monkeypatch):
    stand_in = mock.MagicMock(__spec__=ModuleSpec("wandb", None))
    monkeypatch.setitem(sys.modules, "wandb", stand_in)
    return stand_in


def run_with_a_crash(recipe, out):
    original = Sft.step
    with (
        mock.patch.object(Sft, "step", lambda self, step: original(self, step) if step < 4 else 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        anabranch.run(recipe, out=out)
    return anabranch.run(recipe, out=out)


def test_tensorboard_has_each_step_once_after_a_resume(recipe, tmp_path):
    done = run_with_a_crash(recipe | {"track": ["tensorboard"]}, tmp_path / "run")
    found = EventAccumulator(str(done.folder / "tensorboard" / "sft")).Reload().Scalars("loss")
    assert [event.step for event in found] == [1, 2, 3, 4]
    assert [event.value for event in found] == pytest.approx([row["loss"] for row in forked.metrics(done.folder)])
    evaluations = EventAccumulator(str(done.folder / "tensorboard" / "evaluation")).Reload()
    assert [event.step for event in evaluations.Scalars(f"{done.results['sft'][0].data}/accuracy")] == [0, 4]


def test_wandb_gets_the_rows_under_one_run_id(recipe, tmp_path, wandb):
    done = run_with_a_crash(recipe | {"track": ["wandb"]}, tmp_path / "run")
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert (first["id"], first["config"]["stage"]["sft"]["lr"]) == (second["id"], 1e-2)
    rows = [call.args[0] for call in wandb.init().log.call_args_list]
    assert {row["sft/step"]: row["sft/loss"] for row in rows if "sft/loss" in row} == {
        row["step"]: row["loss"] for row in forked.metrics(done.folder)
    }
    assert wandb.init().finish.call_count == 2


def test_a_failing_tracker_only_warns_and_a_missing_one_stops_before_any_work(recipe, tmp_path, wandb, caplog):
    wandb.init().log.side_effect = ConnectionError("no network")
    assert len(forked.metrics(anabranch.run(recipe | {"track": ["wandb"]}, out=tmp_path / "run").folder)) == 4
    assert caplog.text.count("goes on without wandb: no network") == 1
    with (
        mock.patch("anabranch.recipes.tracking.find_spec", lambda _: None),
        pytest.raises(AnabranchError, match="pip install wandb"),
    ):
        anabranch.run(recipe | {"track": ["wandb"]}, out=tmp_path / "other")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(("error", "exit_code"), [(None, 0), (AnabranchError("no"), 1), (Stopped(15), 1)])
def test_wandb_shows_a_run_as_finished_only_if_it_was(recipe, tmp_path, wandb, error, exit_code):
    settings, folder = load_recipe(recipe | {"track": ["wandb"]}), RunFolder(tmp_path / "run")
    folder.begin(resolved(settings))
    with pytest.raises(type(error)) if error else nullcontext(), Trackers() as trackers:
        trackers.open(settings, folder)
        if error:
            raise error
    wandb.init().finish.assert_called_once_with(exit_code=exit_code)
