import copy
from statistics import fmean

import pytest
import torch

import tiny
from anabranch import AnabranchError, EngineSettings, Problem
from anabranch.core import scoring
from anabranch.grading import Grader
from anabranch.training.corpus import Corpus
from anabranch.training.learner import Learner
from anabranch.training.rl import losses
from anabranch.training.rl.grpo import Grpo
from anabranch.training.rl.rollouts import usable_prompts
from anabranch.training.rl.weight_sync import Samplers
from anabranch.training.settings import GrpoStage, LearnerSettings, SftStage
from anabranch.training.sft import Sft


def sevens(trace, problem):
    return trace.text.count("7") / trace.total_tokens


def grpo(model, sampling=None, **settings):
    defaults = {"name": "rl", "kind": "grpo", "data": "-", "lr": 1e-3, "steps": 20, "batch": 4, "samples": 4}
    stage = GrpoStage(**defaults | {"reward": sevens, "keep_rollouts": 99} | settings)
    sampling = model.sampling.replace(**{"max_tokens": 48} | (sampling or {}))
    problems = [Problem(each.id, each.text) for each in tiny.problems(4)]
    prompts = usable_prompts(model.tokenizer, model.context, stage, problems, tiny.BARE, sampling)
    return Grpo(model, stage, prompts, Samplers(EngineSettings(pool_tokens=5000)), Grader())


def test_reward_rises():
    trainer = grpo(tiny.model(), lr=5e-3, samples=8, sampling={"min_tokens": 30, "max_tokens": 32})
    reports = [trainer.step(step).metrics for step in range(1, 21)]
    assert fmean(row["reward"] for row in reports[-3:]) > 3 * fmean(row["reward"] for row in reports[:3])
    assert max(row["logprob_gap"] for row in reports) < 1e-4


@pytest.mark.parametrize("join", ["merge", "reencode"])
def test_a_step_follows_the_token_mean_of_advantages_and_skipping_changes_nothing(join):
    model = tiny.model()
    start = copy.deepcopy(model)

    def reward(trace, problem):
        return 1.2 if problem.id in "01" else trace.sample**2

    trainer = grpo(model, {"join": join, "temperature": 0.6, "fork": "always"}, reward=reward, micro_batch_tokens=150)
    computed = []
    model.network.register_forward_hook(lambda _, inputs, scores: computed.append(len(scores)))
    report = trainer.step(1)

    traces = report.rollouts
    advantages = [a for i in range(0, 16, 4) for a in losses.group_advantages([t.reward for t in traces[i : i + 4]])]
    examples = [scoring.as_sampled(trace) for trace in traces]
    tokens = sum(len(example.labels) for example in examples)
    plain = Learner(start, LearnerSettings(lr=1e-3, micro_batch_tokens=1), 20)
    plain.backward(examples, lambda scores, members: -advantages[members[0]] * scores.sum(), tokens)
    assert report.metrics["grad_norm"] == pytest.approx(plain.update(1)["grad_norm"], rel=1e-4)
    assert (report.metrics["no_signal"], report.metrics["clip_share"]) == (0.5, 0)
    assert sum(computed) == sum(len(e.labels) for e, advantage in zip(examples, advantages, strict=True) if advantage)


def test_a_step_with_no_signal_warns_and_has_no_gap(caplog):
    metrics = grpo(tiny.model(), reward=lambda *_: 1.2).step(1).metrics
    assert (metrics["grad_norm"], metrics["logprob_gap"], metrics["no_signal"]) == (0, None, 1)
    assert "equal rewards" in caplog.text


def test_the_kl_penalty_pulls_toward_the_reference_even_without_a_signal():
    model = tiny.model()
    trainer = grpo(model, reward=lambda *_: 0.0, kl=1.0, lr=3e-3)
    assert trainer.step(1).metrics["kl"] == pytest.approx(0, abs=1e-8)
    with torch.no_grad():
        model.network.transformer.model.norm.weight.mul_(0.5)
    found = [trainer.step(step).metrics["kl"] for step in range(2, 16)]
    assert 0 < fmean(found[-3:]) < 0.7 * fmean(found[:3])


def test_later_mini_batches_are_off_policy_and_clipped_while_the_gap_is_taken_before():
    trainer = grpo(tiny.model(), mini_batches=4, lr=2e-2)
    metrics = trainer.step(1).metrics
    assert metrics["clip_share"] > 0
    assert metrics["logprob_gap"] < 1e-4
    assert {state["step"].item() for state in trainer.learner.optimizer.state.values()} == {4}


def test_flat_scoring_recomputes_the_old_log_probabilities():
    sampling = {"join": "reencode", "fork": "always"}
    exact, flat = (grpo(tiny.model(), sampling, scoring=way).step(1).metrics for way in ("exact", "flat"))
    assert (flat["logprob_gap"], flat["clip_share"]) == (None, 0)
    assert flat["loss"] == pytest.approx(exact["loss"], abs=1e-4)
    assert flat["grad_norm"] != pytest.approx(exact["grad_norm"], rel=1e-3)


@pytest.mark.parametrize(("mini_batches", "without_gradient"), [(1, 0), (2, 1)])
def test_flat_scoring_makes_a_pass_for_them_only_ahead_of_later_updates(mini_batches, without_gradient):
    model, gradients = tiny.model(), []
    settings = {"scoring": "flat", "mini_batches": mini_batches, "micro_batch_tokens": 9999}
    trainer = grpo(model, {"join": "reencode"}, reward=lambda trace, _: trace.sample, **settings)
    model.network.register_forward_hook(lambda _, inputs, scores: gradients.append(scores.requires_grad))
    trainer.step(1)
    assert gradients == [False] * without_gradient + [True] * mini_batches


@pytest.mark.parametrize(
    "settings",
    [
        {"average": "budget", "scale_advantages": False},
        {"average": "responses"},
        {"objective": "gspo"},
        {"objective": "cispo", "mask_truncated": True},
        {"overlong_tokens": 16, "overlong_penalty": 3.0},
    ],
    ids=str,
)
def test_each_option_weighs_the_responses_as_its_paper_says(settings):
    model = tiny.model()
    start = copy.deepcopy(model)
    report = grpo(model, reward=lambda trace, _: trace.sample**2, micro_batch_tokens=150, **settings).step(1)
    traces = report.rollouts
    assert {trace.finish for trace in traces} == {"stop", "length"}

    penalty = settings.get("overlong_penalty", 0)
    rewards = torch.tensor([t.sample**2 - penalty * max(t.total_tokens - 32, 0) / 16 for t in traces]).view(4, 4)
    advantages = rewards - rewards.mean(1, keepdim=True)
    weights = (
        advantages / rewards.std(1, keepdim=True) if "scale_advantages" not in settings else advantages
    ).flatten()
    examples = [scoring.as_sampled(trace) for trace in traces]
    lengths = torch.tensor([len(example.labels) for example in examples])
    counted = torch.tensor([trace.finish == "stop" or "mask_truncated" not in settings for trace in traces])
    if settings.get("average") == "budget":
        weights /= 16 * 48
    elif settings.get("average") == "responses" or settings.get("objective") == "gspo":
        weights /= 16 * lengths
    else:
        weights *= counted / lengths[counted].sum()
    plain = Learner(start, LearnerSettings(lr=1e-3, micro_batch_tokens=1), 20)
    plain.backward(examples, lambda scores, members: -weights[members[0]] * scores.sum(), 1)
    assert report.metrics["grad_norm"] == pytest.approx(plain.update(1)["grad_norm"], rel=1e-4)
    assert report.metrics["reward"] == pytest.approx(rewards.mean().item())


def test_dynamic_sampling_fills_the_batch_with_groups_that_have_a_signal():
    def step(**settings):
        def reward(trace, problem):
            return trace.sample * (problem.id in "01")

        return grpo(tiny.model(), reward=reward, **settings).step(1).metrics

    plain, filled = step(), step(dynamic_sampling=5)
    assert (filled["sampled_groups"], filled["trained_groups"]) == (8, 4)
    assert (filled["no_signal"], filled["reward"]) == (plain["no_signal"], plain["reward"])
    nothing = grpo(tiny.model(), reward=lambda *_: 1, dynamic_sampling=1, mini_batches=2).step(1).metrics
    assert (nothing["sampled_groups"], nothing["trained_groups"], nothing["grad_norm"]) == (8, 0, 0)


def test_an_entropy_bonus_raises_the_entropy():
    trainer = grpo(tiny.model(), {"min_tokens": 20, "max_tokens": 24}, reward=lambda *_: 0, entropy_bonus=1, lr=5e-3)
    found = [trainer.step(step).metrics["entropy"] for step in range(1, 13)]
    assert fmean(found[-3:]) > fmean(found[:2]) + 0.15


def test_a_stale_sampler_stops_the_run_before_any_update():
    model = tiny.model()
    trainer = grpo(model)
    model.for_sampling = tiny.model(seed=1).for_sampling
    before = model.fingerprint()
    with pytest.raises(AnabranchError, match="max_logprob_gap"):
        trainer.step(1)
    assert model.fingerprint() == before


def test_a_problem_that_comes_twice_in_a_batch_gets_new_samples():
    traces = grpo(tiny.model(), {"min_tokens": 20}, batch=9, samples=2).step(1).rollouts
    assert len({(trace.id, *trace.ids) for trace in traces}) == 18


def test_a_non_finite_loss_or_gradient_is_never_applied():
    model = tiny.model()
    examples = [scoring.as_sampled(trace) for trace in tiny.sample(model, tiny.requests(model, 1, 1))]
    learner, before = Learner(model, LearnerSettings(lr=1), 1), model.fingerprint()
    with pytest.raises(AnabranchError, match="problems 0"):
        learner.backward(examples, lambda scores, _: scores.sum() * torch.nan, 1)
    learner.backward(examples, lambda scores, _: (scores * 0).sqrt().sum(), 1)
    with pytest.raises(AnabranchError, match="not finite"):
        learner.update(1)
    assert model.fingerprint() == before


def test_the_gradient_is_clipped_after_its_norm_is_reported():
    model = tiny.model()
    examples = [scoring.as_sampled(trace) for trace in tiny.sample(model, tiny.requests(model, 1, 1))]
    learner = Learner(model, LearnerSettings(lr=1, max_grad_norm=0.5, betas=(0, 0.9)), 1)
    learner.backward(examples, lambda scores, _: scores.sum(), 1)
    assert learner.update(1)["grad_norm"] > 1
    applied = torch.cat([state["exp_avg"].flatten() for state in learner.optimizer.state.values()])
    assert applied.norm().item() == pytest.approx(0.5, rel=1e-4)


def sft(model, responses, max_length=1000, pack_tokens=None, **settings):
    stage = SftStage(**{"name": "sft", "kind": "sft", "data": "-", "lr": 1e-2, "steps": 60, "batch": 1} | settings)
    problems = [Problem(str(i), "1+2", response=response) for i, response in enumerate(responses)]
    spool = Corpus("sft", model.tokenizer, tiny.BARE, model.sampling, max_length).demonstrations(problems)
    return Sft(model, stage, spool, pack_tokens)


def test_demonstrations_in_one_pack_do_not_see_each_other():
    responses = ["12", "3456", "789+0"]
    packed, apart = (sft(tiny.model(), responses, **how).step(1).metrics for how in ({"pack_tokens": 99}, {"batch": 3}))
    assert packed["trained_tokens"] == apart["trained_tokens"] == 14
    assert (packed["loss"], packed["grad_norm"]) == pytest.approx((apart["loss"], apart["grad_norm"]), rel=1e-5)


def test_fp16_scales_the_loss_skips_an_overflow_and_then_follows_fp32():
    responses = ["12", "3456"]
    expected = sft(tiny.model(), responses, batch=2).step(1).metrics
    model = tiny.model(precision=torch.float16)
    trainer, before = sft(model, responses, batch=2), model.fingerprint()
    trainer.learner.scaler.load_state_dict(trainer.learner.scaler.state_dict() | {"scale": 2.0**22})
    assert (trainer.step(1).metrics["grad_norm"], model.fingerprint()) == (None, before)
    applied = next(row for step in range(2, 30) if (row := trainer.step(step).metrics)["grad_norm"] is not None)
    assert applied["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.02)
    assert (1 < applied["loss_scale"] < 2**22, model.fingerprint() != before) == (True, True)


def test_after_sft_under_reencode_a_stock_generate_closes_its_blocks_and_stops():
    text = "1<Parallel><Path>23</Path></Parallel>\n<Summary>4</Summary>5"
    model = tiny.model(words=tiny.tokenizer(pad_token="<|end|>"))
    model.sampling = model.sampling.replace(join="reencode")
    trainer = sft(model, [text])
    assert [trainer.step(step).metrics["loss"] for step in range(1, 61)][-1] < 0.1
    prompt = model.tokenizer.encode("1+2\n")
    found = tiny.stock(model).generate(
        torch.tensor([prompt]), max_new_tokens=30, eos_token_id=model.tokenizer.grammar.ends[0]
    )
    assert model.tokenizer.hf.decode(found[0, len(prompt) :]) == text + "<|end|>"


def test_unusable_demonstrations_are_dropped_and_counted(caplog):
    sft(tiny.model(), ["12", "<Path>", "1" * 50], max_length=40)
    assert "keeps 1 demonstrations and drops 2: 1 <Path> in the main chain; 1 longer than 40" in caplog.text
    with pytest.raises(AnabranchError, match="no usable demonstration"):
        sft(tiny.model(), ["1" * 50], max_length=40)
