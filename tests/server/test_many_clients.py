import json
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import serving
from serving import ask, chat, metric, stalled, wait_for, wait_until_whole

from anabranch.engine.model_runner import ModelRunner


def text_of(answer):
    if isinstance(answer, dict):
        return answer["choices"][0]["message"]["content"]
    return "".join(chunk["choices"][0]["delta"]["content"] for chunk in serving.events(answer))


def test_64_clients_that_leave_or_send_nonsense_do_not_harm_the_rest():
    leaving, malformed = range(0, 64, 3), range(1, 64, 9)
    asked = {
        i: (f"1+2+3+1+2+3 {i:b}".replace("0", "2"), {"seed": i, "min_tokens": 30, "paths": 2 + i % 2})
        for i in range(64)
        if i not in leaving and i not in malformed
    }
    wanted = dict(zip(asked, serving.expected(*asked.values()), strict=True))
    with serving.start(engine={"pool_tokens": 700}) as server:

        def client(i):
            if i in malformed:
                return ask(server, json.dumps(chat()).encode()[: i // 2])
            if i in asked:
                return ask(server, chat(asked[i][0], stream=i % 2 == 0, **asked[i][1]))
            connection = serving.send(server, chat("1+2+3+1+2+3", stream=i % 2 == 0, min_tokens=600, max_tokens=600))
            assert under_way.wait(serving.PATIENCE)
            return connection.close()

        under_way = threading.Event()
        with ThreadPoolExecutor(64) as pool:
            with stalled(server):
                answers = pool.map(client, range(64))
                wait_for(lambda: metric(server, "responses_waiting") == 64 - len(malformed))
            wait_for(lambda: metric(server, "responses_running") > 8)
            under_way.set()
            answers = list(answers)
        assert [answers[i][0] for i in malformed] == [400] * len(malformed)
        assert {i: (answers[i][0], text_of(answers[i][1])) for i in asked} == {
            i: (200, trace.text) for i, trace in wanted.items()
        }
        wait_until_whole(server)
        statuses = {status: metric(server, "requests_total", status=status) for status in ("200", "400", "499")}
        assert statuses == {"200": len(asked), "400": len(malformed), "499": len(leaving)}


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_kv(stream):
    with serving.start() as server, stalled(server, after=3):
        connection = serving.send(server, chat(stream=stream, n=2, fork="always", min_tokens=48))
        wait_for(lambda: metric(server, "responses_running") == 2 and metric(server, "kv_used_tokens") > 10)
        connection.close()
        wait_until_whole(server)


def test_requests_share_a_batch_and_a_prompts_start():
    with serving.start() as server:
        with stalled(server):
            connections = [serving.send(server, chat("1" * 200 + end, max_tokens=1)) for end in "123+"]
            wait_for(lambda: metric(server, "responses_waiting") == 4)
        assert [connection.getresponse().status for connection in connections] == [200] * 4
        assert ask(server, chat("1" * 200, max_tokens=1))[0] == 200
        assert metric(server, "prompt_tokens_total") > 1000
        assert metric(server, "computed_tokens_total") < 450


@pytest.mark.parametrize("stream", [True, False])
def test_a_request_that_breaks_a_pass_fails_alone(stream, monkeypatch):
    run = ModelRunner.run

    def poisoned(runner, batch, slots):
        """It fails after the slots are reserved and before they are written."""
        if any(sequence.request.sampling.seed == 666 and len(branch.ids) > 9 for sequence, branch in batch.branches):
            raise RuntimeError("out of memory")
        return run(runner, batch, slots)

    monkeypatch.setattr(ModelRunner, "run", poisoned)
    others = [
        ("1+2", {"seed": i, "fork": "always", "min_tokens": 48, "join": join})
        for i, join in enumerate(["merge", "reencode"] * 2)
    ]
    with serving.start(engine={"max_pass_tokens": 12}) as server:
        with stalled(server):
            connections = [serving.send(server, chat(text, stream=stream, **sampling)) for text, sampling in others]
            bad = serving.send(server, chat(seed=666, n=2, fork="never", min_tokens=48, stream=stream))
            wait_for(lambda: metric(server, "responses_waiting") == 6)
        answer = bad.getresponse()
        failure = serving.events(answer.read().decode())[-1] if stream else json.load(answer)
        assert (answer.status, failure["error"]["type"]) == (200 if stream else 500, "server_error")
        answers = [connection.getresponse().read().decode() for connection in connections]
        texts = [text_of(answer if stream else json.loads(answer)) for answer in answers]
        assert texts == [trace.text for trace in serving.expected(*others)]
        assert metric(server, "step_failures_total") == 2
        wait_until_whole(server)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_command_serves_until_a_signal_and_tells_open_requests(cli, caplog, tmp_path, stop):
    serving.model().save(tmp_path)

    def client():
        wait_for(lambda: "Playground" in caplog.text)
        try:
            server = SimpleNamespace(url=re.search(r"http://\S+", caplog.text)[0])
            _, whole = ask(server, chat())
            stream = serving.send(server, chat(stream=True, min_tokens=1000, max_tokens=1000)).getresponse()
        finally:
            signal.pthread_kill(threading.main_thread().ident, stop)
        return whole, serving.events(stream.read().decode())

    handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
    with ThreadPoolExecutor() as pool:
        answers = pool.submit(client)
        code, out, _ = cli("serve", "--model", tmp_path, "--port", 0, "--seed", 3, "--samples", 2, "--kernel", "plain")
    for each, handler in handlers.items():
        signal.signal(each, handler)
    whole, chunks = answers.result()
    assert (code, out, whole["model"], len(whole["choices"])) == (0, "", str(tmp_path), 2)
    assert text_of(whole) == serving.expected(("1+2", {"seed": 3}))[0].text
    assert "shutting down" in chunks[-1]["error"]["message"]
