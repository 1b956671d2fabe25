import json

import pytest

import tiny
from anabranch import AnabranchError, offline
from anabranch.storage import files
from offline_rows import PROBLEMS, column, row


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.model().save(folder)
    return folder


def test_select_keeps_long_problems_that_were_not_always_solved(tmp_path):
    rows = [row("solved", 7), row("solved", 7), row("mixed", 7), row("mixed", 8), row("never", 8)]
    rows += [row("short", 8, total_tokens=2), row("short", 8, total_tokens=16), row("judged", 8, reward=1)]
    tally = offline.select([*rows, row("no gold", 8) | {"answer": ""}], out=tmp_path / "hard.jsonl", min_mean_tokens=9)
    assert list(files.read_lines(tmp_path / "hard.jsonl")) == [
        {"id": "2", "problem": "mixed", "answer": "7", "anabranch_kind": "problems"},
        {"id": "4", "problem": "never", "answer": "7", "anabranch_kind": "problems"},
    ]
    assert sorted(tally.dropped.values()) == [1, 1, 2]


def test_select_reads_a_source_that_kept_only_correct_traces(cli, model, tmp_path):
    def trace(problem):
        messages = [{"role": "user", "content": problem}, {"role": "assistant", "content": "1234567"}]
        return {"messages": messages, "metadata": json.dumps({"expected_answer": "7"})}

    files.write_lines(tmp_path / "in.jsonl", [trace("a")] * 16 + [trace("b")] * 15 + [trace("c")] * 32)
    command = "offline", "select", tmp_path / "in.jsonl", "--attempts", 16, "--out", tmp_path / "hard.jsonl"
    code, _, error = cli(*command, "--min-mean-tokens", 6)
    assert (code, "Give --model" in error) == (2, True)
    code, out, _ = cli(*command, "--min-mean-tokens", 6, "--model", model)
    assert (code, column(tmp_path / "hard.jsonl", "problem")) == (0, ["b"])
    assert "dropped 2: every candidate is correct" in out


def test_select_can_draw_its_own_pilot_with_other_random_numbers(cli, model, tmp_path):
    files.write_lines(tmp_path / "in.jsonl", PROBLEMS)
    code, out, _ = cli(
        "offline",
        "select",
        tmp_path / "in.jsonl",
        "--pilot",
        2,
        "--model",
        model,
        "--out",
        tmp_path / "h.jsonl",
        "--json",
    )
    assert (code, json.loads(out)["kept"], json.loads(out)["notes"]) == (0, 6, {"responses read": 12})
    offline.sample(tmp_path / "h.jsonl", model, tmp_path / "s.jsonl", samples=2)
    assert sorted(column(tmp_path / "s.jsonl", "ids")) != sorted(column(tmp_path / "h.jsonl.pilot", "ids"))


def test_rules_alone_reward_plus_or_minus_one_and_keep_a_reward_that_they_cannot_check(tmp_path):
    rows = [
        row("a", 7),
        row("a", 8),
        row("a", ""),
        row("a", 7, prefill="<think>"),
        row("b", 1, reward=0) | {"answer": ""},
    ]
    renamed = row("a", 0, tag_names={"think": "why", "answer": "so"}) | {"response": "<why>#### 8</why><so>7</so>"}
    tally = offline.verify([*rows, renamed, row("c", 1) | {"answer": ""}], out=tmp_path / "v.jsonl")
    assert column(tmp_path / "v.jsonl", "reward") == [1, -1, -1, -1, -1, 1, None]
    assert (tally.kept, tally.dropped) == (6, {"unknown: no gold answer": 1})


@pytest.mark.parametrize("wrong", [0, -1, 0.0, "-1", False])
def test_filter_takes_the_authors_rows_and_drops_what_teaches_nothing(cli, model, tmp_path, wrong):
    groups = {"right": [1, 1], "wrong": [wrong, wrong], "mixed": [1, wrong, 1, wrong, None]}
    rows = [
        {"prompt": name, "response": "1" * (3 + 2 * i), "reward": reward}
        for name, rewards in groups.items()
        for i, reward in enumerate(rewards)
    ]
    files.write_lines(tmp_path / "in.jsonl", rows)
    out = tmp_path / "kept.jsonl"
    _, said, _ = cli(
        "offline", "filter", tmp_path / "in.jsonl", "--max-positive-tokens", 5, "--model", model, "--out", out, "--json"
    )
    assert column(out, "reward") == [1, -1, -1]
    assert sorted(json.loads(said)["dropped"].values()) == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("rows", "message"),
    [([row("a", 7)], "offline verify"), ([row("a", 7, reward=0.5)], "0.5"), (PROBLEMS, "a response")],
)
def test_filter_says_what_is_wrong_with_its_input(tmp_path, rows, message):
    with pytest.raises(AnabranchError, match=message):
        offline.filter_traces(rows, out=tmp_path / "kept.jsonl")
