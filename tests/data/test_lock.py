import re

import pytest

from anabranch.core import markup
from anabranch.data.tasks import lock


def test_each_problem_has_one_answer_within_two_clicks_and_no_code_is_in_two_splits():
    codes = []
    for split in ("train", "validation", "test"):
        rows = list(lock.rows(None, split))
        for row in rows[:300]:
            assert [digit for digit in "0123456789" if int(digit + row["problem"][1:]) % 11 == 0] == [row["answer"]]
            assert (int(row["answer"]) - int(row["problem"][0])) % 10 in (1, 2, 8, 9)
        codes += {row["problem"][1:] for row in rows}
    assert len(codes) == len(set(codes)) == 9091


@pytest.mark.parametrize(
    ("config", "found"), [("planned", 0.25), ("sequential", 0.25), ("unplanned", 0.34), ("ideal", 1)]
)
def test_demonstrations_are_truthful_and_all_but_the_ideal_ones_are_blind(config, found):
    rows = list(lock.rows(config, "validation"))
    for row in rows[:300]:
        markup.parse(row["response"], plans=True)
        assert all(int(part) % 11 == int(left) for part, left in re.findall(r"(\d+)>(\d+)", row["response"]))
        assert set(re.findall(r"yes (\d)", row["response"])) <= {row["answer"]}
    assert sum("yes" in row["response"] for row in rows) / len(rows) == pytest.approx(found, abs=0.03)
