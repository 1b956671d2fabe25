"""The archives are what version 0.1 left.

The run has one stage finished, and the next killed a step after a checkpoint. The study has run one of its two arms,
with planned forks.
"""

import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import anabranch
import forked
from anabranch.storage import files


@pytest.fixture
def stored(tmp_path):
    for name in ("run-0.1.tar.xz", "study-0.1.tar.xz"):
        with tarfile.open(Path(__file__).with_name(name)) as archive:
            archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_its_model_and_traces_open(stored):
    assert anabranch.load_model(stored / "run").has_tags
    traces = [trace for path in stored.glob("run/*/*/*.jsonl") for trace in anabranch.read_traces(path)]
    assert len(traces) == 16
    assert any(trace.blocks for trace in traces)


def test_it_resumes_from_its_checkpoint_to_what_that_version_reached(stored, caplog):
    done = anabranch.run(stored / "run" / "recipe.toml", out=stored / "run")
    assert "Resuming stage rl after step 2" in caplog.text
    assert list(done.results) == ["base", "cold", "rl"]
    rows = zip(*map(files.read_lines, (done.folder / "metrics.jsonl", stored / "uninterrupted.jsonl")), strict=True)
    for found, expected in rows:
        keys = [key for key in expected if not key.startswith(("time_", "stage", "kind"))]
        assert [found[key] for key in keys] == pytest.approx([expected[key] for key in keys], rel=1e-3, abs=1e-5)
    expected = load_file(stored / "uninterrupted.safetensors")
    torch.testing.assert_close(load_file(done.model / "model.safetensors"), expected, atol=1e-4, rtol=0)


def test_plans_open_in_traces_and_in_a_models_defaults(stored):
    arm = stored / "study" / "seed-0" / "sft"
    first, _ = anabranch.read_traces(arm / "evals" / "cold" / "traces.jsonl")
    assert first.blocks[0].plan == ("a", "b")
    (trace,) = anabranch.generate(anabranch.load_model(arm), "Largest of a=1+2+3+4, b=5+6+7+8")
    assert len(trace.blocks[0].plan) == len(trace.blocks[0].paths)


def test_a_study_goes_on_from_its_finished_arm(stored):
    with forked.without_reports():
        found = anabranch.run_study(stored / "study.toml", out=stored / "study")
    assert [score.group for score in found.comparisons["all"].scores] == ["sft", "rl"]
    arms = [stored / "study" / "seed-0" / arm / "stages" / "cold" / "model.safetensors" for arm in ("sft", "rl")]
    assert arms[0].samefile(arms[1])
