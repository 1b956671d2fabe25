import math
from dataclasses import replace
from fractions import Fraction
from itertools import combinations
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from trainers import grpo

import tiny
from anabranch import AnabranchError, Problem, Trace
from anabranch.core import scoring
from anabranch.functions.calling import UserFunction
from anabranch.training.rl import advantages
from anabranch.training.rl.pass_at_k import pass_at_k
from anabranch.training.settings import GrpoStage


def weighed(result):
    """What becomes of a function's result for two traces, each with three ids of which the second was forced."""
    trace = replace(Trace.of_text("", Problem("7", "")), ids=[5, 6, 7], logprobs=[-1.0, None, -2.0])
    traces = [replace(trace, sample=sample) for sample in range(2)]
    function = UserFunction(lambda _: result, "advantage", ("traces",))
    return [each.sampled_advantages for each in advantages.weigh(traces, function)]


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ([0.5, [1, 2, 3]], [[0.5, 0.5], [1, 3]]),
        ((True, Fraction(1, 2)), [[1, 1], [0.5, 0.5]]),
        (np.array([1, 2], dtype=np.float32), [[1, 1], [2, 2]]),
        (torch.arange(6).view(2, 3), [[0, 2], [3, 5]]),
        ([torch.tensor(1.0, requires_grad=True), np.array([1.0, 2.0, 3.0])], [[1, 1], [1, 3]]),
        ([[1, None, torch.tensor(2)], np.float32(3)], [[1, 2], [3, 3]]),
    ],
)
def test_an_advantage_is_one_number_or_one_for_each_id_and_skips_forced_tokens(result, expected):
    assert weighed(result) == expected


@pytest.mark.parametrize(
    ("result", "complaint"),
    [
        (None, "NoneType on problem 7; it must return a list of 2"),
        (torch.tensor(1.0), "a float on problem 7"),
        ({0: 1, 1: 2}, "a dict"),
        ("12", "a str"),
        ([1.0], "1 values"),
        ([1.0, math.nan], r"nan on problem 7 \(sample 1\)"),
        ([1.0, "2"], "'2'"),
        ([1.0, None], "None"),
        ([1j, 1], "1j"),
        ([10**400, 1], "finite number"),
        ([1e39, 1], "finite number"),
        (np.ones((2, 1)), "array of length 1 .* 3 ids"),
        ([[1, 2], 0], "forced ones included"),
        ([[1, 2, math.inf], 0], "inf for id 2 on problem 7"),
        ([[None, 2, 3], 0], "None for id 0"),
        (np.ones((2, 3, 1)), r"\[1.0\] for id 0"),
    ],
)
def test_any_other_result_is_refused_with_its_problem(result, complaint):
    with pytest.raises(AnabranchError, match=f"The advantage function returned .*{complaint}"):
        weighed(result)


@pytest.mark.parametrize("k", [1, 2, 5])
@pytest.mark.parametrize("right", range(7))
def test_pass_at_k_is_what_a_response_adds_to_the_subsets_that_it_is_in(k, right):
    rewards = [1.2] * right + [-1.0] * (6 - right)
    passes = {subset: min(subset) < right for subset in combinations(range(6), k)}
    expected = [fmean(passes[each] for each in passes if i in each) - fmean(passes.values()) for i in range(6)]
    found = pass_at_k([SimpleNamespace(reward=reward) for reward in rewards], k=k)
    assert found == pytest.approx(expected)
    assert any(found) == (0 < right <= 6 - k)


def test_under_pass_at_k_a_group_that_always_passes_has_no_signal_though_its_rewards_differ():
    def reward(trace, problem):
        return trace.sample % 4 < (1 if problem.id in "01" else 3)

    metrics = grpo(tiny.model(), reward=reward, advantage="pass-at-k", dynamic_sampling=3).step(1).metrics
    assert (metrics["no_signal"], metrics["sampled_groups"], metrics["trained_groups"]) == (0.5, 8, 4)


def test_a_users_advantage_reaches_each_token_and_teaches_with_equal_rewards(caplog):
    def by_role(trace):
        return [role.path - 0.25 * trace.reward for role in trace.token_roles]

    settings = {"reward": lambda *_: 2.0, "samples": 1, "dynamic_sampling": 2, "micro_batch_tokens": 100}
    trainer = grpo(tiny.model(), {"fork": "always"}, advantage=lambda traces: list(map(by_role, traces)), **settings)
    with tiny.recorded_gradients() as gradients:
        result = trainer.step(1)
    assert (result.metrics["no_signal"], result.metrics["sampled_groups"], caplog.text) == (0, 4, "")
    weights = [torch.tensor(by_role(trace))[[each is not None for each in trace.logprobs]] for trace in result.rollouts]
    tokens = sum(map(len, weights))
    examples = [scoring.as_sampled(trace) for trace in result.rollouts]
    expected = tiny.plain_gradient(tiny.model(), examples, [-each / tokens for each in weights])
    assert tiny.relative_error(gradients[0], expected) < 1e-4


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"advantage": "pass@k"}, "Did you mean 'pass-at-k'"),
        ({"objective": "ppo"}, "clip, gspo, cispo"),
        ({"advantage": "distill"}, "needs a teacher"),
        ({"teacher": "model"}, "no other advantage"),
        ({"samples": 1}, "at least 2"),
        ({"k": 2}, "k is for"),
        ({"advantage": "pass-at-k", "k": 8}, "less than samples"),
    ],
)
def test_settings_that_do_not_fit_the_advantage_are_refused(settings, complaint):
    with pytest.raises(AnabranchError, match=complaint):
        GrpoStage.parse({"name": "rl", "kind": "grpo", "data": "-", "lr": 1} | settings)
