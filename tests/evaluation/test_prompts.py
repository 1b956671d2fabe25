"""Prompts that are too long, and prompts that hold the date."""

import time

import pytest

import forked
import tiny
from anabranch import AnabranchError, Sampling, evaluate, run
from anabranch.engine.engine import Engine

ROWS = [{"problem": f"{i}+1", "answer": i + 1, "response": "1"} for i in range(2)]
LONG = {"id": "long", "problem": "1+" * 5000, "answer": 1}
SHORT = Sampling(max_tokens=4)


def recipe(model, rows):
    stage = {"name": "sft", "kind": "sft", "data": ROWS, "steps": 1, "batch": 2, "lr": 1e-3}
    return {"model": {"name": str(model)}, "sampling": {"max_tokens": 4}, "stage": [stage], "eval": {"data": [rows]}}


def test_a_prompt_that_is_too_long_is_counted_apart_and_named(tmp_path, caplog):
    tiny.model(num_hidden_layers=1).save(tmp_path / "model")
    [score] = evaluate(tmp_path / "model", [*ROWS, LONG], sampling=SHORT).scores
    assert (score.problems, score.too_long) == (2, 1)
    assert "without 1 problem" in caplog.text and "id long" in caplog.text
    with pytest.raises(AnabranchError, match="Shorten the problem"):
        evaluate(tmp_path / "model", [LONG], sampling=SHORT)
    with forked.without_reports():
        done = run(recipe(tmp_path / "model", [*ROWS, LONG]), out=tmp_path / "run")
    assert [score.too_long for [score] in done.results.values()] == [1, 1]


@pytest.fixture
def move_to(monkeypatch):
    def move(zone):
        monkeypatch.setenv("TZ", zone)
        time.tzset()

    yield move
    monkeypatch.undo()
    time.tzset()


def test_an_evaluation_and_a_run_keep_their_first_date(tmp_path, monkeypatch, move_to):
    model = tiny.model(num_hidden_layers=1)
    model.tokenizer.hf.chat_template = (
        '{{ strftime_now("%d") }}{% for turn in messages %}{{ turn.content }}{% endfor %}'
    )
    model.save(tmp_path / "model")
    move_to("WEST+12")
    first = evaluate(tmp_path / "model", ROWS, sampling=SHORT, out=tmp_path / "eval").traces[0].prompt_ids
    with forked.without_reports():
        run(recipe(tmp_path / "model", ROWS), out=tmp_path / "run")
        move_to("EAST-12")
        longer = run(recipe(tmp_path / "model", ROWS), out=tmp_path / "run", changes={"stage.sft.steps": 2})
    fresh = evaluate(tmp_path / "model", ROWS, sampling=SHORT).traces[0].prompt_ids
    assert longer.example.prompt_ids[:2] == first[:2] != fresh[:2]
    monkeypatch.setattr(Engine, "sample", lambda self, requests: [pytest.fail("It sampled again.") for _ in requests])
    assert evaluate(tmp_path / "model", ROWS, sampling=SHORT, out=tmp_path / "eval").traces[0].prompt_ids == first
