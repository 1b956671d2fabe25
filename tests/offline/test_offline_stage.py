import math
from dataclasses import replace

import pytest
import torch

import anabranch
import forked
import tiny
from anabranch import Problem, Prompt
from anabranch.core import scoring
from anabranch.data import Data
from anabranch.engine.engine import Engine
from anabranch.storage import files
from anabranch.tokenizer.demonstration import trace_of
from anabranch.training.corpus import Corpus
from anabranch.training.offline import Offline
from anabranch.training.settings import OfflineStage

BLOCK = "<Parallel><Path>1</Path><Path>1</Path></Parallel>\n<Summary>1</Summary>"


def spool(model, rows, max_length=1000):
    corpus = Corpus("s", model.tokenizer, tiny.BARE, model.sampling, max_length)
    return corpus.rewarded(Data.parse(rows), avoid=(), only_positives=False)


@pytest.mark.parametrize("join", ["merge", "reencode"])
@pytest.mark.parametrize("micro_batch_tokens", [1, 20, 1000])
def test_the_loss_and_its_gradient_match_a_case_worked_out_by_hand(join, micro_batch_tokens):
    # With a head that is only a bias, every position has one distribution: 1/2 for "1", 1/8 for "2", 1/4 for the end.
    model = tiny.model(spare_rows=6)
    model.sampling = model.sampling.replace(join=join, temperature=0.6)
    (one, two), end, size = model.tokenizer.encode("12"), model.tokenizer.grammar.ends[0], model.tokenizer.size
    other = 1 / 8 / (size - 3)
    p = torch.full((size,), other)
    p[[one, two, end]] = torch.tensor([1 / 2, 1 / 8, 1 / 4])
    model.network.output.weight.data.zero_()
    model.network.output.bias = bias = torch.nn.Parameter(p.log())
    rows = [
        {"prompt": "3", "response": "12", "reward": 1},
        {"prompt": "3", "response": "2", "reward": 0},
        {"prompt": "4", "response": BLOCK, "reward": 1},
    ]
    settings = {"loss": "geometric", "lr": 0, "batch": 3, "micro_batch_tokens": micro_batch_tokens}
    stage = OfflineStage(name="s", kind="offline", data="-", **settings)
    trainer, found = Offline(model, stage, spool(model, rows)), []
    bias.register_hook(found.append)
    metrics = trainer.step(1).metrics

    # The block's sampled tokens are <Parallel>, three 1s, two </Path>, </Summary> and the end.
    g = [1 / 4, math.sqrt(1 / 32), (other**4 / 8 / 4) ** (1 / 8)]
    assert metrics["loss"] == pytest.approx(-(g[0] - g[1] + g[2]) / 3, rel=1e-5)
    assert (metrics["g_positive"], metrics["g_negative"]) == pytest.approx(((g[0] + g[2]) / 2, g[1]), rel=1e-5)
    # The slope of g in the bias is g times (each token's share of the response, less its probability).
    fork, _, _, path_end, _, summary_end = model.tokenizer.grammar.tags
    tokens = [[one, two, end], [two, end], [fork, one, path_end, one, path_end, one, summary_end, end]]
    slopes = [
        each * (torch.tensor(ids).bincount(minlength=size) / len(ids) - p) for each, ids in zip(g, tokens, strict=True)
    ]
    torch.testing.assert_close(sum(found), -(slopes[0] - slopes[1] + slopes[2]) / 3, atol=1e-6, rtol=0)


GRADED = [("3", "12", 1), ("3", "2", 0), ("3", "345", 0), ("4", "1", 1), ("4", "77", 1), ("4", "8", 0), ("5", "6", 0)]


def tapered_stage(**settings):
    return OfflineStage(name="s", kind="offline", data="-", loss="tapered", batch=len(GRADED), **settings)


def graded(model, rows):
    return spool(model, [{"prompt": prompt, "response": response, "reward": right} for prompt, response, right in rows])


def dense_logprob(transformer, trace):
    logits = transformer(torch.tensor([trace.prompt_ids + trace.ids])).logits[0, len(trace.prompt_ids) - 1 : -1]
    return logits.log_softmax(-1)[range(len(trace.ids)), trace.ids].sum()


@pytest.mark.parametrize("micro_batch_tokens", [1, 1000])
def test_the_tapered_loss_and_its_gradient_match_a_dense_reference(micro_batch_tokens):
    model = tiny.model(spare_rows=6)
    model.sampling = model.sampling.replace(temperature=0.6)
    sampler = tiny.stock(model)
    traces = [trace_of(Problem("", p, response=r), model.tokenizer, tiny.BARE, model.sampling) for p, r, _ in GRADED]
    advantages = [4 / 3, -2 / 3, -2 / 3, 2 / 3, 2 / 3, -4 / 3, 0]
    trainer = Offline(model, tapered_stage(lr=0, micro_batch_tokens=micro_batch_tokens), graded(model, GRADED))
    for noise in (0, 0.02):
        for parameter in model.network.parameters():
            parameter.data += noise * torch.randn(parameter.shape, generator=tiny.seeded(0))
        policy, expected, ratios = tiny.stock(model), 0, {True: [], False: []}
        for trace, advantage in zip(traces, advantages, strict=True):
            logprob = dense_logprob(policy, trace)
            ratio = (logprob - dense_logprob(sampler, trace)).exp().item()
            expected -= advantage * (1 if advantage > 0 else min(ratio, 1)) * logprob / len(traces)
            ratios[advantage > 0] += [ratio] if advantage else []
        expected.backward()
        with tiny.recorded_gradients() as found:
            assert trainer.step(1).metrics["loss"] == pytest.approx(expected.item(), abs=1e-5)
        assert tiny.relative_error(found[0], torch.cat([each.grad.flatten() for each in policy.parameters()])) < 1e-4
    assert min(ratios[False]) < 0.95 and max(ratios[False]) > 1.05 and min(ratios[True]) < 0.95


def test_the_tapered_loss_refuses_data_with_no_mixed_problem():
    model = tiny.model()
    with pytest.raises(anabranch.AnabranchError, match="'geometric' and 'rejection' can use"):
        Offline(model, tapered_stage(lr=0), graded(model, [("3", "1", 1), ("3", "2", 1), ("4", "1", 0)]))


@pytest.mark.usefixtures("no_reports")
@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_resumed_tapered_stage_still_compares_with_the_weights_that_it_began_with(tmp_path, lora):
    tiny.model(tags=False).save(tmp_path / "start")
    rows = [{"prompt": prompt, "response": response, "reward": right} for prompt, response, right in GRADED]
    stage = {"kind": "offline", "data": rows, "loss": "tapered", "steps": 4, "batch": 7, "lr": 1e-2}
    recipe = {"model": {"name": str(tmp_path / "start"), "lora": lora}, "stage": [stage]}
    anabranch.run(recipe, out=tmp_path / "whole")
    for steps in (2, 4):
        anabranch.run(recipe, out=tmp_path / "resumed", changes={"stage.offline.steps": steps})
    forked.assert_same_run(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.usefixtures("no_reports")
def test_a_run_that_began_under_the_earlier_default_loss_keeps_it_in_every_round(tmp_path):
    tiny.model(tags=False).save(tmp_path / "start")
    rows = [{"prompt": prompt, "response": response, "reward": right} for prompt, response, right in GRADED]
    stage = {"kind": "offline", "data": rows, "rounds": 2, "steps": 2, "save_every": 1, "batch": 7, "lr": 1e-2}
    recipe = {"model": {"name": str(tmp_path / "start")}, "stage": [stage]}
    earlier = recipe | {"stage": [stage | {"loss": "geometric"}]}

    def interrupt(row):
        if row["step"] == 2:
            raise ValueError("interrupted")

    anabranch.run(earlier, out=tmp_path / "whole")
    with pytest.raises(anabranch.AnabranchError, match="interrupted"):
        anabranch.run(earlier, out=tmp_path / "resumed", callbacks=[interrupt])
    anabranch.run(recipe, out=tmp_path / "resumed")
    forked.assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    anabranch.run(recipe, out=tmp_path / "new")
    assert [each["loss"] for each in files.read_toml(tmp_path / "new" / "recipe.toml")["stage"]] == ["tapered"] * 2


def test_a_trace_keeps_its_sampled_ids_and_forced_tokens():
    model = tiny.model()
    traces = tiny.sample(model, tiny.requests(model, 2, 2, fork="always", max_tokens=40))
    kept = spool(model, [replace(trace, verdict="wrong", reward=0.4).to_row() for trace in reversed(traces)])
    for trace, entry in zip(traces, kept.entries, strict=True):
        (stored,) = kept.read(entry)
        assert (stored.prompt_ids, stored.ids, stored.reward) == (trace.prompt_ids, trace.ids, -1)
        assert scoring.as_offline(stored).labels == scoring.as_sampled(trace).labels


def test_a_prompt_that_is_already_templated_is_not_wrapped_again():
    model = tiny.model()
    kept = spool(model, [{"prompt": "1<|end|>2", "response": "3<|end|>", "reward": 1}])
    (trace,) = kept.read(kept.entries[0])
    assert (trace.prompt_ids, trace.ids) == (model.tokenizer.encode("1<|end|>2"), model.tokenizer.encode("3<|end|>"))


def test_traces_too_long_to_train_on_are_counted_by_sign(caplog):
    lengths_and_rewards = [(1, 1), (50, 1), (50, -1), (60, 0)]
    spool(tiny.model(), [{"prompt": "1", "response": "1" * n, "reward": r} for n, r in lengths_and_rewards], 40)
    assert "2 negative, longer than 40 tokens; 1 positive, longer than 40 tokens" in caplog.text


def test_renamed_tags_reach_the_prompt_and_the_demonstrations():
    tokenizer = tiny.model(words=tiny.tokenizer("<>/ abdefghiklnorstuwR")).tokenizer
    prompt = Prompt(template="think", think_tag="thought")
    trace = trace_of(
        Problem("p", "a", response="<think>a</think><answer>b</answer>"), tokenizer, prompt, anabranch.Sampling()
    )
    assert trace.text == "<thought>a</thought><answer>b</answer>"
    assert "<thought> and </thought>" in tokenizer.hf.decode(trace.prompt_ids)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """A model that answers 1 or 2 at random, where 1 is right."""
    folder = tmp_path_factory.mktemp("offline")
    tiny.model(tags=False).save(folder / "start")
    demonstrations = [{"problem": str(i), "response": answer} for i in range(10) for answer in "12"]
    start = {"model": {"name": str(folder / "start")}, "sampling": {"max_tokens": 4}}
    sft = {"kind": "sft", "data": demonstrations, "steps": 40, "batch": 20, "lr": 1e-2}
    taught = anabranch.run(start | {"stage": [sft]}, out=folder / "sft").model
    problems = [{"problem": str(i), "answer": 1} for i in range(10)]
    stage = {"kind": "offline", "data": problems, "pilot": 4, "steps": 8, "batch": 16, "lr": 1e-3}
    evaluation = {"data": [[{"problem": str(i), "answer": 1} for i in range(10)]], "samples": 30}
    return {"model": {"name": str(taught)}, "stage": [stage], "eval": evaluation}


@pytest.mark.parametrize("loss", ["geometric", "tapered", "rejection", "dft"])
def test_given_problems_the_stage_runs_the_four_steps_and_learns(recipe, tmp_path, loss):
    done = anabranch.run(recipe, out=tmp_path / "run", changes={"stage.offline.loss": loss})
    assert done.results["offline"][0].accuracy.low > done.results["base"][0].accuracy.high
    made = {path.name for path in done.folder.glob("offline/*/[!.]*")}
    assert made == {f"{name}.jsonl" for name in ("pilot", "hard", "samples", "verified", "kept")}
    assert not anabranch.load_model(done.model).has_tags


def test_other_training_settings_reuse_the_samples_and_another_round_does_not(recipe, tmp_path, monkeypatch):
    recipe = {key: value for key, value in recipe.items() if key != "eval"}
    anabranch.run(recipe, out=tmp_path / "first")
    stages, original = [], Engine.trace
    monkeypatch.setattr(Engine, "trace", lambda engine, job: stages.append(job.request.stage) or original(engine, job))
    done = anabranch.run(recipe, out=tmp_path / "second", changes={"stage.offline.lr": 1e-5, "stage.offline.rounds": 2})
    assert set(stages) == {"offline-2"}
    assert [row["stage"] for row in files.read_lines(done.folder / "metrics.jsonl")] == ["offline"] * 8 + [
        "offline-2"
    ] * 8


def test_the_traces_of_an_evaluation_are_valid_input(recipe, tmp_path):
    anabranch.evaluate(recipe["model"]["name"], *recipe["eval"]["data"], samples=4, out=tmp_path / "eval")
    changes = {"stage.offline.data": str(tmp_path / "eval" / "traces.jsonl"), "stage.offline.batch": 40}
    done = anabranch.run(recipe, out=tmp_path / "run", changes=changes)
    first, *_, last = files.read_lines(done.folder / "metrics.jsonl")
    assert last["g_positive"] > first["g_positive"]
    assert last["g_negative"] < first["g_negative"]
    assert not (done.folder / "offline").exists()
