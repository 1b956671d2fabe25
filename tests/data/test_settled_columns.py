"""Columns are settled once for a source, whatever one row has or lacks."""

import csv
import json

import pytest

from anabranch import grade_file, offline
from anabranch.data import Data, read_problems
from anabranch.errors import AnabranchError
from anabranch.storage import files

CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "R"}]
LIKE_CHATS = ['[{"from":"a","value":3}]', json.dumps(CHAT[:1]), json.dumps(CHAT[1:]), ""]


def field(name, source, **settings):
    return [getattr(problem, name) for problem in read_problems(Data(source=source, **settings))]


def write(path, rows):
    if path.suffix == ".jsonl":
        files.write_lines(path, rows)
        return path
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return path


@pytest.mark.parametrize("gap", [{"answer": None}, {"answer": ""}, {}])
@pytest.mark.parametrize("place", [0, 300])
def test_a_column_that_means_something_else_never_fills_a_gap(gap, place):
    rows = [{"problem": f"Q{n}", "answer": "7", "label": 1} for n in range(300)]
    rows.insert(place, {"problem": "Q", "label": 0, **gap})
    assert field("answer", rows) == ["7"] * place + [None] + ["7"] * (300 - place)


def test_a_blank_problem_is_not_replaced_by_another_column(caplog):
    assert field("text", [{"problem": "Q", "input": "1 2"}, {"problem": None, "input": "3 4"}, {"input": "5"}]) == ["Q"]
    assert "left out 2 rows with an empty problem: row 2; row 3" in caplog.text


def test_one_column_may_have_two_names():
    rows = [{"problem": "Q", "answer": 1}] * 300 + [{"question": "P", "answer": None, "target": 2}]
    assert (field("text", rows)[-2:], field("answer", rows)[-2:]) == (["Q", "P"], ["1", "2"])


def test_a_late_column_that_would_change_earlier_rows_is_refused():
    rows = [{"problem": "Q", "label": 1}] * 300 + [{"problem": "Q", "answer": 7, "label": 1}]
    with pytest.raises(AnabranchError, match="row 301: the columns 'answer' and 'label' differ"):
        field("answer", rows)
    assert field("answer", rows, answer_column="answer")[-2:] == [None, "7"]


def test_shards_are_settled_together_and_other_files_apart(tmp_path):
    write(tmp_path / "1.jsonl", [{"problem": "Q", "answer": 7, "label": 1}])
    write(tmp_path / "2.jsonl", [{"problem": "Q", "answer": None, "label": 1}])
    write(tmp_path / "3.csv", [{"Question": "Q", "label": 9}])
    assert field("answer", tmp_path) == ["7", None, "9"]


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv"])
def test_a_response_is_text_whatever_it_looks_like(tmp_path, name):
    file = write(tmp_path / name, [{"problem": "Q", "response": each, "gold": "3"} for each in LIKE_CHATS])
    assert field("response", file) == LIKE_CHATS
    assert sum(grade_file(file, tmp_path / "graded.jsonl").values()) == 4
    assert offline.verify(file, out=tmp_path / "verified.jsonl").kept == 4


@pytest.mark.parametrize("serialise", [json.dumps, str])
def test_only_a_table_holds_responses_as_serialised_chats(tmp_path, serialise):
    rows = [{"prompt": serialise(CHAT[:1]), "completion": serialise(CHAT[1:])}]
    assert field("response", write(tmp_path / "a.csv", rows)) == ["R"]
    assert field("response", write(tmp_path / "a.jsonl", rows)) == [rows[0]["completion"]]


def test_a_problem_that_looks_like_a_chat_among_others_is_text():
    texts = [json.dumps(CHAT), "Add 1 and 2.", "Add 3 and 4."]
    assert field("text", texts) == texts


def test_a_broken_chat_among_others_is_named(tmp_path):
    rows = [{"messages": json.dumps(CHAT)[:end]} for end in (None, None, -5)]
    with pytest.raises(AnabranchError, match="line 4: the column 'messages' holds chats"):
        field("text", write(tmp_path / "a.csv", rows))
