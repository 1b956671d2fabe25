"""`anabranch generate` and `anabranch eval`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

import anabranch
from anabranch.cli import display, flags
from anabranch.core.progress import log
from anabranch.errors import AnabranchError
from anabranch.evaluation.scores import with_average
from anabranch.evaluation.settings import EvalSettings

Choosing = Annotated[flags.Given, flags.flags_for(EvalSettings, "strategy", "rounds")]
Environment = Annotated[str | None, typer.Option(metavar="FILE.py:CLASS", help="An environment for each response.")]
Scoring = Annotated[
    flags.Given, flags.flags_for(EvalSettings, "protocol", "samples", "k", "vote_tokens", "reward_timeout")
]


@flags.with_groups
def generate(
    problem: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="The problem to answer.")] = None,
    *,
    model: flags.ModelName,
    data: Annotated[str | None, typer.Option(metavar="SRC", help="Answer a data set instead.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the traces here, as JSON Lines.")] = None,
    samples: Annotated[int, typer.Option(min=1, metavar="N", help="Responses to each problem.")] = 1,
    choosing: Choosing,
    grader: flags.GraderName = None,
    tools: flags.Tools,
    environment: Environment = None,
    reading: flags.Reading,
    inference: flags.Inference,
    as_json: flags.Json = False,
) -> None:
    if (problem is None) == (data is None) and (data is not None or environment is None):
        raise AnabranchError("Give either a PROMPT or --data.")
    source = None if data is None else reading.data(data)
    arguments = EvalSettings.parse(choosing).given() | inference.arguments(model)
    arguments |= tools.arguments() | {"environment": environment}

    from anabranch.cli import live

    view = live.show if data is None and sys.stdout.isatty() and not as_json else None
    traces = anabranch.generate(
        problem=problem, data=source, samples=samples, grader=grader, out=out, view=view, **arguments
    )
    for trace in traces if out is None or data is None else ():
        if as_json:
            print(json.dumps(trace.to_row()))
        elif sys.stdout.isatty():
            display.show_trace(trace)
        else:
            print(trace.text, end="\n" if trace is traces[-1] else "\n\n")


@flags.with_groups
def evaluate(
    more: Annotated[list[str] | None, typer.Argument(metavar="[SRC]...", help="Further data sets.")] = None,
    *,
    model: flags.ModelName,
    data: Annotated[list[str] | None, typer.Option(metavar="SRC", help="A data set; more may follow it.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep traces and results here; by default under runs/.")
    ] = None,
    endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="Score --model on this server with OpenAI's chat API.")
    ] = None,
    scoring: Scoring,
    choosing: Choosing,
    grader: flags.GraderName = None,
    reward: Annotated[str | None, typer.Option(metavar="NAME|FILE.py:FUNCTION", help="Also report a reward.")] = None,
    tools: flags.Tools,
    environment: Environment = None,
    reading: flags.Reading,
    inference: flags.Inference,
    as_json: flags.Json = False,
) -> None:
    sources = [reading.data(source) for source in (*(data or ()), *(more or ()))]
    settings = EvalSettings.parse(scoring | choosing | {"limit": reading.given.get("limit")})
    arguments = inference.arguments(model) if endpoint is None else inference.endpoint_arguments(model, endpoint)
    arguments |= settings.given() | tools.arguments() | {"environment": environment}
    loaded = arguments.pop("model")
    evaluation = anabranch.evaluate(loaded, *sources, grader=grader, reward=reward, out=out, under="runs", **arguments)
    if as_json:
        print(json.dumps([score.to_row() for score in with_average(evaluation.scores)], indent=2))
    else:
        display.show_scores(evaluation.scores)
    log.info(f"The traces and results are in {evaluation.folder}.")
