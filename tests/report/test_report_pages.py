"""The report and the comparison in a real browser."""

from contextlib import contextmanager
from dataclasses import replace

import made_up
import pytest

from anabranch.core.markup import Block, render
from anabranch.report import compare, write_report
from anabranch.storage import files

SHOWN = made_up.HOSTILE.replace("\x1b", "\\x1b")
LINK = '<a href="x">sums</a>'
DESKTOP, PHONE = {"width": 1300, "height": 900}, {"width": 375, "height": 700}


@contextmanager
def opened(browser, path):
    """The page must log nothing, fetch nothing and run no script that a trace holds."""
    page, events = browser.new_page(viewport=DESKTOP), []
    page.set_default_timeout(300_000)
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", events.append)
    page.on("request", lambda request: events.append(request.url))
    page.goto(path.as_uri())
    page.wait_for_selector("body.drawn")
    yield page
    assert events == [path.as_uri()]
    assert page.evaluate("window.hacked") is None
    assert page.locator("img, svg a").count() == 0
    page.close()


def fits(page):
    """Charts follow a change of width a moment later."""
    page.evaluate("Promise.all([...document.querySelectorAll('.plot')].map(plot => Plotly.Plots.resize(plot)))")
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.fixture(scope="module")
def page(browser, tmp_path_factory):
    hostile = render([made_up.HOSTILE, Block((made_up.HOSTILE, "b", "c", "d", "e"), made_up.HOSTILE)])
    early = [made_up.trace(problem, text="a guess", verdict="wrong", data=LINK) for problem in range(3)]
    late = [
        made_up.trace(0, data=LINK),
        made_up.trace(1, text="no idea", verdict="no_answer", finish="length", data=LINK),
        made_up.trace(2, text=hostile, verdict="wrong", data=LINK, extracted=made_up.HOSTILE, answer=made_up.HOSTILE),
    ]
    for traces in (early, late):
        traces.append(made_up.trace(3, text="2", data="more"))
        traces[2] = replace(traces[2], problem=made_up.HOSTILE)
    run = made_up.run(tmp_path_factory.mktemp("run"), {"cold": early, "rl": late}, description=made_up.HOSTILE)
    files.write_lines(run / "rollouts" / "rl" / "000007.jsonl", [made_up.trace(9, reward=1.2).to_row()])
    with opened(browser, write_report(run)) as page:
        yield page


def choose(page, search="", **filters):
    for name in ("source", "when", "verdict", "shape", "change"):
        page.select_option(f"[name={name}]", filters.get(name, ""))
    page.fill("[name=search]", search)
    return sorted(page.locator("#problems button > span").all_text_contents())


def test_every_chart_is_drawn_in_the_systems_colours(page):
    assert page.locator(".plot:has(.trace)").count() == page.locator(".plot").count() > 10
    line = page.locator("[aria-label=Reward] .js-line").last
    light = line.get_attribute("style").partition("stroke: ")[2].partition(";")[0]
    page.emulate_media(color_scheme="dark")
    page.wait_for_selector(f"[aria-label=Reward] .js-line[style*='{light}']", state="detached")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 19, 25)"


def test_filters_find_problems(page):
    assert len(choose(page)) == 5
    assert choose(page, verdict="no answer") == choose(page, shape="cut short") == ["problem 1"]
    assert choose(page, change="improved") == ["problem 0"]
    assert choose(page, when="cold", verdict="correct") == ["problem 3"]
    assert choose(page, source="training") == ["problem 9"]
    assert "reward 1.2" in page.inner_text("#chosen")
    assert choose(page, "nothing has this") == []
    assert page.inner_text("#chosen") == ""


def test_an_early_response_stands_beside_a_late_one(page):
    choose(page, "problem 0")
    early, late = page.locator(".pane").all()
    assert [pane.locator(".verdict").inner_text() for pane in (early, late)] == ["wrong", "correct"]
    assert early.bounding_box()["y"] == late.bounding_box()["y"]
    assert late.locator("math msup").bounding_box()["height"] > 0
    early.locator("select").select_option("rl")
    assert early.locator(".path .text").all_inner_texts() == ["one way", "another way"]


def test_markup_and_escapes_show_as_text(page):
    assert choose(page, "hacked") == [SHOWN]
    for selector in (".lead", ".problem .text", ".problem code", ".facts code", ".path .text", ".summary .text"):
        assert page.locator(selector).first.inner_text() == SHOWN


def test_paths_are_side_by_side_and_on_a_phone_stacked(page):
    choose(page, "hacked")

    def corners(axis):
        return {path.bounding_box()[axis] for path in page.locator(".path").all()}

    assert (len(corners("x")), len(corners("y")), fits(page)) == (5, 1, True)
    page.set_viewport_size(PHONE)
    assert (len(corners("x")), len(corners("y")), fits(page)) == (1, 5, True)
    page.set_viewport_size(DESKTOP)


def test_the_comparisons_page(browser, tmp_path):
    def runs(solved, lr):
        evaluations = {"rl": [*made_up.solving(range(solved), data=LINK), *made_up.solving(range(solved))]}
        return [made_up.run(tmp_path / f"{lr}-{seed}", evaluations, seed=seed, lr=lr) for seed in range(2)]

    result = compare({LINK: runs(1, 1e-6), made_up.HOSTILE: runs(9, 1e-5)}, out=tmp_path / "page.html")
    with opened(browser, result.page) as page:
        assert page.locator(".groups b").all_inner_texts() == [LINK, SHOWN]
        assert page.inner_text(".groups .good").startswith("+80.0 points")
        assert page.locator(".plot:has(.trace)").count() == page.locator(".plot").count() == 10
        assert LINK in page.locator("[aria-label=Accuracy] .ytick").all_text_contents()
        assert page.locator("[aria-label='Accuracy against critical path'] .point").count() == 2
        assert fits(page)
        page.set_viewport_size(PHONE)
        assert fits(page)
