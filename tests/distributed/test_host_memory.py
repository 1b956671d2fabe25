import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from anabranch.distributed import host_memory
from anabranch.distributed.devices import free_bytes

CPU = torch.device("cpu")
MACHINE = 10**12


def v2(limit, used, cached=0, high="max"):
    statistics = f"anon 1\nfile {9 * cached}\nactive_file {cached}\ninactive_file {cached}\n"
    return {"memory.max": limit, "memory.high": high, "memory.current": used, "memory.stat": statistics}


def v1(limit, used, cached=0):
    statistics = f"active_file 0\ninactive_file 0\ntotal_active_file {cached}\ntotal_inactive_file {cached}\n"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": statistics}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=MACHINE))
    monkeypatch.setattr(host_memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "_CGROUP_ROOT", tmp_path)

    def confine(own, groups):
        (tmp_path / "own").write_text(own)
        for group, files in groups.items():
            (tmp_path / group).mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (tmp_path / group / name).write_text(f"{text}".strip() + "\n")

    return confine


@pytest.mark.parametrize(
    ("own", "groups", "expected"),
    [
        ("0::/\n", {"": v2("max", 400)}, MACHINE),
        ("0::/\n", {"": v2(1000, 900, cached=200)}, 500),
        ("0::/\n", {"": v2("max", 100, high=700)}, 600),
        ("0::/\n", {"": v2("max", 800, high=700)}, 0),
        ("0::/job/step/task\n", {"job": v2(1000, 700), "job/step": v2(900, 100), "job/step/task": v2("max", 1)}, 300),
        ("5:cpu,cpuacct:/\n4:memory:/job\n0::/\n", {"memory": v1(2**63, 5), "memory/job": v1(1000, 900, 200)}, 500),
        ("4:memory:/docker/hidden\n", {"memory": v1(1000, 400)}, 600),
    ],
    ids=["no limit", "cached files", "throttled", "beyond it", "nested", "version 1", "version 1 in a container"],
)
def test_the_tightest_cgroup_bounds_the_free_memory(machine, own, groups, expected):
    machine(own, groups)
    assert free_bytes(CPU) == expected


def test_only_the_ranks_of_this_machine_share_its_memory(machine, monkeypatch):
    for name, value in {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    assert free_bytes(CPU) == MACHINE // 4


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces them")
@pytest.mark.parametrize(("name", "usage"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_ulimit_bounds_the_free_memory(machine, name, usage):
    process, resource = psutil.Process(), getattr(psutil, name)
    before = process.rlimit(resource)
    process.rlimit(resource, (getattr(process.memory_info(), usage) + 2**30, before[1]))
    try:
        assert free_bytes(CPU) == pytest.approx(2**30, rel=0.05)
    finally:
        process.rlimit(resource, before)
