"""`anabranch export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import anabranch
from anabranch.core.imports import import_models


def export(
    run: Annotated[Path, typer.Argument(help="A run's folder, or a checkpoint's.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new or empty folder; by default exports/NAME.")
    ] = None,
    stage: Annotated[
        str | None, typer.Option(metavar="NAME", help="Take the model after this stage; by default the last finished.")
    ] = None,
    precision: Annotated[Literal["fp32", "bf16", "fp16"], typer.Option(help="Of the weights.")] = "fp32",
) -> None:
    import_models()
    print(anabranch.export_model(run, out=out, stage=stage, precision=precision))
