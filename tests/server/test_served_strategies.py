from unittest import mock

import pytest
import serving

import anabranch
import tiny
from anabranch import EngineSettings, Sampling
from anabranch.engine.engine import Engine
from anabranch.strategies.driver import StrategyDriver


@pytest.fixture(scope="module")
def server():
    with serving.start() as started:
        yield started


@pytest.mark.parametrize("strategy", ["vote", "confidence", "aggregate"])
def test_one_choice_returns_which_is_that_of_generate(server, strategy):
    options = {
        "samples": 6,
        "strategy": strategy,
        "sampling": Sampling(seed=3),
        "engine": EngineSettings(kernel="plain"),
    }
    (trace,) = anabranch.generate(serving.model(), "1+2", **options)
    body = serving.chat(strategy=strategy, n=6, seed=3)
    _, answer = serving.ask(server, body)
    (choice,) = answer["choices"]
    assert (choice["index"], choice["message"]["content"], choice["winner"]) == (0, trace.text, trace.decision.winner)
    assert [each["text"] for each in choice["candidates"]] == [each.text for each in trace.decision.candidates]
    usage = answer["usage"]
    assert (usage["completion_tokens"], usage["critical_tokens"]) == (trace.total_tokens, trace.critical_tokens)

    streamed = [chunk["choices"][0] for chunk in serving.events(serving.ask(server, body | {"stream": True})[1])]
    assert {each["index"] for each in streamed} == {0} and streamed[-1]["winner"] == choice["winner"]
    assert "".join(each["delta"]["content"] for each in streamed) == trace.text
    serving.wait_until_whole(server)


@pytest.mark.parametrize("prompt", ["1+2", [1, 2, 3]])
def test_a_text_completion_may_have_a_single_candidate_and_a_stop(server, prompt):
    body = {"prompt": prompt, "strategy": "aggregate", "rounds": 1, "fork": "never", "stop": "1", "seed": 0}
    with mock.patch.object(Engine, "add", autospec=True, side_effect=Engine.add) as add:
        (choice,) = serving.ask(server, body, "/v1/completions")[1]["choices"]
    assert len(choice["candidates"]) == 2 and "1" not in choice["text"]
    first, last = (call.args[1].prompt_ids for call in add.call_args_list)
    assert last[: len(first)] == first and last[-3:] == first[-3:] and len(last) > 2 * len(first)


@pytest.mark.parametrize("strategy", ["vote", "confidence", "aggregate"])
def test_a_candidate_votes_for_just_what_the_client_would_get(strategy):
    model = tiny.model(words=tiny.tokenizer(["\nFinal Answer: 12", "\nFinal Answer: 72", " "]), num_hidden_layers=1)
    body = serving.chat(" ", strategy=strategy, n=4, fork="never", min_tokens=20, max_tokens=20, stop="2", seed=0)
    with serving.start(model) as server:
        (choice,) = serving.ask(server, body)[1]["choices"]
    assert choice["candidates"][choice["winner"]]["text"] == choice["message"]["content"]
    assert not any("2" in each["text"] for each in choice["candidates"])
    assert choice["tally"] and {each["answer"] for each in choice["tally"]} <= {"1", "7"}


def test_candidates_are_read_with_the_problem_so_its_own_numbers_are_no_answer():
    words = tiny.tokenizer(["Final Answer: 3 boxes hold 24", " "])
    asked = {"strategy": "vote", "n": 16, "fork": "never", "min_tokens": 1, "max_tokens": 1, "seed": 0}
    with serving.start(tiny.model(words=words, num_hidden_layers=1)) as server:
        answers = [
            serving.ask(server, serving.chat("Count the pens in 3 boxes.", **asked))[1],
            serving.ask(server, {"prompt": "Count the pens in 3 boxes.", **asked}, "/v1/completions")[1],
            serving.ask(server, serving.chat("Count them.", **asked))[1],
        ]
    tallies = [[each["answer"] for each in answer["choices"][0]["tally"]] for answer in answers]
    assert tallies[0] == tallies[1] == ["24"] != tallies[2]


@pytest.mark.parametrize("stream", [True, False])
def test_a_strategy_that_fails_is_an_error_of_the_server_and_frees_its_places(server, stream, caplog):
    with mock.patch.object(StrategyDriver, "advance", side_effect=RuntimeError("a private cause")):
        status, answer = serving.ask(server, serving.chat(strategy="vote", n=2, stream=stream))
    error = (serving.events(answer)[-1] if stream else answer)["error"]
    assert (status, error["type"]) == (200 if stream else 500, "server_error")
    assert "a private cause" in caplog.text and "private" not in error["message"]
    serving.wait_until_whole(server)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_during_a_wave_frees_its_places(server, stream):
    with serving.stalled(server, after=2):
        connection = serving.send(server, serving.chat(strategy="vote", n=8, min_tokens=48, stream=stream))
        serving.wait_for(lambda: serving.metric(server, "responses_running") == 4)
        connection.close()
        serving.wait_until_whole(server)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"strategy": "best"}, "'vote', 'confidence' or 'aggregate'"),
        ({"rounds": 2}, "rounds needs"),
        ({"strategy": "vote", "stop": "1"}, "stop needs"),
        ({"strategy": "vote", "prompt": ["1", "2"]}, "one prompt"),
        ({"strategy": "aggregate", "max_tokens": 1000}, "Lower max_tokens"),
    ],
)
def test_what_a_strategy_cannot_do_is_refused(server, fields, message):
    status, answer = serving.ask(server, {"prompt": "1+2"} | fields, "/v1/completions")
    assert status == 400 and message in answer["error"]["message"]
