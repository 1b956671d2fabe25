"""A run's results belong to the inputs that made them."""

import os
import shutil
from functools import partial

import pytest

import anabranch
import forked
import tiny
from anabranch import AnabranchError
from anabranch.storage import files
from anabranch.storage.run_folder import evaluation_name

REWARDS = """
def length(trace, problem):
    return trace.total_tokens

def fragile(trace, problem):
    CALLS.append(1)
    return sum(trace.ids) / (len(CALLS) < {limit})

CALLS = []
"""


def rows(shift=0):
    return [{"problem": f"{i}+1", "answer": i + 1 + shift, "response": f"{i + 1 + shift}"} for i in range(4)]


def write_inputs(folder):
    tiny.model(num_hidden_layers=1).save(folder / "base")
    for name in ("demos", "train", "test"):
        files.write_lines(folder / f"{name}.jsonl", rows())
    (folder / "mine.py").write_text(REWARDS.format(limit=99))


def run(folder, changes=None):
    common = {"steps": 2, "batch": 2, "lr": 1e-3}
    grpo = {"kind": "grpo", "data": f"{folder}/train.jsonl", "samples": 2, **common}
    recipe = {
        "model": {"name": f"{folder}/base"},
        "sampling": {"max_tokens": 8},
        "stage": [
            {"name": "sft", "kind": "sft", "data": f"{folder}/demos.jsonl", **common},
            {"name": "first", "reward": f"{folder}/mine.py:length", **grpo},
            {"name": "last", "reward": f"{folder}/mine.py:fragile", **grpo},
        ],
        "eval": {"data": [f"{folder}/test.jsonl"]},
    }
    with forked.without_reports():
        return anabranch.run(recipe, out=folder / "run", changes=changes)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_inputs(folder)
    run(folder)
    return folder, shutil.copytree(folder, tmp_path_factory.mktemp("copy") / "inputs")


@pytest.fixture
def finished(original):
    folder, copy = original
    shutil.rmtree(folder)
    return shutil.copytree(copy, folder)


@pytest.fixture
def fresh(tmp_path):
    write_inputs(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda folder: files.write_lines(folder / "demos.jsonl", rows(1)), r"stage\.sft\.data"),
        (lambda folder: files.write_lines(folder / "train.jsonl", rows(1)), r"stage\.first\.data"),
        (lambda folder: (folder / "mine.py").write_text(REWARDS.format(limit=98)), r"stage\.first\.reward"),
        (lambda folder: tiny.model(num_hidden_layers=1, seed=1).save(folder / "base"), r"base model \(weights\)"),
    ],
)
def test_a_finished_run_refuses_changed_inputs_and_names_them(finished, edit, named):
    state = (finished / "run" / "run.json").read_text()
    edit(finished)
    with pytest.raises(AnabranchError, match=named):
        run(finished)
    assert (finished / "run" / "run.json").read_text() == state


def test_data_that_was_only_saved_differently_is_the_same(finished, caplog):
    path = finished / "train.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    (finished / "base" / "README.md").write_text("notes")
    assert list(run(finished).results) == ["base", "sft", "first", "last"]
    assert "changed" not in caplog.text


def test_changed_evaluation_data_is_evaluated_again_for_every_stage(finished):
    metrics = (finished / "run" / "metrics.jsonl").read_text()
    files.write_lines(finished / "test.jsonl", rows(100)[:3])
    done = run(finished)
    assert {stage: score.problems for stage, (score,) in done.results.items()} == dict.fromkeys(done.results, 3)
    assert list(done.results) == ["base", "sft", "first", "last"]
    assert [t.answer for t in anabranch.read_traces(done.folder / "evals/sft/traces.jsonl")] == ["101", "102", "103"]
    assert (finished / "run" / "metrics.jsonl").read_text() == metrics


def test_a_reward_that_crashed_is_mended_and_the_run_records_the_step(fresh, caplog):
    (fresh / "mine.py").write_text(REWARDS.format(limit=6))
    with pytest.raises(AnabranchError, match="from step 2"):
        run(fresh)
    (fresh / "mine.py").write_text(REWARDS.format(limit=99))
    run(fresh)
    assert "The reward of stage last has changed. It trained up to step 1 with the earlier one" in caplog.text
    changes = files.read_json(fresh / "run" / "run.json")["changes"]
    assert [(each["stage"], each["input"], each["step"]) for each in changes] == [
        ("first", "reward", 3),
        ("last", "reward", 2),
    ]
    caplog.clear()
    run(fresh)
    assert "changed" not in caplog.text


def test_another_callable_may_finish_a_stage_and_may_not_pass_for_a_finished_one(fresh):
    def scaled(trace, problem, weight):
        return trace.total_tokens / weight

    with pytest.raises(AnabranchError, match="ZeroDivisionError"):
        run(fresh, {"stage.last.reward": lambda trace, problem: 1 / 0})
    run(fresh, {"stage.last.reward": partial(scaled, weight=1)})
    run(fresh, {"stage.last.reward": partial(scaled, weight=1)})
    with pytest.raises(AnabranchError, match=r"stage\.last\.reward"):
        run(fresh, {"stage.last.reward": partial(scaled, weight=2)})


def test_what_a_user_put_in_a_runs_folders_survives_reruns_and_more_steps(finished):
    places = ("model", "model/.git", "stages/last", "evals/last", "checkpoints/last/2", "rollouts/last")
    for place in places:
        (finished / "run" / place).mkdir(exist_ok=True)
        (finished / "run" / place / "notes.jsonl").write_text(place)
    before = forked.weights(finished / "run")["lm_head.weight"].clone()
    run(finished)
    done = run(finished, {"stage.last.steps": 4, "stage.last.keep_checkpoints": 1})
    assert not forked.weights(done.folder)["lm_head.weight"].equal(before)
    assert {path.read_text() for path in done.folder.rglob("notes.jsonl")} == set(places)
    assert (done.model / "notes.jsonl").exists()


def test_a_checkpoint_from_scratch_refuses_another_tokenizer(tmp_path):
    def scratch(word):
        stages = [
            {"kind": "grpo", "data": rows(), "reward": lambda t, p: 1 / (p.text == "0+1"), "batch": 1, "lr": 1e-3},
            {"kind": "sft", "data": [{"problem": word * 9, "response": word}], "lr": 1e-3},
        ]
        model = {"scratch": {"layers": 1, "width": 8, "heads": 1}, "prompt": "{problem}"}
        with forked.without_reports():
            anabranch.run({"model": model, "sampling": {"max_tokens": 4}, "stage": stages}, out=tmp_path)

    with pytest.raises(AnabranchError, match="ZeroDivisionError"):
        scratch("cat")
    (tmp_path / "checkpoints" / "grpo" / "1").mkdir(parents=True, exist_ok=True)
    with pytest.raises(AnabranchError, match="another tokenizer"):
        scratch("dog")


def test_a_run_of_version_1_goes_on_although_it_digested_less(tmp_path):
    limits = {"most": 3}
    chat = [{"role": role, "content": "1"} for role in ("user", "assistant") * 2]
    files.write_lines(data := tmp_path / "data" / "chats.jsonl", [{"messages": chat}])
    tmp_path /= "run"
    stages = [
        {"kind": "sft", "data": str(data), "steps": 1, "batch": 1, "lr": 1e-3},
        {"kind": "grpo", "data": ["1"], "steps": 1, "batch": 1, "samples": 2, "lr": 1e-3},
    ]
    recipe = {"model": {"scratch": {"layers": 1, "width": 16}}, "sampling": {"max_tokens": 4}, "stage": stages}
    changes = {"stage.grpo.reward": lambda trace, problem: limits["most"], "model.scratch.heads": 2}
    anabranch.run(recipe, out=tmp_path, changes=changes)
    state = files.read_json(tmp_path / "run.json")
    state["stages"]["sft"]["data"] = "0" * 16
    state["stages"]["grpo"]["reward"], _ = state["stages"]["grpo"]["reward"].split("+")
    files.write_json(tmp_path / "run.json", state)
    with pytest.raises(AnabranchError, match="its content has changed"):
        anabranch.run(recipe, out=tmp_path, changes=changes)
    del state["recipe"]
    files.write_json(tmp_path / "run.json", state | {"version": 1})
    written = (tmp_path / "run.json").stat().st_mtime
    os.utime(data, (written + 9, written + 9))
    with pytest.raises(AnabranchError, match=r"stage\.sft\.data"):
        anabranch.run(recipe, out=tmp_path, changes=changes)
    os.utime(data, (written - 9, written - 9))
    anabranch.run(recipe, out=tmp_path, changes=changes)
    assert [change["input"] for change in files.read_json(tmp_path / "run.json")["changes"]] == ["data"]
    limits["most"] = 4
    with pytest.raises(AnabranchError, match=r"stage\.grpo\.reward"):
        anabranch.run(recipe, out=tmp_path, changes=changes)


def test_a_run_of_version_1_keeps_the_sides_of_its_holdout(tmp_path):
    rows = [{"system": "Be brief.", "problem": f"{i}+1", "answer": i + 1, "response": "1"} for i in range(20)]
    stage = {"kind": "sft", "data": {"source": rows}, "holdout": 0.5, "steps": 1, "batch": 1, "lr": 1e-3}
    recipe = {"model": {"scratch": {"layers": 1, "width": 16}}, "sampling": {"max_tokens": 4}, "stage": [stage]}
    anabranch.run(recipe, out=tmp_path, changes={"stage.sft.data.same_if": "text"})
    held_out = [trace.id for trace in anabranch.read_traces(tmp_path / "evals/sft/traces.jsonl")]
    state, own = files.read_json(tmp_path / "run.json"), tmp_path / "recipe.toml"
    own.write_text(state.pop("recipe").replace('same_if = "text"', ""))
    files.write_json(tmp_path / "run.json", state | {"version": 1})
    for out, is_same in ((tmp_path, True), (tmp_path / "new", False)):
        anabranch.run(recipe, out=out, changes={"stage.sft.steps": 2})
        assert ([trace.id for trace in anabranch.read_traces(out / "evals/sft/traces.jsonl")] == held_out) == is_same


def test_evaluations_of_version_1_that_saw_only_a_last_turn_are_not_mixed_with_new_ones(tmp_path):
    rows = [{"system": "Be brief.", "problem": "1+1", "answer": 2, "response": "1"}]
    stage = {"kind": "sft", "data": rows, "steps": 1, "batch": 1, "lr": 1e-3, "eval_every": 1}
    model = {"scratch": {"layers": 1, "width": 16}, "prompt": "{problem}"}
    recipe = {"model": model, "sampling": {"max_tokens": 4}, "stage": [stage], "eval": {"data": [rows]}}
    with pytest.MonkeyPatch.context() as version_1:
        version_1.setattr("anabranch.tokenizer.prompts.turns_of", lambda *_: [{"role": "user", "content": "1+1"}])
        anabranch.run(recipe, out=tmp_path)
    files.write_json(tmp_path / "run.json", files.read_json(tmp_path / "run.json") | {"version": 1})
    anabranch.run(recipe, out=tmp_path)
    places = [evaluation_name(row["stage"], row.get("step")) for row in files.read_json(tmp_path / "results.json")]
    tokenizer = anabranch.load_model(tmp_path).tokenizer
    traces = [trace for place in places for trace in anabranch.read_traces(tmp_path / "evals" / place / "traces.jsonl")]
    assert ["Be brief." in tokenizer.decode(trace.prompt_ids) for trace in traces] == [True, True]
