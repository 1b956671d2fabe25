import math
from types import SimpleNamespace

import pytest
import torch

from anabranch.training.rl import advantages, losses


def inputs(ratios, advantages, lengths=None):
    zeros = torch.zeros(len(ratios))
    logprobs = torch.tensor(ratios).log()
    return losses.LossInputs(
        logprobs=logprobs.clone().requires_grad_(),
        old_logprobs=zeros,
        reference_logprobs=None,
        sampler_logprobs=zeros,
        trainer_logprobs=logprobs,
        advantages=torch.tensor(advantages),
        lengths=lengths or [len(ratios)],
        traces=[],
    )


def test_advantages_are_standardised_and_exactly_zero_for_equal_rewards():
    group = [SimpleNamespace(reward=reward) for reward in (3, -1, -1, -1)]
    assert advantages.group_relative(group) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert advantages.group_relative(group, scaled=False) == [3, -1, -1, -1]
    assert advantages.group_relative([SimpleNamespace(reward=1.2)] * 8) == [0.0] * 8


def test_clipping_has_separate_bounds_and_removes_only_the_gradient_that_goes_further():
    batch = inputs([1.25, 1.3, 0.7, 0.7, 1.3, 0.85], [1.0, 1.0, 1.0, -1.0, -1.0, -1.0])
    loss = losses.clip(batch, 0.2, 0.28)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-1.25, -1.28, -0.7, 0.8, 1.3, 0.85])
    assert batch.logprobs.grad.tolist() == pytest.approx([-1.25, 0, -0.7, 0, 1.3, 0.85])
    assert torch.equal(losses.is_clipped("clip", batch, 0.2, 0.28), batch.logprobs.grad == 0)


def test_the_kl_estimate_is_unbiased():
    policy, reference = torch.tensor([0.7, 0.3]), torch.tensor([0.4, 0.6])
    expected = 0.7 * math.log(0.7 / 0.4) + 0.3 * math.log(0.3 / 0.6)
    assert (policy * losses.kl_estimate(policy.log(), reference.log())).sum().item() == pytest.approx(expected)


def test_gspo_clips_whole_responses_by_their_geometric_mean_ratio():
    batch = inputs([2.0, 0.5, 1.21, 1.5, 1.5], [1.0] * 5, lengths=[3, 2])
    loss = losses.gspo(batch, 0.2, 0.2)
    (loss / losses.response_lengths(batch)).sum().backward()
    ratio = 1.21 ** (1 / 3)
    assert loss.tolist() == pytest.approx([-ratio] * 3 + [-1.2] * 2)
    assert batch.logprobs.grad.tolist() == pytest.approx([-ratio / 3] * 3 + [0, 0])
    assert losses.is_clipped("gspo", batch, 0.2, 0.2).tolist() == [False] * 3 + [True] * 2


def test_cispo_clips_the_weight_and_keeps_every_gradient():
    batch = inputs([3.0, 1.1, 0.1], [1.0, 1.0, -2.0])
    losses.cispo(batch, 1.0, 0.5).sum().backward()
    assert batch.logprobs.grad.tolist() == pytest.approx([-1.5, -1.1, 0.2])
    assert losses.is_clipped("cispo", batch, 1.0, 0.5).tolist() == [True, False, False]


@pytest.mark.parametrize("baseline", [0.0, 1.3])
def test_the_entropy_loss_has_the_entropys_gradient_on_average(baseline):
    logits = torch.tensor([0.3, -1.0, 2.0], requires_grad=True)
    (expected,) = torch.autograd.grad(-torch.distributions.Categorical(logits=logits).entropy(), logits)
    logprobs = logits.log_softmax(0)
    (found,) = torch.autograd.grad((logprobs.detach().exp() * losses.entropy_loss(logprobs, baseline)).sum(), logits)
    torch.testing.assert_close(found, expected)


def test_importance_weights_are_the_ratio_up_to_the_cap():
    assert losses.importance_weights(inputs([0.5, 1.5, 9.0], [0.0] * 3), 2).tolist() == pytest.approx([0.5, 1.5, 2])


@pytest.mark.parametrize("term", ["kl", *losses.OBJECTIVES])
@pytest.mark.parametrize("advantage", [-1.0, 1.0])
@pytest.mark.parametrize("move", [-500.0, 500.0])
def test_a_token_that_moved_very_far_has_a_finite_loss_and_is_pulled_back(term, advantage, move):
    logprobs, before = torch.tensor([-500.0 + move], requires_grad=True), torch.tensor([-500.0])
    others = dict.fromkeys(["old_logprobs", "reference_logprobs", "sampler_logprobs", "trainer_logprobs"], before)
    batch = losses.LossInputs(logprobs=logprobs, advantages=torch.tensor([advantage]), lengths=[1], traces=[], **others)
    loss = losses.kl_estimate(logprobs, before) if term == "kl" else losses.OBJECTIVES[term](batch, 0.2, 0.2)
    loss.backward()
    assert loss.isfinite() and logprobs.grad.isfinite()
    if term == "kl" or (move > 0 > advantage):
        assert logprobs.grad * move > 0
