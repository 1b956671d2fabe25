"""What goes wrong only between machines, or only on some of them."""

import os
import socket
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch

import anabranch
import forked
import tiny
from anabranch import AnabranchError, Sampling
from anabranch.core.progress import log
from anabranch.distributed import launch, ranks, rendezvous
from anabranch.distributed.mesh import joined
from anabranch.distributed.settings import Sharding
from anabranch.kernels import check
from anabranch.model import shards, sources, turns
from anabranch.model.loading import load_for_training
from anabranch.training import passes
from anabranch.training.learner import Learner
from anabranch.training.rl.rollouts import RolloutGroup, Rollouts
from anabranch.training.settings import GrpoStage, LearnerSettings


def test_gloo_takes_the_route_between_machines_though_the_first_ones_name_is_its_loopback(monkeypatch):
    store, chosen = torch.distributed.HashStore(), []
    last = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "ib0": "10.0.0.2"}, {"first": "10.0.0.2"}
    first = {"lo": "127.0.0.1", "eth1": "10.0.0.1"}, {"first": "127.0.0.1", "10.0.0.2": "10.0.0.1"}
    for rank, (addresses, routes) in ((1, last), (0, first)):
        interfaces = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
        monkeypatch.setattr(psutil, "net_if_addrs", interfaces.copy)
        monkeypatch.setattr(rendezvous, "_own_address_towards", routes.get)
        with mock.patch.dict(os.environ, {"MASTER_ADDR": "first"}, clear=True):
            rendezvous._choose_interface(store, rank, 2)
            chosen.append(os.environ["GLOO_SOCKET_IFNAME"])
    assert chosen == ["ib0", "eth1"]


@pytest.mark.parametrize("given", [{}, {"GLOO_SOCKET_IFNAME": "mine"}])
def test_on_one_machine_gloo_listens_on_the_loopback_unless_the_user_has_chosen(given):
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    with mock.patch.dict(os.environ, given, clear=True):
        rendezvous._choose_interface(torch.distributed.HashStore(), 0, 1)
        assert os.environ["GLOO_SOCKET_IFNAME"] == given.get("GLOO_SOCKET_IFNAME", loopback)


def refuses_a_folder_that_is_not_shared(recipe, folder):
    (own := folder / f"machine {launch.launched_rank()}").mkdir()
    os.chdir(own)
    with (
        mock.patch.object(ranks, "_SECONDS_TO_SEE_A_FILE", 0),
        pytest.raises(AnabranchError, match=r"Rank 1, on .* does not see .*machine 1/run"),
    ):
        anabranch.run(recipe, out="run")


def reports_a_fallback_on_any_rank(recipe, folder):
    def slow_on_rank_1(name, *arguments):
        log.warning("Every rank would say this.")
        check.passes("a kernel", lambda: [(torch.ones(1), torch.ones(1) + launch.launched_rank())], torch.float32)
        raise AnabranchError("That is enough.")

    with (
        mock.patch.object(sources, "read_transformer", slow_on_rank_1),
        mock.patch.object(log.handlers[0], "emit") as emit,
        pytest.raises(AnabranchError, match="enough"),
    ):
        anabranch.run(recipe, out=folder / "slow")
    (shown,) = (call.args[0].getMessage() for call in emit.call_args_list)
    assert shown.startswith(["Every rank", "Going on more slowly on rank 1 without a kernel"][launch.launched_rank()])


def loads_a_large_model_one_rank_at_a_time(recipe, folder):
    read, shard, events = sources.read_transformer, shards.Shards.__init__, folder / "events"

    def note(event):
        with events.open("a") as file:
            print(event, launch.launched_rank(), file=file)

    def reading(*arguments):
        note("reads")
        time.sleep(0.2)  # A rank that did not wait would begin meanwhile.
        return read(*arguments)

    with (
        joined("cpu") as mesh,
        mock.patch.object(turns, "free_host_bytes", lambda: [10**12, 1000][launch.launched_rank()]),
        mock.patch.object(sources, "read_transformer", reading),
        mock.patch.object(shards.Shards, "__init__", lambda *arguments: shard(*arguments) or note("has sharded")),
    ):
        model = load_for_training(recipe["model"]["name"], mesh, torch.float32)
    assert events.read_text().splitlines() == ["reads 0", "has sharded 0", "reads 1", "has sharded 1"]
    assert model.network.shapes.heads


def offloads_with_all_its_cores_and_waits_for_the_device_before_a_swap(recipe, folder):
    os.environ["TORCHELASTIC_RUN_ID"] = "mine"
    with (
        mock.patch.object(os, "sched_getaffinity", lambda _: range(6), create=True),
        joined("cpu", Sharding(offload=True)) as mesh,
    ):
        assert torch.get_num_threads() == launch.cores_per_rank(2)
    torch.set_num_threads(1)
    model, events = load_for_training(recipe["model"]["name"], mesh, torch.float32), []
    learner = Learner(model, LearnerSettings(lr=0), steps=1, reference=True)
    model.network.register_forward_hook(lambda *_: events.append("pass"))
    with (
        mock.patch.object(torch.cpu, "synchronize", lambda: events.append("wait")),
        mock.patch.object(learner, "_swap_reference", lambda: events.append("swap")),
    ):
        learner.score_reference([passes._idle_example()])
    assert events == ["swap", "pass", "wait", "swap"]


def sends_a_trainer_only_its_own_groups(recipe, folder):
    """As with sampling ranks, the first rank has the whole batch."""
    stage = GrpoStage(name="rl", kind="grpo", data="-", steps=1, lr=0, batch=4)
    with joined("cpu") as mesh:
        model = SimpleNamespace(mesh=replace(mesh, link=mock.Mock()), sampling=Sampling())
        own = {position: RolloutGroup([f"trace {position}"], True) for position in range(4) if mesh.world.first}
        with mock.patch.object(
            torch.distributed, "all_gather_object", wraps=torch.distributed.all_gather_object
        ) as gather:
            groups = Rollouts(model, stage, [], None).redistribute(own)
    assert [group.traces for group in groups] == [[f"trace {i}"] * (i % 2 == mesh.world.rank) for i in range(4)]
    assert not any("trace" in repr(call.args[1]) for call in gather.call_args_list)


def in_order(checks, *arguments):
    for each in checks:
        each(*arguments)


def test_two_ranks(tmp_path):
    """The checks share one pair of processes, which takes longer to start than they take to run."""
    tiny.model("qwen3_moe", num_hidden_layers=1, num_experts=2, num_experts_per_tok=1).save(tmp_path / "model")
    stage = {"kind": "sft", "data": [{"problem": "1", "response": "2"}], "steps": 1, "lr": 1e-3}
    recipe = {"model": {"name": str(tmp_path / "model")}, "stage": [stage]}
    checks = [
        refuses_a_folder_that_is_not_shared,
        reports_a_fallback_on_any_rank,
        sends_a_trainer_only_its_own_groups,
        loads_a_large_model_one_rank_at_a_time,
        offloads_with_all_its_cores_and_waits_for_the_device_before_a_swap,
    ]
    forked.call(in_order, checks, recipe, tmp_path, ranks=2)
