import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import tomli_w
import torch

import forked
from anabranch import AnabranchError
from anabranch.distributed.mesh import joined
from anabranch.distributed.ranks import Ranks
from anabranch.distributed.rendezvous import meeting
from anabranch.grading.rewards import Reward
from anabranch.model.loading import load_for_training
from anabranch.model.shards import local
from anabranch.storage import files

VARIANTS = {
    "still": forked.STILL,
    "idle": forked.STILL | forked.everywhere(batch=1) | {"stage.rl.mini_batches": 1, "stage.rl.limit": 4},
    "lora": forked.STILL | {"model.lora.rank": 3},
    "moving": {"stage.rl.dynamic_sampling": 1, "stage.rl.entropy_bonus": 0.01, "stage.off.loss": "tapered"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def recipe(folder):
    return forked.write_study(folder)


@pytest.fixture(scope="module")
def one(folder, recipe):
    forked.run_all(recipe, {folder / "one" / name / "run": changes for name, changes in VARIANTS.items()})
    return lambda name: folder / "one" / name / "run"


def on_two_ranks(recipe, folder):
    jobs = VARIANTS | {"lora": VARIANTS["lora"] | {"sharding.offload": True}}
    forked.run_all(recipe, {folder / name / "run": changes for name, changes in jobs.items()})
    half = {"model.precision": "fp16", "eval.data": [], "stage.cold.steps": 1, "stage.rl.steps": 1}
    forked.run_all(recipe | {"stage": recipe["stage"][:2]}, {folder / "fp16" / "run": half})

    original = Reward.__call__

    def failing(reward, traces, problems, step=1):
        if os.environ["RANK"] == "1" and step == 2:
            raise AnabranchError("Only here.")
        return original(reward, traces, problems, step)

    with mock.patch.object(Reward, "__call__", failing), pytest.raises(AnabranchError, match=r"Only here.*from step 2"):
        forked.run_all(recipe, {folder / "cut" / "run": VARIANTS["moving"] | {"eval.data": []}})

    model = load_for_training(recipe["model"]["name"], layout(), torch.float32)
    assert all(local(each).numel() < each.numel() for each in model.network.parameters())
    model.network.checkpoint_activations(True)
    assert ["forward" in vars(layer) for layer in model.network.layers] == [True]


def layout():
    with joined("cpu") as mesh:
        return mesh


@pytest.fixture(scope="module")
def two(folder, recipe):
    forked.call(on_two_ranks, recipe, folder / "two", ranks=2)
    return lambda name: folder / "two" / name / "run"


@pytest.mark.parametrize("name", ["still", "idle", "lora"])
def test_two_ranks_give_the_gradients_of_one_in_every_kind_of_stage(one, two, name):
    expected = one(name)
    assert {row["kind"] for row in forked.metrics(two(name))} == {"sft", "grpo", "offline"}
    assert forked.gradient_error(two(name), expected) < 1e-5
    forked.assert_close_runs(two(name), expected)


def test_two_ranks_leave_the_files_of_one(one, two):
    def traces(folder):
        paths = sorted(folder.glob("[ero]*/*/*.jsonl"))
        return [
            (path.name, [(r["id"], r.get("sample"), r.get("ids")) for r in files.read_lines(path)]) for path in paths
        ]

    def results(folder):
        return [row | {"seconds": 0} for row in files.read_json(folder / "results.json")]

    assert forked.gradient_error(two("moving"), one("moving")) < 1e-3  # By now the weights differ in their last bits.
    forked.assert_close_runs(two("moving"), one("moving"))
    assert traces(two("moving")) == traces(one("moving"))
    assert len(traces(two("moving"))) == 4 + 3 + 5
    assert results(two("moving")) == results(one("moving"))
    assert not list(two("moving").rglob("*.part"))


def test_in_half_precision_the_gathered_sampler_follows_the_sharded_trainer(one, two):
    cold, rl = forked.metrics(two("fp16"))
    assert cold["loss"] == pytest.approx(forked.metrics(one("still"))[0]["loss"], rel=0.02)
    assert rl["logprob_gap"] < 0.05
    assert {each.dtype for each in forked.weights(two("fp16")).values()} == {torch.float32}


def test_after_a_failure_on_one_rank_both_save_and_the_checkpoint_resumes_on_one(recipe, one, two, caplog):
    assert files.read_json(two("cut") / "checkpoints" / "rl" / "1" / "checkpoint.json")["ranks"] == 2
    forked.run_all(recipe, {two("cut"): VARIANTS["moving"] | {"eval.data": []}})
    assert "Resuming stage rl after step 1" in caplog.text
    forked.assert_close_runs(two("cut"), one("moving"))


@forked.full
def test_shards_within_nodes_and_replicas_across_them_give_the_same_gradients(recipe, one, tmp_path):
    jobs = {tmp_path / "run": forked.STILL | {"sharding.across": "node"}}
    forked.call(forked.run_all, recipe, jobs, ranks=4, per_node=2)
    assert forked.gradient_error(tmp_path / "run", one("still")) < 1e-5
    forked.assert_close_runs(tmp_path / "run", one("still"))


def test_one_device_can_offload(recipe, one, tmp_path):
    forked.call(forked.run_all, recipe, {tmp_path / "run": forked.STILL | {"sharding.offload": True}})
    assert forked.gradient_error(tmp_path / "run", one("still")) < 1e-5


@forked.full
def test_two_torchrun_nodes_give_the_gradients_of_one_rank(recipe, one, tmp_path):
    (tmp_path / "jobs.json").write_text(json.dumps([recipe, {str(tmp_path / "run"): forked.STILL}]))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={forked.free_port()}"]
    with ExitStack() as stack:
        nodes = []
        for node in range(2):
            command = [*torchrun, f"--node-rank={node}", forked.__file__, tmp_path / "jobs.json"]
            nodes.append(stack.enter_context(subprocess.Popen(command, env=os.environ | forked.LOOPBACK)))
            stack.callback(nodes[-1].terminate)
        assert [node.wait(forked.PATIENCE) for node in nodes] == [0, 0]
    assert forked.gradient_error(tmp_path / "run", one("still")) < 1e-5


def test_nproc_starts_the_ranks_and_prints_the_results_once(recipe, one, tmp_path, capfd):
    from anabranch.cli.main import main

    shutil.copytree(one("moving"), tmp_path / "run")
    (tmp_path / "r.toml").write_text(tomli_w.dumps(recipe))
    changes = [f"--set={key}={value}" for key, value in (VARIANTS["moving"] | {"stage.off.steps": 4}).items()]
    with pytest.raises(SystemExit) as stop:
        main(["run", str(tmp_path / "r.toml"), "--out", str(tmp_path / "run"), "--nproc", "2", "--json", *changes])
    out, error = capfd.readouterr()
    assert (stop.value.code, error.count("Resuming stage off after step 3")) == (0, 1), error
    assert [row["stage"] for row in json.loads(out)] == ["base", "cold", "rl", "off"]
    assert files.read_json(tmp_path / "run" / "checkpoints" / "off" / "4" / "checkpoint.json")["ranks"] == 2


def leaves_no_thread_of_gloo():
    def workers():
        return [task for task in Path("/proc/self/task").iterdir() if "gloo_runloop" in (task / "comm").read_text()]

    with meeting("cpu") as world:
        assert world.gather(world.rank) == [0, 1]
        assert workers()
    torch.distributed.destroy_process_group()
    forked.wait_for(lambda: not workers())


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_no_thread_of_the_ranks_groups_outlives_them_to_abort_the_exit():
    forked.call(leaves_no_thread_of_gloo, ranks=2)


def test_work_is_dealt_by_cost_and_one_key_stays_on_one_rank():
    items = [("a", 1), ("b", 9), ("a", 2), ("c", 4), ("d", 2)]
    shares = [Ranks(rank, 2).share(items, lambda item: item[0], lambda item: item[1]) for rank in range(2)]
    assert shares == [[("b", 9)], [("a", 1), ("a", 2), ("c", 4), ("d", 2)]]
