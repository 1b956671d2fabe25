import json
import re

import pytest

import tiny
from anabranch import Prompt, Sampling
from anabranch.coldstart import check, coldstart
from anabranch.core import markup
from anabranch.core.settings import EndpointSettings
from anabranch.engine.engine import Engine
from anabranch.storage.files import write_lines

PROBLEMS = [{"problem": f"What is {n} + {4 - n}? {{Braces}} stay.", "answer": "4"} for n in range(3)]
PATH, SUMMARY = "I add them.\nFinal Answer: 4", "Both find 4.\n\n**Final Answer:** 4"


def question(body):
    return body["messages"][-1]["content"]


def teacher(plan="Two parts:\n1. The left side\n2. The right side", path=PATH, summary=SUMMARY):
    def respond(body):
        if "Do not solve the problem yet" in question(body):
            return plan
        return summary if "\n## " in question(body) else path

    return respond


@pytest.fixture
def guided(server, tmp_path):
    server.respond = teacher()

    def guided(problems=PROBLEMS, samples=1, **sampling):
        settings = {"sampling": Sampling(**sampling), "requests": EndpointSettings(retries=0, concurrency=1)}
        out = tmp_path / "demos.jsonl"
        return coldstart(problems, "teacher", out, endpoint=server.url, method="guided", samples=samples, **settings)

    return guided


def test_paths_go_different_ways_unseen_by_each_other_and_the_summary_sees_them_all(server, guided, tmp_path):
    server.script(*(f"Route {name}.\nFinal Answer: {n}" for name, n in zip("ABC", (4, 5, 4), strict=True)), SUMMARY)
    [made] = guided(PROBLEMS[:1], paths=3).demonstrations
    *for_paths, for_summary = map(question, server.bodies)
    assert len(set(for_paths)) == 3 and not any("Route" in each for each in for_paths)
    assert all(PROBLEMS[0]["problem"] in each and "<" not in each for each in (*for_paths, for_summary))
    assert re.findall(r"finds (\d)\nRoute (\w)", for_summary) == [("4", "A"), ("5", "B"), ("4", "C")]
    assert made.text == PROBLEMS[0]["problem"]
    assert made.response == (
        "<Parallel><Path>Route A.\nFinal Answer: 4</Path><Path>Route B.\nFinal Answer: 5</Path>"
        "<Path>Route C.\nFinal Answer: 4</Path></Parallel>\n<Summary>Both find 4.</Summary>\nFinal Answer: 4"
    )
    assert check(tmp_path / "demos.jsonl", check_answer=True).usable == 1


def test_where_all_paths_agree_the_teacher_sees_one_and_the_block_has_them_all(server, guided):
    server.script("Route A.\nFinal Answer: 4.0", "Route B.\nFinal Answer: 4", SUMMARY)
    [made] = guided(PROBLEMS[:1]).demonstrations
    assert re.findall(r"Route \w", question(server.bodies[-1])) == ["Route B"]
    assert re.findall(r"Route \w", made.response) == ["Route A", "Route B"]


def test_with_a_plan_the_teacher_names_the_parts(server, guided):
    server.respond = teacher(path="It is 2.")
    [made] = guided(PROBLEMS[:1], plan=True, paths=4).demonstrations
    block, _ = markup.parse(made.response, plans=True)
    assert block == (("It is 2.", "It is 2."), "Both find 4.", ("The left side", "The right side"))
    assert [re.findall("left|right", question(body)) for body in server.bodies[1:3]] == [["left"], ["right"]]


@pytest.mark.parametrize(
    ("replies", "fault", "requests"),
    [
        ({"path": {"message": {"content": PATH}, "finish_reason": "length"}}, "cut short", 2),
        ({"path": f"</Path><Path>{PATH}"}, "holds tags", 2),
        ({"path": "I cannot say."}, "no final answer", 2),
        ({"summary": f"The first attempt is right. {SUMMARY}"}, "a summary that names a path by its place", 3),
        ({"summary": f"Solution 2 is right. {SUMMARY}"}, "a summary that names a path by its place", 3),
        ({"summary": "Final Answer: 4"}, "an empty path or summary", 3),
        ({"plan": "The sum"}, "a plan with too few or too many parts", 1),
        ({"plan": "A\nB\nC"}, "a plan with too few or too many parts", 1),
    ],
)
def test_a_faulty_piece_is_counted_and_nothing_is_asked_after_it(server, guided, replies, fault, requests):
    server.respond = teacher(**replies)
    report = guided(PROBLEMS[:1], plan="plan" in replies).report
    assert (report.responses, report.usable, report.rejected, len(server.bodies)) == (1, 0, {fault: 1}, requests)


@pytest.mark.parametrize(
    ("summary", "rewritten"),
    [
        (
            "The first solution slips, and the second solution's sum holds.",
            'The "5" solution slips, and the "4" solution\'s sum holds.',
        ),
        ("Solution 2 is right, unlike attempt #1.", 'Solution "4" is right, unlike attempt "5".'),
        ("The first solution slips, but the second holds.", None),
        ("The third solution holds.", None),
        ("The latter holds.", None),
        ("The solution 1.5 is no integer.", "The solution 1.5 is no integer."),
    ],
)
def test_paths_that_disagree_are_renamed_by_their_results_where_that_is_certain(server, guided, summary, rewritten):
    server.script("A.\nFinal Answer: 5", "B.\nFinal Answer: 4", f"{summary}\nFinal Answer: 4")
    made = guided(PROBLEMS[:1]).demonstrations
    assert [markup.parse(each.response)[0].summary for each in made] == ([rewritten] if rewritten else [])


def test_a_number_that_may_be_a_result_or_a_place_is_not_renamed(server, guided):
    server.script("A.\nFinal Answer: 2", "B.\nFinal Answer: 4", "The solution 2 fails.\nFinal Answer: 4")
    assert guided(PROBLEMS[:1]).report.rejected == {"a summary that names a path by its place": 1}


def test_a_summary_may_use_the_problems_own_words(server, guided):
    server.respond = teacher(summary=f"She scored 4 in her first attempt. {SUMMARY}")
    assert guided([{"problem": "What did she score in her first attempt?"}]).report.usable == 1


@pytest.mark.parametrize("replies", [3, 7])
def test_a_run_that_stopped_asks_only_for_what_it_lacks(cli, server, tmp_path, replies):
    write_lines(tmp_path / "in.jsonl", PROBLEMS)
    command = "data", "coldstart", tmp_path / "in.jsonl", "--method", "guided", "--model", "t", "--endpoint", server.url
    command += "--concurrency", 1, "--json", "--out"
    server.respond = lambda body: teacher()(body) if len(server.bodies) != replies + 1 else (404, {}, "")
    assert cli(*command, tmp_path / "resumed.jsonl")[0] == 2
    assert json.loads(cli(*command, tmp_path / "resumed.jsonl")[1])["usable"] == 3
    assert len(server.bodies) == 9 + 1
    cli(*command, tmp_path / "whole.jsonl")
    assert (tmp_path / "resumed.jsonl").read_text() == (tmp_path / "whole.jsonl").read_text()


def test_a_failed_request_is_in_no_rate_and_more_samples_add_to_the_log(server, guided):
    server.respond = lambda body: (500, {}, "") if len(server.bodies) == 3 else teacher()(body)
    made = guided()
    assert (made.report.responses, made.report.usable_rate, made.failed, len(server.bodies)) == (
        2,
        1,
        {"HTTP 500": 1},
        8,
    )
    assert [each.id for each in guided(samples=2).demonstrations] == list("001122")
    assert len(server.bodies) == 2 * 9 + 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--paths", 1], "2 paths"), (["--prompt", "think"], "no prompt"), (["--fork", "always"], "fork cannot be")],
)
def test_settings_that_cannot_work_are_refused(cli, server, tmp_path, flags, message):
    command = "data", "coldstart", "arithmetic:easy", "--method", "guided", "--model", "t", "--endpoint", server.url
    assert message in cli(*command, "--out", tmp_path / "out.jsonl", *flags)[2]


@pytest.mark.parametrize(("given", "last"), [({}, "0"), ({"enable_thinking": True}, "1")])
def test_a_local_teacher_thinks_only_if_it_is_told_to(tmp_path, monkeypatch, given, last):
    words = tiny.tokenizer()
    words.chat_template = "{{ messages[-1].content }}{{ 0 if enable_thinking is false else 1 }}"
    model, asked, original = tiny.model(words=words), [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda engine, request: asked.append(request) or original(engine, request))
    settings = {"prompt": Prompt(chat_arguments=given), "sampling": Sampling(max_tokens=4, plan=True)}
    assert coldstart(PROBLEMS, model, tmp_path / "out.jsonl", method="guided", **settings).report.responses == 3
    assert {(model.tokenizer.decode(each.prompt_ids[-1:]), each.sampling.fork) for each in asked} == {(last, "never")}
