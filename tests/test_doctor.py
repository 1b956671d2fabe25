import json

import pytest

import forked
from anabranch import doctor
from anabranch.kernels.cpu import paged_attention

SMALL = {
    "vocab_size": 1100,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(doctor, "_QWEN3_0_6B", SMALL)


def test_it_names_the_device_and_kernels_and_takes_a_step_under_both_joins(small, cli):
    code, out, _ = cli("doctor", "--json")
    report = json.loads(out)
    assert (code, report["device"], report["precision"], list(report["steps"])) == (
        0,
        "the CPU",
        "fp32",
        ["merge", "reencode"],
    )
    assert all(0 < step["logprob_gap"] < 1e-5 and step["sampled_per_second"] for step in report["steps"].values())
    assert report["kernels"]["tiled attention with windows, caps and sinks"] and report["peak_gb"] > 0


def test_a_kernel_that_fails_is_named_and_sets_the_exit_code(small, cli, monkeypatch):
    monkeypatch.setattr(paged_attention, "available", lambda heads: False)
    code, out, _ = cli("doctor")
    assert code == 1 and "FAILED    C decoding attention\n" in out and "logprob_gap" in out


def on_split_layers():
    doctor._QWEN3_0_6B = SMALL
    report = doctor.examine("cpu", "auto", tensor=2)
    assert (report["ranks"], report["healthy"]) == (2, True)


def test_it_runs_on_several_ranks():
    forked.call(on_split_layers, ranks=2)
