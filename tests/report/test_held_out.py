"""The held-out curve, from the rows that `eval_every` writes."""

import re

import made_up
import pytest
from made_up import body, charts, solving

from anabranch.report import compare, write_report
from anabranch.storage import files


def scaffold(folder, peak=8, **settings):
    finals = {"base": solving([]), "explore": solving(range(4)), "exploit": solving(range(6))}
    run = made_up.run(folder, finals, {"explore": "grpo", "exploit": "grpo"}, **settings)
    made_up.evaluate_along(run, "explore", {6: solving(range(2)), 12: solving(range(4))})
    return made_up.evaluate_along(run, "exploit", {5: solving(range(peak)), 10: solving(range(7))})


def lines(page, title="Held-out accuracy: sums"):
    return [(each["name"], each["x"], each["y"]) for each in charts(page)[title]["data"]]


def test_the_curve_runs_through_the_stages_with_its_intervals_and_its_peak(tmp_path):
    page = write_report(scaffold(tmp_path))
    assert lines(page) == [("explore", [0, 6, 12], [0, 0.2, 0.4]), ("exploit", [0, 5, 10, 12], [0.4, 0.8, 0.7, 0.6])]
    (row,) = (row for row in files.read_json(tmp_path / "results.json") if row.get("step") == 5)
    bars = charts(page)["Held-out accuracy: sums"]["data"][1]["error_y"]
    ends = [0.8 + bars["array"][1], 0.8 - bars["arrayminus"][1]]
    assert ends == pytest.approx([row["accuracy_high"], row["accuracy_low"]])
    interval = f"{100 * row['accuracy_low']:.1f}–{100 * row['accuracy_high']:.1f}"
    assert f"Peak: 80.0% ({interval}) at step 5 of exploit" in body(page)
    assert "Held-out parallel ratio" in charts(page)


def test_a_stepped_row_is_never_taken_for_a_final_one(tmp_path):
    run = scaffold(tmp_path)
    text = body(write_report(run))
    assert "<span>Accuracy after exploit</span><strong>60.0%</strong>" in text
    assert text.count('data-header="accuracy"') == 3
    assert compare([run]).scores[0].accuracy.value == 0.6

    rows = files.read_json(run / "results.json")
    files.write_json(run / "results.json", [row for row in rows if row["stage"] != "exploit" or "step" in row])
    page = write_report(run)
    assert "<span>Accuracy after explore</span><strong>40.0%</strong>" in body(page)
    assert lines(page)[1] == ("exploit", [0, 5, 10], [0.4, 0.8, 0.7])
    assert compare([run]).scores[0].accuracy.value == 0.4


def test_a_kept_model_stands_at_its_own_step(tmp_path):
    run = made_up.run(tmp_path, {"cold": solving(range(9)), "rl": solving(range(5))})
    made_up.evaluate_along(run, "cold", {4: solving(range(9)), 8: solving(range(3))}, kept_step=4)
    page = write_report(run)
    assert lines(page) == [("cold", [4, 8], [0.9, 0.3]), ("rl", [0, 12], [0.9, 0.5])]
    assert "12 steps, kept step 4" in body(page)


def test_a_reward_gets_a_curve_and_each_benchmark_its_own(tmp_path):
    finals = {"rl": [*made_up.rewarded([2, 4]), *made_up.rewarded([0, 1], data="more")]}
    run = made_up.evaluate_along(made_up.run(tmp_path, finals), "rl", {6: made_up.rewarded([1, 3])})
    page = write_report(run)
    assert lines(page, "Held-out reward “mine”: sums") == [("rl", [6, 12], [2, 3])]
    assert lines(page, "Held-out reward “mine”: more") == [("rl", [12], [0.5])]
    assert "Held-out accuracy: sums" not in charts(page)


def test_two_rewards_never_share_a_curve(tmp_path):
    finals = {"base": made_up.rewarded([0, 2]), "easy": made_up.rewarded([2, 4]), "hard": made_up.rewarded([9, 7])}
    run = made_up.run(tmp_path, finals, {"easy": "grpo", "hard": "grpo"}, rewards={"hard": "other"})
    page = write_report(made_up.evaluate_along(run, "hard", {6: made_up.rewarded([5, 7])}))
    assert lines(page, "Held-out reward “mine”: sums") == [("easy", [0, 12], [1, 3])]
    assert lines(page, "Held-out reward “other”: sums") == [("hard", [6, 12], [6, 8])]
    assert {"Reward: mine", "Reward: other"} <= charts(page).keys()
    cells = re.findall(r'data-header="reward: (\w+)"[^>]*>(\d)', body(page))
    assert cells == [("mine", "1"), ("mine", "3"), ("other", "8")]
    assert {"reward 2 under mine", "reward 9 under other"} <= set(re.findall("<span>(reward .*?)</span>", body(page)))


def test_a_comparison_draws_the_mean_of_each_groups_seeds(tmp_path):
    seeds = [scaffold(tmp_path / f"scaffold-{seed}", peak=7 + 2 * seed, seed=seed) for seed in range(2)]
    plain = made_up.run(tmp_path / "plain", {"base": solving([]), "rl": solving(range(3))}, {"rl": "grpo"}, steps=24)
    page = compare([plain, *seeds], out=tmp_path / "page.html").page
    assert lines(page) == [
        ("plain", [0, 24], [0, 0.3]),
        ("scaffold", [0, 6, 12], [0, 0.2, 0.4]),
        ("scaffold", [0, 5, 10, 12], [0.4, 0.8, 0.7, 0.6]),
    ]
    assert "Peak of scaffold: 80.0%" in body(page)
    assert "Peak of plain: 30.0%" in body(page)
    assert len(lines(compare(seeds, stage="explore", out=page).page)) == 1
    assert "Held-out accuracy: sums" not in charts(compare([plain], out=page).page)
