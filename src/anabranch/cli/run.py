"""`anabranch run` and `anabranch recipes`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import anabranch
from anabranch.cli import display
from anabranch.cli.flags import Changes, Json, Nproc, launch_ranks, parse_change
from anabranch.core.imports import import_models
from anabranch.core.progress import log
from anabranch.distributed.interrupts import Stopped
from anabranch.distributed.launch import first_rank_reports, launched_rank
from anabranch.errors import AnabranchError
from anabranch.recipes.toml import RECIPES, BuiltIn, load_recipe
from anabranch.report.folders import read_folder


def run(
    context: typer.Context,
    recipe: Annotated[str, typer.Argument(help="A built-in name or a TOML file.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run's folder; by default runs/NAME.")] = None,
    changes: Changes = None,
    nproc: Nproc = 1,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the recipe and its data, estimate the memory and cost, and stop.")
    ] = False,
    nodes: Annotated[int, typer.Option(min=1, metavar="N", help="With --dry-run, estimate for N such machines.")] = 1,
    rates: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="SAMPLED TRAINED", help="With --dry-run, the tokens a second of each device."),
    ] = None,
    as_json: Json = False,
) -> None:
    settings = dict(map(parse_change, changes or ()))
    load_recipe(recipe, settings)  # A mistyped key need not wait for torch to load.
    if dry_run:
        import_models()
        rows = anabranch.dry_run(recipe, changes=settings, nproc=nproc, nodes=nodes, rates=rates)
        print(json.dumps(rows, indent=2) if as_json else "\n".join(map(size_line, rows)))
    elif nodes > 1:
        raise AnabranchError("--nodes is for --dry-run. Start a run on several machines with torchrun.")
    elif rates:
        raise AnabranchError("--rates is for --dry-run.")
    elif nproc > 1:
        launch_ranks(context, nproc)
    else:
        import_models()
        with training():
            done = anabranch.run(recipe, out=out, changes=settings)
        if as_json:
            print((done.folder / "results.json").read_text(), end="")
        else:
            if done.results:
                display.show_stages(done.results, read_folder(done.folder).rewards)
            if done.example:
                display.show_trace(done.example)
        log.info(f"The model is in {done.model}.")


@contextmanager
def training() -> Iterator[None]:
    """A signal that stopped a run becomes the exit code. Only the first rank goes on to print the results."""
    try:
        with first_rank_reports():
            yield
    except Stopped as stop:
        raise typer.Exit(128 + stop.args[0]) from None
    if launched_rank():
        raise typer.Exit


def size_line(row: dict[str, Any]) -> str:
    sizes = ", ".join(f"{key} {row[key]}" for key in ("rows", "steps", "samples") if key in row)
    parts = ", ".join(f"{name} {size:.1f}" for name, size in row["parts_gb"].items() if size >= 0.05)
    host = f", and {row['host_gb']:.1f} GB of the host's for each" if "host_gb" in row else ""
    work = " and ".join(
        f"{row[f'{kind}_tokens']:,} tokens {kind} at {rate:,} a second"
        for kind, rate in row["rates"].items()
        if row[f"{kind}_tokens"]
    )
    lines = [
        f"{row['name']}: {row['kind']}, {sizes}, at most {row['longest']} tokens each",
        f"about {row['memory_gb']:.1f} GB a device{host}{f' ({parts})' if parts else ''}",
        row.get("advice"),
        f"up to {row['disk_gb']:.1f} GB of disk, and {row['hours']:,.2f} hours for {work} on each device",
    ]
    return "\n  ".join(filter(None, lines))


def recipes(
    name: Annotated[str | None, typer.Argument(help="The recipe to print.")] = None, as_json: Json = False
) -> None:
    show_built_in(RECIPES, name, as_json)


def show_built_in(files: BuiltIn, name: str | None, as_json: bool) -> None:
    if name is not None:
        print(files.text(name), end="")
    elif as_json:
        print(json.dumps([{"name": key, "description": line} for key, line in files.descriptions().items()], indent=2))
    else:
        print("\n".join(f"{key:20}{line}" for key, line in files.descriptions().items()))
