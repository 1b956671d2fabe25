import io
import logging
import re
import sys
import time
from types import SimpleNamespace

import pytest
from rich.console import Console

import tiny
from anabranch.core import progress
from anabranch.engine.engine import Engine


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "monotonic", lambda: clock.now)
    return clock


def test_a_bar_inside_another_is_drawn_below_it_until_it_ends(monkeypatch, clock):
    screen = Console(file=io.StringIO(), force_terminal=True, color_system=None, markup=False, width=80)
    monkeypatch.setattr(progress, "console", screen)
    with progress.bar("stage [a]", 3) as step:
        clock.now = 4
        step("loss 0.5")
        with progress.bar("eval", 8, counts_tokens=True):
            clock.now = 6
            progress.count_tokens(3000, at_once=8)
            for _ in range(200):  # Another thread draws them.
                time.sleep(0 if "3,000" in screen.file.getvalue() else 0.05)
    both = r"stage \[a\] .* 1/3  0:00:08 left  loss 0.5 *\neval .* 0/8  0:00:02 so far  3,000 tokens  1,500/s"
    assert re.search(both, screen.file.getvalue())
    assert "eval" not in screen.file.getvalue().rsplit("stage", 1)[1]


def test_one_batch_shows_tokens_before_any_response_ends_and_guesses_no_time(clock, caplog):
    with progress.bar("eval", 256, counts_tokens=True) as advance:
        for clock.now in range(1, 457):
            progress.count_tokens(100, at_once=256)
            if clock.now > 200:
                advance()
    assert caplog.messages[0] == "eval  0/256  0:00:05 so far  500 tokens  100/s"
    assert caplog.messages[-1] == "eval  256/256  took 0:07:36  45,600 tokens  100/s"
    assert len(caplog.messages) == 24
    assert "left" not in caplog.text


def test_the_time_left_is_near_the_truth_once_a_batch_has_ended(clock, caplog):
    with progress.bar("eval", 1100, done=100, counts_tokens=True) as advance:
        for clock.now in range(1, 1051):
            progress.count_tokens(10, at_once=100)
            if clock.now > 50:
                advance()
    estimates = re.findall(r"(\d+)/1100  0:(\d+):(\d+) left", caplog.text)
    assert len(estimates) > 40
    for done, minutes, seconds in estimates:
        assert 60 * int(minutes) + int(seconds) == pytest.approx(1100 - int(done), abs=60)


def test_the_engine_reports_each_sampled_token_to_a_bar_of_responses_only(caplog):
    model = tiny.model()
    for counts_tokens in (True, False):
        with progress.bar("sample", 1, counts_tokens=counts_tokens) as advance:
            traces = [trace for _, trace in Engine(model).sample(tiny.requests(model, 2, 2, fork="always"))]
            advance()
        sampled = sum(logprob is not None for trace in traces for logprob in trace.logprobs)
        assert (f" {sampled} tokens" in caplog.messages[-1]) == counts_tokens


@pytest.mark.parametrize("level", [logging.NOTSET, logging.ERROR])
def test_a_line_is_shown_once_where_the_program_has_set_up_logging(capsys, monkeypatch, level):
    handler = logging.StreamHandler(sys.stderr)
    handler.setLevel(level)
    monkeypatch.setattr(logging.root, "handlers", [handler])
    progress.log.warning("Mind the gap.")
    assert capsys.readouterr().err.count("Mind the gap.") == 1


def test_notes_are_not_repeated_within_a_block_but_errors_are(caplog):
    with progress.no_repeats():
        for _ in range(2):
            progress.log.info("note")
            progress.log.error("error")
    progress.log.info("note")
    assert caplog.messages == ["note", "error", "error", "note"]
