import re
import shutil
import tomllib
from dataclasses import replace

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import anabranch
import tiny
from anabranch.recipes.export import export_model
from anabranch.report import card, compare, write_report
from anabranch.report.folders import read_folder
from anabranch.storage import files

BLOCK = "<Parallel><Path>1</Path><Path>2</Path></Parallel>\n<Summary>3</Summary>"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A real run, so that these tests also hold the readers to what runs write."""
    folder = tmp_path_factory.mktemp("private")
    tiny.model().save(folder / "start")
    files.write_lines(
        folder / "rows.jsonl", ({"problem": f"{i}+1", "answer": i + 1, "response": BLOCK} for i in range(4))
    )
    (folder / "mine.py").write_text("def brief(trace, problem):\n    return -trace.total_tokens")
    common = {"data": str(folder / "rows.jsonl"), "steps": 2, "batch": 2, "lr": 1e-2, "save_every": 1}
    recipe = {
        "description": "A ``` fence, a | bar and <b>bold</b>",
        "model": {"name": str(folder / "start")},
        "sampling": {"max_tokens": 40},
        "stage": [
            {"name": "cold", "kind": "sft", **common},
            {
                "name": "rl",
                "kind": "grpo",
                "reward": f"{folder}/mine.py:brief",
                "samples": 2,
                "save_every": 1,
                **common,
            },
        ],
        "eval": {"data": ["arithmetic:easy"], "limit": 3},
    }
    return anabranch.run(recipe, out=folder / "run")


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.usefixtures("remote_code")
def test_the_export_is_the_runs_model_with_a_card(cli, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, printed, note = cli("export", run.folder)
    assert (code, printed) == (0, "exports/run\n")
    assert "trust_remote_code=True. Other engines stop at its first fork" in note
    out = tmp_path / "exports" / "run"
    torch.testing.assert_close(weights(out), weights(run.model), rtol=0, atol=0)
    assert files.read_json(out / "anabranch.json") == files.read_json(run.model / "anabranch.json")
    assert not any(str(run.folder.parent).encode() in file.read_bytes() for file in out.rglob("*.*"))

    loaded, accuracy = ModelCard.load(out / "README.md"), run.results["rl"][0].accuracy
    assert (loaded.data.library_name, loaded.data.base_model) == ("transformers", None)
    assert [(each.dataset_name, each.metric_value) for each in loaded.data.eval_results] == [
        ("arithmetic:easy", round(100 * accuracy.value, 2))
    ]
    assert f"{accuracy.value:.1%} ({100 * accuracy.low:.1f}–{100 * accuracy.high:.1f})" in loaded.text
    assert "cannot run this model" in loaded.text
    monkeypatch.chdir(out)
    exec(re.search("```python\n(.*?)```", loaded.text, re.DOTALL)[1])
    assert r"a \| bar and \<b\>bold" in loaded.text
    recipe = tomllib.loads(re.search("````toml\n(.*)\n````", loaded.text, re.DOTALL)[1])
    assert (recipe["model"]["name"], recipe["stage"][1]["reward"]) == ("start", "mine.py:brief")


def test_an_earlier_stage_in_half_precision(run, tmp_path):
    out = export_model(run.folder, out=tmp_path, stage="cold", precision="bf16")
    expected = {name: each.bfloat16() for name, each in weights(run.folder / "stages" / "cold").items()}
    torch.testing.assert_close(weights(out), expected, rtol=0, atol=0)
    assert AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16
    text = (out / "README.md").read_text()
    assert "before the weights were rounded to bfloat16" in text
    assert "| cold |" in text
    assert "| rl |" not in text
    assert "grpo" not in text


def test_a_checkpoint_is_exported_without_the_results_of_other_weights(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint = run.folder / "checkpoints" / "rl" / "1"
    moved = shutil.copytree(checkpoint, tmp_path / "moved")
    outs = [export_model(each) for each in (checkpoint, moved)]
    assert [out.name for out in outs] == ["run-rl-1", "moved"]
    for out in outs:
        assert anabranch.load_model(out).identity() == anabranch.load_model(checkpoint).identity()
        loaded = ModelCard.load(out / "README.md")
        assert not loaded.data.eval_results
        assert "checkpoint of step 1" in loaded.text
        assert "was not evaluated" in loaded.text
        assert ("mine.py:brief | 1 |" in loaded.text) == (out == outs[0])
    assert anabranch.load_model(outs[0]).identity() != anabranch.load_model(run.model).identity()
    with pytest.raises(anabranch.AnabranchError, match="no stage to choose"):
        export_model(checkpoint, stage="cold")


def test_an_adapter_is_merged(run, tmp_path):
    pytest.importorskip("peft")
    stage = {"kind": "sft", "data": str(run.folder.parent / "rows.jsonl"), "steps": 2, "batch": 2, "lr": 1e-2}
    adapted = anabranch.run({"model": {"name": str(run.model), "lora": {}}, "stage": [stage]}, out=tmp_path / "run")
    out = export_model(adapted.folder, out=tmp_path / "out")
    assert not list(out.glob("adapter*"))
    assert not any(str(run.folder.parent).encode() in file.read_bytes() for file in out.rglob("*.*"))
    assert weights(out).keys() == weights(run.model).keys()
    assert anabranch.load_model(out).fingerprint() == anabranch.load_model(adapted.model).fingerprint()
    assert anabranch.load_model(out).fingerprint() != anabranch.load_model(run.model).fingerprint()


def test_the_card_says_what_a_stock_generate_does(run):
    folder = read_folder(run.folder)
    folder = replace(folder, recipe=folder.recipe | {"model": {"name": "Qwen/Qwen3-4B-Base"}}, results={})
    model = card.Exported(
        name="m",
        stage="rl",
        parameters=1,
        precision="float32",
        branches=True,
        sampling=anabranch.Sampling(join="reencode"),
        messages=[],
        templated=True,
        prompt=anabranch.Prompt(),
    )
    text = card.model_card(folder, model)
    assert ModelCard(text).data.base_model == "Qwen/Qwen3-4B-Base"
    assert all(words in text for words in ("stops at the first fork", "--remote URL", "was not evaluated"))
    assert "not independent" in card.model_card(folder, replace(model, flat=True))
    assert "opens no blocks" in card.model_card(folder, replace(model, branches=False))


def test_nothing_is_overwritten(cli, run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(run.model)
    for arguments, message in [
        (["--out", run.folder], "in the run's folder"),
        (["--out", tmp_path / "link"], "in the run's folder"),
        (["--out", run.folder.parent / "start"], "not an empty folder"),
        (["--out", tmp_path], "not an empty folder"),
        (["--out", tmp_path / "notes.txt"], "not an empty folder"),
        (["--stage", "../model"], "no finished stage"),
    ]:
        code, _, error = cli("export", run.folder, *arguments)
        assert code == 2
        assert message in error
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert "not a run's folder" in cli("export", run.folder / "evals" / "rl")[2]


def test_weights_that_overflow_are_refused(run, tmp_path):
    copy = shutil.copytree(run.folder, tmp_path / "run")
    large = weights(run.model) | {"lm_head.weight": weights(run.model)["lm_head.weight"] * 1e6}
    save_file(large, copy / "stages" / "rl" / "model.safetensors", {"format": "pt"})
    with pytest.raises(anabranch.AnabranchError, match="not finite in fp16"):
        export_model(copy, out=tmp_path / "out", precision="fp16")
    assert not (tmp_path / "out").exists()


def test_a_real_run_is_reported_and_compared(run, tmp_path):
    assert 'data-when="rl, step 2"' in write_report(run.folder, tmp_path / "report.html").read_text()
    base, last = compare([run.folder / "evals" / "base", run.folder]).scores
    for found, (own,) in ((base, run.results["base"]), (last, run.results["rl"])):
        assert found.accuracy == pytest.approx(own.accuracy)
        assert (found.parallel_ratio, found.critical_tokens) == pytest.approx((own.parallel_ratio, own.critical_tokens))
