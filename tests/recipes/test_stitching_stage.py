"""An SFT stage that makes its demonstrations from the model's own solutions."""

import re

import pytest

import anabranch
from anabranch import AnabranchError
from anabranch.recipes.dry_run import dry_run
from anabranch.storage import files

pytestmark = pytest.mark.usefixtures("no_reports")
SOLUTIONS = ("1+1=2", "5-3=2", "1+2=3")


def recipe(gold=2, **stitching):
    rows = [{"problem": str(i), "answer": gold, "response": each} for i in range(6) for each in SOLUTIONS]
    plain = {"name": "plain", "steps": 60, "batch": 18, "sampling": {"fork": "never"}}
    own = {"name": "own", "steps": 2, "batch": 2, "stitch": 6} | stitching
    return {
        "model": {"scratch": {"layers": 1, "width": 32}, "prompt": "{problem}"},
        "sampling": {"max_tokens": 60, "temperature": 0.7},
        "stage": [{"kind": "sft", "data": rows, "lr": 1e-2} | stage for stage in (plain, own)],
    }


def test_it_trains_on_blocks_of_its_own_solutions(tmp_path):
    run = anabranch.run(recipe(), out=tmp_path)
    (work,) = (tmp_path / "offline").iterdir()
    samples, made = (list(files.read_lines(work / f"{name}.jsonl")) for name in ("samples", "demonstrations"))
    assert [(row["sampling"]["fork"], row["sampling"]["max_tokens"]) for row in samples] == [("never", 30)] * 36
    assert len(made) >= 4
    for row in made:
        own = {f"<Path>{each['text']}</Path>" for each in samples if each["problem"] == row["problem"]}
        paths = re.findall("<Path>.*?</Path>", row["response"], re.DOTALL)
        assert len(paths) == 2 and own.issuperset(paths) and row["response"].endswith("Final Answer: 2")
    last = list(files.read_lines(run.folder / "metrics.jsonl"))[-1]
    assert (last["stage"], last["step"]) == ("own", 2) and last["trained_tokens"] > 2 * len("Final Answer: 2")

    files.write_lines(work / "demonstrations.jsonl", made[:1])  # As if an earlier release had stitched them.
    anabranch.run(recipe(steps=3), out=tmp_path)
    assert list(files.read_lines(work / "demonstrations.jsonl")) == made[:1]


def test_with_joins_a_step_trains_on_every_block_of_one_problem(tmp_path):
    run = anabranch.run(recipe(steps=None, batch=1, joins=3), out=tmp_path)
    made = list(files.read_lines(next(tmp_path.glob("offline/*/demonstrations.jsonl"))))
    steps = [row for row in files.read_lines(run.folder / "metrics.jsonl") if row["stage"] == "own"]
    assert len(made) > len(steps) == len({row["problem"] for row in made})
    assert all("1+2=3" in row["response"] for row in made)


def test_a_model_that_is_never_right_is_told_why(tmp_path):
    with pytest.raises(AnabranchError, match="could stitch no problem: 6 with no right solution"):
        anabranch.run(recipe(gold=77), out=tmp_path)


def test_a_dry_run_counts_the_samples():
    assert dry_run(recipe())[1]["sampled_tokens"] == 6 * 6 * 30


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stitch": 1}, "at least as many samples"),
        ({"sampling": {"temperature": 0}}, "solutions that differ"),
        ({"sampling": {"fork": "never"}}, "cannot be 'never'"),
        ({"stitch": 0, "joins": 2}, "need stitch"),
        ({"joins": 2, "pack_tokens": 99}, "leave out pack_tokens"),
    ],
)
def test_settings_that_cannot_stitch_are_refused_before_any_training(changes, message):
    with pytest.raises(AnabranchError, match=message):
        dry_run(recipe(**changes))


def test_joins_that_could_not_share_their_paths_are_refused():
    with pytest.raises(AnabranchError, match="cannot share their paths"):
        dry_run(recipe(joins=2), changes={"model.join": "reencode"})
