"""The command's entry point."""

import sys
from collections.abc import Sequence

import typer

from anabranch.cli import coldstart, data, grade, inference, offline, run
from anabranch.errors import AnabranchError

app = typer.Typer(
    help="Train and evaluate language models that reason in parallel branches.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run.run)
app.command()(run.recipes)
app.command()(inference.generate)
app.command("eval")(inference.evaluate)
app.command()(grade.grade)
data.app.command()(coldstart.coldstart)
data.app.command()(coldstart.check)
app.add_typer(data.app, name="data")
app.add_typer(offline.app, name="offline")


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="anabranch")
    except (AnabranchError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
