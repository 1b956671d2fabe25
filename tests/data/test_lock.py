import re
from collections import Counter, defaultdict
from functools import reduce

import pytest

from anabranch.core import markup
from anabranch.data.tasks import lock


def checksum(digits):
    return reduce(lambda row, column: lock._TABLE[int(row)][int(column)], digits)


def test_each_problem_has_one_answer_which_fits_its_hint_and_no_code_is_in_two_splits():
    rows = [row for split in ("train", "validation", "test") for row in lock.rows(None, split)]
    for row in rows:
        rest, hint = row["problem"][1:].split()
        assert [digit for digit in "0123456789" if checksum(digit + rest) == "0"] == [row["answer"]]
        assert hint == ["even", "odd"][int(row["answer"]) % 2]
    assert len({row["problem"] for row in rows}) == len(rows)
    assert Counter(row["answer"] for row in rows) == dict.fromkeys("12345678", 1000)


def test_the_result_of_a_wrong_try_does_not_give_the_answer_away():
    answers = defaultdict(Counter)
    for row in lock.rows(None, "train"):
        rest, hint = row["problem"][1:].split()
        for digit in {"odd": "1357", "even": "2468"}[hint]:
            if digit != row["answer"]:
                answers[digit, checksum(digit + rest)][row["answer"]] += 1
    best_guesses = sum(max(counts.values()) for counts in answers.values())
    # A guess among the three digits that are left is right a third of the time.
    assert best_guesses / sum(counts.total() for counts in answers.values()) < 0.4


# Blind demonstrations try 2.5 of 8 digits on average, or 2, or 4 that may repeat.
FINDS = {"planned": 2.5 / 8, "sequential-2": 2 / 8, "unplanned": 1 - (7 / 8) ** 4, "ideal": 1}


@pytest.mark.parametrize("config", FINDS)
def test_demonstrations_are_truthful_and_all_but_the_ideal_ones_are_blind(config):
    rows = list(lock.rows(config, "train"))
    for row in rows[:300]:
        markup.parse(row["response"], plans=True)
        assert all(checksum(pair) == result for pair, result in re.findall(r"(\d+)>(\d+)", row["response"]))
        assert "yes" not in row["response"] or row["response"].endswith(f"Final Answer: {row['answer']}")
    assert sum("yes" in row["response"] for row in rows) / len(rows) == pytest.approx(FINDS[config], abs=0.015)
