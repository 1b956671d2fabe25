import random
import re
import shutil
import subprocess
import sys
import tracemalloc

import made_up
import pytest
from huggingface_hub import ModelCard
from made_up import body, charts

from anabranch import Prompt, Sampling
from anabranch.core.decision import Candidate, Decision
from anabranch.core.markup import Block, render
from anabranch.report import compare, write_report
from anabranch.report.card import Exported, model_card
from anabranch.report.folders import read_folder
from anabranch.report.redaction import redacted
from anabranch.report.responses import shown_problems
from anabranch.report.typeset import typeset
from anabranch.storage import files
from anabranch.storage.run_folder import RunFolder


def test_a_report_has_the_curves_across_stages_and_the_intervals(cli, tmp_path):
    evaluations = {"base": made_up.solving([]), "hard": made_up.solving(range(8))}
    run = made_up.run(tmp_path / "run", evaluations, {"cold": "sft", "easy": "grpo", "hard": "grpo"}, steps=5)
    with files.locked(run):
        assert cli("report", run)[:2] == (0, f"{run / 'report.html'}\n")
    drawn = charts(run / "report.html")
    wanted = {"Reward: mine", "Training accuracy", "Parallel ratio", "Block position", "Length"}
    assert wanted | {"Log-probability gap", "Accuracy", "Accuracy against usage", "Accuracy by length"} <= drawn.keys()
    easy, hard = (each for each in drawn["Reward: mine"]["data"] if "before smoothing" in each["name"])
    assert [(each["name"][:4], each["xaxis"]) for each in (easy, hard)] == [("easy", "x"), ("hard", "x2")]
    assert easy["x"] == hard["x"] == [1, 2, 3, 4, 5]
    assert hard["y"] == pytest.approx([n / 7 for n in range(1, 6)], abs=1e-4)
    stored, text = files.read_json(run / "results.json")[-1], body(run / "report.html")
    assert f"80.0% <small>{100 * stored['accuracy_low']:.1f}–{100 * stored['accuracy_high']:.1f}</small>" in text
    assert "has not finished" not in text
    assert "someone" not in text


def test_a_run_that_is_going_has_a_report_at_every_moment(tmp_path):
    run = made_up.run(tmp_path, {"base": made_up.solving([1])})
    shutil.rmtree(run / "stages" / "rl")
    for log in (run / "metrics.jsonl", run / "evals" / "base" / "traces.jsonl"):
        log.write_bytes(log.read_bytes()[:-20])
    text = body(write_report(run))
    assert "step 11 of 12" in text
    assert "Stage rl has not finished" in text
    assert "19 of the 19 responses" in text
    files.write_json(run / "results.json", [])
    assert "The evaluation of base has not finished" in body(write_report(run))
    shutil.rmtree(run / "evals")
    for name in ("metrics.jsonl", "results.json", "recipe.toml"):
        (run / name).unlink()
        assert charts(write_report(run)) == {}


@pytest.mark.parametrize(("kind", "own"), [("sft", set()), ("offline", {"Length", "Likelihood of the samples"})])
def test_a_run_gets_only_the_charts_that_it_has_figures_for(tmp_path, kind, own):
    page = write_report(made_up.run(tmp_path, {}, {"only": kind}))
    assert charts(page).keys() == {"Loss", "Gradient norm", "Time of a step"} | own


def test_the_parts_of_a_reward_and_the_teachers_kl_are_charted(tmp_path):
    run = made_up.run(tmp_path / "run", {"rl": made_up.solving([1])}, steps=2)
    RunFolder(run).metrics.append(made_up.step("rl", "grpo", 3) | {"reward_format": 0.25, "teacher_kl": 1.5})
    for page in (write_report(run), compare([run], out=tmp_path / "page.html").page):
        drawn = charts(page)
        titles = ("Part “format” of the reward: mine", "KL from the teacher")
        assert [drawn[title]["data"][0]["y"] for title in titles] == [[0.25], [1.5]]


def test_an_evaluation_under_a_users_reward_has_no_accuracy(tmp_path):
    traces = [made_up.trace(problem, verdict=None, reward=problem / 4) for problem in range(3)]
    text = body(write_report(made_up.evaluation(tmp_path, traces)))
    assert "<span>Reward</span><strong>0.250</strong><small>-0.371 to 0.871 under the reward mine</small>" in text
    assert "ungraded" in text
    assert "ccuracy" not in text


def test_a_strategys_report_says_so_and_a_lone_evaluation_shows_its_settings(tmp_path):
    candidates = [Candidate(wave=1, text="2", extracted="2", total_tokens=10, critical_tokens=10)] * 3
    traces = [made_up.trace(0, sample=2, decision=Decision("vote", [9], candidates, 2))]
    sampling = {"strategy": "vote", "candidates": 8, "answers_are": "maths", "temperature": 0.7, "seed": 4}
    lone = body(write_report(made_up.evaluation(tmp_path / "lone", traces, {"weights": "12ab"}, **sampling)))
    del sampling["seed"]
    run = made_up.run(tmp_path / "run", {"rl": traces}, **sampling)
    for text in (lone, body(write_report(run))):
        assert "<b>vote over up to 8 candidates</b>" in text
        assert "<span>Accuracy by vote" in text
        assert "chosen by vote from 3 candidates" in text
        assert re.findall(r'data-sample="(\d+)"', text) == ["1"]
    settings = dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", lone))
    wanted = {"weights": "12ab", "temperature": "0.7", "seed": "4", "max_tokens": "1024", "system": "none"}
    assert wanted.items() <= settings.items()
    assert "<dd>rl, of the run run</dd>" in body(write_report(run / "evals" / "rl"))


def test_the_card_of_a_strategys_run_says_so_in_its_metadata_too(tmp_path):
    run = made_up.run(tmp_path, {"rl": made_up.solving([0])}, strategy="vote", candidates=8)
    folder = read_folder(run)
    for stage in folder.stages:
        stage |= {"data": {"source": "sums"}, "batch": 1}
    facts = {"name": "m", "stage": "rl", "parameters": 1, "precision": "float32", "branches": True, "templated": True}
    model = Exported(**facts, sampling=Sampling(), messages=[], prompt=Prompt())
    (result,) = ModelCard(model_card(folder, model)).data.eval_results
    assert (result.metric_type, result.metric_value) == ("accuracy by vote over up to 8 candidates", 10)


def test_a_rollout_shows_its_advantage_and_the_parts_of_its_reward(tmp_path):
    run = made_up.run(tmp_path, {})
    by_token = [None, 0, None, 1.5, 1.5, None, -2, -2, None, None, None, 0, 0, 0]
    rollouts = [
        made_up.trace(0, 0, reward=0.75, reward_parts={"right": 1, "<b>": -0.25}, advantage=0.0),
        made_up.trace(0, 1, reward=1, advantage=by_token),
        made_up.trace(0, 2, reward=1),
    ]
    files.write_lines(run / "rollouts" / "rl" / "000001.jsonl", (each.to_row() for each in rollouts))
    whole, varied, plain = body(write_report(run)).split("<article")[1:]
    assert "reward 0.75 = right 1 + &lt;b&gt; -0.25<" in whole
    assert re.findall("advantage ([^<]*)", whole) == ["+0"]
    assert re.findall("advantage ([^<]*)", varied) == ["-2 to +1.5", "+1.5", "-2"]
    assert "advantage" not in plain.partition("</article>")[0]


def test_problems_with_one_text_are_shown_apart_whatever_their_sample_numbers(tmp_path):
    traces = [
        made_up.trace(name, first + i, problem_text="the same")
        for name, first in (("a", 0), ("b", 8))
        for i in range(2)
    ]
    problems = body(write_report(made_up.evaluation(tmp_path, traces))).split("<template")[1:]
    shown = {re.search(r"id (\w)", each)[1]: re.findall(r'data-sample="(\d+)"', each) for each in problems}
    assert shown == {"a": ["1", "2"], "b": ["9", "10"]}


def test_a_run_may_have_many_stages(tmp_path):
    run = made_up.run(tmp_path, {}, {f"round{number}": "sft" for number in range(30)}, steps=1)
    files.write_lines(
        run / "metrics.jsonl", ({**row, "grad_norm": None, "time_step": None} for row in list(RunFolder(run).metrics))
    )
    assert len({each["xaxis"] for each in charts(write_report(run))["Loss"]["data"]}) == 30


def test_a_long_run_is_thinned_and_says_so(tmp_path):
    rng = random.Random(0)

    def long(problem, sample):
        paths = (f"$x_{rng.randrange(9)}^2 < \\frac12$ и так далее <>& " * 500 for _ in range(4))
        return made_up.trace(problem, sample, render([Block(tuple(paths), "so"), "Final Answer: 2"]))

    traces = [long(problem, sample) for problem in range(40) for sample in range(2)]
    run = made_up.run(tmp_path, {"base": traces, "cold": traces, "rl": traces}, steps=10_000)
    RunFolder(run).metrics.append(made_up.step("rl", "grpo", 10_001) | {"logprob_gap": 0.5})
    RunFolder(run).metrics.append(made_up.step("rl", "grpo", 10_002) | {"loss": float("nan")})
    files.write_lines(first := run / "rollouts" / "rl" / "000001.jsonl", (each.to_row() for each in traces[:4]))
    for step in range(2, 1001):
        first.with_name(f"{step:06}.jsonl").hardlink_to(first)

    page = write_report(run)
    assert 6e6 < page.stat().st_size < 10e6
    text = body(page)
    assert "thinned to 200 points" in text
    assert re.search(r"holds \d+ of 40 evaluated problems.* of the 240 responses.* of 1,000 training steps", text)
    assert "characters left out" in text
    assert 'data-when="rl, step 1"' in text
    assert 'data-when="rl, step 1000"' in text
    (gap,) = charts(page)["Log-probability gap"]["data"]
    assert len(gap["y"]) <= 200
    assert max(gap["y"]) == 0.5


def test_only_the_responses_that_are_shown_are_held_in_memory(tmp_path):
    traces = [made_up.trace(problem, text="so " * 1000) for problem in range(1500)]
    folder = read_folder(made_up.evaluation(tmp_path, traces))
    tracemalloc.start()
    problems, _ = shown_problems(folder)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(problems) == 60
    assert peak < (tmp_path / "traces.jsonl").stat().st_size / 2


def test_mistakes_get_a_message_and_lose_nothing(cli, tmp_path):
    run = made_up.run(tmp_path / "run", {"rl": made_up.solving([1])})
    (tmp_path / "mine.html").write_text("<p>mine</p>")
    before = write_report(run).read_bytes()
    for arguments, message in [
        ([tmp_path / "nowhere"], "is not a folder"),
        ([tmp_path], "neither a run nor an evaluation"),
        ([run, "--out", run / "results.json"], "suffix .html"),
        ([run, "--out", tmp_path / "mine.html"], "not a page that Anabranch wrote"),
        ([run, run, "--out", tmp_path / "both.html"], "give one RUN"),
    ]:
        code, _, error = cli("report", *arguments)
        assert code == 2
        assert message in error
    for name, content, message in [
        ("evals/rl/traces.jsonl", "{}\n", "line 1, is not a trace"),
        ("recipe.toml", "[[", "not valid TOML"),
        ("run.json", '{"version": 99}', "Upgrade"),
    ]:
        (run / name).write_text(content)
        assert message in cli("report", run)[2]
    assert (run / "report.html").read_bytes() == before


def test_reports_need_no_torch():
    code = "import sys, anabranch.report, anabranch.cli.report; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("text", "part"),
    [
        (r"so $\frac{1}{2}$.", "<mfrac>"),
        (r"$ x^2 $", "<msup>"),
        (r"\(\sqrt{2}\)", "<msqrt>"),
        ("\\[\na < b\n\\]", "<mo>&lt;</mo>"),
        ("$$x$$", 'display="block"'),
        (r"Final Answer: \boxed{\frac{1}{2}}", "<menclose"),
        (r"$$\begin{aligned} a &= 1 \\ b &= 2 \end{aligned}$$", "<mtable"),
        ("$50% + 7$", "<mn>7</mn>"),
    ],
)
def test_maths_is_typeset(text, part):
    assert part in typeset(text)


@pytest.mark.parametrize(
    "text",
    ["It costs $5 and $6, or $7+$8.", "$ 5 for one and $ 9 for two", r"$\frac{1}$", r"$\unknown{x}$", "$x^$", r"\( x"],
)
def test_prices_and_bad_latex_stay_as_they_are(text):
    assert typeset(text) == text


@pytest.mark.parametrize(
    "latex",
    [
        r"\text{<script>alert(1)</script>}",
        r"\text{&#x3C;img src=x&#x3E;}",
        r"\href{javascript:alert(1)}{x}",
        r"\style{position:fixed}{x}",
        r'\color{red" onclick="alert(1)}{x}',
        r'\hspace{1em" onclick="alert(1)}',
        r"\newcommand{\a}{\a\a}\a",
        "\\text{\x1b[31m}",
    ],
)
def test_latex_cannot_carry_markup(latex):
    html = typeset(f"\\({latex}\\)")
    for tag in re.findall("<[^>]*>", html):
        assert re.fullmatch(r'</?m[a-z]+( alttext="[^"<>]*" display="inline"| width="1em")?>', tag)
    assert "\x1b" not in html


def test_settings_lose_their_folders_and_secrets():
    settings = {
        "source": "/home/some one/rows.jsonl@test",
        "reward": "C:\\Users\\someone\\mine.py:brief",
        "description": "From /home/someone/start with hf_" + "x" * 30,
        "judge": "https://someone:word@example.org/judge?key=word",
        "verify": {"endpoint": "http://127.0.0.1:8000", "judge_tokens": 16, "key_variable": "MY_KEY"},
        "urls": ["http://127.0.0.1:8000"],
        "template": "/no_think Use <Path>a/b</Path>: {problem}",
    }
    assert redacted(settings) == settings | {
        "source": "rows.jsonl@test",
        "reward": "mine.py:brief",
        "urls": ["<withheld>"],
        "description": "From start with <withheld>",
        "judge": "https://<withheld>@example.org/judge",
        "verify": settings["verify"] | {"endpoint": "<withheld>"},
    }
