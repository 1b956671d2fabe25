import json
import math
import random
import re
from dataclasses import replace
from statistics import fmean, stdev

import made_up
import pytest

import tiny
from anabranch import AnabranchError, Data, Sampling, evaluate
from anabranch.evaluation import statistics
from anabranch.report import compare, write_report
from anabranch.storage import files
from edited import with_tokens


def run(folder, solved, **settings):
    return made_up.run(folder, {"cold": made_up.solving([0]), "rl": made_up.solving(range(solved))}, **settings)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    slow = [run(folder / f"slow-seed{seed}", 2 + seed, seed=seed) for seed in range(3)]
    return slow, [run(folder / "fast" / str(seed), 6 + seed, seed=seed, lr=1e-5) for seed in range(3)]


def test_seeds_are_grouped_and_differences_are_paired(cli, runs, tmp_path):
    slow, fast = runs
    code, out, error = cli("compare", *slow, *reversed(fast), "--json", "--out", tmp_path / "page.html")
    assert code == 0
    assert "Warning" not in error
    result = json.loads(out)
    first, second = result["scores"]
    assert (result["baseline"], first["group"], second["group"], second["seeds"]) == ("slow", "slow", "fast", 3)
    assert (first["difference"], second["by_seed"]) == (None, pytest.approx([0.6, 0.7, 0.8]))
    assert second["difference_low"] < second["difference"] == pytest.approx(0.4)
    own = files.read_json(fast[0] / "results.json")[-1]
    assert all(second[key] == own[key] for key in ("total_tokens", "critical_tokens", "parallel_ratio"))
    assert "and the training seed. Differences are paired by problem and by seed" in out
    assert "stage.rl.lr" in (tmp_path / "page.html").read_text()


def test_named_groups_a_baseline_and_a_stage(runs):
    slow, fast = runs
    named = compare({"ours": fast, "theirs": slow[0]}, baseline="theirs")
    assert [score.difference and round(score.difference.value, 6) for score in named.scores] == [0.5, None]
    assert "except for theirs" in named.covers
    assert named.page is None
    assert compare([*slow, *fast], baseline=fast[1]).baseline == "fast"
    assert [score.accuracy.value for score in compare([slow[0], fast[0]], stage="cold").scores] == [0.1, 0.1]
    stages = compare([*(each / "evals" / "cold" for each in fast), *fast])
    assert {name: len(folders) for name, folders in stages.groups.items()} == {"fast at cold": 3, "fast at rl": 3}


def test_one_seed_has_its_evaluations_own_interval(tmp_path):
    traces = [made_up.trace(i // 4, i % 4, verdict="wrong" if i % 3 else "correct") for i in range(40)]
    result = compare([made_up.evaluation(tmp_path, traces)])
    (own,) = files.read_json(tmp_path / "results.json")
    assert result.scores[0].accuracy == pytest.approx(
        [own[f"accuracy{end}"] for end in ("", "_low", "_high", "_error")]
    )
    assert "do not cover the training seed" in result.covers


def test_a_repeated_seed_is_no_further_seed(tmp_path):
    twins = [run(tmp_path / name / "run", 3) for name in "ab"]
    assert list(compare(twins).groups) == ["a/run", "b/run"]
    assert "share a seed" in compare({"both": twins}).warnings[0]


def test_only_what_all_have_is_compared_and_the_rest_is_named(tmp_path):
    ours = [*made_up.solving(range(6)), *made_up.solving([], data="more"), *made_up.solving([], data="ours")]
    theirs = [*made_up.solving([0], problems=4, samples=3), *made_up.solving(range(5), data="more")]
    result = compare(
        [made_up.evaluation(tmp_path / "a", ours), made_up.evaluation(tmp_path / "b", theirs, temperature=0.6)]
    )
    found = {score.data: (score.problems, score.difference.value) for score in result.scores if score.difference}
    assert found == {"sums": (4, -0.75), "more": (10, 0.5), "average": (14, -0.125)}
    assert result.warnings == [
        "The evaluations differ in temperature: 1.0 for a; 0.6 for b.",
        "Of the 10 problems of sums, only the 4 that all have are compared.",
        "ours is left out, because it is missing in b.",
        "The evaluations differ in the number of samples on sums: 2 for a; 3 for b.",
    ]


def test_what_cannot_be_compared_is_refused(runs, tmp_path):
    slow, _ = runs
    same_ids = made_up.evaluation(tmp_path / "other", made_up.solving([1], answer="3"))
    for folders, options, message in [
        ([slow[0], same_ids], {}, "no problem in common"),
        ([slow[0], made_up.run(tmp_path / "new", {})], {}, "no finished evaluation"),
        (slow, {"stage": "rll"}, "Did you mean 'rl'"),
        (slow, {"baseline": "sloww"}, "Did you mean 'slow'"),
        ({"empty": []}, {}, "at least one"),
    ]:
        with pytest.raises(AnabranchError, match=message):
            compare(folders, **options)


@pytest.mark.parametrize(
    "leftovers",
    [
        made_up.solving([], problems=9)[8:],  # Problems that were removed, or that are past a smaller limit.
        [made_up.trace(problem, 2, verdict="wrong") for problem in range(4)],
        made_up.solving([], data="dropped"),
    ],
)
def test_traces_that_an_earlier_call_left_are_neither_scored_nor_shown(tmp_path, leftovers):
    folder = made_up.evaluation(tmp_path, made_up.solving(range(3), problems=4))
    with (folder / "traces.jsonl").open("a") as file:
        file.writelines(json.dumps(trace.to_row()) + "\n" for trace in leftovers)
    (score,) = compare([folder]).scores
    assert (score.problems, score.accuracy.value) == (4, 0.75)
    page = write_report(folder).read_text()
    assert "4 of 4 evaluated problems, picked blindly, with 8 of the 8 responses" in page


def test_a_rerun_with_a_smaller_limit_is_compared_on_its_own_problems(tmp_path):
    model = tiny.model()
    for limit in (6, 2):
        evaluate(model, Data(source="arithmetic:easy", limit=limit), sampling=Sampling(max_tokens=4), out=tmp_path)
        assert compare([tmp_path]).scores[0].problems == limit
        assert f"{limit} of {limit} evaluated problems" in write_report(tmp_path).read_text()


def test_an_unfinished_run_is_pointed_out(runs, tmp_path):
    going = made_up.run(tmp_path / "going", {"cold": made_up.solving([0])}, seed=5)
    result = compare([*runs[0], going])
    assert list(result.groups) == ["slow", "going"]
    assert result.warnings == ["going has not finished, and counts as it was at cold."]


def test_rewards_are_paired_where_there_is_no_accuracy(cli, tmp_path):
    rewards = {"theirs": [0, 10, 20, 30, 40], "ours": [3, 12, 24, 32, 44]}
    folders = [made_up.evaluation(tmp_path / name, made_up.rewarded(own), name) for name, own in rewards.items()]
    code, out, error = cli("compare", *folders, "--json", "--out", tmp_path / "page.html")
    baseline, other = json.loads(out)["scores"]
    assert (code, "Warning" in error, other["accuracy"], baseline["reward_difference"]) == (0, False, None, None)
    (own,) = files.read_json(folders[1] / "results.json")
    assert all(other[key] == pytest.approx(own[key]) for key in ("reward", "reward_low", "reward_high", "reward_error"))
    found = [other[f"reward_difference{end}"] for end in ("", "_low", "_high")]
    assert found == pytest.approx([3, 3 - 2.7764 / 5**0.5, 3 + 2.7764 / 5**0.5], abs=1e-3)
    assert "+3.000 (+1.758 to +4.242)" in cli("compare", *folders, "--out", tmp_path / "page.html")[1]
    assert made_up.charts(tmp_path / "page.html").keys() == {"Mean reward: mine", "Difference in reward from theirs"}


@pytest.mark.parametrize(
    ("ours", "theirs", "warning"),
    [
        ({"reward": "accuracy"}, {"reward": "shaped"}, "differ in reward: accuracy for a; shaped for b. Different"),
        ({"reward": "0123456789abcdef:f"}, {"reward": "fedcba9876543210:f"}, "f (012345) for a; f (fedcba) for b"),
        ({"reward": "accuracy"}, {"reward": "accuracy", "grader": "exact"}, "accuracy under exact for b"),
        ({"reward": "accuracy"}, {"reward": None}, "Nothing records which reward scored b"),
        ({"reward": None}, {"reward": None}, "Nothing records which reward scored a, b"),
    ],
)
def test_rewards_that_may_differ_are_neither_subtracted_nor_averaged(tmp_path, ours, theirs, warning):
    a = made_up.evaluation(tmp_path / "a", made_up.rewarded([0, 1, 2]), "a", **ours)
    b = made_up.evaluation(tmp_path / "b", made_up.rewarded([5, 6, 7]), "b", **theirs)
    result = compare([a, b])
    assert [(score.reward, score.reward_difference) for score in result.scores] == [(1, None), (6, None)]
    assert any(warning in each for each in result.warnings)
    assert compare({"both": [a, b]}).scores[0].reward is None


def test_a_runs_stages_have_the_rewards_that_it_noted(cli, tmp_path):
    evaluations = {name: made_up.rewarded([0, 1, top]) for name, top in (("base", 2), ("cold", 5), ("rl", 8))}
    folder = made_up.run(tmp_path / "run", evaluations, rewards={"rl": "accuracy"})
    base, cold, rl = compare([folder / "evals" / "base", folder / "evals" / "cold", folder]).scores
    assert (base.reward_name, cold.reward_difference.value, rl.reward_name, rl.reward_difference) == (
        "mine",
        1,
        "accuracy",
        None,
    )
    out = cli("compare", folder / "evals" / "cold", folder, "--out", tmp_path / "page.html")[1]
    assert ("reward: mine" in out, "reward: accuracy" in out, "difference in reward" in out) == (True, True, False)


def test_a_second_sampling_seed_is_more_samples_of_one_model(tmp_path):
    rng = random.Random(0)
    draws = [
        [made_up.trace(i // 2, i % 2, verdict="correct" if rng.random() < chance else "wrong") for i in range(80)]
        for chance in (0.2, 0.5)
    ]
    seeds = [made_up.evaluation(tmp_path / f"seed{seed}", own, seed=seed) for seed, own in enumerate(draws)]
    at_once = made_up.evaluation(
        tmp_path / "at-once", draws[0] + [replace(each, sample=each.sample + 2) for each in draws[1]]
    )
    result = compare(seeds)
    assert (result.scores[0].seeds, result.warnings) == (1, [])
    assert result.scores[0].accuracy == pytest.approx(compare([at_once]).scores[0].accuracy)
    assert "do not cover the training seed" in result.covers
    copy = made_up.evaluation(tmp_path / "copy", draws[0], seed=0)
    assert compare({"all": [*seeds, copy]}).scores[0].accuracy == result.scores[0].accuracy


def test_problems_that_share_a_text_are_not_merged(tmp_path):
    def evaluation(name, verdicts):
        traces = [
            made_up.trace(problem, 2 * number + i, verdict=verdict, problem_text="Go on.")
            for number, (problem, verdict) in enumerate(verdicts.items())
            for i in range(2)
        ]
        return made_up.evaluation(tmp_path / name, traces, name)

    ours = evaluation("ours", {"a": "correct", "b": "wrong", "c": "wrong"})
    (own,) = files.read_json(ours / "results.json")
    assert (own["problems"], own["accuracy"]) == (3, pytest.approx(1 / 3))
    _, reordered = compare([ours, evaluation("theirs", {"c": "wrong", "b": "wrong", "a": "correct"})]).scores
    assert (reordered.problems, reordered.difference.value, reordered.difference.error) == (3, 0, 0)
    _, fewer = compare([ours, evaluation("fewer", {"b": "correct"})]).scores
    assert (fewer.problems, fewer.difference.value) == (1, 1)


def test_warnings_speak_of_settings_as_a_user_gives_them(tmp_path):
    traces = made_up.solving([0], samples=1)
    strategy = {"strategy": "aggregate", "candidates": 4, "rounds": 3, "answers_are": "maths"}
    chosen = made_up.evaluation(
        tmp_path / "b", traces, grader="0123456789abcdef:ok", max_critical_tokens=90, **strategy
    )
    result = compare([made_up.evaluation(tmp_path / "a", traces, stop=["END"]), chosen])
    assert [each.removeprefix("The evaluations differ in ") for each in result.warnings] == [
        "max_critical_tokens: none for a; 90 for b.",
        "stop: END for a; none for b.",
        "strategy: none for a; aggregate over up to 4 candidates in 3 rounds for b.",
        "grader: math for a; ok (012345) for b.",
    ]
    assert "Each answer of b was chosen by the strategy aggregate" in result.covers


def test_a_reward_that_the_traces_lack_is_shown_without_an_interval(tmp_path):
    earlier, later = (made_up.evaluation(tmp_path / name, made_up.rewarded([0, 1, 2]), name) for name in "ab")
    files.write_lines(earlier / "traces.jsonl", (each.to_row() for each in made_up.rewarded([None] * 3)))
    result = compare([earlier, later])
    assert [(score.reward, bool(score.reward_interval), score.reward_difference) for score in result.scores] == [
        (1, False, None),
        (1, True, None),
    ]
    assert "no accuracy or reward to pair" in result.warnings[0]


def test_the_interval_of_a_reward_covers_the_seeds(tmp_path):
    def interval(luck):
        evaluations = [{"rl": made_up.rewarded([seed * luck + i / 10 for i in range(9)])} for seed in range(3)]
        runs = [made_up.run(tmp_path / f"{luck}-{seed}", own, seed=seed) for seed, own in enumerate(evaluations)]
        return compare(runs).scores[0].reward_interval

    steady, lucky = interval(0), interval(5)
    assert (steady.value, lucky.value) == pytest.approx((0.4, 5.4))
    assert steady.high - steady.value < 0.25
    assert lucky.high - lucky.value > 4.3 * 5 / 3**0.5


@pytest.mark.parametrize(("grader", "won"), [(None, 0), ("math", 0), ("exact", 1)])
def test_a_vote_reads_answers_as_the_evaluations_grader_does(tmp_path, grader, won):
    answers = {"1/2": "wrong", r"\frac{1}{2}": "wrong", r"\dfrac{1}{2}": "wrong", "7": "correct", " 7": "correct"}
    traces = [
        with_tokens(made_up.trace(0, i, verdict=verdict, extracted=answer, reward=10.0 * (verdict == "correct")), [9])
        for i, (answer, verdict) in enumerate(answers.items())
    ]
    baseline = made_up.evaluation(tmp_path / "one", [with_tokens(made_up.trace(0), [9] * 5)])
    result = compare([baseline, made_up.evaluation(tmp_path / "votes", traces, "other", grader)], vote=True)
    assert (result.scores[1].accuracy.value, result.scores[1].reward) == (won, 10 * won)
    assert any("differ in grader" in warning for warning in result.warnings) == (grader == "exact")


def test_an_evaluation_differs_from_a_run_only_in_what_both_record(tmp_path):
    def differing(*folders):
        page = made_up.body(compare(folders, out=tmp_path / "page.html").page)
        return re.findall(r'data-header="setting"[^>]*>([^<]*)<', page)

    slow, fast = run(tmp_path / "slow", 3), run(tmp_path / "fast", 3, lr=1e-5)
    same = made_up.evaluation(tmp_path / "same", made_up.solving([1]), f"{slow} rl")
    colder = made_up.evaluation(tmp_path / "colder", made_up.solving([1]), f"{slow} rl", temperature=0.5)
    assert differing(slow, same) == []
    assert differing(colder, slow) == ["temperature"]
    assert differing(slow, fast) == ["stage.cold.lr", "stage.rl.lr"]
    assert differing(slow, fast, same) == ["stage.cold.lr", "stage.rl.lr", "weights"]


def test_the_table_shows_escapes_as_text(cli, tmp_path):
    ours = made_up.evaluation(tmp_path / "a\x1b[2J[red]", made_up.solving([0], data=made_up.HOSTILE))
    theirs = made_up.evaluation(tmp_path / "b", made_up.solving(range(6), data=made_up.HOSTILE), top_k=5)
    code, out, error = cli("compare", ours, theirs, "--out", tmp_path / "page.html")
    assert code == 0
    assert "\x1b" not in out + error
    assert all(text in out for text in ("a\\x1b[2J[red]", "<script>", "+50.0 (+12.3 to +87.7)", "baseline"))


@pytest.mark.parametrize(("freedom", "point"), [(1, 12.7062), (2, 4.3027), (10, 2.2281), (1000, 1.9623)])
def test_an_interval_is_as_wide_as_students_t_in_the_tables(freedom, point):
    found = statistics.difference([[[0.01] + [0] * freedom]], [[[0] * (freedom + 1)]])
    assert (found.high - found.value) / found.error == pytest.approx(point, abs=1e-3)


def test_with_one_seed_a_difference_is_the_paired_t_interval():
    ours, theirs = [1, 0.5, 0.75, 0, 1], [0.5, 0.5, 0.25, 0.25, 0.5]
    gaps = [one - other for one, other in zip(ours, theirs, strict=True)]
    half = 2.7764 * stdev(gaps) / math.sqrt(5)
    found = statistics.difference([[ours]], [[theirs]])
    assert found[:3] == pytest.approx((fmean(gaps), fmean(gaps) - half, fmean(gaps) + half), abs=1e-3)
    same = statistics.difference([[[0] * 30]], [[[0] * 30]])
    assert same.low < -0.1 < 0.1 < same.high


@pytest.mark.parametrize(("luck", "same_seeds"), [(0, False), (0.15, False), (0.15, True)])
def test_intervals_hold_the_truth_about_95_times_in_100(luck, same_seeds):
    """Two equal arms of three seeds."""
    rng = random.Random(0)

    def arm(chances):
        shifts = [rng.uniform(-luck, luck) for _ in range(3)]
        return [[[sum(rng.random() < p + shift for _ in range(4)) / 4 for p in chances] for shift in shifts]]

    differences, shares = [], []
    for _ in range(100):
        chances = [rng.uniform(0.15, 0.85) for _ in range(20)]
        ours = arm(chances)
        differences.append(statistics.difference(ours, arm(chances), same_seeds=same_seeds))
        shares.append(statistics.share_over_seeds(ours, 240))
    assert fmean(each.low <= 0 <= each.high for each in differences) >= 0.92
    assert fmean(each.high - each.low for each in differences) < 0.3 + 3 * luck
    assert fmean(each.low <= 0.5 <= each.high for each in shares) >= 0.92


def test_voters_get_the_tokens_of_one_baseline_response(cli, tmp_path):
    def voter(problem, sample, answer):
        verdict = "correct" if answer == "2" else "wrong"
        return made_up.trace(problem, sample, text="", verdict=verdict, extracted=answer)

    # The baseline spends 14 tokens and a sample 4, so half of the votes have three voters, and half have four.
    ballots = {0: "223223", 1: "332222", 2: "333333"}
    traces = [with_tokens(voter(p, s, answer), [9] * 4) for p, own in ballots.items() for s, answer in enumerate(own)]
    paths = made_up.evaluation(tmp_path / "paths", made_up.solving([0], problems=3, samples=1))
    votes = made_up.evaluation(tmp_path / "votes", traces[::-1])
    code, out, error = cli("compare", paths, votes, "--vote", "--json", "--out", tmp_path / "page.html")
    ours, theirs = json.loads(out)["scores"]
    assert (code, ours["total_tokens"], theirs["total_tokens"], theirs["critical_tokens"]) == (0, 14, 14, 4)
    assert theirs["accuracy"] == pytest.approx((1 + 0.5 + 0) / 3)
    assert "samples" not in error
    few = made_up.evaluation(tmp_path / "few", [each for each in traces if each.sample < 2])
    assert "majority vote, on the tokens of one response of paths" in json.loads(out)["covers"]
    too_few, too_dear = compare([paths, few], vote=True), compare([votes, paths], vote=True)
    assert too_few.warnings == ["On sums, few spends 8 tokens and paths 14, since it has 2 samples, and needs 4."]
    assert too_dear.warnings[0].startswith("On sums, paths spends 14 tokens and votes 4, since even one")
    assert all("but not all on the tokens" in each.covers for each in (too_few, too_dear))


def test_more_sampling_seeds_count_in_the_number_of_samples(tmp_path):
    seeds = [made_up.evaluation(tmp_path / f"seed{seed}", made_up.solving([0]), seed=seed) for seed in range(2)]
    two, four = (made_up.evaluation(tmp_path / str(n), made_up.solving([0], samples=n), "other") for n in (2, 4))
    assert compare({"a": seeds, "b": four}).warnings == []
    assert compare({"a": seeds, "b": two}).warnings[0].endswith("samples on sums: 4 for a; 2 for b.")


def test_the_same_weights_on_another_server_are_not_another_seed(tmp_path):
    def served(name, solved, seed):
        model = {"weights": "12ab", "server": f"vllm as /home/someone/{name}"}
        return made_up.evaluation(tmp_path / f"{name}{seed}", made_up.solving(solved), model, seed=seed)

    whole = served("whole", range(10), 0)
    result = compare([whole, served("rounded", [], 1)], out=tmp_path / "page.html")
    assert [score.accuracy.value for score in result.scores] == [1, 0]
    for page in (result.page, write_report(whole)):
        assert "vllm as whole" in made_up.body(page)
        assert "someone" not in made_up.body(page)
    assert compare({"both": [whole, served("rounded", [], 0)]}).scores[0].accuracy.value == 0.5


def test_verdicts_of_an_older_grader_are_pointed_out(tmp_path):
    old, new = (made_up.evaluation(tmp_path / name, made_up.solving([0]), name) for name in ("old", "new"))
    files.write_json(new / "evaluation.json", files.read_json(new / "evaluation.json") | {"rules": 2})
    assert compare([old, new]).warnings == ["The evaluations differ in grader version: 1 for old; 2 for new."]


def test_a_lone_evaluations_report_names_its_model_without_the_folders_above(tmp_path):
    in_run = made_up.run(tmp_path / "mine", {}) / "stages" / "rl"
    (tmp_path / "mine" / "recipe.toml").write_text("")
    for number, (folder, name) in enumerate({tmp_path / "saved": "saved", in_run: "mine/stages/rl"}.items()):
        tiny.model().save(folder)
        out = tmp_path / str(number)
        evaluate(folder, Data(source="arithmetic:easy", limit=1), sampling=Sampling(max_tokens=4), out=out)
        assert f"<dt>model</dt><dd>{name}</dd>" in made_up.body(write_report(out))
