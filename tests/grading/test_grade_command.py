import json
from itertools import pairwise

import pytest

from anabranch import grade_file
from anabranch.data import load_problems
from anabranch.grading.verdicts import TraceGrader


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_rows_come_back_in_order_with_their_verdicts(cli, tmp_path):
    rows = [
        {"id": 1, "response": r"\boxed{\sqrt{8}}", "gold": r"2\sqrt2"},
        {"Text": "Final Answer: 27", "ANSWER": 27.0},
        {"response": "A: 17", "answer": "9 + 9 = 18\n#### 18"},
        {"response": "A: 0", "gold": 0},
        {"response": None, "gold": "1"},
        {"text": r"\boxed{1}", "answer": "1", "prefill": "<think>"},
        {"response": "A: 2", "answer": r"One and one make $\boxed{2}$."},
    ]
    code, out, _ = cli("grade", write(tmp_path / "in.jsonl", rows), "--out", tmp_path / "out.jsonl", "--json")
    assert code == 0
    assert json.loads(out) == {"rows": 7, "correct": 4, "wrong": 1, "no_answer": 2, "timeout": 0}
    extracted = [r"\sqrt{8}", "27", "17", "0", None, None, "2"]
    verdicts = ["correct", "correct", "wrong", "correct", "no_answer", "no_answer", "correct"]
    assert read(tmp_path / "out.jsonl") == [
        row | {"extracted": answer, "verdict": verdict, "anabranch_kind": "graded"}
        for row, answer, verdict in zip(rows, extracted, verdicts, strict=True)
    ]


def test_a_file_can_be_graded_in_place(cli, tmp_path):
    file = write(tmp_path / "in.jsonl", [{"response": "A: 1", "gold": "1", "verdict": "wrong"}])
    code, out, _ = cli("grade", file, "--out", file)
    assert (code, out.split()[:3]) == (0, ["correct", "1", "100.0%"])
    assert read(file)[0]["verdict"] == "correct"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"reply": "A: 1", "gold": "1"}, "lacks the response's column. It has: reply, gold"),
        ({"response": "A: 1"}, "lacks the answer's column"),
        ({"response": "A: 1", "gold": ""}, "it is empty"),
        ({"response": "A: 1", "gold": None}, "it is empty"),
        ({"response": "A: 1", "gold": r"\frac{1"}, "braces"),
        ({"response": "A: 1", "gold": [1, 2]}, "not a single value"),
        ({"response": ["A: 1", "A: 2"], "gold": "1"}, "is not text"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_written(cli, tmp_path, row, message):
    file = write(tmp_path / "in.jsonl", [{"response": "A: 1", "gold": "1"}, row])
    code, _, error = cli("grade", file, "--out", tmp_path / "out.jsonl")
    assert code == 2
    assert "in.jsonl, line 2" in error
    assert message in error
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize(("name", "share"), [("edge_cases", 1), ("real_responses", 0.998)])
def test_agreement_with_labelled_responses(cli, tmp_path, real_data, name, share):
    assert cli("grade", real_data / "grading" / f"{name}.jsonl", "--out", tmp_path / "out.jsonl")[0] == 0
    pairs = [(row["verdict"] == "correct", row["correct"]) for row in read(tmp_path / "out.jsonl")]
    assert (True, False) not in pairs
    assert pairs.count((False, True)) <= (1 - share) * len(pairs)


def test_math500_golds_match_themselves_and_not_their_neighbours(cli, tmp_path, real_data):
    golds = [row["answer"] for row in read(real_data / "benchmarks" / "math500_test.jsonl")]
    pairs = [*zip(golds, golds, strict=True), *pairwise(golds)]
    file = write(tmp_path / "in.jsonl", [{"response": f"Final Answer: {ours}", "gold": gold} for ours, gold in pairs])
    assert cli("grade", file, "--out", tmp_path / "out.jsonl")[0] == 0
    verdicts = [row["verdict"] for row in read(tmp_path / "out.jsonl")]
    assert verdicts == ["correct" if gold in (ours, f"x={ours}") else "wrong" for ours, gold in pairs]


@pytest.mark.parametrize("out", ["in.csv", "other.csv", "notes.jsonl", "model.safetensors"])
def test_grading_replaces_no_file_of_another_kind(cli, tmp_path, out):
    (tmp_path / "in.csv").write_text("response,gold\nFinal Answer: 3,4\n")
    write(tmp_path / "notes.jsonl", [{"note": "mine"}])
    (tmp_path / "model.safetensors").write_bytes(bytes(range(256)))
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert cli("grade", tmp_path / "in.csv", "--out", tmp_path / out)[0] == 2
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_an_earlier_output_is_replaced(cli, tmp_path):
    for gold, verdict in (("1", "correct"), ("2", "wrong")):
        file = write(tmp_path / "in.jsonl", [{"response": "A: 1", "gold": gold}])
        assert cli("grade", file, "--out", tmp_path / "out.jsonl")[0] == 0
        assert read(tmp_path / "out.jsonl")[0]["verdict"] == verdict


@pytest.mark.parametrize("gold", ["6", 6.0, "2*3\n#### 6", r"So $\boxed{6}$.", "Final Answer: 6", "<answer>6</answer>"])
def test_the_loader_and_grade_read_a_gold_in_one_way(tmp_path, gold):
    file = write(tmp_path / "in.jsonl", [{"problem": "Q", "response": "A: 6", "answer": gold}])
    assert load_problems(file)[0].answer == "6"
    assert grade_file(file, tmp_path / "out.jsonl")["correct"] == 1


@pytest.mark.parametrize(
    "row",
    [
        {"completion": "A: 46", "ground_truth": '["46"]'},
        {"output": "A: 46", "reward_model": {"ground_truth": 46}},
        {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A: 46"}], "target": 46},
        {"response": "A: 46", "answer": None, "label": "46"},
        {"response": "Final Answer: B", "choices": ["45", "46"], "answer": 1},
    ],
)
def test_grade_takes_the_loaders_columns(tmp_path, row):
    assert grade_file(write(tmp_path / "in.jsonl", [row]), tmp_path / "out.jsonl")["correct"] == 1


def test_a_reference_solution_is_not_graded_as_the_response(cli, tmp_path):
    file = write(tmp_path / "in.jsonl", [{"reply": "A: 1", "solution": r"So \boxed{2}.", "answer": "2"}])
    code, _, error = cli("grade", file, "--out", tmp_path / "out.jsonl")
    assert code == 2
    assert "lacks the response's column" in error


def test_a_users_own_verdict_is_kept_through_repeated_grading(tmp_path, caplog):
    file = write(tmp_path / "in.jsonl", [{"response": "A: 1", "gold": "1", "Verdict": "mine"}])
    for _ in range(2):
        grade_file(file, file)
        own = {"response": "A: 1", "gold": "1", "original_Verdict": "mine"}
        assert read(file) == [own | {"extracted": "1", "verdict": "correct", "anabranch_kind": "graded"}]
    assert caplog.text.count("keeps as 'original_Verdict'") == 1


def test_a_gold_that_is_an_options_text_is_met_by_its_text_or_its_letter(tmp_path):
    verdicts = {"29": "correct", "B": "correct", r"\text{(B)}": "correct", "21": "wrong", "A": "wrong"}
    rows = [{"response": rf"\boxed{{{each}}}", "choices": ["21", "29"], "answer": "29"} for each in verdicts]
    grade_file(write(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl")
    assert [row["verdict"] for row in read(tmp_path / "out.jsonl")] == list(verdicts.values())


def test_a_row_of_totals_is_named(tmp_path, caplog):
    (tmp_path / "in.csv").write_text("id,response,gold\n1,Total: 5 apples,5\nTotal,,5\n")
    grade_file(tmp_path / "in.csv", tmp_path / "out.jsonl")
    assert caplog.text.count("row of totals") == 1 and "line 3" in caplog.text


def test_columns_can_be_named(cli, tmp_path):
    file = write(tmp_path / "in.jsonl", [{"reply": "A: 3", "A": 1, "B": 2, "C": 3, "D": 4, "result": 3}])
    command = "grade", file, "--out", tmp_path / "o.jsonl", "--response-column", "reply", "--answer-column", "result"
    assert "--options-column none" in cli(*command)[2]
    assert json.loads(cli(*command, "--options-column", "none", "--json")[1])["correct"] == 1


def test_the_maths_grader_is_given_the_problem(tmp_path, monkeypatch):
    seen, grade = [], TraceGrader.grade

    def spy(grader, pairs):
        pairs = list(pairs)
        seen.extend(trace.problem for trace, _ in pairs)
        return grade(grader, pairs)

    monkeypatch.setattr(TraceGrader, "grade", spy)
    asked = [{"question": "Add 1 and 2."}, {}, {"question": {"not": "text"}}]
    file = write(tmp_path / "in.jsonl", [row | {"response": "A: 3", "gold": 3} for row in asked])
    assert grade_file(file, tmp_path / "out.jsonl")["correct"] == 3
    assert seen == ["Add 1 and 2.", "", ""]
