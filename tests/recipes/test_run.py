import json
import shutil
from dataclasses import replace

import pytest
import tomli_w
import torch
from safetensors.torch import load_file

import anabranch
import tiny
from anabranch import AnabranchError
from anabranch.cli import display
from anabranch.recipes.run import _outcome
from anabranch.storage import files
from anabranch.storage.identity import Identity
from anabranch.storage.run_folder import RunFolder
from anabranch.training.rl.grpo import Grpo
from anabranch.training.sft import Sft

BLOCK = "<Parallel><Path>1</Path><Path>2</Path></Parallel>\n<Summary>3</Summary>"
ROWS = [{"problem": f"{i}+1", "answer": i + 1, "response": f"{BLOCK}{i + 1}"} for i in range(8)]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    tiny.model(tags=False, spare_rows=0, tie_word_embeddings=True).save(folder / "start")
    (folder / "start" / "anabranch.json").unlink()
    files.write_lines(folder / "rows.jsonl", ROWS)
    (folder / "mine.py").write_text("def length(trace, problem):\n    return -trace.total_tokens")
    common = {"data": "rows.jsonl", "steps": 4, "batch": 4, "lr": 1e-2, "save_every": 2, "schedule": "cosine"}
    common["checkpoint_activations"] = True
    recipe = {
        "model": {"name": "start", "prompt": "{problem}"},
        "sampling": {"max_tokens": 40},
        "stage": [
            {"name": "cold", "kind": "sft", **common},
            {"name": "rl", "kind": "grpo", "reward": "mine.py:length", "samples": 3, "kl": 0.1, **common},
        ],
        "eval": {"data": ["arithmetic:easy"], "limit": 4, "samples": 2},
    }
    (folder / "recipe.toml").write_text(tomli_w.dumps(recipe))
    return folder


@pytest.fixture(scope="module")
def finished(study):
    return anabranch.run(study / "recipe.toml", out=study / "whole")


def metrics(folder):
    rows = files.read_lines(folder / "metrics.jsonl")
    return [{key: value for key, value in row.items() if not key.startswith("time_")} for row in rows]


def assert_same_run(folder, other):
    assert metrics(folder) == metrics(other)
    weights = [load_file(each / "model" / "model.safetensors") for each in (folder, other)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_the_folder_holds_what_is_promised(finished):
    rows = list(files.read_lines(finished.folder / "metrics.jsonl"))
    steps = [(stage, kind, step) for stage, kind in (("cold", "sft"), ("rl", "grpo")) for step in (1, 2, 3, 4)]
    assert [(row["stage"], row["kind"], row["step"]) for row in rows] == steps
    logged = (
        "loss grad_norm reward accuracy parallel_ratio block_position total_tokens entropy clip_share kl time_sample"
    )
    assert {*logged.split(), "logprob_gap"} <= rows[-1].keys()
    results = json.loads((finished.folder / "results.json").read_text())
    assert [(row["stage"], row["data"]) for row in results] == [(s, "arithmetic:easy") for s in ("base", "cold", "rl")]
    assert results[0]["parallel_ratio"] == 0 <= results[0]["accuracy"] <= 1
    assert anabranch.load_model(finished.folder).has_tags
    assert (finished.folder / "report.html").exists()


def test_the_resolved_recipe_repeats_the_run(finished, tmp_path):
    assert_same_run(anabranch.run(finished.folder / "recipe.toml", out=tmp_path).folder, finished.folder)


@pytest.mark.parametrize(("trainer", "step"), [(Sft, 1), (Sft, 4), (Grpo, 1), (Grpo, 3), (Grpo, 4)])
def test_a_resumed_run_equals_an_uninterrupted_one(study, finished, tmp_path, monkeypatch, trainer, step):
    original = trainer.step

    def dying(self, at):
        if at == step:
            raise SystemExit
        return original(self, at)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(trainer, "step", dying)
        anabranch.run(study / "recipe.toml", out=tmp_path)
    resumed = anabranch.run(study / "recipe.toml", out=tmp_path)
    assert_same_run(tmp_path, finished.folder)
    assert list(resumed.results) == ["base", "cold", "rl"]


def test_a_reward_that_raises_saves_the_run_and_names_the_problem(study, finished, tmp_path):
    calls = []

    def length(trace, problem):
        calls.append(1)
        return -trace.total_tokens / (len(calls) != 13)

    def run():
        anabranch.run(
            study / "recipe.toml", out=tmp_path, changes={"stage.rl.reward": length, "eval.reward": "accuracy"}
        )

    with pytest.raises(AnabranchError, match=r"(?s)ZeroDivisionError.* on problem \w+.* from step 2"):
        run()
    run()
    assert len(calls) == 13 + 3 * 12
    assert_same_run(tmp_path, finished.folder)


def test_a_changed_recipe_is_refused_and_an_added_stage_is_not(study, tmp_path):
    first = {"name": "a", "kind": "sft", "data": ROWS, "lr": 1e-3, "steps": 1}
    recipe = {"model": {"name": str(study / "start")}, "sampling": {"fork": "never"}, "stage": [first]}
    anabranch.run(recipe, out=tmp_path)
    with pytest.raises(AnabranchError, match=r"seed, stage\.a\.lr"):
        anabranch.run(recipe, out=tmp_path, changes={"seed": 1, "stage.a.lr": 1, "stage.a.micro_batch_tokens": 9})
    done = anabranch.run(recipe | {"stage": [first, first | {"name": "b"}]}, out=tmp_path)
    assert [row["stage"] for row in metrics(tmp_path)] == ["a", "b"]
    assert not anabranch.load_model(done.model).has_tags


def test_a_saved_model_supplies_what_the_recipe_leaves_unset(tmp_path):
    model = tiny.model()
    model.sampling = model.sampling.replace(join="reencode", paths=3)
    model.save(tmp_path / "start")
    stage = {"kind": "sft", "data": ROWS, "lr": 1e-3, "steps": 1}
    recipe = {"model": {"name": str(tmp_path / "start")}, "sampling": {"max_tokens": 50}, "stage": [stage]}
    saved = anabranch.load_model(anabranch.run(recipe, out=tmp_path / "run").model)
    assert (saved.prompt, saved.sampling.join, saved.sampling.paths, saved.sampling.max_tokens) == (
        tiny.BARE,
        "reencode",
        3,
        50,
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("stage.rl.sampling.max_tokens=5000", "context"),
        ("eval.sampling.max_tokens=5000", "context"),
        ("stage.rl.data=missing.jsonl", "missing.jsonl"),
        ("stage.rl.reward=mine.py:size", "no function 'size'"),
        ("stage.rl.lr", "KEY=VALUE"),
    ],
)
def test_a_fault_in_a_late_stage_shows_before_any_work(cli, study, tmp_path, change, message):
    code, _, error = cli("run", study / "recipe.toml", "--out", tmp_path, "--set", change)
    assert (code, message in error, list(tmp_path.glob("[!.]*"))) == (2, True, [])


def test_a_folder_of_other_files_is_left_alone(cli, study):
    code, _, error = cli("run", study / "recipe.toml", "--out", study)
    assert (code, "not a run's folder" in error) == (2, True)


def test_the_command_ends_with_a_table_and_a_trace(cli, study, finished):
    before = metrics(finished.folder)
    code, out, _ = cli("run", study / "recipe.toml", "--out", finished.folder)
    assert (code, metrics(finished.folder)) == (0, before)
    assert all(word in out for word in ("base", "cold", "95% interval"))
    assert any("path 1" in line and "path 2" in line for line in out.splitlines())
    assert json.loads(cli("run", study / "recipe.toml", "--dry-run", "--json")[1])[0]["rows"] == 8


def test_the_trace_to_show_is_right_first_and_then_has_agreeing_paths(finished, tmp_path):
    agreeing = BLOCK.replace("2", "1")
    traces = [
        replace(finished.example, sample=sample, text=text, verdict=verdict)
        for sample, (text, verdict) in enumerate([(agreeing, "wrong"), (BLOCK, "correct"), (agreeing, "correct")])
    ]
    folder = RunFolder(tmp_path)
    folder.evaluation("rl").claim(Identity({}))
    for count, best in ((2, 1), (3, 2)):
        folder.evaluation("rl").finish([{"responses": count}], [trace.to_row() for trace in traces[:count]], [], {})
        assert _outcome(folder, "rl").example.sample == best


def test_terminal_escapes_and_markup_show_as_text(finished, capsys):
    display.show_trace(replace(finished.example, problem="\x1b[2J[bold]x"))
    assert r"\x1b[2J[bold]x" in capsys.readouterr().out


def test_the_search_recipe_runs_from_scratch_under_its_deadline(tmp_path):
    changes = {"stage.cold-start.steps": 2, "stage.cold-start.limit": 50, "stage.rl.steps": 1, "stage.rl.batch": 2}
    done = anabranch.run("search", out=tmp_path, changes=changes | {"stage.rl.limit": 4, "eval.limit": 4})
    assert list(done.results) == ["base", "cold-start", "rl"]
    assert max(trace.critical_tokens for trace in anabranch.generate(done.model, "?8584 odd", samples=8)) == 64


def test_the_quickstart_runs_from_scratch(tmp_path):
    stages = ("sequential", "cold-start", "easy", "hard")
    changes = {
        f"stage.{name}.{key}": value for name in stages for key, value in (("steps", 2), ("batch", 2), ("limit", 50))
    }
    done = anabranch.run("quickstart", out=tmp_path, changes=changes | {"eval.limit": 2})
    assert list(done.results) == ["base", *stages]
    again = anabranch.evaluate(done.model, "arithmetic:hard@test", limit=2, samples=2)
    stored = anabranch.read_traces(tmp_path / "evals" / "hard" / "traces.jsonl")
    assert sorted(trace.ids for trace in again.traces) == sorted(trace.ids for trace in stored)


def test_a_run_from_before_a_setting_existed_resumes_while_that_keeps_its_default(study, finished, tmp_path):
    shutil.copytree(finished.folder, tmp_path / "run")
    stored = tmp_path / "run" / "recipe.toml"
    stored.write_text(stored.read_text().replace("clip_high = 0.2\n", ""))
    with pytest.raises(AnabranchError, match=r"another stage\.rl\.clip_high"):
        anabranch.run(study / "recipe.toml", out=stored.parent, changes={"stage.rl.clip_high": 0.3})
    assert anabranch.run(study / "recipe.toml", out=stored.parent).results == finished.results
