"""`anabranch grade`."""

import json
from typing import Annotated

import typer

from anabranch.cli import flags


def grade(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Rows that each hold a response and a gold.")],
    out: flags.Out,
    grader: flags.GraderName = None,
    workers: Annotated[int | None, typer.Option(metavar="N", help="Most worker processes.  [default: up to 4]")] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Time allowed for one comparison.  [default: 2]")
    ] = None,
    answer_column: flags.AnswerColumn = None,
    response_column: flags.ResponseColumn = None,
    options_column: flags.OptionsColumn = None,
    as_json: flags.Json = False,
) -> None:
    from anabranch.data.graded import grade_file
    from anabranch.grading.grader import TIMEOUT

    columns = {"answer_column": answer_column, "response_column": response_column, "options_column": options_column}
    timeout = TIMEOUT if timeout is None else timeout
    counts = grade_file(file, out, grader=grader or "math", workers=workers, timeout=timeout, **columns)
    rows = sum(counts.values())
    if as_json:
        print(json.dumps({"rows": rows, **counts}, indent=2))
        return
    for verdict, count in counts.items():
        print(f"{verdict:<10} {count:>9,} {count / rows:>7.1%}")
    print(f"{'rows':<10} {rows:>9,}")
