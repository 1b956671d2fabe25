"""The flags that name a data set's columns, for every command that reads one."""

from typing import Annotated

import typer

ProblemColumn = Annotated[
    str | None,
    typer.Option(
        "--problem-column",
        metavar="NAME",
        help="The column with the problem. Dots reach into nested values and JSON strings.",
    ),
]
AnswerColumn = Annotated[
    str | None, typer.Option("--answer-column", metavar="NAME", help="The column with the gold answer.")
]
ResponseColumn = Annotated[
    str | None, typer.Option("--response-column", metavar="NAME", help="The column with a demonstration.")
]
IdColumn = Annotated[str | None, typer.Option("--id-column", metavar="NAME", help="The column with the problem's id.")]
