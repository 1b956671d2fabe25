"""What the commands make of an endpoint's refusals."""

import json

import pytest

from anabranch.storage import files
from offline_rows import verdict


def refusal(status, message, **more):
    return status, {}, json.dumps({"error": {"message": message, **more}})


def reasoning_model(body):
    """It thinks for 100 tokens, and rejects the fields that OpenAI's reasoning models reject."""
    if "max_tokens" in body:
        return refusal(400, "Use max_completion_tokens.", param="max_tokens", code="unsupported_parameter")
    if body.get("temperature", 1) != 1:
        return refusal(400, "It must keep its default.", param="temperature", code="unsupported_value")
    if body["max_completion_tokens"] <= 100:
        return {"message": {"content": ""}, "finish_reason": "length"}
    return verdict(False)


@pytest.fixture
def verify(cli, server, tmp_path):
    rows = [{"problem": "3+4", "answer": "7", "response": f"Final Answer: {answer}"} for answer in (8, 9)]
    files.write_lines(tmp_path / "in.jsonl", rows)

    def verify(*flags):
        judge = ["--judge", "j", "--endpoint", server.url, "--retries", 0, "--json", *flags]
        _, out, _ = cli("offline", "verify", tmp_path / "in.jsonl", "--out", tmp_path / "out.jsonl", *judge)
        return [row["reward"] for row in files.read_lines(tmp_path / "out.jsonl")], list(json.loads(out)["dropped"])

    return verify


@pytest.mark.parametrize(
    "respond",
    [
        reasoning_model,
        lambda body: {"message": {"content": None, "reasoning": "Hmm"}, "finish_reason": "length"},
        lambda body: {"message": {"content": "Let me compare"}, "finish_reason": "length"},
    ],
)
def test_a_judge_that_thinks_is_given_more_tokens_by_the_flag_that_is_named(server, verify, respond):
    server.respond = respond
    rewards, [reason] = verify()
    assert rewards == [None, None] and "--judge-tokens" in reason
    server.respond = reasoning_model
    assert verify("--judge-tokens", 2000) == ([-1, -1], [])


def test_a_judge_that_is_seen_to_think_is_asked_not_to(server, verify):
    def hybrid(body):
        if body.get("chat_template_kwargs") == {"enable_thinking": False}:
            return verdict(False)
        return {"message": {"content": "<think>Let me"}, "finish_reason": "length"}

    server.respond = hybrid
    assert (verify(), len(server.bodies)) == (([-1, -1], []), 3)


def test_a_server_that_refuses_the_switch_is_asked_without_it(server, verify):
    thinking = {"message": {"content": None, "reasoning": "Hmm"}, "finish_reason": "length"}
    server.script(thinking, refusal(400, "Unknown parameter"), verdict(False))
    assert verify()[0] == [None, -1]
    assert ["chat_template_kwargs" in body for body in server.bodies] == [False, True, False]


def test_a_judges_refusal_is_shown_and_asked_again(server, verify, caplog):
    server.respond = lambda body: refusal(403, "Flagged") if "Answer: 8" in str(body) else verdict(False)
    assert verify() == ([None, -1], ["unknown: the judge gave no reply (HTTP 403)"])
    assert "HTTP 403: Flagged" in caplog.text
    server.respond = lambda body: verdict(False)
    assert (verify(), len(server.bodies)) == (([-1, -1], []), 3)


def test_a_teachers_failures_are_each_shown_and_never_stored(cli, server, tmp_path, caplog):
    files.write_lines(tmp_path / "in.jsonl", [{"problem": f"{i}+1", "answer": i + 1} for i in range(3)])
    server.script(refusal(403, "Flagged"), {"message": {"content": "Half"}, "finish_reason": "aborted"}, "Whole")
    teacher = ["--model", "t", "--endpoint", server.url, "--retries", 0, "--concurrency", 1]
    cli("data", "coldstart", tmp_path / "in.jsonl", *teacher, "--out", tmp_path / "out.jsonl")
    assert "HTTP 403: Flagged" in caplog.text and "'aborted'" in caplog.text
    _, *replies = files.read_lines(tmp_path / "out.jsonl.replies")
    assert [reply["text"] for reply in replies] == ["Whole"]


@pytest.mark.parametrize("answer", [refusal(400, "No such model"), refusal(403, "No such key"), (503, {}, "No such")])
def test_a_job_stops_when_its_first_problems_all_fail_and_not_once_it_has_a_reply(cli, server, tmp_path, answer):
    files.write_lines(tmp_path / "in.jsonl", [{"problem": f"{i}+1", "answer": i + 1} for i in range(15)])
    teacher = ["--model", "t", "--endpoint", server.url, "--retries", 0, "--concurrency", 1]
    command = "data", "coldstart", tmp_path / "in.jsonl", *teacher, "--out", tmp_path / "out.jsonl", "--json"
    server.respond = lambda body: answer
    code, _, message = cli(*command)
    assert (code, len(server.bodies)) == (2, 10) and "No such" in message
    server.respond = lambda body: "Whole" if "Problem: 0+1" in str(body) else answer
    for _ in range(2):
        assert json.loads(cli(*command)[1])["failed"] == {f"HTTP {answer[0]}": 14}
