import math
import random

import pytest
import torch

from anabranch.training.learner import learning_rate
from anabranch.training.order import batch_rows, fill_packs
from anabranch.training.rl import losses
from anabranch.training.settings import LearnerSettings


def test_advantages_are_standardised_and_exactly_zero_for_equal_rewards():
    assert losses.group_advantages([1, -1, -1, -1]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert losses.group_advantages([1.2] * 8) == [0.0] * 8


def test_clipping_has_separate_bounds_and_removes_only_the_gradient_that_goes_further():
    ratios = torch.tensor([1.25, 1.3, 0.7, 0.7, 1.3, 0.85])
    advantages = torch.tensor([1.0, 1.0, 1.0, -1.0, -1.0, -1.0])
    logprobs = ratios.log().requires_grad_()
    arguments = logprobs, torch.zeros(6), advantages, 0.2, 0.28
    loss = losses.clipped_policy_loss(*arguments)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-1.25, -1.28, -0.7, 0.8, 1.3, 0.85])
    assert logprobs.grad.tolist() == pytest.approx([-1.25, 0, -0.7, 0, 1.3, 0.85])
    assert torch.equal(losses.is_clipped(*arguments), logprobs.grad == 0)


def test_the_kl_estimate_is_unbiased():
    policy, reference = torch.tensor([0.7, 0.3]), torch.tensor([0.4, 0.6])
    expected = 0.7 * math.log(0.7 / 0.4) + 0.3 * math.log(0.3 / 0.6)
    assert (policy * losses.kl_estimate(policy.log(), reference.log())).sum().item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [3, 3, 3, 3]), ("linear", [3, 2.5, 2, 1.5]), ("cosine", [3, 2.7071, 2, 1.2929])],
)
def test_schedules(schedule, expected):
    settings = LearnerSettings(lr=3, min_lr=1, warmup=1 / 3, schedule=schedule)
    assert [learning_rate(settings, step, 6) for step in range(1, 7)] == pytest.approx([1.5, 3, *expected], abs=1e-4)


def test_each_epoch_has_every_row_once_in_a_new_order():
    rows = [row for step in range(1, 6) for row in batch_rows(10, 4, step, "seed")]
    assert sorted(rows[:10]) == sorted(rows[10:]) == list(range(10))
    assert rows[:10] != rows[10:]


def test_packs_hold_every_row_once_within_the_budget_and_are_nearly_full():
    lengths = random.Random(0).choices(range(1, 700), k=2000)
    packs = fill_packs(lengths, 1000, "seed")
    assert sorted(row for pack in packs for row in pack) == list(range(2000))
    assert max(sum(lengths[row] for row in pack) for pack in packs) <= 1000
    assert sum(lengths) / (1000 * len(packs)) > 0.93


def test_unscaled_advantages_and_the_overlong_ramp():
    assert losses.group_advantages([1, -1, -1, -1], scaled=False) == [1.5, -0.5, -0.5, -0.5]
    assert [losses.overlong(tokens, 100, 20) for tokens in (5, 80, 85, 100)] == [0, 0, 0.25, 1]


def test_gspo_clips_whole_responses_by_their_geometric_mean_ratio():
    logprobs = torch.tensor([2.0, 0.5, 1.21, 1.5, 1.5]).log().requires_grad_()
    loss, clipped = losses.policy_loss("gspo", logprobs, torch.zeros(5), torch.ones(5), [3, 2], 0.2, 0.2)
    (loss / losses.response_lengths([3, 2], loss)).sum().backward()
    ratio = 1.21 ** (1 / 3)
    assert loss.tolist() == pytest.approx([-ratio] * 3 + [-1.2] * 2)
    assert logprobs.grad.tolist() == pytest.approx([-ratio / 3] * 3 + [0, 0])
    assert clipped.tolist() == [False] * 3 + [True] * 2


def test_cispo_clips_the_weight_and_keeps_every_gradient():
    logprobs = torch.tensor([3.0, 1.1, 0.1]).log().requires_grad_()
    loss, clipped = losses.policy_loss("cispo", logprobs, torch.zeros(3), torch.tensor([1.0, 1, -2]), [3], 1.0, 0.5)
    loss.sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([-1.5, -1.1, 0.2])
    assert clipped.tolist() == [True, False, False]


@pytest.mark.parametrize("baseline", [0.0, 1.3])
def test_the_entropy_loss_has_the_entropys_gradient_on_average(baseline):
    logits = torch.tensor([0.3, -1.0, 2.0], requires_grad=True)
    (expected,) = torch.autograd.grad(-torch.distributions.Categorical(logits=logits).entropy(), logits)
    logprobs = logits.log_softmax(0)
    (found,) = torch.autograd.grad((logprobs.detach().exp() * losses.entropy_loss(logprobs, baseline)).sum(), logits)
    torch.testing.assert_close(found, expected)


def test_importance_weights_are_the_ratio_up_to_the_cap():
    trainer, sampler = torch.tensor([0.1, 0.3, 0.9]).log(), torch.tensor([0.2, 0.2, 0.1]).log()
    assert losses.importance_weights(trainer, sampler, 2).tolist() == pytest.approx([0.5, 1.5, 2])
