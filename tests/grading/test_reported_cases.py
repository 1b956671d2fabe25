import json

import pytest

from anabranch.grading import grade


def rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize(
    ("name", "size", "may_reject"),
    [
        ("capable_responses", 435, 0),
        ("real_responses", 6417, 1),
        ("edge_cases", 93, 0),
        ("reported_cases", 109, 0),
        ("more_cases", 45, 0),
    ],
)
def test_no_wrong_response_is_accepted_and_few_right_ones_are_rejected(real_data, name, size, may_reject):
    cases = rows(real_data / f"grading/{name}.jsonl")
    assert len(cases) == size
    misses = [
        case
        for case in cases
        if not case.get("either")
        and (grade(case["response"], case["gold"], case.get("problem")).verdict == "correct") != case["correct"]
    ]
    assert [case for case in misses if not case["correct"]] == []
    assert len(misses) <= may_reject


def test_reported_golds_are_read_from_their_solutions_and_lists(real_data):
    def verdicts(pairs):
        return [grade(response, gold).verdict for response, gold in pairs]

    solutions = [row["solution"] for row in rows(real_data / "reported/boxed_in_solution.jsonl")]
    assert verdicts(zip(["10", "25", "210"], solutions, strict=True)) == ["correct"] * 3
    restated = rows(real_data / "reported/or_in_gold.jsonl")
    assert verdicts((row["response"], row["gold"]) for row in restated) == ["correct", "wrong"]
    listed = rows(real_data / "reported/list_gold.jsonl")
    assert verdicts((row["response"], str(row["answer"])) for row in listed) == ["correct"] * 3


def test_each_math500_solution_gives_its_answer_as_a_response_and_as_a_gold(real_data):
    for row in rows(real_data / "benchmarks/math500_test.jsonl"):
        assert grade(row["solution"], row["answer"]).verdict == "correct"
        assert grade(f"Final Answer: {row['answer']}", row["answer"], row["problem"]).verdict == "correct"
        assert grade(f"Final Answer: {row['answer']}", row["solution"]).verdict == "correct"
