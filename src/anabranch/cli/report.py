"""`anabranch report` and `anabranch compare`."""

import json
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

import anabranch
from anabranch.cli.display import show_table
from anabranch.cli.flags import Json
from anabranch.core.progress import log
from anabranch.core.wording import counted
from anabranch.errors import AnabranchError
from anabranch.report.comparison import comparison_table

_Folders = Annotated[list[Path], typer.Argument(metavar="RUN...", help="Folders of runs or of evaluations.")]


def report(
    runs: _Folders,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="The page; by default RUN/report.html.")] = None,
) -> None:
    if out is not None and len(runs) > 1:
        raise AnabranchError("--out names one page, so give one RUN. `anabranch compare` puts several on a page.")
    for run in runs:
        print(anabranch.write_report(run, out))


def compare(
    runs: _Folders,
    baseline: Annotated[
        str | None, typer.Option(metavar="RUN", help="A folder or a group to compare with; by default the first.")
    ] = None,
    stage: Annotated[
        str | None, typer.Option(metavar="NAME", help="Take each run after this stage; by default its last.")
    ] = None,
    vote: Annotated[
        bool, typer.Option("--vote", help="The others answer by majority vote, on the tokens of one baseline response.")
    ] = False,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page.")] = Path("compare.html"),
    as_json: Json = False,
) -> None:
    comparison = anabranch.compare(runs, baseline=baseline, stage=stage, vote=vote, out=out)
    if as_json:
        print(json.dumps(comparison.to_json(), indent=2))
    else:
        show_comparison(comparison)
    log.info(f"The page is {comparison.page}.")


def show_comparison(comparison: anabranch.Comparison) -> None:
    """Print a table for each benchmark, since one with a column for their names is too wide for a terminal."""
    for (data, problems), scores in groupby(comparison.scores, lambda score: (score.data, score.problems)):
        table = comparison_table(list(scores), comparison.baseline).without("data", "problems", "paths")
        show_table(table, title=f"{data}, {counted(problems, 'problem')}")
    print(comparison.covers)
