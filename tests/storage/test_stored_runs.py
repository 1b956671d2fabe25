"""The archives hold the earliest folders of format version 1.

The run has one stage finished, and the next killed a step after a checkpoint. The study has run one of its two arms,
with planned forks. The third archive has what `eval`, `offline sample` and `data coldstart` wrote.
"""

import copy
import tarfile
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import anabranch
import forked
from anabranch import coldstart, offline
from anabranch.engine.engine import Engine
from anabranch.storage import files
from anabranch.training.rl.grpo import Grpo


@pytest.fixture
def stored(tmp_path):
    for name in ("run-0.1.tar.xz", "study-0.1.tar.xz", "outputs-0.1.tar.xz"):
        with tarfile.open(Path(__file__).with_name(name)) as archive:
            archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_its_model_and_traces_open(stored):
    assert anabranch.load_model(stored / "run").has_tags
    traces = [trace for path in stored.glob("run/*/*/*.jsonl") for trace in anabranch.read_traces(path)]
    assert len(traces) == 16
    assert any(trace.blocks for trace in traces)


def test_it_resumes_with_the_weights_and_the_optimiser_of_its_checkpoint(stored, caplog, monkeypatch):
    """What it then samples is not compared, since another processor's rounding can change a token.

    Its evaluations are graded again, and so get the stage's reward, which they did not report.
    """
    dcp_to_torch_save(stored / "run" / "checkpoints" / "rl" / "2", stored / "checkpoint.pt")
    expected = torch.load(stored / "checkpoint.pt")
    logged = list(files.read_lines(stored / "run" / "metrics.jsonl"))
    results = files.read_json(stored / "run" / "results.json")
    states, original = {}, Grpo.step

    def step(trainer, number):
        states[number] = copy.deepcopy(trainer.learner.state())
        return original(trainer, number)

    monkeypatch.setattr(Grpo, "step", step)
    done = anabranch.run(stored / "run" / "recipe.toml", out=stored / "run")
    assert "Resuming stage rl after step 2" in caplog.text
    assert list(states) == [3, 4]
    torch.testing.assert_close(states[3]["model"], expected["model"], atol=0, rtol=0)
    torch.testing.assert_close(states[3]["optimizer"]["state"], expected["optimizer"]["state"], atol=0, rtol=0)
    assert list(files.read_lines(done.folder / "metrics.jsonl"))[:-2] == logged[:-1]
    regraded = files.read_json(done.folder / "results.json")
    assert [{key: row[key] for key in old} for old, row in zip(results, regraded, strict=False)] == [
        old | {"reward": reward} for old, reward in zip(results, (-1, pytest.approx(-0.8)), strict=True)
    ]
    assert list(done.results) == ["base", "cold", "rl"]


def test_evaluations_samples_and_replies_go_on_without_sampling_again(stored, monkeypatch):
    def sample(engine, requests):
        assert not list(requests)
        return iter(())

    monkeypatch.setattr(Engine, "sample", sample)
    monkeypatch.chdir(stored)
    (folder,) = Path("runs").iterdir()
    assert anabranch.evaluate("model", "rows.jsonl", under="runs").folder == folder
    assert anabranch.compare(["limited"]).scores[0].problems == 2  # Its file also has a trace past the limit.
    assert anabranch.evaluate("model", "rows.jsonl", out="limited").average.problems == 3
    assert offline.sample("rows.jsonl", "model", "samples.jsonl", samples=2).notes["there already"] == 6
    assert coldstart.coldstart("rows.jsonl", "model", "demos.jsonl").report.responses == 3
    with pytest.raises(anabranch.AnabranchError, match="another model"):
        offline.sample("rows.jsonl", "run", "samples.jsonl", samples=2)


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
