import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import tomli_w
import torch

import anabranch
import forked
from anabranch import AnabranchError
from anabranch.cli.main import main
from anabranch.grading.rewards import RewardValue
from anabranch.storage import checkpoints, files
from anabranch.storage.log import Log
from anabranch.training.learner import Learner
from anabranch.training.sft import Sft

KILLS = 20 if forked.FULL else 3


pytestmark = pytest.mark.usefixtures("no_reports")


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return forked.write_study(tmp_path_factory.mktemp("survival"))


def measured(recipe, out):
    with forked.without_reports(), mock.patch.object(torch, "save", wraps=torch.save) as writes:
        anabranch.run(recipe, out=out)
    files.write_json(out.with_name("cost.json"), [time.process_time(), writes.call_count])


@pytest.fixture(scope="module")
def whole(recipe, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole") / "run"
    forked.call(measured, recipe, out)
    return out


def doomed(recipe, out, at_write):
    """Dies between two tensors of a checkpoint, or else waits to be killed."""
    original, writes = torch.save, []

    def save(*arguments):
        writes.append(1)
        if len(writes) == at_write:
            os.kill(os.getpid(), signal.SIGKILL)
        original(*arguments)

    out.with_name("begun").write_text(str(time.process_time()))
    with forked.without_reports(), mock.patch.object(torch, "save", save):
        anabranch.run(recipe, out=out)
    while True:
        pass


@pytest.mark.parametrize("kill", range(KILLS))
def test_a_killed_run_resumes_to_the_same_weights_and_rows(recipe, whole, tmp_path, kill):
    """The moment is drawn from the run's CPU time, which a busy machine does not stretch."""
    rng, out, in_save = random.Random(kill), tmp_path / "run", kill % 3 == 0
    seconds, writes = files.read_json(whole.with_name("cost.json"))
    with forked.started(doomed, recipe, out, rng.randint(1, writes) if in_save else None) as (process,):
        if not in_save:
            forked.wait_for(lambda: (tmp_path / "begun").exists() and (tmp_path / "begun").read_text())
            moment = rng.uniform(float((tmp_path / "begun").read_text()), seconds)
            forked.wait_for(lambda: sum(psutil.Process(process.pid).cpu_times()[:2]) > moment)
            process.kill()
        assert forked.exit_codes([process]) == [-signal.SIGKILL]
    assert not in_save or list(out.glob("checkpoints/*/.*.tmp"))
    print("killed after", [(row["stage"], row["step"]) for row in Log(out / "metrics.jsonl")][-1:])
    anabranch.run(recipe, out=out)
    forked.assert_same_run(out, whole)
    assert not list(out.rglob("*.tmp"))


@pytest.mark.parametrize(
    ("number", "method", "call", "saved"),
    [
        (signal.SIGINT, "backward", 2, "cold/1"),
        (signal.SIGTERM, "update", 1, "cold/1"),
        (signal.SIGTERM, "score_reference", 3, "rl/1"),
        (signal.SIGINT, "backward", 5, "rl/1"),  # Between two updates of a step, which must then be finished.
    ],
)
def test_a_signal_saves_the_last_whole_step_and_stops(recipe, whole, tmp_path, cli, number, method, call, saved):
    (tmp_path / "r.toml").write_text(tomli_w.dumps(recipe))
    original, calls, out = getattr(Learner, method), [], tmp_path / "run"

    def signalled(*arguments):
        calls.append(1)
        if len(calls) == call:
            signal.raise_signal(number)
        return original(*arguments)

    with mock.patch.object(Learner, method, signalled):
        code, _, error = cli("run", tmp_path / "r.toml", "--out", out)
    assert (code, "Stopped" in error) == (128 + number, True)
    assert (out / "checkpoints" / saved).exists()
    assert "{stage}/{step}".format(**forked.metrics(out)[-1]) == saved
    anabranch.run(recipe, out=out)
    forked.assert_same_run(out, whole)


def stuck_in_step_two(recipe_file, out):
    """The command, with a reward that never returns once a step of GRPO is logged."""

    def reward(self, traces, problems, step=1):
        if step == 2:
            Path(f"{out}.stuck-{os.environ['RANK']}").touch()
            time.sleep(10 * forked.PATIENCE)
        return [RewardValue(trace.sample, {}) for trace in traces]

    with mock.patch("anabranch.grading.rewards.Reward.__call__", reward):
        main(["run", str(recipe_file), "--out", str(out), "--set", "eval.data=[]"])


@pytest.mark.parametrize("how", ["terminate all", "kill one"])
def test_ranks_that_are_deep_in_sampling_stop_together(recipe, tmp_path, how):
    (tmp_path / "r.toml").write_text(tomli_w.dumps(recipe))
    out = tmp_path / "run"
    with forked.started(stuck_in_step_two, tmp_path / "r.toml", out, ranks=2) as ranks:
        forked.wait_for(lambda: len(list(tmp_path.glob("run.stuck-*"))) == 2 or not all(r.is_alive() for r in ranks))
        with pytest.raises(AnabranchError, match="Another process"):
            anabranch.run(recipe, out=out, changes={"eval.data": []})
        if how == "kill one":
            ranks[1].kill()
            assert forked.exit_codes(ranks) == [1, -signal.SIGKILL]
        else:
            for rank in ranks:
                rank.terminate()
            first, other = forked.exit_codes(ranks)
            assert (first, bool(other)) == (128 + signal.SIGTERM, True)
            assert checkpoints.steps_in(out / "checkpoints" / "rl") == [1]


@pytest.fixture(scope="module")
def sft(recipe):
    """Its rate is far too high, so an early step has the lowest loss."""
    stage = recipe["stage"][0] | {"steps": 6, "save_every": 1, "lr": 1, "batch": 2}
    return recipe | {"stage": [stage], "eval": {}}


@pytest.fixture(scope="module")
def sft_whole(sft, tmp_path_factory):
    with forked.without_reports():
        return anabranch.run(sft, out=tmp_path_factory.mktemp("sft")).folder


@pytest.fixture(scope="module")
def sft_cut(sft, tmp_path_factory):
    out, original = tmp_path_factory.mktemp("cut"), Sft.step
    with (
        mock.patch.object(Sft, "step", lambda self, step: original(self, step) if step < 6 else 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        anabranch.run(sft, out=out)
    return out


@pytest.fixture
def cut(sft_cut, tmp_path):
    return shutil.copytree(sft_cut, tmp_path / "run")


def test_the_last_few_and_the_best_are_kept_and_each_is_a_model(sft, sft_whole, cut):
    losses = [row["loss"] for row in forked.metrics(cut)]
    best = 1 + losses.index(min(losses))
    assert best < 4, "the data should put the best step early"
    assert checkpoints.steps_in(cut / "checkpoints" / "cold") == [best, 4, 5]
    final = anabranch.load_model(sft_whole / "checkpoints" / "cold" / "6")
    assert (final.fingerprint(), final.has_tags) == (anabranch.load_model(sft_whole).fingerprint(), True)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("__0_0.distcp", flip_a_bit),
        (".metadata", Path.unlink),
        ("checkpoint.json", lambda path: path.write_text("{")),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used(sft, sft_whole, cut, caplog, file, damage):
    damage(cut / "checkpoints" / "cold" / "5" / file)
    anabranch.run(sft, out=cut)
    assert "cold/5 is damaged" in caplog.text
    assert "Resuming stage cold after step 4" in caplog.text
    forked.assert_same_run(cut, sft_whole)


def test_with_no_whole_checkpoint_nothing_is_thrown_away(sft, cut):
    for path in cut.glob("checkpoints/cold/*/*.distcp"):
        path.write_bytes(b"")
    with pytest.raises(AnabranchError, match=r"Every checkpoint .* is damaged"):
        anabranch.run(sft, out=cut)
    assert (len(forked.metrics(cut)), len(checkpoints.steps_in(cut / "checkpoints" / "cold"))) == (5, 3)


def with_little_room(recipe, out):
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    with pytest.raises(AnabranchError, match=r"Cannot save step 6 .*File too large.* checkpoint of step 5"):
        anabranch.run(recipe, out=out)


def test_a_save_that_finds_no_room_leaves_the_last_good_checkpoint(sft, sft_whole, cut):
    forked.call(with_little_room, sft, cut)
    assert not list(cut.rglob("*.tmp"))
    anabranch.run(sft, out=cut)
    forked.assert_same_run(cut, sft_whole)


def test_a_finished_stage_goes_on_to_more_steps_and_is_evaluated_again(sft, sft_whole, recipe, tmp_path):
    sft = sft | {"eval": recipe["eval"]}
    before = anabranch.run(sft, out=tmp_path, changes={"stage.cold.steps": 2})
    with pytest.raises(AnabranchError, match=r"another stage\.cold\.steps"):
        anabranch.run(sft, out=tmp_path, changes={"stage.cold.steps": 1})
    with mock.patch.object(Sft, "step", autospec=True, side_effect=Sft.step) as step:
        after = anabranch.run(sft, out=tmp_path)
    assert [call.args[1] for call in step.call_args_list] == [3, 4, 5, 6]
    forked.assert_same_run(tmp_path, sft_whole)
    assert (list(after.results), after.results["base"]) == (["base", "cold"], before.results["base"])
    assert files.read_json(tmp_path / "evals" / "cold" / "evaluation.json")["model"] == (
        anabranch.load_model(sft_whole).identity()
    )


def test_a_run_starts_from_any_stage_of_another(recipe, whole, tmp_path):
    later = recipe | {"model": {"name": str(whole / "stages" / "cold")}, "stage": recipe["stage"][1:], "eval": {}}
    anabranch.run(later, out=tmp_path)
    assert forked.metrics(tmp_path) == forked.metrics(whole)[3:]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("anabranch.training.passes.passes", r"stage\.cold\.micro_batch_tokens from 40"),
        ("anabranch.engine.engine.Engine.step", r"engine\.pool_tokens"),
        ("anabranch.model.sources.read_transformer", r"--nproc.*offload.*model\.lora"),
    ],
)
def test_running_out_of_memory_names_what_to_change(recipe, tmp_path, target, message):
    with (
        mock.patch(target, lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)),
        pytest.raises(AnabranchError, match=f"Out of memory.*{message}"),
    ):
        anabranch.run(recipe, out=tmp_path)
