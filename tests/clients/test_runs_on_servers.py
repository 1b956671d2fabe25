import copy
import os
from unittest import mock

import pytest
import torch
from stand_ins import Sglang, Vllm, require

import anabranch
import callers
import forked
import tiny
from anabranch import AnabranchError, EngineSettings
from anabranch.clients.http import NoReplyError
from anabranch.clients.remote_sampler import RemoteSampler
from anabranch.core import scoring
from anabranch.grading.verdicts import TraceGrader
from anabranch.storage import files
from anabranch.training.learner import Learner
from anabranch.training.rl.grpo import Grpo
from anabranch.training.rl.rollouts import usable_prompts
from anabranch.training.samplers import Samplers
from anabranch.training.settings import GrpoStage, LearnerSettings

ROWS = [{"problem": str(i), "answer": 1} for i in range(3)]


pytestmark = pytest.mark.usefixtures("no_reports")


def by_sample(trace, problem):
    return trace.sample


def recipe(folder, *servers):
    stage = {"name": "rl", "kind": "grpo", "data": ROWS, "reward": by_sample, "steps": 3, "batch": 2, "samples": 2}
    return {
        "model": {"name": str(folder)},
        "sampling": {"max_tokens": 6, "temperature": 0.7},
        "engine": {"remote": {"urls": [server.url for server in servers], "retries": 0, "backoff": 0}},
        "stage": [stage | {"lr": 3e-2}],
        "eval": {"data": [ROWS], "samples": 1},
    }


@pytest.mark.parametrize(("kind", "changes"), [(Vllm, {}), (Sglang, {"model.lora.rank": 2})])
def test_the_servers_follow_the_weights_through_training_and_evaluation(start, folder, tmp_path, kind, changes):
    server = start(kind)
    done = anabranch.run(recipe(folder, server), out=tmp_path, changes=changes)
    assert max(row["logprob_gap"] for row in forked.metrics(tmp_path)) < 1e-4
    assert all(trace.remote for trace in anabranch.read_traces(tmp_path / "evals" / "rl" / "traces.jsonl"))
    final = anabranch.load_model(done.model)
    assert final.fingerprint() != anabranch.load_model(folder).fingerprint()
    torch.testing.assert_close(server.weights.state_dict(), final.network.transformer.state_dict())
    assert not (tmp_path / "for-servers").exists()


def test_under_lag_the_servers_are_probed_with_the_weights_that_they_sample_from(start, folder, tmp_path):
    anabranch.run(recipe(folder, start(Vllm)), out=tmp_path, changes={"stage.rl.lag": 1})
    first, *later = rows = forked.metrics(tmp_path)
    assert max(row["logprob_gap"] for row in rows) < 1e-4
    assert first["logprob_drift"] < 1e-4 < 1e-2 < min(row["logprob_drift"] for row in later)


def test_a_run_with_no_evaluation_leaves_its_final_weights_on_the_servers(start, folder, tmp_path, caplog):
    server = start(Vllm)
    done = anabranch.run(recipe(folder, server) | {"eval": {}}, out=tmp_path)
    final = anabranch.load_model(done.model).network.transformer
    torch.testing.assert_close(server.weights.state_dict(), final.state_dict())
    server.die()
    assert anabranch.run(recipe(folder, server) | {"eval": {}}, out=tmp_path).model == done.model
    assert "may not hold its final weights" in caplog.text


async def by_sample_later(trace, problem):
    return {"sample": trace.sample, "one": 1}


@anabranch.batched
def by_samples(traces, problems):
    return [{"sample": trace.sample, "one": 1} for trace in traces]


@pytest.mark.parametrize(("kind", "reward"), [(Vllm, by_sample_later), (Sglang, by_samples)])
def test_a_users_task_and_algorithm_run_on_the_servers(start, folder, tmp_path, kind, reward):
    server, rows, advantages, served = start(kind), [], set(), {}

    def grader(trace, problem):
        """Only the evaluation after step 1 is right, so the stage must hand on that step's weights."""
        return trace.remote is not None and [row["step"] for row in rows if "kind" in row] == [1]

    def advantage(traces):
        return [3 * trace.reward - 4 for trace in traces]

    def objective(batch):
        advantages.update(batch.advantages.tolist())
        return -batch.advantages * batch.logprobs

    def stop_at_two(row):
        served[row.get("step")] = server.weights.model.norm.weight.tolist()
        if row.get("step") == 2:
            raise anabranch.StopStage

    settings = recipe(folder, server) | {"grader": grader}
    own = {"reward": reward, "advantage": advantage, "objective": objective, "eval_every": 1, "keep": "best"}
    settings["stage"][0] |= own
    done = anabranch.run(settings, out=tmp_path, callbacks=[rows.append, stop_at_two])

    steps = [row for row in rows if "kind" in row]
    assert [(row["step"], row["reward_sample"], row["reward"]) for row in steps] == [(1, 0.5, 1.5), (2, 0.5, 1.5)]
    assert advantages == {-1, 2} and max(row["logprob_gap"] for row in steps) < 1e-4
    curve = [(row["stage"], row.get("step"), row["accuracy"]) for row in rows if "data" in row]
    assert curve[:3] == [("base", None, 0), ("rl", 1, 1), ("rl", 2, 0)] and rows[-1]["kept_step"] == 1
    final = anabranch.load_model(done.model).network.transformer
    assert final.model.norm.weight.tolist() == served[1] != served[2]
    torch.testing.assert_close(server.weights.state_dict(), final.state_dict())


def test_two_ranks_push_once_and_both_sample(start, folder, tmp_path):
    server, pushes = start(Sglang), []
    read = server.read_weights
    server.read_weights = lambda path: pushes.append(path) or read(path)
    settings = recipe(folder, server) | {"eval": {}}
    (tmp_path / "mine.py").write_text("def by_sample(trace, problem):\n    return trace.sample")
    changes = {"stage.rl.reward": f"{tmp_path}/mine.py:by_sample", "stage.rl.steps": 2}
    settings["stage"][0].pop("reward")
    forked.call(forked.run_all, settings, {tmp_path / "run": changes}, ranks=2)
    assert len(pushes) == 3  # One before each step, and the final weights.
    assert max(row["logprob_gap"] for row in forked.metrics(tmp_path / "run")) < 1e-4


def test_no_rank_samples_a_server_that_missed_the_push(start, folder, tmp_path):
    sound, failing = start(Vllm), start(Vllm)
    failing.read_weights = lambda path: require(False, "The disk is not mounted")
    settings = recipe(folder, failing, sound) | {"eval": {}}
    (tmp_path / "mine.py").write_text("def by_sample(trace, problem):\n    return trace.sample")
    settings["stage"][0] |= {"reward": f"{tmp_path}/mine.py:by_sample", "steps": 2, "lr": 1e-4}
    forked.call(forked.run_all, settings, {tmp_path / "run": {}}, ranks=2)
    assert sound.bodies and not failing.bodies


def with_one_ranks_probe_unanswered(settings, out):
    complete = RemoteSampler._complete

    def on_the_first_rank_alone(*arguments):
        if os.environ["RANK"] != "0":
            raise NoReplyError("no answer")
        return complete(*arguments)

    with (
        mock.patch.object(RemoteSampler, "_complete", on_the_first_rank_alone),
        pytest.raises(AnabranchError, match=r"No server is usable.*The run is saved"),
    ):
        forked.run_all(settings, {out: {}})


def test_a_probe_that_fails_on_one_rank_stops_them_all(start, folder, tmp_path):
    settings = recipe(folder, start(Sglang)) | {"eval": {}}
    settings["stage"][0].pop("reward")
    forked.call(with_one_ranks_probe_unanswered, settings, tmp_path / "run", ranks=2)


def test_when_the_last_server_dies_the_run_is_saved_and_goes_on_with_a_new_one(start, folder, tmp_path):
    server = start(Vllm)
    server.before = lambda _: server.die() if list(tmp_path.glob("rollouts/rl/000001.jsonl")) else None
    with pytest.raises(AnabranchError, match=r"No server is usable.*from step 2"):
        anabranch.run(recipe(folder, server), out=tmp_path)
    anabranch.run(recipe(folder, start(Vllm)), out=tmp_path)
    assert [row["step"] for row in forked.metrics(tmp_path) if row["logprob_gap"] < 1e-4] == [1, 2, 3]


def test_an_offline_stage_samples_on_the_servers(start, folder, tmp_path):
    stage = {"kind": "offline", "data": ROWS, "samples": 2, "lr": 1e-3}
    with pytest.raises(AnabranchError, match="nothing left after `filter`"):  # A random model is never right.
        anabranch.run(recipe(folder, start(Vllm)) | {"stage": [stage], "eval": {}}, out=tmp_path)
    (samples,) = tmp_path.glob("offline/*/samples.jsonl")
    assert [row["remote"]["server"] for row in files.read_lines(samples)] == ["vllm"] * 6


def test_merge_is_refused_before_any_request(start, folder, tmp_path):
    server = start(Vllm)
    with pytest.raises(AnabranchError, match="reencode"):
        anabranch.run(recipe(folder, server), out=tmp_path, changes={"model.join": "merge", "sampling.max_tokens": 60})
    assert not server.routes


@pytest.mark.parametrize("way", ["exact", "flat"])
def test_a_servers_mismatch_is_corrected_by_truncated_importance_weights(start, model, tmp_path, way):
    server, model = start(Sglang), copy.deepcopy(model)
    read, before = server.read_weights, copy.deepcopy(model)

    def coarsely(path):
        weights = read(path)
        weights.model.norm.weight.data *= 1.04
        return weights

    server.read_weights = coarsely
    settings = {"batch": 2, "samples": 2, "importance_cap": 1.02, "scoring": way}
    stage = GrpoStage(name="rl", kind="grpo", data="-", lr=1e-3, reward=by_sample, **settings)
    sampling = model.sampling.replace(fork="always")
    prompts = usable_prompts(model.tokenizer, model.context, stage, tiny.problems(2), tiny.BARE, sampling)
    samplers = Samplers(EngineSettings(remote=server.url), tmp_path / "exchange")
    with TraceGrader() as grader, tiny.recorded_gradients() as gradients:
        report = Grpo(model, stage, prompts, samplers, grader).step(1)

    traces, plain = report.rollouts, Learner(before, LearnerSettings(lr=1e-3, micro_batch_tokens=1), 1)
    exact = plain.score([scoring.as_sampled(trace) for trace in traces])
    ratios = [(own - tiny.sampled_logprobs(trace)).exp() for own, trace in zip(exact, traces, strict=True)]
    weights = [(2 * t.sample - 1) * 0.5**0.5 * ratio.clamp(max=1.02) for t, ratio in zip(traces, ratios, strict=True)]
    examples = [scoring.as_sampled(trace, flat=way == "flat") for trace in traces]
    expected = tiny.plain_gradient(before, examples, [-each / sum(map(len, ratios)) for each in weights])
    assert tiny.relative_error(gradients[0], expected) < 1e-4
    assert 0 < report.metrics["capped_share"] == pytest.approx((torch.cat(ratios) >= 1.02).float().mean().item())
    assert report.metrics["logprob_gap"] == pytest.approx(torch.cat(ratios).log().abs().mean().item(), rel=1e-3)


def test_tools_are_called_between_a_servers_completions(start, caller, tmp_path):
    changes = {"tools": [callers.look], "model.join": "reencode", "sampling.max_tokens": 160, "stage.rl.lr": 1e-4}
    changes |= {"stage.rl.data": callers.PROBLEMS, "eval.data": [callers.PROBLEMS]}
    anabranch.run(recipe(caller, start(Vllm, caller)), out=tmp_path, changes=changes)
    assert all(row["logprob_gap"] < 1e-4 and row["calls"] for row in forked.metrics(tmp_path))
    traces = list(anabranch.read_traces(tmp_path / "evals" / "rl" / "traces.jsonl"))
    assert any(call.path and not call.fault for trace in traces if trace.remote for call in trace.calls)
