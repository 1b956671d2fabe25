"""The archive is a run as version 0.1 left it: one stage finished, and the next killed a step after a checkpoint."""

import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import anabranch
from anabranch import files


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(Path(__file__).with_name("run-0.1.tar.xz")) as archive:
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
