"""A run passes off no result as another's, loses none, and hands on the model that it should."""

import shutil
import time

import pytest

import anabranch
import forked
import tiny
from anabranch import AnabranchError, StopStage
from anabranch.storage import checkpoints, files

pytestmark = pytest.mark.usefixtures("no_reports")

ROWS = [{"problem": f"{i}+1", "answer": i + 1, "response": f"{i + 1}"} for i in range(12)]


def parts(trace, problem):
    return {"odd": sum(token % 2 for token in trace.ids), "sample": trace.sample / 8}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    start = tmp_path_factory.mktemp("stale") / "start"
    tiny.model(num_hidden_layers=1).save(start)
    files.write_lines(rows := start.with_name("rows.jsonl"), ROWS)
    stage = {"name": "rl", "kind": "grpo", "data": str(rows), "steps": 3, "batch": 2, "samples": 4, "lr": 1e-3}
    return {
        "model": {"name": str(start)},
        "sampling": {"max_tokens": 6},
        "engine": {"pool_tokens": 2000, "kernel": "plain"},
        "stage": [stage],
        "eval": {"data": [str(rows)], "limit": 3},
    }


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Changes under which each evaluation's reward is the number that `SCORE` holds, or fails if that is empty."""
    (tmp_path / "mine.py").write_text("import os\n\ndef told(trace, problem):\n    return float(os.environ['SCORE'])\n")
    monkeypatch.setenv("SCORE", "0")
    files.write_lines(tmp_path / "no_golds.jsonl", [{"problem": "1+1"}, {"problem": "1+2"}])
    best = {"stage.rl.keep": "best", "stage.rl.eval_every": 1, "stage.rl.keep_checkpoints": 1}
    return best | {"stage.rl.reward": f"{tmp_path}/mine.py:told", "eval.data": [str(tmp_path / "no_golds.jsonl")]}


def scoring(monkeypatch, scores, stop_at=None):
    """A callback that sets the score of each step's evaluation."""

    def callback(row):
        if "kind" in row:
            monkeypatch.setenv("SCORE", str(scores[row["step"] - 1]))
        elif stop_at and row.get("step") == stop_at:
            raise RuntimeError("cut off")

    return [callback]


def results(folder):
    return files.read_json(folder / "results.json")


def test_a_runs_own_recipe_may_be_edited_only_as_any_other(recipe, tmp_path):
    own = anabranch.run(recipe, out=tmp_path).folder / "recipe.toml"
    text = own.read_text()
    own.write_text(text.replace("lr = 0.001", "lr = 0.5"))
    with pytest.raises(AnabranchError, match=r"another stage\.rl\.lr"):
        anabranch.run(own, out=tmp_path)
    card = (anabranch.export_model(tmp_path, out=tmp_path.with_name("card")) / "README.md").read_text()
    assert "0.001" in card and "lr = 0.5" not in card
    own.write_text(text.replace("steps = 3", "steps = 4"))
    assert len(forked.metrics(anabranch.run(own, out=tmp_path).folder)) == 4


@pytest.mark.parametrize("stop", [False, True])
def test_the_steps_after_the_last_evaluation_can_be_the_best(recipe, scripted, tmp_path, monkeypatch, stop):
    def stop_after_three(row):
        if "kind" in row and row["step"] == 3:
            raise StopStage

    changes = scripted | {"stage.rl.eval_every": 2, "stage.rl.steps": 5 if stop else 3}
    callbacks = [*scoring(monkeypatch, [0, 1, 2]), *[stop_after_three] * stop]
    done = anabranch.run(recipe, out=tmp_path / "run", changes=changes, callbacks=callbacks)
    assert [row["step"] for row in results(done.folder) if "step" in row] == [2, 3]
    assert results(done.folder)[-1]["kept_step"] == 3


def test_an_outage_of_the_reward_stops_the_run_and_costs_no_evaluation(recipe, scripted, tmp_path, monkeypatch):
    with pytest.raises(AnabranchError, match=r"scored before\. The run is saved"):
        anabranch.run(recipe, out=tmp_path / "run", changes=scripted, callbacks=scoring(monkeypatch, [1, "", 2]))
    monkeypatch.setenv("SCORE", "5")
    done = anabranch.run(recipe, out=tmp_path / "run", changes=scripted, callbacks=scoring(monkeypatch, [1, 5, 2]))
    assert [row["reward"] for row in results(done.folder) if "step" in row] == [1, 5, 2]
    assert results(done.folder)[-1]["kept_step"] == 2


@pytest.mark.parametrize("how", ["deleted", "damaged"])
@pytest.mark.parametrize("way_on", ["train again", "keep the last"])
def test_a_lost_best_checkpoint_is_never_replaced_by_a_worse_one(recipe, scripted, tmp_path, monkeypatch, how, way_on):
    out, scores = tmp_path / "run", [5, 1, 2]
    with pytest.raises(AnabranchError, match="cut off"):
        anabranch.run(recipe, out=out, changes=scripted, callbacks=scoring(monkeypatch, scores, stop_at=2))
    if how == "deleted":
        shutil.rmtree(out / "checkpoints/rl/1")
    else:
        next(out.glob("checkpoints/rl/1/*.distcp")).write_bytes(b"damaged")
    with pytest.raises(AnabranchError, match="Step 1 has the best evaluation"):
        anabranch.run(recipe, out=out, changes=scripted, callbacks=scoring(monkeypatch, scores))
    assert not (out / "model").exists()
    if way_on == "train again":
        shutil.rmtree(out / "checkpoints/rl")
    else:
        scripted["stage.rl.keep"] = "last"
    anabranch.run(recipe, out=out, changes=scripted, callbacks=scoring(monkeypatch, scores))
    assert results(out)[-1].get("kept_step") == (1 if way_on == "train again" else None)


def test_checkpoints_outlive_their_stage_and_are_removed_whole(recipe, tmp_path):
    saving = {"steps": 4, "save_every": 1, "keep_checkpoints": 3}
    stage = recipe["stage"][0] | saving | {"lag": 1, "reward": "parallel-only"}
    anabranch.run(recipe | {"stage": [stage, stage | {"name": "next", "steps": 1}], "eval": {}}, out=tmp_path)
    assert checkpoints.steps_in(tmp_path / "checkpoints/rl") == [2, 3, 4]
    assert not list(tmp_path.glob("checkpoints/*/*.kept"))


def test_a_runs_evaluations_are_its_own_and_come_back_if_they_go(recipe, tmp_path):
    anabranch.run(recipe, out=tmp_path)
    before = [trace.ids for trace in anabranch.read_traces(tmp_path / "evals/rl/traces.jsonl")]
    with pytest.raises(AnabranchError, match="belongs to the run"):
        anabranch.evaluate(tmp_path, ROWS[5:7], out=tmp_path / "evals/rl")
    shutil.rmtree(tmp_path / "evals/rl")
    files.write_json(path := tmp_path / "evals/base/results.json", [files.read_json(path)[0] | {"accuracy": 0.75}])
    anabranch.run(recipe, out=tmp_path)
    assert [trace.ids for trace in anabranch.read_traces(tmp_path / "evals/rl/traces.jsonl")] == before
    assert files.read_json(path)[0]["accuracy"] == results(tmp_path)[0]["accuracy"] != 0.75


def test_evaluations_from_an_older_grader_are_graded_again_and_metrics_stay(recipe, tmp_path, monkeypatch):
    changes = {"stage.rl.eval_every": 2, "stage.rl.keep": "best"}
    with monkeypatch.context() as older:
        older.setattr("anabranch.recipes.resume.RULES_VERSION", 1)
        older.setattr("anabranch.core.trace.Trace.correct", property(lambda _: True))
        anabranch.run(recipe, out=tmp_path, changes=changes)
    assert {row["accuracy"] for row in results(tmp_path)} == {1}
    metrics = (tmp_path / "metrics.jsonl").read_bytes()
    monkeypatch.setattr("anabranch.engine.engine.Engine.step", lambda _: pytest.fail("it sampled again"))
    anabranch.run(recipe, out=tmp_path, changes=changes)
    assert [row["accuracy"] for row in results(tmp_path)] == [0] * 4
    assert (tmp_path / "metrics.jsonl").read_bytes() == metrics


@pytest.mark.parametrize("place", ["", "model", "stages/rl", "checkpoints/rl/1"])
def test_eval_on_a_run_keeps_its_grader_and_runs_no_code_unasked(recipe, tmp_path, place):
    (tmp_path / "mine.py").write_text("def always(trace, problem):\n    return True\n")
    changes = {"stage.rl.steps": 1, "eval.data": []}
    exact = anabranch.run(recipe | {"grader": "exact"}, out=tmp_path / "exact", changes=changes).folder
    anabranch.evaluate(exact / place, ROWS[:1], out=tmp_path / "eval")
    assert files.read_json(tmp_path / "eval/evaluation.json")["grader"] == "exact"
    grader = f"{tmp_path}/mine.py:always"
    own = anabranch.run(recipe, out=tmp_path / "own", changes=changes | {"stage.rl.grader": grader}).folder
    for model in (own / place, anabranch.load_model(own / place)):
        with pytest.raises(AnabranchError, match=r"mine\.py:always"):
            anabranch.evaluate(model, ROWS[:1])
    assert anabranch.evaluate(own / place, ROWS[:1], grader=grader).average.accuracy.value == 1


def test_stored_rollouts_have_their_advantages_and_the_parts_of_their_rewards(recipe, tmp_path):
    def by_place(traces):
        return [list(range(len(trace.ids))) for trace in traces]

    changes = {"stage.rl.reward": parts, "stage.rl.steps": 1, "stage.rl.scale_advantages": False, "eval.data": []}
    anabranch.run(recipe, out=tmp_path / "group", changes=changes)
    group = list(anabranch.read_traces(tmp_path / "group/rollouts/rl/000001.jsonl"))[:4]
    mean = sum(trace.reward for trace in group) / 4
    assert [trace.reward_parts for trace in group] == [parts(trace, None) for trace in group]
    assert [trace.advantage for trace in group] == pytest.approx([trace.reward - mean for trace in group])
    forking = {"stage.rl.advantage": by_place, "sampling.fork": "always", "sampling.max_tokens": 40}
    anabranch.run(recipe, out=tmp_path / "own", changes=changes | forking)
    for trace in anabranch.read_traces(tmp_path / "own/rollouts/rl/000001.jsonl"):
        assert trace.advantage == [None if each is None else place for place, each in enumerate(trace.logprobs)]


def test_the_graders_time_is_not_taken_for_sampling_and_its_rejections_are_wrong(recipe, tmp_path, monkeypatch):
    clock = [0.0]

    def slow(trace, problem):
        clock[0] += 1000
        return False

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    anabranch.run(recipe | {"grader": slow, "eval": {}}, out=tmp_path, changes={"stage.rl.steps": 1})
    (row,) = files.read_lines(tmp_path / "metrics.jsonl")
    assert (row["time_sample"], row["time_reward"], row["time_step"], row["no_answer"]) == (0, 8000, 8000, 0)


def test_an_arm_that_is_evaluated_in_its_own_way_gets_its_own_curve(recipe, tmp_path):
    arms = [{"name": "plain"}, {"name": "more", "set": {"eval.samples": 2}}]
    study = {"seeds": [0], "recipe": recipe, "set": {"stage.rl.eval_every": 1}, "arm": arms}
    anabranch.run_study(study, out=tmp_path)
    curve = [(row["step"], row["responses"]) for row in results(tmp_path / "seed-0/more") if "step" in row]
    assert curve == [(1, 6), (2, 6), (3, 6)]


def test_a_saved_model_carries_examples_through_an_export_and_a_further_run(recipe, tmp_path):
    first = anabranch.run(recipe, out=tmp_path / "first")
    exported = anabranch.export_model(first.folder, out=tmp_path / "export")
    further = anabranch.run(recipe | {"model": {"name": str(exported)}, "eval": {}}, out=tmp_path / "further")
    assert anabranch.load_model(further.model).examples == ["0+1", "1+1", "2+1"]


def test_each_model_of_a_run_has_the_grader_that_scored_it(recipe, tmp_path):
    rl = recipe["stage"][0] | {"steps": 1}
    sft = {"name": "sft", "kind": "sft", "data": rl["data"], "steps": 1, "batch": 2, "lr": 1e-3}
    stages = [sft, rl | {"name": "text", "grader": "exact"}, rl]
    run = anabranch.run(recipe | {"stage": stages}, out=tmp_path / "text").folder
    for place, stage in {"": "rl", "stages/sft": "sft", "checkpoints/text/1": "text", "stages/rl": "rl"}.items():
        out = anabranch.evaluate(run / place, ROWS[:1], out=tmp_path / f"eval-{len(place)}").folder
        ours, runs = (files.read_json(each / "evaluation.json").get("grader") for each in (out, run / "evals" / stage))
        assert ours == runs == (None if stage == "rl" else "exact")


@pytest.mark.parametrize("changes", [{}, {"model.lora": {"rank": 2}}])
def test_no_command_gives_the_maths_graders_verdicts_on_a_run_with_another(recipe, cli, tmp_path, changes):
    (tmp_path / "mine.py").write_text("def always(trace, problem):\n    return True\n")
    grader, data, out = f"{tmp_path}/mine.py:always", recipe["eval"]["data"][0], tmp_path / "out.jsonl"
    run = anabranch.run(recipe | {"grader": grader}, out=tmp_path / "run", changes=changes | {"stage.rl.steps": 1})
    for named, verdict in (([], None), (["--grader", grader], "correct")):
        assert cli("generate", "--model", run.folder, "--data", data, "--out", out, *named)[0] == 0
        assert {trace.verdict for trace in anabranch.read_traces(out)} == {verdict}
    for command in (
        ["eval", "--model", run.folder, "--data", data],
        ["offline", "select", data, "--pilot", 2, "--model", run.folder],
        ["offline", "verify", run.folder / "rollouts/rl"],
        ["grade", run.folder / "evals/rl/traces.jsonl"],
        ["data", "coldstart", data, "--model", run.folder, "--method", "stitch"],
    ):
        code, _, error = cli(*command, "--out", tmp_path / "other")
        assert code == 2 and "mine.py:always" in error
    with pytest.raises(anabranch.AnabranchError, match=r"mine\.py:always"):
        anabranch.evaluate(anabranch.load_model(run.folder), data)


def test_a_stage_that_was_deleted_and_trained_anew_is_evaluated_anew(recipe, tmp_path):
    def weights(lr, name="rl"):
        changes = {"stage.rl.reward": parts, "stage.rl.lr": lr, "stage.rl.steps": 1, "stage.rl.name": name}
        anabranch.run_study({"seeds": [0], "recipe": recipe, "arm": [{"name": "a", "set": changes}]}, out=tmp_path)
        assert [row["stage"] for row in results(run)] == ["base", name]
        assert files.read_json(run / f"evals/{name}/evaluation.json")["model"] == anabranch.load_model(run).identity()
        for place in ("stages", "checkpoints"):
            shutil.rmtree(run / place)
        return (run / "model/model.safetensors").read_bytes()

    run = tmp_path / "seed-0/a"
    assert weights(1e-3) != weights(1e-2) != weights(1e-1, "renamed")


def test_files_that_are_edited_while_a_run_goes_on_reach_neither_its_stages_nor_its_digests(recipe, tmp_path):
    mine, demos = tmp_path / "mine.py", tmp_path / "demos.jsonl"

    def write(number):
        mine.write_text(f"def fixed(trace, problem):\n    return {number}\n")
        files.write_lines(demos, ROWS[number:])

    rl = recipe["stage"][0] | {"steps": 1}
    sft = {"kind": "sft", "data": str(demos), "steps": 1, "batch": 2, "lr": 1e-3}
    later = rl | {"name": "later", "reward": [{"reward": f"{mine}:fixed"}]}
    recipe = recipe | {"stage": [rl, sft, later], "eval": {}}
    write(1)
    anabranch.run(recipe, out=tmp_path / "run", callbacks=[lambda row: write(2)])
    assert forked.metrics(tmp_path / "run")[-1]["reward"] == 1
    with pytest.raises(AnabranchError, match=r"stage\.sft\.data"):
        anabranch.run(recipe, out=tmp_path / "run")
    write(1)
    anabranch.run(recipe, out=tmp_path / "run")


def test_a_study_does_not_compare_arms_between_which_a_file_was_edited(recipe, tmp_path):
    mine = tmp_path / "mine.py"
    edit = f"open({str(mine)!r}, 'w').write('def fixed(trace, problem): return 2')"
    mine.write_text(f"def fixed(trace, problem):\n    {edit}\n    return 1\n")
    changes = {"stage.rl.reward": f"{mine}:fixed", "stage.rl.steps": 1}
    study = {"seeds": [0, 1], "recipe": recipe, "arm": [{"name": "a", "set": changes}]}
    with pytest.raises(AnabranchError, match=r"seed-0/a holds a run with another stage\.rl\.reward"):
        anabranch.run_study(study, out=tmp_path / "study")


def test_a_functions_own_state_is_no_edit_to_a_study(recipe, tmp_path):
    calls = {}

    def counting(trace, problem):
        calls.setdefault(problem.id, []).append(trace.sample)
        return 1

    arm = {"name": "a", "set": {"stage.rl.reward": counting, "stage.rl.steps": 1}}
    assert anabranch.run_study({"seeds": [0, 1], "recipe": recipe, "arm": [arm]}, out=tmp_path).comparisons["all"]


def test_an_arm_keeps_the_checkpoints_and_the_curve_that_it_would_have_alone(recipe, tmp_path):
    rl = recipe["stage"][0] | {"save_every": 1}
    study = {"seeds": [0], "recipe": recipe | {"stage": [rl, rl | {"name": "more", "steps": 1}]}}
    arms = [{"name": "a"}, {"name": "same"}, {"name": "all", "set": {"stage.rl.keep_checkpoints": 9}}]
    anabranch.run_study(study | {"arm": arms}, out=tmp_path)
    kept = [checkpoints.steps_in(tmp_path / "seed-0" / arm["name"] / "checkpoints/rl") for arm in arms]
    assert kept == [[2, 3], [2, 3], [1, 2, 3]]
    anabranch.run_study(study | {"arm": [*arms, {"name": "new"}], "set": {"stage.rl.eval_every": 2}}, out=tmp_path)
    assert [row["step"] for row in results(tmp_path / "seed-0/new") if "step" in row] == [2]


def test_edits_to_the_recipe_of_a_run_of_version_1_show_against_its_metrics(recipe, tmp_path):
    own = anabranch.run(recipe, out=tmp_path, changes={"stage.rl.schedule": "cosine"}).folder / "recipe.toml"
    state = files.read_json(tmp_path / "run.json")
    text = state.pop("recipe")
    files.write_json(tmp_path / "run.json", state | {"version": 1})
    own.write_text(text.replace("lr = 0.001", "lr = 0.5"))
    with pytest.raises(AnabranchError, match=r"another stage\.rl\.lr"):
        anabranch.run(own, out=tmp_path)
    own.write_text(text.replace("steps = 3", "steps = 2"))
    with pytest.raises(AnabranchError, match=r"another stage\.rl\.steps"):
        anabranch.run(own, out=tmp_path)
    own.write_text(text.replace("steps = 3", "steps = 4"))
    assert len(forked.metrics(anabranch.run(own, out=tmp_path).folder)) == 4


@pytest.mark.parametrize(
    ("address", "variable"),
    [("http://{}?key=sk-made-up", None), ("http://me:sk-made-up@{}", None), ("http://{}", "sk-made-up")],
)
@pytest.mark.parametrize("where", ["judge", "remote"])
def test_a_key_in_the_wrong_place_is_not_stored(recipe, server, tmp_path, where, address, variable):
    url = address.format(server.url.removeprefix("http://"))
    key = {"retries": 0} | ({"key_variable": variable} if variable else {})
    if where == "judge":
        stage = {"kind": "offline", "data": [{"problem": "1+1", "answer": 2}], "samples": 2, "lr": 1e-3}
        changes = {"stage": [stage | {"verify": {"judge": "a", "endpoint": url, "requests": key}}]}
    else:
        changes = {"engine": {"remote": {"urls": [url], **key}}, "model": recipe["model"] | {"join": "reencode"}}
    with pytest.raises(AnabranchError) as error:
        anabranch.run(recipe | changes | {"eval": {}}, out=tmp_path)
    assert (tmp_path / "recipe.toml").exists() and "made-up" not in str(error.value)
    assert not [file.name for file in tmp_path.rglob("*.*") if file.is_file() and b"made-up" in file.read_bytes()]


def test_deleting_an_early_stages_weights_costs_a_run_nothing_else(recipe, tmp_path):
    rl = recipe["stage"][0] | {"steps": 1, "eval_every": 1}
    recipe = recipe | {"stage": [rl, rl | {"name": "more"}]}
    anabranch.run(recipe, out=tmp_path)
    before = results(tmp_path)[:3]
    for place in ("stages/rl", "checkpoints/rl"):
        shutil.rmtree(tmp_path / place)
    anabranch.run(recipe | {"stage": [*recipe["stage"], rl | {"name": "last"}]}, out=tmp_path)
    assert [row["stage"] for row in forked.metrics(tmp_path)] == ["rl", "more", "last"]
    assert results(tmp_path)[:3] == before


def test_a_pilot_selects_no_problem_that_has_left_its_source(recipe, cli, tmp_path):
    command = ["offline", "select", recipe["eval"]["data"][0], "--model", recipe["model"]["name"], "--pilot", 1]
    command += ["--max-tokens", 4, "--out", tmp_path / "hard.jsonl", "--limit"]
    assert [cli(*command, limit)[0] for limit in (2, 3, 2)] == [0, 0, 2]


def test_a_replaced_judge_is_refused_and_one_that_version_1_did_not_digest_is_not(recipe, tmp_path):
    tiny.model(num_hidden_layers=1).save(judge := tmp_path / "judge")
    problems = [{"problem": "1+1"}, {"problem": "1+2"}]
    stage = {"kind": "offline", "data": problems, "samples": 2, "lr": 1e-3, "verify": {"judge": str(judge)}}
    recipe = recipe | {"stage": [stage], "grader": lambda trace, problem: trace.sample == 0, "eval": {}}
    path = anabranch.run(recipe, out=tmp_path / "run").folder / "run.json"
    state = files.read_json(path)
    state["stages"]["offline"].pop("judge", None)
    files.write_json(path, state | {"version": 1})
    anabranch.run(recipe, out=tmp_path / "run")
    tiny.model(num_hidden_layers=2).save(judge)
    with pytest.raises(AnabranchError, match=r"stage\.offline\.judge"):
        anabranch.run(recipe, out=tmp_path / "run")


def test_an_evaluation_grows_to_what_a_fresh_run_would_have_sampled(recipe, tmp_path):
    def traces(folder):
        return sorted((t.benchmark, t.id, t.ids) for t in anabranch.read_traces(folder / "evals/rl/traces.jsonl"))

    more = {"eval.limit": 5, "eval.data": [*recipe["eval"]["data"], "arithmetic:easy"]}
    out = anabranch.run(recipe, out=tmp_path / "grown").folder
    trained = forked.metrics(out), (out / "model/model.safetensors").stat().st_mtime_ns
    grown, fresh = (anabranch.run(recipe, out=tmp_path / name, changes=more) for name in ("grown", "fresh"))
    assert len(traces(out)) == 10 and traces(out) == traces(fresh.folder)
    assert [score.accuracy for score in grown.results["rl"]] == [score.accuracy for score in fresh.results["rl"]]
    assert trained == (forked.metrics(out), (out / "model/model.safetensors").stat().st_mtime_ns)
    with pytest.raises(AnabranchError, match=r"another eval\.data"):
        anabranch.run(recipe, out=out, changes={"eval.data": []})


@pytest.mark.parametrize("change", [{"source": "arithmetic:easy"}, {"name": "renamed"}, {"limit": 1}])
def test_a_benchmark_can_be_replaced_as_well_as_added(recipe, tmp_path, change):
    def scores(run):
        return [(score.data, score.problems, score.accuracy) for score in run.results["rl"]]

    anabranch.run(recipe, out=tmp_path / "changed")
    other = {"eval.data": [{"source": recipe["eval"]["data"][0]} | change]}
    changed, fresh = (anabranch.run(recipe, out=tmp_path / name, changes=other) for name in ("changed", "fresh"))
    assert scores(changed) == scores(fresh)


def test_an_evaluation_with_points_from_earlier_steps_cannot_grow(recipe, tmp_path):
    anabranch.run(recipe, out=tmp_path, changes={"stage.rl.eval_every": 2})
    with pytest.raises(AnabranchError, match="the models of earlier steps are gone"):
        anabranch.run(recipe, out=tmp_path, changes={"stage.rl.eval_every": 2, "eval.limit": 5})
