"""Rows whose problem, gold or demonstration is spread over several columns lose nothing in silence."""

import pytest

from anabranch.data import Data, load_problems, read_problems
from anabranch.errors import AnabranchError

USER = {"role": "user", "content": "Q"}
REPLY = {"role": "assistant", "content": "R"}
STORY = "A shelf holds 14 mugs, and 5 are taken away."
LETTERED = "Which is prime?\n\nA. 21\nB. 27\nC. 29"


def one(row, **settings):
    [problem] = read_problems(Data(source=[row], **settings))
    return problem


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"Body": STORY, "Question": "How many?"}, f"{STORY} How many?"),
        ({"body": STORY, "question": "How many?", "question_concat": f"{STORY} How many?"}, f"{STORY} How many?"),
        ({"passage": STORY, "question": "How many?"}, f"{STORY}\n\nHow many?"),
        ({"context": STORY, "question": f"{STORY} How many?"}, f"{STORY} How many?"),
        ({"context": None, "story": 17, "question": "How many?"}, "How many?"),
        ({"problem": None, "question": "How many?", "solution": STORY, "url": "https://a.b/cc/dd/ee/ff"}, "How many?"),
        ({"problem": "Add 1 and 2.", "A": 1, "B": 2}, "Add 1 and 2."),
        ({"problem": "Add all four.", "a": 1, "b": 2, "c": 3, "d": 4, "answer": 10}, "Add all four."),
        ({"problem": "Do both parts.", "answer_a": "1", "answer_b": "2", "tags": ["sums", "easy"]}, "Do both parts."),
    ],
)
def test_a_problem_is_whole(row, text, caplog):
    problem = one(row)
    assert (problem.text, problem.messages, caplog.text) == (text, None, "")


@pytest.mark.parametrize(
    ("column", "value", "settings"),
    [
        ("setup", STORY, {}),
        ("背景", "架子上有十四个杯子。", {}),
        ("context", ["One.", "Two."], {}),
        ("before", [STORY], {}),
        ("table", "a | b\n1 | 2", {}),
        ("table", [["a", "b"], ["1", "2"]], {}),
        ("text", STORY, {}),
        ("options", "21 or 27", {}),
        ("body", STORY, {"problem_column": "question"}),
    ],
)
def test_text_that_is_left_out_is_named(column, value, settings, caplog):
    assert one({column: value, "question": "How many?"}, **settings).text == "How many?"
    assert f"row 1, in '{column}'" in caplog.text


def test_labels_and_text_that_repeats_are_no_part_of_the_problem(caplog):
    about = {
        "license": "This work may be copied by anybody, for any purpose.",
        "type": "Counting and probability with several steps",
    }
    rows = [{"question": f"Add {n}?", "source": f"The spring round of a contest, {n}", **about} for n in range(3)]
    assert len(list(read_problems(rows))) == 3
    assert not caplog.text


def test_a_named_response_is_never_context():
    assert one({"prompt": "Write one.", "story": STORY}, response_column="story").text == "Write one."


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": ["21", "27", "29"], "answer": 2},
        {"choices": [21, 27, 29], "answer": 29},
        {"choices": "['21' '27' '29']", "answer": "2"},
        {"options": '["A)21", "B)27", "C)29"]', "label": "C"},
        {"options": {"A": "21", "B": "27", "C": "29"}, "answer": "29"},
        {"choices": {"text": ["21", "27", "29"], "label": ["A", "B", "C"]}, "answerKey": "C"},
        {"choices": [{"label": a, "text": b} for a, b in zip("ABC", ["21", "27", "29"], strict=True)], "gt": "C"},
        {"A": "21", "B": "27", "C": "29", "D": "", "answer": "C"},
        {"a": "21", "b": "27", "c": "29", "n": 1, "answer": "C"},
        {"Option 1": "21", "Option 2": "27", "Option 3": "29", "answer_index": 2},
        {"Option 2": "27", "Option 1": "21", "Option 3": "29", "answer": 3},
        {"choices": {"text": ["21", "27", "29"], "label": ["1", "2", "3"]}, "answerKey": "3"},
        {"answer_a": "21", "answer_b": "27", "answer_c": "29", "answer": "c"},
        {"opa": "21", "opb": "27", "opc": "29", "answer": "(C)"},
        {"options": "['A)21', 'B)27', 'C)29']", "rationale": "Try each one.\nThe answer is C.", "correct": "C"},
        {"options": "a ) 21 , b ) 27 , c ) 29", "Rationale": "try each one . answer : c .", "correct": "c"},
        {"options": "['a ) 21', 'b ) 27', 'c ) 29']", "correct": "c"},
        {"options": "(A) 21 (B) 27 (C) 29", "answer": "29"},
        {"options": "A. 21\nB. 27\nC. 29", "answer": "C"},
        {"endings": ["21", "27", "29"], "label": "C. 29"},
        {"question": LETTERED, "choices": ["21", "27", "29"], "answer": 2},
    ],
)
def test_options_are_lettered_and_the_gold_is_a_letter(columns, caplog):
    problem = one({"question": "Which is prime?"} | columns)
    assert (problem.text, problem.answer, caplog.text) == (LETTERED, "C", "")


def test_an_option_may_hold_what_looks_like_the_next_letter():
    problem = one({"question": "Which?", "options": "a ) ( a + b ) / 2 , b ) 1 , 000", "correct": "b"})
    assert (problem.text, problem.answer) == ("Which?\n\nA. ( a + b ) / 2\nB. 1 , 000", "B")


@pytest.mark.parametrize("label", [True, "False", 1])
def test_a_label_of_correctness_is_no_gold(label):
    assert one({"problem": "Q", "response": "R", "correct": label}).answer is None


@pytest.mark.parametrize(("names", "gold"), [("ABCD", 3), ("ABCD", 10), ("ABCD", None), ("ABC", 3), ("abcd", 3)])
def test_columns_that_may_be_options_or_operands_are_refused_until_a_setting_decides(names, gold):
    row = {"problem": "Q", **{name: number for number, name in enumerate(names, 1)}, "answer": gold}
    with pytest.raises(AnabranchError, match=f"row 1: .*--options-column {','.join(names)} or --options-column none"):
        one(row)
    plain, chosen = one(row, options_column="none"), one(row, options_column=",".join(names))
    assert (plain.text, plain.answer) == ("Q", gold and str(gold))
    assert chosen.text.startswith("Q\n\nA. 1\nB. 2\nC. 3")
    assert chosen.answer == ("C" if gold == 3 else None)


def test_options_that_are_counted_from_one_are_refused():
    with pytest.raises(AnabranchError, match=r"row 2: the gold is 3, .* from 1"):
        load_problems([{"question": f"Q{gold}", "choices": ["x", "y", "z"], "answer": gold} for gold in (1, 3)])


@pytest.mark.parametrize(("gold", "letter"), [(1, "B"), ("1", None), (7, None), (-1, None), ("F", None)])
def test_a_gold_that_is_not_clearly_one_option_is_named(gold, letter, caplog):
    assert one({"question": "Which?", "choices": ["1", "2", "3"], "answer": gold}).answer == letter
    assert (f"row 1 has {gold}" in caplog.text) == (letter is None)


@pytest.mark.parametrize(
    "columns",
    [
        {"answer": None, "label": "13"},
        {"answer": float("nan"), "target": 13},
        {"gold": " ", "answers": [], "gt": "13"},
        {"answer": "Six and seven make 13.", "answer_number": 13},
        {"solution": "First this.\nThen that.", "label": 13},
        {"answer": '["13"]'},
        {"answer": "['13']"},
    ],
)
def test_the_gold_is_the_first_that_has_a_value(columns):
    assert one({"problem": "Q"} | columns).answer == "13"


@pytest.mark.parametrize(
    ("cell", "gold"),
    [(r"['\frac12']", r"\frac12"), (r"['\\frac12']", r"\frac12"), (r'["\times"]', r"\times"), (r'["2\u03c0"]', "2π")],
)
def test_a_list_of_one_gold_keeps_its_latex(cell, gold):
    assert one({"problem": "Q", "answer": cell}).answer == gold


@pytest.mark.parametrize("gold", ["[0,1]", "[5]", "['a', 'b']"])
def test_other_brackets_stay(gold):
    assert one({"problem": "Q", "answer": gold}).answer == gold


def test_a_blank_response_gives_way_to_another_but_not_to_the_solution():
    assert one({"problem": "Q", "response": None, "completion": "R"}).response == "R"
    assert one({"problem": "Q", "response": "", "solution": r"So \boxed{1}."}).response == ""
    assert one({"problem": "Q", "response": None, "solution": r"So \boxed{1}."}).response is None


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, REPLY | {"reasoning_content": "T"}]},
        {"messages": [USER, REPLY | {"thinking": "T", "reasoning": "T"}]},
        {"messages": [USER, REPLY | {"content": [{"type": "thinking", "thinking": "T"}, {"text": "R"}]}]},
        {"messages": [USER, REPLY | {"content": [{"type": "reasoning", "text": "T"}, {"text": "R"}]}]},
        {"messages": [USER, REPLY | {"content": [{"type": "reasoning", "summary": [{"text": "T"}]}, {"text": "R"}]}]},
        {"messages": [USER, REPLY | {"content": [{"text": "T", "thought": True}, {"text": "R"}]}]},
        {"messages": [USER, REPLY | {"reasoning_details": [{"type": "reasoning.text", "text": "T"}]}]},
        {"problem": "Q", "thinking": ["T"], "response": "R"},
        {"messages": f"[{USER}\n {REPLY | {'reasoning': 'T'}}]"},
        {"problem": "Q", "reasoning_content": "T", "response": "R"},
        {"problem": "Q", "reasoning": "T", "response": "<think>\nT\n</think>\n\nR"},
    ],
)
def test_reasoning_is_part_of_the_demonstration(row):
    problem = one(row)
    assert (problem.text, problem.response) == ("Q", "<think>\nT\n</think>\n\nR")


def test_a_users_grader_gets_every_gold_as_it_was_stored():
    golds = ["{", "N/A", "x" * 5000, {"target": 24}, [1, 2], [{"from": "a", "value": 3}], "2*3\n#### 6", 7]
    rows = [{"problem": f"Q{i}?", "answer": gold} for i, gold in enumerate(golds)]
    assert [problem.extra["answer"] for problem in load_problems(rows, need_answer=False)] == golds
