from statistics import fmean

import pytest
import torch
from trainers import grpo

import tiny
from anabranch import AnabranchError
from anabranch.core import scoring
from anabranch.training import passes
from anabranch.training.rl import advantages


@pytest.mark.parametrize("flipped", [False, True])
def test_it_learns_to_earn_more_reward_and_the_opposite_with_the_advantage_flipped(flipped, monkeypatch):
    original = advantages.group_relative
    if flipped:
        monkeypatch.setattr(advantages, "group_relative", lambda group, **how: [-a for a in original(group, **how)])
    trainer = grpo(tiny.model(), lr=5e-3, samples=8, sampling={"min_tokens": 30, "max_tokens": 32})
    rows = [trainer.step(step).metrics for step in range(1, 21)]
    gain = fmean(row["reward"] for row in rows[-3:]) / fmean(row["reward"] for row in rows[:3])
    if flipped:
        assert gain < 1 / 2
    else:
        assert gain > 3
        assert max(row["logprob_gap"] for row in rows) < 1e-4


def standardised(rewards):
    deviations = rewards - rewards.mean(1, keepdim=True)
    return deviations / (rewards.std(1, keepdim=True) + 1e-6)


@pytest.mark.parametrize(("join", "way"), [("merge", "exact"), ("reencode", "exact"), ("reencode", "flat")])
def test_a_step_follows_the_token_mean_of_advantages_and_skipping_changes_nothing(join, way):
    def reward(trace, problem):
        return 1.25 if problem.id in "01" else trace.sample**2

    model, computed = tiny.model(), []
    sampling = {"join": join, "temperature": 0.6, "fork": "always"}
    trainer = grpo(model, sampling, reward=reward, scoring=way, micro_batch_tokens=150)
    model.network.register_forward_hook(lambda _, inputs, scores: computed.append(len(scores)))
    with tiny.recorded_gradients() as gradients:
        result = trainer.step(1)

    weights = standardised(torch.tensor([trace.reward for trace in result.rollouts]).view(4, 4)).flatten()
    examples = [scoring.as_sampled(trace, flat=way == "flat") for trace in result.rollouts]
    lengths = torch.tensor([len(example.labels) for example in examples])
    expected = tiny.plain_gradient(tiny.model(), examples, -weights / lengths.sum())
    assert tiny.relative_error(gradients[0], expected) < 1e-4
    assert (result.metrics["no_signal"], result.metrics["clip_share"]) == (0.5, 0)
    assert (result.metrics["logprob_gap"] is None) == (way == "flat")
    assert sum(computed) == lengths[weights != 0].sum()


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


@pytest.mark.parametrize(("mini_batches", "without_gradient"), [(1, 0), (2, 1)])
def test_flat_scoring_computes_old_logprobs_only_ahead_of_later_updates(mini_batches, without_gradient):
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
    trainer = grpo(tiny.model(), reward=lambda trace, _: trace.sample**2, micro_batch_tokens=150, **settings)
    with tiny.recorded_gradients() as gradients:
        result = trainer.step(1)
    traces = result.rollouts
    assert {trace.finish for trace in traces} == {"stop", "length"}

    penalty = settings.get("overlong_penalty", 0)
    rewards = torch.tensor([t.sample**2 - penalty * max(t.total_tokens - 32, 0) / 16 for t in traces]).view(4, 4)
    centred = rewards - rewards.mean(1, keepdim=True)
    weights = (centred if "scale_advantages" in settings else standardised(rewards)).flatten()
    examples = [scoring.as_sampled(trace) for trace in traces]
    lengths = torch.tensor([len(example.labels) for example in examples])
    counted = torch.tensor([trace.finish == "stop" or "mask_truncated" not in settings for trace in traces])
    if settings.get("average") == "budget":
        weights /= 16 * 48
    elif settings.get("average") == "responses" or settings.get("objective") == "gspo":
        weights /= 16 * lengths
    else:
        weights *= counted / lengths[counted].sum()
    assert tiny.relative_error(gradients[0], tiny.plain_gradient(tiny.model(), examples, -weights)) < 1e-4
    assert result.metrics["reward"] == pytest.approx(rewards.mean().item())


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


@pytest.mark.parametrize("objective", ["gspo", "clip"])
def test_in_half_precision_nothing_is_clipped_before_the_first_update(objective):
    """GSPO's range is narrower than the rounding between sampler and trainer."""
    trainer = grpo(tiny.model(precision=torch.bfloat16), objective=objective, clip_low=3e-4, clip_high=4e-4)
    metrics = trainer.step(1).metrics
    assert metrics["logprob_gap"] > 1e-3
    assert (metrics["clip_share"], metrics["capped_share"]) == (0, 0)


def test_under_lag_a_step_trains_on_what_the_weights_before_it_sampled_with_capped_weights():
    model = tiny.model()
    trainer = grpo(model, lag=1, lr=3e-2, importance_cap=1.2, reward=lambda trace, _: trace.sample)
    trainer.step(1)
    before = tiny.Model(tiny.stock(model), model.tokenizer.hf)
    with tiny.recorded_gradients() as gradients:
        result = trainer.step(2)
    examples = [scoring.as_sampled(trace) for trace in result.rollouts]
    sampled = [tiny.sampled_logprobs(trace) for trace in result.rollouts]
    torch.testing.assert_close(passes.score(tiny.model(), examples, 999), sampled, atol=1e-4, rtol=0)

    ratios = [(now - then).exp() for now, then in zip(passes.score(before, examples, 999), sampled, strict=True)]
    of_responses = standardised(torch.tensor([trace.reward for trace in result.rollouts]).view(4, 4)).flatten()
    weights = [
        -each * own.clamp(max=1.2) / sum(map(len, sampled)) for each, own in zip(of_responses, ratios, strict=True)
    ]
    assert tiny.relative_error(gradients[0], tiny.plain_gradient(before, examples, weights)) < 1e-4
    assert result.metrics["capped_share"] > 0.05
