"""`anabranch grade`."""

import json
from typing import Annotated

import typer

from anabranch.cli import flags
from anabranch.data import Data
from anabranch.data.graded import grade_file
from anabranch.evaluation.from_run import RunSettings
from anabranch.grading.grader import TIMEOUT


@flags.with_groups
def grade(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Rows that each hold a response and a gold.")],
    *,
    out: flags.Out,
    grader: flags.GraderName = None,
    workers: Annotated[int | None, typer.Option(metavar="N", help="Most worker processes.  [default: up to 4]")] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="Time allowed for one comparison.")] = TIMEOUT,
    columns: Annotated[flags.Given, flags.flags_for(Data, "answer_column", "response_column", "options_column")],
    as_json: flags.Json = False,
) -> None:
    grader = grader or RunSettings(file).grader()
    counts = grade_file(file, out, grader=grader, workers=workers, timeout=timeout, **columns)
    rows = sum(counts.values())
    if as_json:
        print(json.dumps({"rows": rows, **counts}, indent=2))
        return
    for verdict, count in counts.items():
        print(f"{verdict:<10} {count:>9,} {count / rows:>7.1%}")
    print(f"{'rows':<10} {rows:>9,}")
