"""A chat is read whole, in the form that chat templates take."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from anabranch.core.problem import Problem
from anabranch.data import Data, convert, load_demonstrations, read_problems
from anabranch.errors import AnabranchError


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


SYSTEM, USER, REPLY = turn("system", "In cents."), turn("user", "Q"), turn("assistant", "R")
AGAIN, LAST = turn("user", "And now?"), turn("assistant", "S")
MASKED = REPLY | {"masked": True}
CALL, RESULT = turn("assistant", "", tool_calls=[call("add", a=1)]), turn("tool", "2")
TOOLS = [{"type": "function", "function": {"name": "add"}}]

# Each row is followed by its `text`, `messages`, `response` and `dialogue`.
CHATS = {
    "one reply": ({"messages": [USER, REPLY]}, "Q", None, "R", None),
    "system": ({"messages": [turn("developer", "In cents."), USER, REPLY]}, "Q", [SYSTEM, USER], "R", None),
    "system column": ({"system_prompt": "In cents.", "problem": "Q"}, "Q", [SYSTEM, USER], None, None),
    "two replies": (
        {"system": "In cents.", "messages": [USER, REPLY, AGAIN, LAST]},
        *("And now?", [SYSTEM, USER, REPLY, AGAIN], "S", [SYSTEM, USER, REPLY, AGAIN, LAST]),
    ),
    "beside its first turn": (
        {"prompt": "Q", "messages": [USER, REPLY, AGAIN, LAST]},
        *("And now?", [USER, REPLY, AGAIN], "S", [USER, REPLY, AGAIN, LAST]),
    ),
    "beside its rendering": ({"messages": [USER, REPLY], "text": "<user>Q<assistant>R"}, "Q", None, "R", None),
    "ends on the user": (
        {"messages": [USER, REPLY, AGAIN]},
        "And now?",
        [USER, REPLY, AGAIN],
        None,
        [USER, REPLY, AGAIN],
    ),
    "reasoning": (
        {"messages": [USER, REPLY | {"thinking": "T"}]},
        *("Q", None, "<think>\nT\n</think>\n\nR", [USER, REPLY | {"reasoning_content": "T"}]),
    ),
    "context": ({"prompt": [USER, REPLY, AGAIN], "response": "S"}, "And now?", [USER, REPLY, AGAIN], "S", None),
    "context of a solution": (
        {"prompt": [USER, REPLY, AGAIN], "solution": "So it is.\nDone."},
        *("And now?", [USER, REPLY, AGAIN], "So it is.\nDone.", None),
    ),
    "context of a completion": (
        {"prompt": [USER, REPLY, AGAIN], "completion": [CALL, RESULT, LAST]},
        *("And now?", [USER, REPLY, AGAIN], "S", [USER, MASKED, AGAIN, CALL, RESULT, LAST]),
    ),
    "calls as context": (
        {"prompt": [USER, CALL, RESULT], "response": "S"},
        *("Q", None, "S", [USER, CALL | {"masked": True}, RESULT, LAST]),
    ),
    "openai's calls": (
        {
            "messages": [
                USER,
                turn("assistant", None, tool_calls=[{"id": "c", "function": {"name": "add", "arguments": '{"a": 1}'}}]),
                turn("tool", "2", tool_call_id="c"),
                LAST,
            ],
            "tools": json.dumps(TOOLS),
        },
        *("Q", None, "S"),
        [USER, CALL | {"tool_calls": [call("add", a=1) | {"id": "c"}]}, RESULT | {"tool_call_id": "c"}, LAST],
    ),
    "sharegpt's calls": (
        {
            "conversations": [
                {"from": "human", "value": "Q"},
                {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 1}}'},
                {"from": "observation", "value": "2"},
                {"from": "gpt", "value": "S"},
            ]
        },
        *("Q", None, "S", [USER, CALL, RESULT, LAST]),
    ),
    "a result that is data": (
        {"messages": [USER, CALL, turn("tool", {"sum": 2})]},
        *("Q", None, None, [USER, CALL, turn("tool", '{"sum": 2}')]),
    ),
    "untrimmed": ({"messages": [turn("user", " Q\n"), REPLY]}, "Q", [turn("user", " Q\n")], "R", None),
}


def parts(problem):
    messages, dialogue = (each and list(each) for each in (problem.messages, problem.dialogue))
    return problem.text, messages, problem.response, dialogue


@pytest.mark.parametrize("name", CHATS)
def test_a_chat_is_whole(name, caplog):
    row, *expected = CHATS[name]
    [problem] = read_problems([row])
    assert (parts(problem), caplog.text) == (tuple(expected), "")


def test_conversion_loses_no_turn_call_or_tool(tmp_path):
    problems = [next(read_problems([row])) for name, (row, *_) in CHATS.items() if name != "untrimmed"]
    convert(problems, tmp_path / "out.jsonl")
    again = list(read_problems(tmp_path / "out.jsonl"))
    assert list(map(parts, again)) == list(map(parts, problems))
    assert [problem.extra["tools"] for problem in again if "tools" in problem.extra] == [TOOLS]


@pytest.mark.parametrize("mask", [{"loss_mask": 0}, {"weight": 0}, {"train": False}, {"masked": True}])
def test_any_reply_that_is_not_masked_makes_a_demonstration(mask):
    [problem] = load_demonstrations([{"messages": [USER, REPLY, AGAIN, LAST | mask]}])
    assert parts(problem) == ("And now?", [USER, REPLY, AGAIN], None, [USER, REPLY, AGAIN, LAST | {"masked": True}])
    with pytest.raises(AnabranchError, match="no row has a response to train on"):
        load_demonstrations([{"messages": [USER, REPLY | mask]}])


def test_replies_in_a_prompt_are_not_trained_where_a_response_is_missing():
    rows = [{"prompt": [USER, REPLY, AGAIN], **response} for response in ({"response": "S"}, {"response": None}, {})]
    assert [problem.id for problem in load_demonstrations(rows)] == ["0"]


def test_the_nulls_that_parquet_fills_in_are_left_out(tmp_path):
    chats = [[USER, CALL, RESULT, LAST], [USER, turn("assistant", "", tool_calls=[call("negate", b=2)])]]
    tools = [[{"name": "add", "about": "Adds."}], [{"name": "negate"}]]
    table = pyarrow.table({"messages": chats, "tools": tools})
    pyarrow.parquet.write_table(table, tmp_path / "chats.parquet")
    problems = list(read_problems(tmp_path / "chats.parquet"))
    assert [list(problem.dialogue) for problem in problems] == chats
    assert [problem.extra["tools"] for problem in problems] == tools


def test_a_broken_call_is_named():
    broken = turn("assistant", "", tool_calls=[{"function": {"name": "add", "arguments": '{"a": '}}])
    with pytest.raises(AnabranchError, match="row 1: a tool call needs a name, and arguments"):
        list(read_problems([{"messages": [USER, broken]}]))


def test_an_unknown_role_is_named(caplog):
    assert [problem.response for problem in read_problems([{"messages": [USER, turn("bot", "R")]}])] == [None]
    assert "row 1 has 'bot'" in caplog.text


def test_a_common_last_turn_is_no_contamination():
    rows = [{"messages": [turn("user", opening), REPLY, AGAIN, LAST]} for opening in ("Add 1.", "Add 2.")]
    held = Problem("0", "And now?", messages=(turn("user", "Add 1."), REPLY, AGAIN))
    assert [each.id for each in load_demonstrations(Data(source=rows, decontaminate=True), avoid=[held])] == ["1"]
