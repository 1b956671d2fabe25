from statistics import stdev

import made_up
import pytest

from anabranch import Score
from anabranch.cli import display
from anabranch.evaluation.scores import average, score

REWARDS = [-3.0, 0.5, 2.0, 7.0, 1.0]


def rewarded(samples):
    return score(
        "sums", [made_up.trace(p, s, reward=reward) for p, reward in enumerate(REWARDS) for s in range(samples)]
    )


def test_a_mean_reward_has_an_interval_over_problems(capsys):
    found = rewarded(samples=8)
    assert found.reward == found.reward_interval.value == 1.5
    assert found.reward_interval.error == pytest.approx(stdev(REWARDS) / 5**0.5)
    assert found.reward_interval == rewarded(samples=1).reward_interval
    assert average([found, found]).reward_interval.error == pytest.approx(found.reward_interval.error / 2**0.5)
    display.show_scores([found])
    display.show_stages({"rl": [found]}, rewards={})
    assert capsys.readouterr().out.count("1.500 (-2.977 to 5.977)") == 2


def test_a_row_keeps_the_interval_and_may_lack_it():
    found = rewarded(samples=1)
    row = found.to_row()
    assert (row["reward"], row["reward_low"], row["reward_high"], row["reward_error"]) == found.reward_interval
    assert Score.from_row(row) == found
    earlier = Score.from_row({key: value for key, value in row.items() if not key.startswith("reward_")})
    assert (earlier.reward, earlier.reward_interval, earlier.to_row()["reward"]) == (1.5, None, 1.5)
    assert average([earlier, found]).reward_interval is None


def test_the_answer_key_decides_which_answers_vote_together():
    ballots = [
        (r"\dfrac{1}{2}", "wrong"),
        ("1/2", "wrong"),
        (r"\frac{1}{2}", "wrong"),
        ("7", "correct"),
        (" 7", "correct"),
    ]
    traces = [made_up.trace(0, i, extracted=answer, verdict=verdict) for i, (answer, verdict) in enumerate(ballots)]
    assert score("sums", traces).majority.value == 0
    assert score("sums", traces, answer_key=str.strip).majority.value == 1
