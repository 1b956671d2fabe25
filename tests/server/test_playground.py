import json
import re
from collections import Counter
from contextlib import contextmanager

import pytest
import serving
from playwright.sync_api import expect

import anabranch
import tiny
from anabranch.core import markup

HOSTILE = "<script>window.ran=1</script><img src=x onerror=window.ran=1>\x1b[31m"
WAIT = {"timeout": 1000 * serving.PATIENCE}


@pytest.fixture(scope="module")
def tab(browser):
    page = browser.new_page()
    page.set_default_timeout(WAIT["timeout"])
    yield page
    page.close()


@pytest.fixture
def page(tab):
    faults = []
    tab.on("pageerror", lambda error: faults.append(error))
    tab.set_viewport_size({"width": 1200, "height": 800})
    yield tab
    tab.unroute_all()
    assert not faults


def run(page, problem="1+2", fork="always", **fields):
    expect(page.locator("#model")).not_to_be_empty(**WAIT)
    page.select_option("[name=fork]", fork)
    for name, value in fields.items():
        page.fill(f"[name={name}]", str(value))
    page.fill("#problem", problem)
    page.press("#problem", "Enter")


@contextmanager
def sent(page):
    """The bodies of the requests for a response that the page makes inside the block."""
    bodies = []

    def note(request):
        if request.method == "POST":
            bodies.append(request.post_data_json)

    page.on("request", note)
    yield bodies
    page.remove_listener("request", note)


def finished(page):
    expect(page.locator("#facts")).to_contain_text("on the critical path", **WAIT)


def boxes(page):
    return page.locator(".block").first.locator(".path").evaluate_all("all => all.map(e => e.getBoundingClientRect())")


def test_paths_fill_in_side_by_side_and_join_and_fit_a_phone(page):
    sampling = {"seed": 1, "paths": 3, "max_tokens": 90, "fork": "always"}
    (trace,) = serving.expected(("1+2", sampling))
    with serving.start() as server:
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(server.url)
        with serving.stalled(server, after=1):
            run(page, **sampling)
            expect(page.locator(".path")).to_have_count(3, **WAIT)
            assert page.locator(".summary").count() == 0 < page.locator(".path .open").count()
        expect(page.locator("#facts")).to_contain_text(f"{trace.critical_tokens} on the critical path", **WAIT)
    assert page.locator(".path .text").all_text_contents() == [p.strip() for b in trace.blocks for p in b.paths]
    assert page.locator(".summary .text").all_text_contents() == [block.summary.strip() for block in trace.blocks]
    assert len({box["top"] for box in boxes(page)}) == 1 and len({box["left"] for box in boxes(page)}) == 3
    assert all(url.startswith(server.url) for url in fetched)
    page.set_viewport_size({"width": 360, "height": 700})
    expect(page.locator(".block").first).to_have_class("block joined framed", **WAIT)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert min(box["width"] for box in boxes(page)) > 140


def test_candidates_are_drawn_as_responses_with_their_confidence_and_the_winner_and_the_stopped_marked(page):
    sampling = anabranch.Sampling(seed=1, fork="always", min_tokens=48)
    (trace,) = anabranch.generate(serving.model(), "1+2", samples=8, strategy="confidence", sampling=sampling)
    candidates = trace.decision.candidates
    with serving.start(sampling=sampling) as server:
        page.goto(server.url)
        page.select_option("[name=strategy]", "confidence")
        run(page)
        finished(page)
    marks = [" · stopped" * each.stopped for each in candidates]
    marks[trace.decision.winner] = " · winner"
    assert " · stopped" in marks
    assert page.locator(".candidate > h2").all_text_contents() == [f"candidate {i}{m}" for i, m in enumerate(marks, 1)]
    for drawn, candidate in zip(page.locator(".candidate").all(), candidates, strict=True):
        blocks = [part for part in markup.parse(candidate.text) if isinstance(part, markup.Block)]
        assert drawn.locator(".path .text").all_text_contents() == [p.strip() for b in blocks for p in b.paths]
        assert f"confidence {candidate.confidence:.2f}" in drawn.inner_text()
    assert "<Path>" not in page.inner_text("main")
    assert f"Low confidence stopped {marks.count(' · stopped')} candidate" in page.inner_text(".tally")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize("samples", [4, 32])
def test_a_vote_shows_its_tally_and_says_if_it_stopped_early(page, samples):
    model = tiny.model(words=tiny.tokenizer(["\nFinal Answer: 1\n", "\nFinal Answer: 7\n", "?"]), num_hidden_layers=1)
    sampling = anabranch.Sampling(seed=0, fork="never", min_tokens=1, max_tokens=1)
    (trace,) = anabranch.generate(model, "?", samples=samples, strategy="vote", sampling=sampling)
    candidates = trace.decision.candidates
    votes = Counter(each.extracted for each in candidates if each.extracted)
    assert votes and (len(candidates) < samples) == (samples == 32)
    with serving.start(model, sampling=sampling) as server:
        page.goto(server.url)
        page.select_option("[name=strategy]", "vote")
        run(page, "?", fork="never", n=samples)
        finished(page)
    rows = [row.split()[:2] for row in page.locator(".tally tr").all_inner_texts()]
    assert rows == [[answer, str(count)] for answer, count in votes.most_common()]
    assert (f"stopped early, after {len(candidates)} of {samples}" in page.inner_text(".tally")) == (samples == 32)


def test_an_invalid_number_of_samples_does_not_matter_once_it_is_hidden(page):
    with serving.start() as server, sent(page) as bodies:
        page.goto(server.url)
        page.select_option("[name=strategy]", "vote")
        page.fill("[name=n]", "500")
        page.select_option("[name=strategy]", "")
        run(page)
        finished(page)
    assert [body["n"] for body in bodies] == [1]


def test_a_models_examples_are_text_that_a_click_asks(page, monkeypatch):
    examples = ["1+2", f"{HOSTILE}\n{'3 ' * 200}"]
    monkeypatch.setattr(serving.model(), "examples", examples)
    with serving.start() as server, sent(page) as bodies:
        page.set_viewport_size({"width": 360, "height": 700})
        page.goto(server.url)
        page.locator("#examples button").last.click()
        finished(page)
    assert bodies[0]["messages"][0]["content"] == page.input_value("#problem") == examples[1]
    assert page.locator("#examples button").count() == 2 and "<script>" in page.inner_text("#examples")
    assert page.locator("body script, body img").count() == 0 and page.evaluate("window.ran") is None
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_thinking_is_shown_apart_from_the_answer(page):
    model = tiny.model(words=tiny.tokenizer("123+ \n</think>"), num_hidden_layers=1)
    with (
        serving.start(model) as server,
        serving.writing(server, "<think>1<Parallel>1</Path>2</Path>3</Summary>2</think> 3"),
    ):
        page.goto(server.url)
        run(page, fork="model")
        finished(page)
    assert page.locator(".part h2").all_text_contents() == ["thinking", "path 1", "path 2", "summary", "thinking"]
    assert page.locator(".thinking .text").all_text_contents() == ["1", "2"]
    assert page.locator(".main .text").all_text_contents() == ["3"]


def test_a_plans_items_head_their_paths(page):
    model = tiny.model(plan=True, num_hidden_layers=1)
    asked = (model.sampling.replace(fork="always", max_blocks=1, seed=seed) for seed in range(20))
    traces = (anabranch.generate(model, "1+2", sampling=sampling)[0] for sampling in asked)
    trace = next(each for each in traces if len(each.blocks[0].plan) == 3)
    with serving.start(model, sampling=trace.sampling) as server:
        page.goto(server.url)
        run(page, seed=trace.sampling.seed)
        expect(page.locator("#facts")).to_contain_text(f"{trace.critical_tokens} on the critical path", **WAIT)
        _, plain = serving.ask(server, serving.chat(plan=False, seed=0))
    (block,) = trace.blocks
    cards = [card.locator(".text").all_text_contents() for card in page.locator(".path").all()]
    assert cards == [[item.strip(), path.strip()] for item, path in zip(block.plan, block.paths, strict=True)]
    assert page.locator(".plan:has(.item) h3").all_inner_texts() == ["plan item", "plan item", "plan item · cut"]
    assert plain["choices"][0]["message"]["content"].startswith("<Parallel><Path>")


def test_markup_and_escapes_show_as_text(page):
    with serving.start(tiny.model(words=tiny.tokenizer([HOSTILE])), name=HOSTILE) as server:
        page.goto(server.url)
        run(page, HOSTILE, seed=0, temperature=100, max_tokens=40)
        expect(page.locator("#facts")).to_contain_text("seed 0", **WAIT)
    assert HOSTILE.replace("\x1b", "\\x1b") in page.inner_text("#response")
    assert page.locator("body script, body img").count() == 0 and page.evaluate("window.ran") is None


def test_each_block_has_as_many_paths_as_arrive_for_it(page):
    places = [(1, "path", 1), (1, "path", 2), (1, "summary", 0), *((2, "path", path) for path in (1, 2, 3, 4))]
    pieces = [{"block": block, "part": part, "path": path, "text": "x", "closed": True} for block, part, path in places]
    stream = f"data: {json.dumps({'choices': [{'pieces': pieces}]})}\n\n"
    page.route("**/completions", lambda route: route.fulfill(body=stream))
    with serving.start() as server:
        page.goto(server.url)
        run(page)
        expect(page.locator("#error")).to_contain_text("ended before the response did", **WAIT)
    assert [block.locator(".path").count() for block in page.locator(".block").all()] == [2, 4]


def test_the_page_asks_for_the_key_shows_refusals_and_stops(page):
    with serving.start(api_key="secret") as server:
        page.goto(server.url)
        page.fill("#key", "wrong")
        page.press("#key", "Enter")
        expect(page.locator("#error")).to_contain_text("key is wrong", **WAIT)
        page.fill("#key", "secret")
        page.press("#key", "Enter")
        run(page, max_tokens=5000)
        expect(page.locator("#error")).to_contain_text("lower Max tokens to", **WAIT)
        with serving.stalled(server, after=1):
            run(page, max_tokens=500, seed=7)
            expect(page.locator(".path")).to_have_count(2, **WAIT)
            page.click("#run")
            expect(page.locator("#facts")).to_have_text("stoppedseed 7", **WAIT)
            serving.wait_until_whole(server)
        assert page.is_hidden("#error") and page.is_hidden("#unlock") and page.is_hidden("#examples")


@pytest.mark.parametrize("field", ["#problem", "[name=seed]"])
def test_enter_during_a_response_replaces_it(page, field):
    (trace,) = serving.expected(("3+3", {"seed": 2, "fork": "always"}))
    with serving.start() as server:
        page.goto(server.url)
        with serving.stalled(server, after=1):
            run(page, paths=3, seed=1)
            expect(page.locator(".path")).to_have_count(3, **WAIT)
            for name, value in {"#problem": "3+3", "[name=paths]": "2", "[name=seed]": "2"}.items():
                page.fill(name, value)
            page.press(field, "Enter")
            expect(page.locator(".path")).to_have_count(0, **WAIT)
            assert (page.inner_text("#run"), page.inner_text("#facts")) == ("Stop", "writing…")
        finished(page)
        serving.wait_until_whole(server)
    assert page.locator(".path .text").all_text_contents() == [p.strip() for b in trace.blocks for p in b.paths]


def test_a_double_click_counts_once_and_a_stopped_response_shows_its_seed(page):
    with serving.start() as server, serving.stalled(server, after=1), sent(page) as bodies:
        page.goto(server.url)
        page.fill("#problem", "1+2")
        page.select_option("[name=fork]", "always")
        page.dblclick("#run")
        expect(page.locator(".path")).to_have_count(2, **WAIT)
        assert page.inner_text("#run") == "Stop"
        page.dblclick("#run")
        expect(page.locator("#facts")).to_have_text(re.compile(r"^stoppedseed \d+$"), **WAIT)
        assert (page.inner_text("#run"), len(bodies)) == ("Run", 1)


@pytest.mark.parametrize("chosen", [None, "model"])
def test_run_with_a_typed_key_connects_and_overrides_only_what_was_chosen(page, chosen):
    sampling = serving.model().sampling.replace(fork="always")
    with serving.start(sampling=sampling, api_key="secret", name="tiny") as server, sent(page) as bodies:
        page.goto(server.url)
        page.fill("#key", "sécret€")
        page.fill("#problem", "1+2")
        page.click("#run")
        expect(page.locator("#error")).to_contain_text("only ASCII", **WAIT)
        page.fill("#key", "secret")
        if chosen:
            page.select_option("[name=fork]", chosen)
        page.click("#run")
        finished(page)
    assert (page.inner_text("#model"), page.input_value("[name=fork]")) == ("tiny", chosen or "always")
    assert page.is_hidden("#unlock") and page.is_hidden("#error")
    assert [(body.get("fork"), body.get("max_tokens")) for body in bodies] == [(chosen, None)]


def test_a_blank_question_is_not_sent_and_arrows_start_from_the_servers_values(page):
    sampling = serving.model().sampling.replace(paths=3, temperature=0.5)
    with serving.start(sampling=sampling) as server, sent(page) as bodies:
        page.goto(server.url)
        run(page, " \n\u00a0", paths="")
        for name in ("paths", "temperature", "max_tokens"):
            page.press(f"[name={name}]", "ArrowUp")
        run(page)
        finished(page)
    assert [(body["paths"], body["temperature"], body["max_tokens"]) for body in bodies] == [(4, 1.5, 49)]


def test_a_deadline_marks_the_paths_that_it_cuts_and_says_when_none_fit(page):
    sampling = {"seed": 1, "paths": 4, "max_tokens": 200, "max_critical_tokens": 16, "fork": "always"}
    (trace,) = serving.expected(("1+2", sampling))
    assert trace.cut_paths > 1
    with serving.start() as server:
        page.goto(server.url)
        run(page, **sampling)
        finished(page)
        marked = ["cut" in heading for heading in page.locator(".path h2").all_text_contents()]
        assert marked == [(1, path) in trace.cuts for path in (1, 2, 3, 4)]
        assert page.inner_text("#advice").startswith(f"Deadline = 16 left no room to finish {trace.cut_paths} paths")
        assert page.locator("#advice").bounding_box()["y"] < page.locator("#response").bounding_box()["y"]
        run(page, fork="model", max_critical_tokens=10)
        expect(page.locator("#advice")).to_contain_text("Deadline = 10 leaves no room to fork with Paths = 4", **WAIT)
        finished(page)
        assert "_" not in page.inner_text("#advice")


@pytest.mark.parametrize(
    ("problem", "fields", "advice"),
    [
        ("1+2", {"max_tokens": 30}, "Max tokens = 30 left no room to finish 1 response. Raise it, to at most 94."),
        ("1+2", {"max_critical_tokens": 30}, "Deadline = 30 left no room to finish 1 response. Raise it, or clear it."),
        ("1" * 67, {}, "The prompt leaves 30 tokens, too few to finish 1 response. Shorten it."),
        ("1" * 67, {"max_tokens": 30}, "The prompt leaves 30 tokens, too few to finish 1 response. Shorten it."),
    ],
    ids=["max tokens", "deadline", "context", "max tokens that fill the context"],
)
def test_advice_names_the_limit_that_ended_a_response_and_can_be_followed(page, problem, fields, advice):
    with serving.start(sampling=anabranch.Sampling(min_tokens=48), max_context=100) as server:
        page.goto(server.url)
        run(page, problem, fork="never", **fields)
        finished(page)
    assert page.inner_text("#advice") == advice


@pytest.mark.parametrize("leaves_the_field", [True, False])
def test_a_cleared_deadline_is_none_even_if_the_model_has_one(page, leaves_the_field):
    with serving.start(sampling=anabranch.Sampling(max_critical_tokens=20, min_tokens=48)) as server:
        page.goto(server.url)
        run(page, fork="never")
        expect(page.locator("#facts")).to_contain_text("20 tokens", **WAIT)
        page.fill("[name=max_critical_tokens]", "")
        page.press("#problem" if leaves_the_field else "[name=max_critical_tokens]", "Enter")
        expect(page.locator("#facts")).to_contain_text("48 tokens", **WAIT)
    assert page.input_value("[name=max_critical_tokens]") == ""


def test_under_aggregate_the_advice_offers_no_value_that_would_be_refused(page):
    with serving.start(sampling=anabranch.Sampling(min_tokens=48), max_context=400) as server:
        page.goto(server.url)
        page.select_option("[name=strategy]", "aggregate")
        run(page, fork="never", n=1, max_tokens=5)
        finished(page)
    assert page.inner_text("#advice") == "Max tokens = 5 left no room to finish 3 responses. Raise it."


def test_a_seed_that_the_server_fixes_is_not_shown_as_any(page):
    for sampling, shown in ((anabranch.Sampling(seed=0), "0"), (None, "")):
        with serving.start(sampling=sampling) as server:
            page.goto(server.url)
            expect(page.locator("[name=max_tokens]")).to_have_value("48", **WAIT)
        assert page.input_value("[name=seed]") == shown
