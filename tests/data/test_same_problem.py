"""Two rows are one problem only if the model and the grader would see the same."""

import pytest

import anabranch
import tiny
from anabranch import AnabranchError, Problem, Trace, offline
from anabranch.data import Data, convert, load_demonstrations, load_problems, read_problems
from anabranch.storage import files


def chat(*texts, **columns):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)], **columns}


def count(rows, need_answer=False, **settings):
    return len(load_problems(Data(source=rows, **settings), need_answer=need_answer))


def knows_the_secret(trace, problem):
    return trace.text == str(problem.extra["secret"])


@pytest.mark.parametrize(
    "rows",
    [
        [chat("Add 1.", "1", "Go on."), chat("Add 2.", "1", "Go on.")],
        [chat("Add 1.", "1", "Go on."), chat("Add 1.", "2", "Go on.")],
        [chat("Q", system="In cents."), chat("Q", system="In euros.")],
        [chat("Q", tools=[{"name": "add"}]), chat("Q")],
    ],
)
def test_whatever_the_model_sees_tells_rows_apart(rows, tmp_path):
    convert(rows * 2, tmp_path / "out.jsonl")
    assert count(rows * 2) == count(tmp_path / "out.jsonl") == 2


@pytest.mark.parametrize(
    ("one", "other", "problems"),
    [
        ({"secret": 1}, {"secret": 2}, 2),
        ({"extra_info": {"secret": 1}}, {"extra_info": {"secret": 2}}, 2),
        ({"answer": {"target": 1}}, {"answer": {"target": 2}}, 2),
        ({"state": {"door": {"id": 1}}}, {"state": {"door": {"id": 2}}}, 2),
        ({"secret": object()}, {"secret": object()}, 2),
        ({"id": 1, "extra_info": {"index": 1}}, {"id": 2, "extra_info": {"index": 2}}, 1),
        ({"metadata": '{"uuid": 1}', "__index_level_0__": 1}, {"metadata": '{"uuid": 2}', "__index_level_0__": 2}, 1),
        ({"state": {"a": 1, "b": 2}, "hint": None}, {"state": {"b": 2, "a": 1, "c": None}}, 1),
        ({"response": "R", "reward": 1}, {"response": "R", "reward": 0}, 1),
        ({"response": "R"}, {"response": "S"}, 2),
        ({"extra_info": {"answer": "R"}}, {"extra_info": {"answer": "S"}}, 2),
        ({"answer": "3+4\n#### 7"}, {"answer": "4+3\n#### 7"}, 2),
    ],
)
def test_under_a_users_function_every_column_counts_but_the_ids(one, other, problems):
    rows = [{"problem": "Q", **one}, {"problem": "Q", **other}]
    assert count(rows) == 1
    assert len(load_problems(Data(source=rows).for_function(True), need_answer=False)) == problems
    assert len(load_problems(Data(source=rows, same_if="prompt").for_function(True), need_answer=False)) == 1


def test_golds_conflict_only_under_the_maths_grader():
    rows = [{"problem": "Q", "answer": 1}, {"problem": "Q", "answer": 2}, {"problem": "P", "answer": 3}]
    assert (count(rows, True, same_if="columns"), count(rows, False, same_if="columns")) == (1, 3)


def test_every_row_can_be_kept():
    rows = [{"id": "a", "problem": "Q", "answer": answer} for answer in (1, 1, 2)]
    problems = load_problems(Data(source=rows, distinct=False))
    assert [(problem.id, problem.answer) for problem in problems] == [("a", "1"), ("a-2", "1"), ("a-3", "2")]


def test_conversion_keeps_hidden_columns(tmp_path):
    rows = [{"problem": "Q", "answer": {"target": n % 2}, "secret": n // 2} for n in range(4)]
    convert(rows, tmp_path / "out.jsonl")
    problems = load_problems(Data(source=tmp_path / "out.jsonl", same_if="columns"), need_answer=False)
    assert [(each.extra["answer"], each.extra["secret"]) for each in problems] == [
        (row["answer"], row["secret"]) for row in rows
    ]


@pytest.mark.parametrize(
    "row", [lambda n: {"problem": "Guess.", "secret": n, "response": "R"}, lambda n: chat(str(n), "R", "Go on.", "S")]
)
def test_a_holdout_goes_by_the_same_key(row):
    data = Data(source=[row(n % 100) | {"id": n} for n in range(200)], holdout=0.3, same_if="columns")
    held = {int(problem.id) for problem in load_problems(data, need_answer=False)}
    assert 15 < len(held) < 45
    assert {int(problem.id) % 100 for problem in load_demonstrations(data)} == set(range(100)) - held


def test_a_plain_problem_stays_on_its_side_of_a_holdout():
    rows = [{"problem": f"What is {n} + 1?", "answer": n + 1, "level": n} for n in range(20)]
    assert [problem.id for problem in load_problems(Data(source=rows, holdout=0.25))] == [
        "3",
        "6",
        "11",
        "14",
        "16",
        "19",
    ]


@pytest.mark.parametrize("as_traces", [False, True])
def test_hidden_columns_keep_groups_apart_through_the_offline_steps(tmp_path, as_traces):
    rows = []
    for secret, response in [(1, "1"), (1, "1"), (2, "1"), (2, "2"), (3, "1")]:
        problem = Problem("0", "Guess.", extra={"secret": secret})
        plain = {"problem": "Guess.", "secret": secret, "response": response}
        rows.append(Trace.of_text(response, problem).to_row(problem) if as_traces else plain)
    hard, verified, kept = (tmp_path / f"{name}.jsonl" for name in ("hard", "verified", "kept"))
    offline.select(rows, out=hard, grader=knows_the_secret)
    assert [problem.extra["secret"] for problem in read_problems(hard)] == [2, 3]
    offline.verify(rows, out=verified, grader=knows_the_secret)
    offline.filter_traces(verified, out=kept)
    assert [(each.extra["secret"], each.response) for each in read_problems(kept)] == [(2, "1"), (2, "2")]


def test_a_stored_trace_is_taken_as_it_is(tmp_path):
    problem = Problem("p", "Add them. Let's think step by step.", "2", benchmark="sums", extra={"secret": 1})
    row = Trace.of_text("Final Answer: 2", problem).to_row(problem) | {"gold": "9", "response": "Final Answer: 8"}
    files.write_lines(tmp_path / "traces.jsonl", [row])
    [read] = read_problems(tmp_path / "traces.jsonl")
    assert read == Problem("p", problem.text, "2", "Final Answer: 2", None, "sums", {"secret": 1})
    assert anabranch.grade_file(tmp_path / "traces.jsonl", tmp_path / "out.jsonl")["correct"] == 1
    assert anabranch.grade_file(tmp_path / "traces.jsonl", tmp_path / "out.jsonl", answer_column="gold")["wrong"] == 1


def test_generate_answers_every_row_in_order():
    rows = [{"problem": text, "answer": gold} for text, gold in [("1+2", 3), ("4+5", 9), ("1+2", 4)]]
    traces = anabranch.generate(tiny.model(), data=rows, samples=2, sampling=anabranch.Sampling(max_tokens=12))
    assert [(trace.problem, trace.answer) for trace in traces[::2]] == [("1+2", "3"), ("4+5", "9"), ("1+2", "4")]
    assert [trace.sample for trace in traces] == [0, 1, 0, 1, 2, 3]
    assert traces[0].ids != traces[4].ids


@pytest.mark.parametrize(
    ("given", "message"),
    [({"problem": " "}, "The prompt is empty"), ({"data": ["1+2", "", "3+4"]}, "row 2: the prompt is empty")],
)
def test_generate_names_an_empty_prompt(given, message):
    with pytest.raises(AnabranchError, match=message):
        anabranch.generate("no model is needed", **given)
