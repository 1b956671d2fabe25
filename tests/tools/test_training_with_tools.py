"""Training on responses that hold calls: exact, with no loss on results, and repeatable."""

import os
import signal
import time
from statistics import fmean
from unittest import mock

import pytest
import torch

import anabranch
import callers
import forked
import tiny
from anabranch import AnabranchError
from anabranch.core import scoring
from anabranch.training.learner import Learner
from callers import look

pytestmark = pytest.mark.usefixtures("no_reports")


def recipe(caller, **changes):
    common = {"steps": 3, "batch": 3, "lr": 1e-3, "save_every": 1}
    rl = {"reward": callers.varied, "samples": 4, "mini_batches": 2, "keep_rollouts": 3}
    return {
        "tools": [f"{callers.__file__}:look"],
        "model": {"name": str(caller)},
        "engine": {"pool_tokens": 4000},
        "stage": [
            {"kind": "sft", "data": list(callers.demonstrations())[:9], **common},
            {"kind": "grpo", "data": callers.PROBLEMS, **common, **rl},
            {"kind": "offline", "data": callers.PROBLEMS, "samples": 4, "grader": callers.is_even, **common},
        ],
        **changes,
    }


def one_step(caller, **changes):
    grpo = recipe(caller)["stage"][1] | {"steps": 1, "mini_batches": 1, "micro_batch_tokens": 200}
    return recipe(caller, stage=[grpo], **changes)


def rollouts(folder):
    return [trace for file in sorted(folder.glob("rollouts/grpo/*")) for trace in anabranch.read_traces(file)]


def dense_gradient(caller, traces):
    weights = [-trace.advantage / sum(len(each.sampled_logprobs) for each in traces) for trace in traces]
    return tiny.plain_gradient(anabranch.load_model(caller, trainable=True), map(scoring.as_sampled, traces), weights)


@pytest.mark.parametrize("join", ["merge", "reencode"])
def test_grpo_is_exact_and_its_gradient_is_the_dense_one(caller, join, tmp_path):
    with tiny.recorded_gradients() as gradients:
        anabranch.run(one_step(caller), out=tmp_path, changes={"model.join": join})
    (row,), traces = forked.metrics(tmp_path), rollouts(tmp_path)
    assert row["logprob_gap"] < 1e-5 and row["calls"] == pytest.approx(fmean(len(each.calls) for each in traces))
    assert sum(call.path > 0 for trace in traces for call in trace.calls) >= len(traces) == 12
    assert tiny.relative_error(gradients[0], dense_gradient(caller, traces)) < 1e-4


@pytest.mark.parametrize("join", ["merge", "reencode"])
def test_no_kind_of_stage_has_a_loss_on_a_result(caller, join, tmp_path):
    def look(n):
        return "#"

    backward, labels = Learner.backward, []

    def recording(learner, examples, *rest, **keywords):
        labels.append({label for example in examples for label in example.labels})
        return backward(learner, examples, *rest, **keywords)

    whole = recipe(caller, tools=[look])
    for row in whole["stage"][0]["data"]:
        row["response"] = row["response"].replace("</Result>", "#</Result>")
    with mock.patch.object(Learner, "backward", recording):
        anabranch.run(whole, out=tmp_path, changes={"model.join": join, "sampling.temperature": 0.7})
    tokenizer = anabranch.load_model(caller).tokenizer
    assert len(labels) == 3 + 6 + 3 and tokenizer.grammar.id_of("<Call>") in labels[0] & labels[-1]
    assert set().union(*labels).isdisjoint(tokenizer.encode("<Result>#</Result>"))


def test_a_response_that_timed_out_is_counted_and_left_out_of_its_group(caller, tmp_path):
    def look(n):
        time.sleep(60 * (n == 3))

    with tiny.recorded_gradients() as gradients:
        anabranch.run(one_step(caller, tools=[look], tool_timeout=2), out=tmp_path)
    traces = rollouts(tmp_path)
    kept = [trace for trace in traces if not trace.timed_out]
    assert 0 < len(kept) < 12 and forked.metrics(tmp_path)[0]["timed_out"] == pytest.approx(1 - len(kept) / 12)
    for problem in {trace.id for trace in kept}:
        assert sum(trace.advantage for trace in kept if trace.id == problem) == pytest.approx(0, abs=1e-6)
    assert tiny.relative_error(gradients[0], dense_gradient(caller, kept)) < 1e-4


def test_a_tool_that_always_fails_stops_the_run(caller, tmp_path):
    def look(n):
        raise ConnectionError("down")

    with pytest.raises(AnabranchError, match=r"look failed on all .*ConnectionError: down"):
        anabranch.run(one_step(caller, tools=[look]), out=tmp_path)


def killed_in_grpo(whole, out):
    update = Learner.update

    def updating(learner, step):
        if learner.updates == 3 and step == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return update(learner, step)

    with forked.without_reports(), mock.patch.object(Learner, "update", updating):
        anabranch.run(whole, out=out)


def test_a_run_repeats_and_resumes_to_the_same_weights_however_long_its_tools_take(caller, tmp_path):
    anabranch.run(recipe(caller), out=tmp_path / "whole")
    with forked.started(killed_in_grpo, recipe(caller), tmp_path / "killed") as processes:
        assert forked.exit_codes(processes) == [-signal.SIGKILL]
    anabranch.run(recipe(caller), out=tmp_path / "killed")
    torch.testing.assert_close(forked.weights(tmp_path / "killed"), forked.weights(tmp_path / "whole"), atol=0, rtol=0)
    first, second = (rollouts(tmp_path / name) for name in ("whole", "killed"))
    assert [(trace.ids, trace.advantage) for trace in first] == [(trace.ids, trace.advantage) for trace in second]


def test_several_ranks_and_a_sampling_rank_train_as_one_does(caller, tmp_path):
    forked.run_all(recipe(caller), {tmp_path / "one": {}})
    forked.call(forked.run_all, recipe(caller), {tmp_path / "two": {}}, ranks=2)
    forked.call(forked.run_all, recipe(caller), {tmp_path / "apart": {"sharding.samplers": 1}}, ranks=2)
    for name in ("two", "apart"):
        forked.assert_close_runs(tmp_path / name, tmp_path / "one")


def test_an_adapter_keeps_its_tags_in_whichever_order_they_came(tmp_path):
    tiny.model(tags=False, words=tiny.tokenizer(tiny.LETTERS + "lok()")).save(tmp_path / "base")
    rows = [{"problem": "1", "response": "<Call>look(1)</Call><Result>7</Result>"}]
    common = {"kind": "sft", "steps": 2, "batch": 1, "lr": 1e-2}
    stages = [
        {"name": "calls", "data": rows, "sampling": {"fork": "never"}, **common},
        {
            "name": "forks",
            "data": [{"problem": "1", "response": forked.BLOCK}],
            "sampling": {"fork": "model"},
            **common,
        },
    ]
    model = {"name": str(tmp_path / "base"), "lora": {"rank": 2}}
    anabranch.run(
        {"tools": [look], "model": model, "stage": stages}, out=tmp_path / "run", changes={"stage.forks.lr": 0}
    )
    first, last = (anabranch.load_model(tmp_path / "run/stages" / name) for name in ("calls", "forks"))
    calls = list(first.tokenizer.grammar.calls)
    assert len(calls) == 4 and not first.has_tags and last.has_tags and list(last.tokenizer.grammar.calls) == calls
    torch.testing.assert_close(first.network.output.weight[calls], last.network.output.weight[calls])
    assert calls[1] in anabranch.storage.files.read_json(tmp_path / "run/model/generation_config.json")["eos_token_id"]


def test_lora_is_exact_with_calls(caller, tmp_path):
    anabranch.run(recipe(caller), out=tmp_path, changes={"model.lora.rank": 2})
    assert max(row.get("logprob_gap", 0) for row in forked.metrics(tmp_path)) < 1e-5 and rollouts(tmp_path)[-1].calls
