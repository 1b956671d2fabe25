import json

from anabranch.grading import grade


def rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def test_every_reported_response_gets_its_label(real_data):
    cases = rows(real_data / "grading/reported_cases.jsonl")
    assert len(cases) == 109
    expected = {True: ("correct",), False: ("wrong", "no_answer")}
    misses = [case for case in cases if grade(case["response"], case["gold"]).verdict not in expected[case["correct"]]]
    assert misses == []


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
        assert grade(f"Final Answer: {row['answer']}", row["solution"]).verdict == "correct"
