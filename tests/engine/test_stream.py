import io
from functools import partial

import pytest
from rich.console import Console

import tiny
from anabranch import Problem, generate
from anabranch.cli import live
from anabranch.core.markup import Block
from anabranch.engine.request import requests_for
from anabranch.engine.stream import ReadingOrder, TokenCounts


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"fork": "always", "paths": 3, "max_tokens": 50},
        {"join": "reencode", "min_tokens": 90},
        {"plan": True, "fork": "always", "min_tokens": 150},
    ],
)
def test_the_tokens_of_the_steps_make_up_the_trace(sampling):
    model = tiny.model(plan="plan" in sampling)
    requests = tiny.requests(model, count=2, **sampling)
    responses = tiny.stream(model, requests, pool_tokens=300, max_responses=4)
    assert [trace.ids for trace, _ in responses] == [trace.ids for trace in tiny.sample(model, requests)]
    assert any(trace.blocks for trace, _ in responses)
    for trace, steps in responses:
        made = [token for step in steps for token in step]
        read = ReadingOrder().add(made)
        assert [(token.id, token.logprob) for token in read] == list(zip(trace.ids, trace.logprobs, strict=True))
        assert "".join(token.text for token in read) == trace.text
        assert TokenCounts.of(made) == (trace.total_tokens, trace.critical_tokens, trace.cut_paths)
        assert {(t.piece.block, t.piece.path): t.piece.limit for t in made if t.piece and t.piece.limit} == trace.cuts

        def text(*place, made=made):
            return "".join(token.piece.text for token in made if token.piece and token.piece[:3] == place)

        for number, block in enumerate(trace.blocks, 1):
            paths = tuple(text(number, "path", path + 1) for path in range(len(block.paths)))
            plan = tuple(text(number, "plan", item + 1) for item in range(len(block.plan)))
            assert Block(paths, text(number, "summary", 0), plan) == block


def test_text_that_could_have_begun_a_tag_is_in_the_last_piece():
    model = tiny.model(words=tiny.tokenizer("<1+23456\n"))
    responses = tiny.stream(model, tiny.requests(model, 1, 30, fork="never", max_tokens=4))
    assert any(trace.text.endswith("<") for trace, _ in responses)
    for trace, steps in responses:
        assert "".join(token.piece.text for step in steps for token in step if token.piece) == trace.text


def frames(model, problem, sampling=(), **screen):
    view, console, drawn = live.LiveView(problem), Console(file=io.StringIO(), **screen), []
    sampling = model.sampling.replace(fork="always", paths=3, max_tokens=44).replace(**dict(sampling))
    [(trace, steps)] = tiny.stream(model, requests_for(model, [Problem("0", problem)], tiny.BARE, sampling, 1))
    for tokens in steps:
        view.tokens += tokens
        with console.capture() as frame:
            console.print(view)
        drawn.append(frame.get())
    return drawn, trace


def test_the_terminal_view_fills_paths_side_by_side_and_shows_escapes_as_text():
    model = tiny.model(words=tiny.tokenizer("\x1b\x07\x9b[]12"))
    drawn, trace = frames(model, "<script>[red]\x1b[2J", width=100, height=50)
    assert any("path 1" in line and "path 3" in line for line in drawn[0].splitlines())
    assert "summary" not in drawn[0]
    assert f"{trace.total_tokens} tokens · {trace.critical_tokens} on the critical path" in drawn[-1]
    assert "\x1b" in trace.text and r"<script>[red]\x1b[2J" in drawn[-1]
    assert not set("".join(drawn)) & set("\x1b\x07\x9b")


def test_the_terminal_view_heads_each_path_with_its_item():
    model = tiny.model(plan=True, words=tiny.tokenizer("0123456789\n"))
    runs = (frames(model, "1", {"max_tokens": 120, "seed": seed}, width=120, height=200) for seed in range(20))
    drawn, trace = next(run for run in runs if len(run[1].blocks[0].plan) > 1)
    assert "path 1" in drawn[0] and "path 2" not in drawn[0]
    for number, item in enumerate(trace.blocks[0].plan, 1):
        assert f"path {number}: {''.join(item.split()[:1])[:8]}".strip() in drawn[-1]


def test_the_terminal_view_keeps_to_the_screen(model):
    drawn, _ = frames(model, "1+1", width=50, height=8)
    assert max(len(frame.splitlines()) for frame in drawn) == 7
    assert "critical path" in drawn[-1]


@pytest.mark.parametrize("terminal", [True, False])
def test_the_view_is_drawn_only_on_a_terminal(model, terminal):
    console = Console(file=io.StringIO(), force_terminal=terminal, width=80, _environ={"TERM": "xterm"})
    viewed = generate(model, "1+2", max_tokens=10, view=partial(live.show, console=console))
    assert viewed == generate(model, "1+2", max_tokens=10)
    assert "critical path" in console.file.getvalue() if terminal else console.file.getvalue() == ""
