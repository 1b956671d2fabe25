import runpy
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
import tomli_w

import anabranch
from anabranch import AnabranchError
from anabranch.core.markup import parse
from anabranch.data.tasks import arithmetic
from anabranch.recipes.toml import RECIPES, load_recipe, resolved


@pytest.mark.parametrize("name", RECIPES.descriptions())
def test_each_built_in_recipe_prints_loads_and_survives_being_resolved(name, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.toml").write_text(cli("recipes", name)[1])
    stored = resolved(load_recipe(tmp_path / "mine.toml"))
    assert stored == resolved(load_recipe(name)) == resolved(load_recipe(tomllib.loads(tomli_w.dumps(stored))))
    assert name in cli("recipes")[1]


def test_the_papers_recipes_have_its_curricula():
    def stages(name):
        return [(s.steps, s.batch, s.lr, getattr(s, "reward", None), s.scoring) for s in load_recipe(name).stage]

    assert stages("seen") == [
        (58, 128, 1e-5, None, "flat"),
        (35, 1024, 1e-6, "parallel-accuracy", "flat"),
        (300, 512, 1e-6, "accuracy", "flat"),
    ]
    for name, reward in (("unseen-s1", "accuracy"), ("unseen-s2", "alternating"), ("scaffold", "scaffold")):
        assert stages(name) == [(230, 128, 1e-5, None, "exact"), (300, 512, 1e-6, reward, "exact")]
    assert stages("grpo-two-stage")[1:] == stages("grpo-baseline") == [(300, 512, 1e-6, "accuracy", "exact")]


def test_changes_reach_stages_by_name_and_tables_behind_strings():
    changes = {"seed": 1, "stage.hard.lr": 2e-6, "stage.hard.data.limit": 5, "stage.easy.sampling.paths": 3}
    recipe = load_recipe("quickstart", changes)
    easy, hard = recipe.stage[-2:]
    assert (hard.lr, hard.data.source, hard.data.limit) == (2e-6, "arithmetic:hard", 5)
    assert [(s.paths, s.seed, s.max_blocks) for s in map(recipe.sampling_of, (easy, hard))] == [(3, 1, 1), (2, 1, 1)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stage.hard.sampels": 1}, "stage.hard: unknown key 'sampels'. Did you mean 'samples'"),
        ({"stage.hrad.lr": 1}, "Did you mean 'hard'"),
        ({"modle.name": "x"}, "Did you mean 'model'"),
        ({"stage.hard.lr": "fast"}, "stage.hard.lr: .*not 'fast'"),
        ({"stage.hard.kind": "gpro"}, "Did you mean 'grpo'"),
        ({"stage.hard.reward": "teired"}, "Did you mean 'tiered'"),
        ({"stage.hard.scoring": "flat"}, "needs model.join = 'reencode'"),
        ({"stage.hard.name": "easy"}, "two stages"),
        ({"stage.hard.name": "../x"}, "name"),
        ({"sampling.temperature": 0}, "temperature above 0"),
        ({"seed.x": 0, "seed.x.y": 0}, "not a table"),
    ],
)
def test_a_mistake_names_the_key(changes, message):
    with pytest.raises(AnabranchError, match=message):
        load_recipe("quickstart", changes)


def test_paths_are_relative_to_the_recipe(tmp_path, monkeypatch):
    folder = tmp_path / "study"
    (folder / "start").mkdir(parents=True)
    for name, text in {"rows.jsonl": "", "mine.py": "", "ask.txt": "Do {problem}\n"}.items():
        (folder / name).write_text(text)
    stage = {"kind": "grpo", "data": "rows.jsonl", "reward": "mine.py:f", "lr": 1, "holdout": 0.1}
    (folder / "r.toml").write_text(tomli_w.dumps({"model": {"name": "start", "prompt": "ask.txt"}, "stage": [stage]}))
    monkeypatch.chdir(tmp_path)
    recipe = load_recipe("study/r.toml")
    assert (recipe.model.name, recipe.model.prompt.template) == (str(folder / "start"), "Do {problem}")
    assert (recipe.stage[0].data.source, recipe.stage[0].reward) == (str(folder / "rows.jsonl"), f"{folder}/mine.py:f")
    assert load_recipe("study/r.toml", {"stage.grpo.data": "rows.jsonl"}).stage == recipe.stage
    assert [(data.source, data.holdout) for data in recipe.evaluation.data] == [(str(folder / "rows.jsonl"), 0.1)]


def test_no_reordering_of_a_held_out_sum_is_trained_on():
    def sums(config, split):
        return {tuple(sorted(row["problem"].split("+"))) for row in arithmetic.rows(config, split)}

    test, validation = sums("hard", "test"), sums("hard", "validation")
    assert not test & validation
    assert not (test | validation) & (sums("mixed-parallel-hasty", "train") | sums("hard", "train"))


def test_demonstrations_are_well_formed_and_right_and_the_hasty_ones_show_no_working():
    rows = list(arithmetic.rows("mixed-parallel-hasty", "train"))
    assert all(row["response"].endswith(f"Final Answer: {sum(map(int, row['problem'].split('+')))}") for row in rows)
    assert sum(len(parse(row["response"])) == 1 for row in rows) / len(rows) == pytest.approx(0.4, abs=0.02)


def test_help_and_recipes_load_nothing_heavy():
    code = """if True:
        import sys
        from contextlib import suppress
        from anabranch.cli.main import main
        with suppress(SystemExit):
            main(["--help"])
        assert not {"numpy", "pydantic", "rich", "sympy", "torch"} & set(sys.modules)
        with suppress(SystemExit):
            main(["recipes"])
        assert "torch" not in sys.modules
        import anabranch.training.rl.grpo
        assert not {"chardet", "datasets", "fastapi", "ijson", "math_verify"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_every_public_name_resolves():
    assert all(getattr(anabranch, name).__name__ == name for name in anabranch.__all__)


def test_the_settings_page_is_current():
    docs = Path(__file__).parents[2] / "docs"
    assert (docs / "settings.md").read_text().strip() == runpy.run_path(str(docs / "reference.py"))["page"]()


def test_the_command_gives_its_version(cli):
    assert cli("--version") == (0, f"anabranch {version('anabranch')}\n", "")
