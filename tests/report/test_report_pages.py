"""The report and the comparison in a real browser."""

import re
from contextlib import contextmanager
from dataclasses import replace

import made_up
import pytest
from playwright.sync_api import expect

from anabranch.core.markup import Block, render
from anabranch.report import compare, write_report
from anabranch.storage import files

SHOWN = made_up.HOSTILE.replace("\x1b", "\\x1b")
LINK = '<a href="x">sums</a>'
DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 375, "height": 700}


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
    assert set(events) == {path.as_uri()}
    assert page.evaluate("window.hacked") is None
    assert page.locator("img, svg a").count() == 0
    page.close()


def fits(page):
    """Charts follow a change of width a moment later."""
    page.evaluate("Promise.all([...document.querySelectorAll('.plot')].map(plot => Plotly.Plots.resize(plot)))")
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def out_of_sight(page, selector):
    """The texts of the elements that stick out of their card or of the window."""
    return page.locator(selector).evaluate_all(
        """elements => elements.filter(element => {
            const edge = element.closest('.card')?.getBoundingClientRect().right ?? innerWidth;
            return element.getBoundingClientRect().right > Math.min(edge, innerWidth) + 1;
        }).map(element => element.textContent)"""
    )


def hover(page, title, series, point):
    """The text of a point's hover label."""
    plot = page.locator(f"[aria-label^='{title}']").first
    plot.evaluate(
        """(plot, [curveNumber, pointNumber]) =>
            Plotly.Fx.hover(plot, [{curveNumber, pointNumber}], (plot.data[curveNumber].xaxis ?? 'x') + 'y')""",
        [series, point],
    )
    return plot.locator(".hovertext").text_content()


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
    run = made_up.run(
        tmp_path_factory.mktemp("run"), {"cold": early, "rl": late}, description=made_up.HOSTILE, steps=40
    )
    made_up.evaluate_along(run, "rl", {6: early[:3]})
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
    line = page.locator("[aria-label^=Reward] .js-line").last
    light = line.get_attribute("style").partition("stroke: ")[2].partition(";")[0]
    page.emulate_media(color_scheme="dark")
    page.wait_for_selector(f"[aria-label^=Reward] .js-line[style*='{light}']", state="detached")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 19, 25)"


def test_hover_labels_can_be_read_in_the_dark(page):
    page.emulate_media(color_scheme="dark")
    page.wait_for_function("document.querySelector('[aria-label^=Reward]').layout.hoverlabel.bgcolor === '#181d26'")
    assert hover(page, "Reward", series=1, point=6) == "rl, before smoothingstep 7: 0"
    assert hover(page, "Held-out accuracy", series=0, point=0).startswith("coldstep 40: 0.0% (0.0–")
    fills = page.locator(".hovertext :is(path, rect, text)").evaluate_all(
        "parts => parts.map(part => `${part.localName} ${getComputedStyle(part).fill}`)"
    )
    assert set(fills) == {"path rgb(24, 29, 38)", "text rgb(229, 233, 240)"}


def test_the_axis_and_the_hover_agree_on_a_step_and_a_zoom_keeps_the_ticks(page):
    plot = page.locator("[aria-label=Loss]")

    def ticks():
        return {tick.text_content(): tick.bounding_box() for tick in plot.locator(".x2tick text").all()}

    plot.scroll_into_view_if_needed()
    tick = ticks()["20"]
    middle = tick["x"] + tick["width"] / 2
    page.mouse.move(middle, tick["y"] - 16)
    assert re.fullmatch(r"rl, [a-z ]+step 20: 0\.05\d*", plot.locator(".hovertext").text_content())
    page.mouse.move(middle + 6, tick["y"] - 80)
    page.mouse.down()
    page.mouse.move(middle + 40, tick["y"] - 80, steps=3)
    page.mouse.up()
    plot.locator(".x2tick text", has_text="20").wait_for(state="detached")
    assert len(ticks()) > 1
    assert all(20 < int(text) < 40 for text in ticks())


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
    assert late.locator(".path .text").all_inner_texts() == ["one way", "another way"]
    page.select_option("[name=other]", "")
    assert (page.locator(".pane").count(), page.is_disabled("[name=change]")) == (1, True)
    page.select_option("[name=other]", "cold")


def test_markup_and_escapes_show_as_text(page):
    assert choose(page, "hacked") == [SHOWN]
    for selector in (".lead", ".problem .text", ".problem code", ".facts code", ".path .text", ".summary .text"):
        assert page.locator(selector).first.inner_text() == SHOWN


def test_paths_are_side_by_side_and_on_a_phone_stacked(page):
    choose(page, "hacked")

    def corners(axis):
        return {path.bounding_box()[axis] for path in page.locator(".path").all()}

    assert (len(corners("x")), len(corners("y")), fits(page), out_of_sight(page, ".path")) == (2, 3, True, [])
    assert "5 paths" in page.locator(".facts").last.inner_text()
    assert page.locator(".path h4").last.text_content() == "path 5 of 5"
    page.set_viewport_size(PHONE)
    assert (len(corners("x")), len(corners("y")), fits(page)) == (1, 5, True)
    assert out_of_sight(page, "td, nav a") == []
    page.set_viewport_size(DESKTOP)


@pytest.fixture(scope="module")
def browsed(browser, tmp_path_factory):
    """Problem 0 improves, 1 worsens, and 2 stays wrong. Each response says where it is from, as `@rl/0/1`."""
    verdicts = {
        "base": ["wrong wrong", "wrong wrong", "wrong wrong"],
        "plain": ["correct wrong wrong", "wrong correct correct", "wrong wrong wrong"],
        "cold": ["correct correct correct", "wrong wrong wrong", "wrong wrong wrong"],
        "rl": ["wrong correct correct", "correct wrong wrong", "wrong wrong wrong"],
    }

    def response(stage, problem, sample, verdict):
        text = f"@{stage}/{problem}/{sample} said {verdict}"
        if stage == "rl" and sample == 1:
            text = render([f"{text}\nso $x^2 = 4$ holds ", Block(("one way", "a <b> way"), "Both give 2"), "\nDone"])
        if problem == 2 and sample == 2:
            text += " and on" * 2000
        finish = "length" if problem == 2 and sample == 2 else "stop"
        return made_up.trace(problem, sample, text, verdict, "more" if problem == 2 else "sums", finish=finish)

    evaluations = {
        stage: [response(stage, p, s, verdict) for p, own in enumerate(rows) for s, verdict in enumerate(own.split())]
        for stage, rows in verdicts.items()
    }
    run = made_up.run(tmp_path_factory.mktemp("run"), evaluations, dict.fromkeys(("plain", "cold", "rl"), "sft"), 0)
    with opened(browser, write_report(run)) as page:
        yield page


def on_show(page):
    return [re.search(r"@\S+", pane.inner_text())[0] for pane in page.locator(".pane").all()]


@pytest.mark.parametrize(
    ("search", "filters", "problems", "shown"),
    [
        ("both GIVE", {}, "012", "/1"),
        ("Both give", {"when": "plain"}, "", None),
        ("@cold/1/2", {}, "", None),
        ("@cold/1/2", {"when": "cold"}, "1", "@cold/1/2"),
        ("@cold/1/2", {"when": "*"}, "1", "@cold/1/2"),
        ("Both give", {"verdict": "correct"}, "0", "@rl/0/1"),
        ("said wrong", {"verdict": "correct"}, "", None),
        ("Both give", {"shape": "sequential"}, "", None),
        ("@rl/1", {"shape": "parallel"}, "1", "@rl/1/1"),
        ("said", {"shape": "cut short"}, "2", "@rl/2/2"),
        ("Both give", {"source": "more"}, "2", "@rl/2/1"),
        ("@rl/2", {"source": "sums"}, "", None),
        ("/2 said", {"change": "improved"}, "0", "@rl/0/2"),
        ("Both give", {"change": "worsened"}, "1", "@rl/1/1"),
        ("said wrong", {"change": "improved"}, "", None),
        ("problem 1", {"verdict": "wrong"}, "1", "@rl/1/1"),
    ],
)
def test_a_search_looks_only_in_the_responses_that_pass_the_filters(browsed, search, filters, problems, shown):
    assert choose(browsed, search, **filters) == [f"problem {number}" for number in problems]
    if shown:
        assert any(each.endswith(shown) for each in on_show(browsed))
        assert search.lower() in [mark.lower() for mark in browsed.locator("mark").all_inner_texts()]


@pytest.mark.parametrize("label", ["tokens", "critical path", "path 1", "sums", "left out", "x2", ".*", "waya"])
def test_a_search_ignores_what_the_page_adds(browsed, label):
    assert choose(browsed, label) == []


@pytest.mark.parametrize(
    ("search", "marked"),
    [
        ("x^2", ["$x^2 = 4$"]),
        ("so $x^2 = 4$ ho", ["so ", "$x^2 = 4$", " ho"]),
        ("correct so", ["correct\nso"]),
        ("<b>", ["<b>"]),
        ("way", ["way", "way"]),
        ("2</Summary> Done", ["2", "</Summary> ", "Done"]),
    ],
)
def test_a_search_reads_the_source_and_marks_the_match(browsed, search, marked):
    assert choose(browsed, search, verdict="correct") == ["problem 0"]
    source = "marks => marks.map(mark => mark.querySelector('math')?.getAttribute('alttext') ?? mark.textContent)"
    assert browsed.locator("mark").evaluate_all(source) == marked
    assert browsed.locator("mark").first.is_visible()


def test_a_change_opens_on_a_pair_that_shows_it(browsed):
    assert (choose(browsed, change="improved"), on_show(browsed)) == (["problem 0"], ["@plain/0/1", "@rl/0/1"])
    assert (choose(browsed, change="worsened"), on_show(browsed)) == (["problem 1"], ["@plain/1/1", "@rl/1/1"])
    assert choose(browsed, change="improved", when="plain") == []
    assert browsed.inner_text("#count") == "A change needs two different stages."


def test_a_panes_stage_is_a_filter_that_the_pair_must_pass(browsed):
    assert (choose(browsed, change="worsened"), browsed.input_value("[name=other]")) == (["problem 1"], "plain")
    browsed.get_by_label("Stage to compare with").select_option("cold")
    assert (browsed.input_value("[name=other]"), on_show(browsed)) == ("cold", ["@cold/0/0", "@rl/0/0"])
    browsed.select_option("[name=other]", "plain")
    assert choose(browsed, verdict="correct", source="sums") == ["problem 0", "problem 1"]
    browsed.click("#problems button:has-text('problem 0')")
    browsed.select_option("[name=other]", "base")
    browsed.get_by_label("Stage of the response").select_option("plain")
    browsed.click("#problems button:has-text('problem 1')")
    assert on_show(browsed) == ["@base/1/0", "@plain/1/1"]
    browsed.get_by_label("Stage of the response").select_option("cold")
    assert on_show(browsed) == ["@base/0/0", "@cold/0/0"]
    browsed.select_option("[name=other]", "plain")


def test_the_panes_remember_their_stages(browsed):
    choose(browsed)
    browsed.get_by_label("Stage to compare with").select_option("base")
    browsed.get_by_label("Stage of the response").select_option("cold")
    for problem in (1, 2):
        browsed.click(f"#problems button:has-text('problem {problem}')")
        assert on_show(browsed) == [f"@base/{problem}/0", f"@cold/{problem}/0"]
    assert choose(browsed, change="improved") == ["problem 0", "problem 1"]
    assert on_show(browsed)[0].startswith("@base")
    browsed.get_by_label("Stage to compare with").select_option("plain")


def test_after_back_the_list_follows_the_filters(browsed):
    browsed.select_option("[name=other]", "base")
    assert choose(browsed, "said correct", when="cold", change="improved") == ["problem 0"]
    browsed.goto("about:blank")
    browsed.go_back()
    expect(browsed.locator("#count")).to_have_text("1 of 3 problems", timeout=60_000)
    fields = [browsed.input_value(f"[name={name}]") for name in ("when", "other", "search")]
    assert (fields, on_show(browsed)) == (["cold", "base", "said correct"], ["@base/0/0", "@cold/0/0"])


def test_a_notebook_shows_paths_side_by_side_and_text_as_text_and_keeps_its_own_style(browser):
    text = render([Block((made_up.HOSTILE, "</style>"), "both")])
    page = browser.new_page(viewport=DESKTOP)
    page.set_content('<p class="tag">own</p>' + made_up.trace(1, text=text, problem_text=made_up.HOSTILE)._repr_html_())
    assert page.locator(".text").all_inner_texts() == [SHOWN, SHOWN, "</style>", "both"]
    first, second = (path.bounding_box() for path in page.locator(".path").all())
    assert first["y"] == second["y"] and first["x"] < second["x"]
    assert page.locator(".tag:visible").all_inner_texts() == ["own"]
    assert page.evaluate("window.hacked") is None
    page.close()


def test_a_search_sees_a_plan(browser, tmp_path):
    text = render(["So ", Block(("3", "7"), "both", ("add 1+2", "add 3+4")), "Final Answer: 10"])
    traces = [made_up.trace(0, text=text), made_up.trace(1)]
    with opened(browser, write_report(made_up.evaluation(tmp_path, traces))) as page:
        for words in ("1+2<Next>add", text.replace("\n", " "), "<Plan>"):
            page.fill("[name=search]", words)
            assert page.locator("#problems button > span").all_text_contents() == ["problem 0"]
        assert page.locator("mark").is_visible()
        assert page.locator(".plan .text").all_inner_texts() == ["add 1+2", "add 3+4"]
        assert len({path.bounding_box()["y"] for path in page.locator(".block .path").all()}) == 1


def test_shares_keep_their_ticks_and_their_bounds_over_several_seeds(browser, tmp_path):
    """Every response has a block and, in the end, is right, so some curves are flat at 100%."""

    def run(seed):
        finals = {"base": made_up.solving(range(2 + seed)), "rl": made_up.solving(range(10))}
        folder = made_up.run(tmp_path / f"seed{seed}", finals, {"rl": "grpo"}, seed=seed)
        files.write_lines(folder / "metrics.jsonl", [made_up.step("rl", "grpo", n) | {"accuracy": 1} for n in (6, 12)])
        return made_up.evaluate_along(folder, "rl", {4: made_up.solving(range(5 + seed)), 8: made_up.solving(range(9))})

    def percents(charts):
        ticks = charts.locator(":is(.xtick, .ytick) text").all_text_contents()
        return [float(tick[:-1].replace("−", "-")) for tick in ticks if tick.endswith("%")]

    runs = [run(seed) for seed in range(3)]
    for path in (write_report(runs[0]), compare(runs, out=tmp_path / "page.html").page):
        with opened(browser, path) as page:
            assert (min(percents(page)), max(percents(page))) == (0, 100)
            for title in ("Held-out accuracy: sums", "Held-out parallel ratio", "Block position"):
                plot = page.locator(f"[aria-label='{title}']")
                plot.evaluate("plot => Plotly.relayout(plot, {'yaxis.range': [0.81, 0.89]})")
                assert len(percents(plot)) > 1
            mean = "60.0%" if path.name == "page.html" else "50.0%"
            assert f"step 4: {mean}" in hover(page, "Held-out accuracy", series=0, point=1)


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
        assert out_of_sight(page, "td") == []
        assert page.locator("[aria-label=Loss] .infolayer text").all_text_contents() == ["cold", "rl"]
        difference = hover(page, "Difference from", series=0, point=0)
        assert re.fullmatch(re.escape(SHOWN) + r"\+80\.0 \(\+\d+\.\d to \+\d+\.\d\)", difference)
        assert fits(page)
        page.set_viewport_size(PHONE)
        assert fits(page)
        assert out_of_sight(page, "td, nav a") == []
