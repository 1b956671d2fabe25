import json
import subprocess
import sys
import threading

import pytest

from anabranch.coldstart import check, coldstart
from anabranch.core import markup
from anabranch.core.settings import EndpointSettings, EngineSettings, Sampling
from anabranch.data import load_demonstrations
from anabranch.errors import AnabranchError
from anabranch.storage.files import read_lines, write_lines

BLOCK = "<Parallel>\n<Path>a</Path>\n<Path>b</Path>\n</Parallel> <Summary>c</Summary>"
GOOD = f"{BLOCK}\nFinal Answer: 4"
PROBLEMS = [{"problem": f"What is {n} + {4 - n}?", "answer": "4"} for n in range(5)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "demos.jsonl"


@pytest.fixture
def command(server, tmp_path, out):
    write_lines(source := tmp_path / "problems.jsonl", PROBLEMS)
    server.respond = lambda body: GOOD
    teacher = ["--model", "teacher", "--endpoint", server.url, "--retries", "0", "--concurrency", "1"]
    return ["data", "coldstart", str(source), *teacher, "--out", str(out)]


@pytest.mark.parametrize(
    ("response", "passes", "reason"),
    [
        (GOOD, True, None),
        (f"<think>Use <Path> tags.</think>\n{GOOD}", True, None),
        (f"Use <Path> tags.</think>{GOOD}", True, None),
        ("Final Answer: 4", True, None),
        (f"<think>{GOOD}", False, "nothing after the thinking part"),
        (GOOD.replace("</Summary>", ""), False, "unmatched tags"),
        (GOOD.replace("\n<Path>b", "or<Path>b"), True, "prose between structural tags"),
        (GOOD.replace("<Summary>c</Summary>", ""), True, "ends after a block, where its summary belongs"),
        (GOOD.replace("<Path>b</Path>", ""), True, "a block with one path"),
        (GOOD.replace(">b<", "> <"), True, "an empty path or summary"),
        (f"Final Answer: 4\n{BLOCK}", True, "no final answer"),
        (GOOD.replace("4", "5"), True, "wrong answer"),
    ],
)
def test_each_fault_has_its_reason(response, passes, reason):
    report = check([PROBLEMS[0] | {"response": response}], check_answer=True)
    assert (report.passed_stack_check, report.usable) == (passes, reason is None)
    assert report.rejected == ({reason: 1} if reason else {})


def test_the_authors_demonstrations(cli, real_data, out):
    source = real_data / "verl/parallel_gsm8k_v2_sft_train.parquet"
    report = json.loads(cli("data", "check", source, "--out", out, "--json")[1])
    assert [report[key] for key in ("responses", "passed_stack_check", "without_block", "usable")] == [341, 340, 3, 338]
    assert check(out).usable_rate == 1


def test_check_refuses_what_it_cannot_do(cli, out):
    write_lines(out, [{"problem": "Why?", "response": GOOD}])
    assert "is the source" in cli("data", "check", out, "--out", out)[2]
    assert "no row has a gold" in cli("data", "check", out, "--check-answer")[2]


def test_prompting_writes_sft_data_and_reports_both_rates(cli, server, command, out, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key-123")
    cut = {"message": {"content": GOOD}, "finish_reason": "length"}
    server.script(f"<think>Hmm.</think>{GOOD}", GOOD.replace("4", "5"), "Final Answer: 4", "<Path>", cut)
    code, printed, notes = cli(*command, "--json", "--key-variable", "OPENAI_API_KEY")
    report = json.loads(printed)
    assert (code, report["pass_rate"], report["usable_rate"]) == (0, 0.8, 0.4)
    assert report["rejected"] == {"no block": 1, "unmatched tags": 1, "cut short": 1}
    assert "<Parallel>" in server.bodies[0]["messages"][0]["content"]
    first, _ = load_demonstrations(out)
    assert (first.id, first.text, first.answer) == ("0", PROBLEMS[0]["problem"], "4")
    assert first.response == markup.render(markup.parse(GOOD))
    stored = "".join(path.read_text() for path in out.parent.rglob("*") if path.is_file())
    assert "Hmm." in stored
    assert "made-up-key" not in stored + printed + notes

    assert "wrong answer" in cli(*command, "--check-answer")[1]
    assert (len(server.bodies), len(list(read_lines(out)))) == (5, 1)


def test_when_few_replies_are_usable_the_message_names_the_guided_method(cli, server, command, caplog):
    server.script(GOOD, *["Final Answer: 4"] * 4)
    for limit in (2, 5):
        cli(*command, "--limit", limit)
        assert ("--method guided" in caplog.text) == (limit == 5)


def test_only_what_is_missing_is_asked(cli, server, command, out):
    server.script(GOOD, (500, {}, ""), *[GOOD] * 99)
    assert json.loads(cli(*command, "--limit", 2, "--json")[1])["failed"] == {"HTTP 500": 1}
    for flags, asked in [(["--limit", 2], 3), ([], 6), (["--samples", 2], 11), (["--limit", 1], 11)]:
        assert cli(*command, *flags)[0] == 0
        assert len(server.bodies) == asked
    write_lines(out.with_name("problems.jsonl"), [{"problem": "New?"}, *PROBLEMS])
    cli(*command)
    assert len(server.bodies) == 12


def dialogue(number):
    turns = [("user", f"Think of {number}."), ("assistant", "I have."), ("user", "Add 1.")]
    return {"prompt": [{"role": role, "content": text} for role, text in turns], "answer": number + 1}


def test_dialogues_with_one_last_turn_get_their_own_replies_and_keep_their_turns(server, out):
    def respond(body):
        number = int(body["messages"][0]["content"][-2])
        return f"Way {len(server.bodies)} leads here.\nFinal Answer: {number + 1}"

    server.respond, teacher = respond, {"endpoint": server.url, "requests": EndpointSettings(concurrency=1)}
    for _ in range(2):
        coldstart([dialogue(3), dialogue(5)], "teacher", out, method="stitch", samples=2, **teacher)
    assert len(server.bodies) == 4
    found = [(each.messages[0]["content"], each.text, each.response[-1]) for each in load_demonstrations(out)]
    assert found == [("Think of 3.", "Add 1.", "4"), ("Think of 5.", "Add 1.", "6")]


def test_rows_with_one_prompt_and_other_hidden_columns_get_their_own_replies(server, out):
    rows = [{"problem": "Guess.", "secret": secret} for secret in "ab"]
    server.respond, settings = lambda body: f"{BLOCK} {body['seed']}", {"sampling": Sampling(seed=1)}
    made = coldstart(rows, "teacher", out, endpoint=server.url, grader=lambda trace, problem: True, **settings)
    assert [each.extra["secret"] for each in made.demonstrations] == ["a", "b"]
    assert len({each.response for each in made.demonstrations}) == 2


def test_another_teacher_is_refused_once_there_is_a_reply(cli, server, command):
    server.script((404, {}, ""), (500, {}, ""), *[GOOD] * 5)
    assert cli(*command, "--model", "typo")[0] == 2
    assert "gave no reply" in cli(*command, "--limit", 1, "--top-p", 0.5)[2]
    assert cli(*command)[0] == 0
    code, _, message = cli(*command, "--model", "other", "--temperature", 0.5, "--method", "stitch")
    assert code == 2
    assert "another model, prompt.template, sampling.temperature" in message


def test_a_killed_run_resumes(cli, server, command, out):
    waiting = threading.Event()
    server.script(GOOD, GOOD, lambda: waiting.set() or (server.closing.wait() and None), GOOD, GOOD, GOOD)
    with subprocess.Popen([sys.executable, "-m", "anabranch", *command]) as process:
        try:
            assert waiting.wait(60)
            assert "Another process" in cli(*command)[2]
        finally:
            process.kill()
    with out.with_name("demos.jsonl.replies").open("a") as log:
        log.write('{"id": "2", "dig')
    assert cli(*command)[0] == 0
    assert len(server.bodies) == 6
    assert [row["id"] for row in read_lines(out)] == list("01234")


def test_an_endpoint_and_check_need_no_torch(command, out):
    program = (
        "import sys; from anabranch.cli.main import main\n"
        "assert not {'httpx', 'openai'} & sys.modules.keys()\n"
        f"for arguments in {[command, ['data', 'check', str(out)]]}:\n"
        "    try: main(arguments)\n"
        "    except SystemExit as stop: assert not stop.code\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_stitching_again_with_more_paths_reuses_the_replies(cli, server, command, out):
    server.respond = lambda body: f"Way {(n := len(server.bodies))} leads here.\nFinal Answer: {4 + n * (n % 2)}"
    assert cli(*command, "--method", "stitch")[0] == 0
    assert "<Parallel>" not in server.bodies[0]["messages"][0]["content"]
    report = json.loads(cli(*command, "--method", "stitch", "--paths", 3, "--samples", 4, "--json")[1])
    assert (len(server.bodies), report["usable"], report["disagreeing"]) == (20, 5, 5)
    assert check(out, check_answer=True).usable == 5


@pytest.mark.parametrize("flags", [["--paths", 1], ["--samples", 1], ["--temperature", 0], ["--fork", "always"]])
def test_stitching_that_cannot_work_is_refused(cli, server, command, flags):
    code, _, message = cli(*command, "--method", "stitch", *flags)
    assert (code, server.bodies) == (2, [])
    assert "stitch" in message.lower()


def test_a_local_teacher(tmp_path, out):
    from anabranch.model.scratch import scratch_model

    shape = {"layers": 1, "width": 16, "heads": 2, "vocabulary": 300}
    model = scratch_model([GOOD], **shape, seed=0, device="cpu", precision="fp32")
    settings = {"sampling": Sampling(max_tokens=6), "engine": EngineSettings(pool_tokens=4096, kernel="plain")}

    def replies(path):
        rows = list(read_lines(path.with_name(f"{path.name}.replies")))[1:]
        return sorted((row["id"], row["sample"], row["text"]) for row in rows)

    problems = [*PROBLEMS[:2], {"problem": "7" * 5000, "answer": "4"}]
    made = coldstart(problems, model, out, samples=2, **settings)
    assert (made.report.responses, made.demonstrations, made.failed) == (4, [], {"does not fit the context": 2})
    assert len({text for *_, text in replies(out)}) == 4

    model.save(folder := tmp_path / "model")
    for samples in (1, 2):
        coldstart(problems, folder, tmp_path / "resumed.jsonl", samples=samples, device="cpu", **settings)
    assert replies(tmp_path / "resumed.jsonl") == replies(out)

    model.add_tags()
    with pytest.raises(AnabranchError, match="another model"):
        coldstart(problems, model, out, **settings)
    assert coldstart(problems, model, tmp_path / "stitched.jsonl", method="stitch", **settings).report.responses == 8
