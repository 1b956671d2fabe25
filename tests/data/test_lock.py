import re
from collections import Counter

import pytest

from anabranch.core import markup
from anabranch.data.tasks import lock


def test_each_problem_has_one_answer_which_fits_its_hint_and_no_code_is_in_two_splits():
    rows = [row for split in ("train", "validation", "test") for row in lock.rows(None, split)]
    for row in rows:
        rest, hint = row["problem"][1:].split()
        assert [digit for digit in "0123456789" if int(digit + rest) % 11 == 0] == [row["answer"]]
        assert hint == ["even", "odd"][int(row["answer"]) % 2]
    assert len({row["problem"] for row in rows}) == len(rows)
    assert Counter(row["answer"] for row in rows) == pytest.approx(dict.fromkeys("12345678", 909), abs=1)


# Blind demonstrations try 2.5 of 8 digits on average, or 2, or 4 that may repeat.
FINDS = {"planned": 2.5 / 8, "sequential-2": 2 / 8, "unplanned": 1 - (7 / 8) ** 4, "ideal": 1}


@pytest.mark.parametrize("config", FINDS)
def test_demonstrations_are_truthful_and_all_but_the_ideal_ones_are_blind(config):
    rows = list(lock.rows(config, "train"))
    for row in rows[:300]:
        markup.parse(row["response"], plans=True)
        assert all(int(part) % 11 == int(left) for part, left in re.findall(r"(\d+)>(\d+)", row["response"]))
        assert "yes" not in row["response"] or row["response"].endswith(f"Final Answer: {row['answer']}")
    assert sum("yes" in row["response"] for row in rows) / len(rows) == pytest.approx(FINDS[config], abs=0.015)
