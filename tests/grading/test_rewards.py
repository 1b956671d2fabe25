import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from anabranch import AnabranchError, Problem
from anabranch.grading.rewards import Reward, RewardError
from anabranch.training.settings import GrpoStage

PROBLEM = Problem("p7", "x", extra={"weight": 3})


def trace(correct=True, block=True):
    return SimpleNamespace(correct=correct, spans=[0] * block, extracted="1", sample=0, text="abcd")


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
    found = [Reward(name)(trace(correct, block), PROBLEM) for correct in (True, False) for block in (True, False)]
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("correct", "critical", "expected"),
    [(True, 100, 1), (True, 90, 1.05), (True, 80, 1.1), (True, 9, 1.1), (False, 9, 0)],
)
def test_the_latency_bonus_is_capped_and_only_for_right_answers(correct, critical, expected):
    response = SimpleNamespace(correct=correct, total_tokens=100, critical_tokens=critical)
    assert Reward("latency")(response, PROBLEM) == pytest.approx(expected)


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
    return [step for step in range(1, steps + 1) if Reward(setting)(trace(), PROBLEM, step) == 1.2]


def test_schedules():
    assert tiered_steps("alternating", 25) == [9, 10, 19, 20]
    assert tiered_steps("scaffold", 300) == tiered_steps("alternating", 200)
    assert tiered_steps([{"reward": "accuracy", "steps": 2}, {"reward": "tiered"}], 5) == [3, 4, 5]


def test_a_function_from_a_file_needs_no_gold(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def length(trace, problem):\n    return len(trace.text) * problem.extra['weight']"
    )
    reward = Reward(f"{tmp_path}/mine.py:length")
    assert (reward(trace(), PROBLEM), reward.needs_answer, Reward("scaffold").needs_answer) == (12, False, True)
    for setting, message in [(f"{tmp_path}/mine.py:lenght", "length"), ("no.py:f", "not exist"), ("teired", "tiered")]:
        with pytest.raises(AnabranchError, match=message):
            Reward(setting)


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda *_: 1 / 0, "raised ZeroDivisionError"),
        (lambda *_: float("nan"), "returned nan"),
        (lambda *_: None, "returned None"),
        (lambda *_: threading.Event().wait(30), "took more than"),
    ],
)
def test_a_faulty_function_names_the_problem(function, message, in_thread):
    reward = Reward(function, timeout=0.2 if "took" in message else 30)
    with pytest.raises(RewardError, match=f"{message}.* p7"), ThreadPoolExecutor(1) as pool:
        pool.submit(reward, trace(), PROBLEM).result() if in_thread else reward(trace(), PROBLEM)
