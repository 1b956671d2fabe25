"""`anabranch run` and `anabranch recipes`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from anabranch.cli.flags import Json, parse_change


def run(
    recipe: Annotated[str, typer.Argument(help="A built-in name or a TOML file.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run's folder; by default runs/NAME.")] = None,
    changes: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Such as seed=1 or stage.hard.lr=2e-6.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the recipe and its data, and stop.")] = False,
    as_json: Json = False,
) -> None:
    from anabranch.progress import log
    from anabranch.recipes.toml import load_recipe

    settings = dict(map(parse_change, changes or ()))
    checked = load_recipe(recipe, settings)  # A mistyped key need not wait for torch to load.
    if dry_run:
        from anabranch.recipes.inputs import Inputs

        plan = Inputs(checked).plan()
        lines = (f"{row['name']}: " + ", ".join(f"{k} {v}" for k, v in row.items() if k != "name") for row in plan)
        print(json.dumps(plan, indent=2) if as_json else "\n".join(lines))
        return

    from anabranch.cli import display
    from anabranch.recipes.run import run as run_recipe

    done = run_recipe(recipe, out=out, changes=settings)
    if as_json:
        print((done.folder / "results.json").read_text(), end="")
    else:
        if done.results:
            display.show_stages(done.results)
        if done.example:
            display.show_trace(done.example)
    log.info(f"The model is in {done.model}.")


def recipes(
    name: Annotated[str | None, typer.Argument(help="The recipe to print.")] = None, as_json: Json = False
) -> None:
    from anabranch.recipes.toml import built_in_recipes, recipe_text

    if name is not None:
        print(recipe_text(name), end="")
    elif as_json:
        print(json.dumps([{"name": key, "description": line} for key, line in built_in_recipes().items()], indent=2))
    else:
        print("\n".join(f"{key:20}{line}" for key, line in built_in_recipes().items()))
