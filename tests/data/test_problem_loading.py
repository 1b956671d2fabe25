"""What each use keeps of a data set, and that whatever it leaves out is counted."""

from itertools import product

import pytest

from anabranch.core.problem import Problem
from anabranch.data import Data, load_demonstrations, load_problems, read_problems
from anabranch.data.overlap import NearDuplicateIndex
from anabranch.errors import AnabranchError

STORY = (
    "A ferry leaves the island every $45$ minutes and a bus leaves the harbour every $20$ minutes, starting together "
    "at dawn. A traveller reaches the harbour at a random moment of the day and takes whichever leaves first. "
    "What is the chance that she waits for under $5$ minutes?"
)


def rows(*pairs, **columns):
    return [{"problem": text, "answer": answer, **columns} for text, answer in pairs]


def texts(problems):
    return [problem.text for problem in problems]


def test_each_problem_comes_once_and_conflicts_go(caplog):
    source = rows(("a", "025"), ("b", 1), ("a", 25.0), ("b", 2), ("b", 1), ("c", "1,250"), ("c", 1250))
    assert texts(load_problems(source)) == ["a", "c"]
    assert "7 rows hold 3 distinct problems" in caplog.text
    assert "left out 1 problem with conflicting golds: row 4 has '2' after '1'" in caplog.text
    assert len(list(read_problems(source))) == 7


def test_the_limit_counts_what_remains_even_when_a_conflict_comes_later():
    source = rows(("a", 1), ("b", 1), ("b", 1), ("c", 1), ("d", 1), ("a", 2))
    assert texts(load_problems(Data(source=source, limit=2))) == ["b", "c"]


def test_benchmarks_are_apart_and_ids_are_unique():
    source = rows(("a", 1), data_source="x", id="7") + rows(("a", 2), ("b", 1), data_source="y", id="7")
    problems = load_problems([*source, *rows(("c", 1), id="7-2")])
    assert [problem.benchmark for problem in problems] == ["x", "y", "y", None]
    assert [problem.id for problem in problems] == ["7", "7-3", "7-4", "7-2"]


def test_rows_that_cannot_be_graded_are_named(caplog):
    source = rows(("a", 1), ("b", None), ("c", r"\frac{1}{"), (" ", 4))
    assert texts(load_problems(source)) == ["a"]
    assert "1 row with no gold answer: row 2" in caplog.text
    assert "1 row with an unreadable gold: row 3" in caplog.text
    assert "1 row with an empty problem: row 4" in caplog.text
    assert texts(load_problems(source, need_answer=False)) == ["a", "b", "c"]


def test_a_repeat_supplies_a_missing_gold():
    assert load_problems(rows(("a", None), ("a", 1)), need_answer=False)[0].answer == "1"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "has no rows"),
        ([{"problem": "a", "result": 1}], "no row has a gold.*Its columns: problem, result.*--answer-column"),
        (rows(("a", 1), ("a", 2)), "none of its 2 rows is left"),
        (rows(("", 1)), "empty in every row"),
    ],
)
def test_nothing_left_is_an_error(source, message):
    with pytest.raises(AnabranchError, match=message):
        load_problems(source)


def test_a_holdout_puts_each_problem_on_one_side_in_every_stage(caplog):
    caplog.set_level("INFO", "anabranch")
    source = rows(*((f"problem {i}", i) for i in range(1000)), response="working")
    data = Data(source=source, holdout=0.2)
    train, held = texts(load_problems(data, purpose="train")), texts(load_problems(data, purpose="eval"))
    assert sorted(train + held) == sorted(row["problem"] for row in source)
    assert 160 < len(held) < 240
    assert f"{len(held)} rows of 1,000 held out for evaluation" in caplog.text
    assert f"{len(train)} rows of 1,000 left for training" in caplog.text
    assert texts(load_demonstrations(data)) == train
    respaced = [row | {"problem": row["problem"].replace(" ", "\n ")} for row in source[::-1]]
    assert [" ".join(text.split()) for text in texts(load_problems(data.replace(source=respaced)))] == held[::-1]


def test_demonstrations_keep_repeats_and_need_no_gold(caplog):
    source = [{"problem": "a", "response": response} for response in ("x", None, "x", "", "z")]
    assert [problem.response for problem in load_demonstrations(Data(source=source, limit=3))] == ["x", "x", ""]
    assert "1 row with no response: row 2" in caplog.text
    assert "1 row whose response is empty: row 4" in caplog.text
    with pytest.raises(AnabranchError, match=r"no row has a response.*--response-column"):
        load_demonstrations(rows(("a", 1)))


@pytest.mark.parametrize("load", [load_problems, load_demonstrations])
def test_evaluation_problems_draw_a_warning_or_are_removed(load, caplog):
    data = Data(source=rows((STORY.replace("$", ""), 1), ("a", 1), ("b", 1), response="working"), limit=2)
    avoid = [Problem("0", STORY)]
    assert len(load(data, avoid=avoid)) == 2
    assert "holds 1 near-duplicate of evaluation problems" in caplog.text
    assert texts(load(data.replace(decontaminate=True), avoid=avoid)) == ["a", "b"]
    assert "removed 1 near-duplicate" in caplog.text


@pytest.mark.parametrize(
    ("text", "repeats"),
    [
        (STORY.upper(), True),
        (STORY.replace("$45$", r"\( 45 \)").replace(". ", ".\n\n"), True),
        (STORY + " The answer is a fraction m/n with gcd(m, n) = 1. Find m + n.", True),
        (STORY.partition("What")[0] + "Find the probability that her wait is less than five minutes.", True),
        (STORY.replace("45", "30"), False),
        (STORY.replace("45", "x").replace("20", "45").replace("x", "20"), False),
        ("What is the chance that a ferry with 45 seats, 20 of them taken, has 5 free in a row?", False),
    ],
)
def test_near_duplicates(text, repeats):
    assert NearDuplicateIndex(["Unrelated.", STORY]).matches(text) == ([1] if repeats else [])


@pytest.mark.parametrize(
    "template", ["{}+{}+{}", "{} {} {}", "Add up the three numbers {}, {} and {}, and say the sum."]
)
def test_generated_problems_that_differ_in_a_number_or_in_order_are_distinct(template):
    everything = [template.format(*terms) for terms in product((1, 2, 3, 11, 12, 23), repeat=3)]
    for held in (everything[::5], everything[7:9]):
        overlap = NearDuplicateIndex(held)
        assert [text for text in everything if overlap.matches(text)] == held
