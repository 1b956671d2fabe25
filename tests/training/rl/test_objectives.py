import sys
import time
from contextlib import suppress

import pytest
import torch
from trainers import grpo

import tiny
from anabranch.core import scoring
from anabranch.training.step import BeforeUpdate


def test_a_users_objective_gets_the_responses_that_have_no_advantage(caplog):
    def imitate(batch):
        assert batch.reference_logprobs is None and not batch.advantages.any()
        assert batch.lengths == [len(tiny.sampled_logprobs(trace)) for trace in batch.traces]
        batch.lengths.clear()
        return batch.logprobs.neg_()  # Neither change may reach the trainer's own values.

    settings = {"reward": lambda *_: 1.0, "average": "responses", "micro_batch_tokens": 100}
    with tiny.recorded_gradients() as gradients:
        result = grpo(tiny.model(), objective=imitate, **settings).step(1)
    examples = [scoring.as_sampled(trace) for trace in result.rollouts]
    expected = tiny.plain_gradient(tiny.model(), examples, [-1 / 16 / len(each.labels) for each in examples])
    assert tiny.relative_error(gradients[0], expected) < 1e-5
    assert result.metrics["clip_share"] is None
    assert "only advantages of 0" in caplog.text and "taught nothing" not in caplog.text


def test_with_a_reference_an_objective_can_restate_the_kl_penalty():
    def penalised(batch):
        difference = batch.reference_logprobs - batch.logprobs
        return -batch.advantages * batch.logprobs + 0.5 * (difference.exp() - 1 - difference)

    with tiny.recorded_gradients() as gradients:
        for settings in ({"kl": 0.5}, {"objective": penalised, "reference": True}):
            trainer = grpo(model := tiny.model(), **settings)
            model.network.transformer.model.norm.weight.data *= 0.5
            assert trainer.step(1).metrics["kl"] > 0.05
    assert tiny.relative_error(*gradients) < 1e-5


def changed_after_use(batch):
    return batch.logprobs.exp().add_(1)


def nan_in_one_response(batch):
    is_odd = [(trace.id, trace.sample) == ("2", 1) for trace in batch.traces]
    return batch.logprobs.where(~torch.tensor(is_odd).repeat_interleave(torch.tensor(batch.lengths)), torch.nan)


@pytest.mark.parametrize(
    ("objective", "complaint"),
    [
        (lambda batch: batch.logprobs.mean(), r"shape \(\) on the micro-batch with problems .* one for each token"),
        (lambda batch: batch.logprobs[:, None], r"shape \(\d+, 1\)"),
        (lambda batch: batch.logprobs.tolist(), "a list"),
        (lambda batch: batch.old_logprobs.numpy(), "a ndarray"),
        (lambda batch: batch.old_logprobs, "without a gradient"),
        (lambda batch: batch.logprobs.detach().requires_grad_(), "without a gradient"),
        (nan_in_one_response, r"a loss of nan on problem 2 \(sample 1\)"),
        (lambda batch: (batch.logprobs - batch.logprobs.detach()).sqrt(), "a gradient of inf on problem"),
        (changed_after_use, "backward pass raised"),
        (lambda batch: batch.rewards, r"raised AttributeError(?s:.*)test_objectives.py, line \d+"),
        (lambda batch: sys.exit(3), r"sys.exit\(3\)"),
    ],
)
def test_a_faulty_objective_stops_the_step_before_any_update(objective, complaint):
    trainer = grpo(model := tiny.model(), {"max_tokens": 8}, objective=objective)
    before = model.fingerprint()
    with pytest.raises(BeforeUpdate, match=f"The objective function .*{complaint}"):
        trainer.step(1)
    assert model.fingerprint() == before


@pytest.mark.parametrize("key", ["advantage", "objective"])
def test_a_function_that_never_returns_stops_the_step_though_it_catches_everything(key):
    def stubborn(_):
        while True:
            with suppress(BaseException):
                time.sleep(10)

    trainer = grpo(tiny.model(), {"max_tokens": 8}, reward="parallel-only", reward_timeout=0.1, **{key: stubborn})
    with pytest.raises(BeforeUpdate, match=f"The {key} function took more than reward_timeout = 0.1 s on"):
        trainer.step(1)
