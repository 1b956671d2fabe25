import math
import random

import pytest
import torch

from anabranch.training import losses
from anabranch.training.learner import learning_rate
from anabranch.training.order import batch_rows, fill_packs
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
