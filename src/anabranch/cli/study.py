"""`anabranch study` and `anabranch studies`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import anabranch
from anabranch.cli.flags import Changes, Json, Nproc, launch_ranks, parse_change
from anabranch.cli.report import show_comparison
from anabranch.cli.run import show_built_in, size_line, training
from anabranch.core.progress import log
from anabranch.studies.study import EVERY_ARM, STUDIES, load_study


def study(
    context: typer.Context,
    study: Annotated[str, typer.Argument(help="A built-in name or a TOML file.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The study's folder; by default runs/NAME.")] = None,
    changes: Changes = None,
    arms: Annotated[list[str] | None, typer.Option("--arm", metavar="NAME", help="Run only these arms.")] = None,
    seeds: Annotated[list[int] | None, typer.Option("--seed", metavar="S", help="Replace the study's seeds.")] = None,
    nproc: Nproc = 1,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check each arm and its data, estimate the memory, and stop.")
    ] = False,
    as_json: Json = False,
) -> None:
    settings = dict(map(parse_change, changes or ()))
    design = load_study(study, settings)  # A mistyped key need not wait for torch to load.
    chosen = design.chosen(arms)
    if dry_run:
        untrained = {arm.name: arm.untrained for arm in design.study.arm}
        sizes = ((arm, anabranch.dry_run(design.recipes[arm], nproc=nproc, untrained=untrained[arm])) for arm in chosen)
        if as_json:
            print(json.dumps(dict(sizes), indent=2))
        else:
            for arm, rows in sizes:
                print("\n".join(f"{arm}/{size_line(row)}" for row in rows), flush=True)
    elif nproc > 1:
        launch_ranks(context, nproc)
    else:
        with training():
            found = anabranch.run_study(study, out=out, changes=settings, arms=arms, seeds=seeds)
        if as_json:
            print(json.dumps({name: each.to_json() for name, each in found.comparisons.items()}, indent=2))
        else:
            for name, comparison in found.comparisons.items():
                print(f"\n== {name} ==")
                show_comparison(comparison)
        log.info(f"The page of all arms is {found.comparisons[EVERY_ARM].page}, and each question's is beside it.")


def studies(
    name: Annotated[str | None, typer.Argument(help="The study to print.")] = None, as_json: Json = False
) -> None:
    show_built_in(STUDIES, name, as_json)
