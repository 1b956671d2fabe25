from functools import partial
from types import SimpleNamespace

import numpy
import pytest
import torch

from anabranch import AnabranchError, Problem
from anabranch.grading.rewards import Reward, main_function
from anabranch.training.settings import GrpoStage

PROBLEM = Problem("p7", "x", extra={"weight": 3})
stand_in = partial(SimpleNamespace, environment_reward=None)


def trace(correct=True, block=True):
    return stand_in(correct=correct, blocks=[0] * block, extracted="1", sample=0, text="abcd")


def reward_of(setting, response, step=1):
    return Reward(setting)([response], [PROBLEM], step)[0].total


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("accuracy", [1, 1, -1, -1]),
        ("parallel-accuracy", [1, -1, -1, -1]),
        ("tiered", [1.2, 1, -1, -1]),
        ("parallel-only", [1, -1, 1, -1]),
        ("shaped", [1.4, 1.2, -0.6, -0.8]),
    ],
)
def test_rules(name, expected):
    found = [reward_of(name, trace(correct, block)) for correct in (True, False) for block in (True, False)]
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("correct", "critical", "expected"),
    [(True, 100, 1), (True, 90, 1.05), (True, 80, 1.1), (True, 9, 1.1), (False, 9, 0)],
)
def test_the_latency_bonus_is_capped_and_only_for_right_answers(correct, critical, expected):
    response = stand_in(correct=correct, total_tokens=100, critical_tokens=critical)
    assert reward_of("latency", response) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "scaled"),
    [
        ({"reward": "tiered"}, True),
        ({"reward": "latency"}, False),
        ({"reward": [{"reward": "accuracy", "steps": 2}, {"reward": "latency"}]}, False),
        ({"reward": "latency", "scale_advantages": True}, True),
    ],
)
def test_latency_leaves_advantages_unscaled_unless_asked(settings, scaled):
    stage = GrpoStage.parse({"name": "rl", "kind": "grpo", "data": "parts", "lr": 1, **settings})
    assert stage.scale_advantages is stage.replace(lr=2).scale_advantages is scaled


def tiered_steps(setting, steps):
    return [step for step in range(1, steps + 1) if reward_of(setting, trace(), step) == 1.2]


def test_schedules():
    assert tiered_steps("alternating", 25) == [9, 10, 19, 20]
    assert tiered_steps("scaffold", 300) == tiered_steps("alternating", 200)
    assert tiered_steps([{"reward": "accuracy", "steps": 2}, {"reward": "tiered"}], 5) == [3, 4, 5]


def test_a_function_from_a_file_needs_no_gold(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def length(trace, problem):\n    return len(trace.text) * problem.extra['weight']"
    )
    mine = f"{tmp_path}/mine.py:length"
    assert (reward_of(mine, trace()), Reward(mine).needs_verdict, Reward("scaffold").needs_verdict) == (12, False, True)
    for setting, message in [(f"{tmp_path}/mine.py:lenght", "length"), ("no.py:f", "not exist"), ("teired", "tiered")]:
        with pytest.raises(AnabranchError, match=message):
            Reward(setting)


def test_one_function_stands_for_a_schedule_in_an_evaluation():
    ending = GrpoStage(
        name="a", kind="grpo", data="-", lr=1, reward=[{"reward": "shaped", "steps": 2}, {"reward": len}]
    )
    assert [main_function(each) for each in ("alternating", "scaffold", ending.reward)] == ["accuracy", "accuracy", len]


@pytest.mark.parametrize("result", [2, 2.0, numpy.float32(2), torch.tensor(2.0), {"a": True, "b": numpy.int64(1)}])
def test_any_one_number_is_a_reward_and_a_dict_is_summed(result):
    [value] = Reward(lambda *_: result)([trace()], [PROBLEM])
    assert value == (2, {"a": 1, "b": 1} if isinstance(result, dict) else {})


@pytest.mark.parametrize(
    "result", [float("nan"), None, "1", [1.0], numpy.ones(2), torch.ones(2), 1j, 10**999, {}, {"a": float("inf")}]
)
def test_any_other_result_names_the_problem(result):
    with pytest.raises(AnabranchError, match=r"returned .* on problem p7 .*finite number"):
        reward_of(lambda *_: result, trace())


@pytest.mark.parametrize(
    ("name", "correct", "critical", "expected"),
    [("cutoff:100", True, 100, 1), ("cutoff:100", True, 150, 0.5), ("cutoff:100:0.1", False, 105, -1.5)],
)
def test_the_cutoff_reward_charges_for_critical_tokens_past_it(name, correct, critical, expected):
    assert reward_of([{"reward": name}], stand_in(correct=correct, critical_tokens=critical)) == expected


@pytest.mark.parametrize("name", ["cutoff", "cutoff:0", "cutoff:10:much"])
def test_a_cutoff_needs_its_numbers(name):
    with pytest.raises(AnabranchError, match="cutoff:TOKENS:COST"):
        Reward(name)
