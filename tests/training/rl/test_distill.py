import gc
import weakref
from statistics import fmean

import pytest
import tomli_w
import torch
from trainers import grpo

import anabranch
import forked
import tiny
from anabranch import AnabranchError
from anabranch.core import scoring
from anabranch.core.grammar import TAGS
from anabranch.storage import files
from anabranch.storage.run_folder import RunFolder
from anabranch.training import sampling_ranks
from anabranch.training.rl import advantages
from clients.stand_ins import Vllm

PROBLEMS = [{"problem": str(i)} for i in range(8)]


pytestmark = pytest.mark.usefixtures("no_reports")


def recipe(student, teacher, **settings):
    stage = {"name": "rl", "kind": "grpo", "data": PROBLEMS, "advantage": "distill", "teacher": str(teacher)}
    stage |= {"steps": 2, "batch": 8, "samples": 2, "lr": 1e-2} | settings
    return {"model": {"name": str(student)}, "sampling": {"max_tokens": 4, "fork": "never"}, "stage": [stage]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny.model(num_hidden_layers=1).save(folder / "student")
    tiny.model(tags=False, spare_rows=0, seed=1).save(folder / "untagged")
    tiny.model("qwen3", spare_rows=20, seed=2).save(folder / "tagged")
    return folder


def test_a_student_moves_toward_its_teacher_in_kl_and_in_accuracy_with_no_gold_to_train_on(models, tmp_path, caplog):
    rows = [row | {"answer": 9 - i, "response": str(9 - i)} for i, row in enumerate(PROBLEMS)]
    lessons = {"kind": "sft", "data": rows, "steps": 40, "batch": 8, "lr": 1e-2}
    teacher = anabranch.run({"model": {"name": str(models / "untagged")}, "stage": [lessons]}, out=tmp_path / "teacher")
    settings = recipe(models / "student", teacher.model, steps=40, samples=8, dynamic_sampling=1)
    done = anabranch.run(settings | {"eval": {"data": [rows], "samples": 8}}, out=tmp_path / "run")
    metrics = forked.metrics(done.folder)
    kl = [row["teacher_kl"] for row in metrics]
    before, after = (done.results[stage][0].accuracy.value for stage in ("base", "rl"))
    assert fmean(kl[-3:]) < fmean(kl[:3]) / 4
    assert after > before + 0.5
    assert {(row["no_signal"], row["sampled_groups"]) for row in metrics} == {(0, 8)}
    assert "taught" not in caplog.text


@pytest.mark.parametrize("join", ["merge", "reencode"])
def test_each_token_is_weighed_by_the_teacher_on_the_graph_that_was_sampled(models, join):
    sampling = {"join": join, "fork": "always", "temperature": 0.7}
    trainer = grpo(tiny.model(), sampling, advantage="distill", teacher=str(models / "tagged"))
    with tiny.recorded_gradients() as gradients:
        result = trainer.step(1)
    teacher, traces = anabranch.load_model(models / "tagged"), result.rollouts
    with torch.no_grad():
        weights = [anabranch.score(teacher, [trace])[0] - tiny.sampled_logprobs(trace) for trace in traces]
    tokens = sum(map(len, weights))
    expected = tiny.plain_gradient(tiny.model(), map(scoring.as_sampled, traces), [-each / tokens for each in weights])
    assert tiny.relative_error(gradients[0], expected) < 1e-4
    assert result.metrics["teacher_kl"] == pytest.approx(-torch.cat(weights).mean().item(), rel=1e-4)


def test_a_teacher_without_tags_reads_them_in_an_instruction_and_may_have_other_end_tokens(models, tmp_path):
    teacher = tiny.model(tags=False, spare_rows=0)
    teacher.save(tmp_path / "teacher")
    files.write_json(tmp_path / "teacher" / "generation_config.json", {"eos_token_id": [1, 2, 3, 4, 5]})
    changes = {"model.prompt": TAGS[0] + "{problem}", "sampling.min_tokens": 3}
    done = anabranch.run(recipe(models / "student", tmp_path / "teacher"), out=tmp_path / "run", changes=changes)
    assert all(0 < row["teacher_kl"] < 5 for row in forked.metrics(done.folder))


@pytest.mark.parametrize(
    ("teacher", "changes", "complaint"),
    [
        ({"words": tiny.tokenizer(tiny.LETTERS[::-1])}, {}, "another vocabulary"),
        ({"words": tiny.tokenizer(tiny.LETTERS + "a")}, {}, "another vocabulary"),
        ({"tags": False}, {"sampling.fork": "model"}, "lacks tags.*fork = 'never'"),
        ({}, {"sampling": {"fork": "model", "plan": True}}, "lacks tags"),
        ({"max_position_embeddings": 64}, {"sampling.max_tokens": 64}, "context of 64 of the teacher"),
        (None, {}, "does not exist"),
    ],
)
def test_a_teacher_that_cannot_score_the_student_is_refused_at_once(models, tmp_path, teacher, changes, complaint):
    if teacher is not None:
        tiny.model(**teacher).save(tmp_path / "teacher")
    settings = recipe(models / "student", tmp_path / "teacher")
    with pytest.raises(AnabranchError, match=complaint):
        anabranch.dry_run(settings, changes=changes)
    with pytest.raises(AnabranchError, match=complaint):
        anabranch.run(settings, out=tmp_path / "run", changes=changes)
    assert not (tmp_path / "run" / "recipe.toml").exists()


def test_the_teacher_is_found_beside_the_recipe_and_belongs_to_the_runs_identity(models, tmp_path):
    tiny.model(seed=1).save(tmp_path / "teacher")
    (tmp_path / "r.toml").write_text(tomli_w.dumps(recipe(models / "student", "teacher")))
    anabranch.run(tmp_path / "r.toml", out=tmp_path / "run")
    tiny.model(seed=2).save(tmp_path / "teacher")
    with pytest.raises(AnabranchError, match=r"stage.rl.teacher \(its content has changed\)"):
        anabranch.run(tmp_path / "r.toml", out=tmp_path / "run")


def test_a_dry_run_counts_the_whole_teacher_on_every_device(models, tmp_path):
    tiny.model().save(tmp_path / "teacher")
    large = {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 40}
    files.write_json(path := tmp_path / "teacher" / "config.json", files.read_json(path) | large)
    settings = recipe(models / "student", tmp_path / "teacher")
    (row,) = anabranch.dry_run(settings, nproc=4, changes={"model.device": "cpu", "model.lora.rank": 2})
    assert row["parts_gb"]["teacher"] == pytest.approx(4 * 40 * 3 * 1024 * 8192 / 1e9, rel=0.02)
    assert row["memory_gb"] > row["parts_gb"]["teacher"]


def test_with_lora_on_a_server_it_follows_the_teacher(models, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("ANABRANCH_REMOTE_KEY", raising=False)
    with Vllm(models / "student") as server:
        try:
            changes = {"engine.remote": server.url, "model.lora.rank": 2, "stage.rl.keep_rollouts": 8}
            done = anabranch.run(recipe(models / "student", models / "tagged"), out=tmp_path, changes=changes)
        finally:
            server.die()
    traces = list(anabranch.read_traces(tmp_path / "rollouts" / "rl" / "000001.jsonl"))
    student, teacher = (torch.cat(anabranch.score(models / name, traces)) for name in ("student", "tagged"))
    first, second = forked.metrics(done.folder)
    assert all(trace.remote for trace in traces)
    assert first["teacher_kl"] == pytest.approx((student - teacher).mean().item(), rel=1e-3)
    assert second["grad_norm"] > 0 and second["logprob_gap"] < 1e-4


def test_each_stages_pool_leaves_room_for_what_that_stage_holds_and_a_resume_keeps_it(models, tmp_path, monkeypatch):
    """The memory is a million bytes, less the teachers that are alive. Each token takes one."""
    teachers, load = weakref.WeakSet(), advantages.load_teacher

    def load_teacher(*arguments):
        teachers.add((teacher := load(*arguments)).network)
        return teacher

    monkeypatch.setattr(advantages, "load_teacher", load_teacher)
    monkeypatch.setattr(sampling_ranks, "pool_tokens", lambda _, reserved: 10**6 - 10**5 * len(teachers) - reserved)
    settings = recipe(models / "student", models / "tagged", steps=1, batch=1)
    rows = [{"problem": "1", "answer": 2, "response": "2"}]
    lessons = {"name": "sft", "kind": "sft", "data": rows, "steps": 1, "lr": 1e-3, "eval_every": 1}
    settings |= {"stage": [*settings["stage"], lessons], "eval": {"data": [rows]}}
    gc.disable()
    try:
        folder = RunFolder(anabranch.run(settings, out=tmp_path / "run").folder)
    finally:
        gc.enable()
    moments = 2 * sum(each.nbytes for each in tiny.model(num_hidden_layers=1).network.parameters())
    pools = [folder.remember_engine(stage, 1, dict)["pool_tokens"] for stage in ("base", "rl", "sft")]
    assert pools == [10**6 - moments, 10**6 - 10**5 - moments, 10**6]
