"""`anabranch offline`: the four steps that make the data of offline RL."""

import json
import re
from typing import Annotated

import typer

from anabranch import offline
from anabranch.cli import flags
from anabranch.data import Data
from anabranch.errors import AnabranchError
from anabranch.evaluation.from_run import RunSettings

app = typer.Typer()

Sources = Annotated[list[str], typer.Argument(metavar="SRC...", help="Files, folders of shards, or data sets.")]
Tokenizer = Annotated[str | None, typer.Option("--model", metavar="M", help="Its tokenizer counts rows of plain text.")]


@app.command()
@flags.with_groups
def select(
    sources: Sources,
    *,
    out: flags.Out,
    min_mean_tokens: Annotated[int, typer.Option(min=0, metavar="N", help="Keep problems with longer responses.")] = 0,
    attempts: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The source kept only the correct responses out of N.")
    ] = None,
    pilot: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The source holds problems: select by N samples of --model.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="M", help="Samples the pilot, or counts plain text.")] = None,
    grader: flags.GraderName = None,
    reading: flags.Reading,
    inference: flags.Inference,
    as_json: flags.Json = False,
) -> None:
    """Keep the hard problems: those with long responses, not all of them correct."""
    data = [reading.data(source) for source in sources]
    if pilot:
        if model is None or attempts or len(data) > 1:
            raise AnabranchError("--pilot takes one source and --model, and no --attempts.")
        log, grader = out.with_name(f"{out.name}.pilot"), grader or RunSettings(model).grader()
        offline.sample(data[0], out=log, samples=pilot, pilot=True, grader=grader, **inference.arguments(model))
        data = [Data.parse(log)]
    tally = offline.select(
        *data, out=out, min_mean_tokens=min_mean_tokens, attempts=attempts, tokenizer=model, grader=grader
    )
    _show(tally, as_json)


@app.command()
@flags.with_groups
def sample(
    source: Annotated[str, typer.Argument(metavar="SRC", help="The problems.")],
    *,
    model: flags.ModelName,
    out: flags.Out,
    samples: Annotated[int, typer.Option(min=1, metavar="N", help="Responses to each problem.")] = 8,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Take share I of N; give each its own --out.")] = "1/1",
    grader: flags.GraderName = None,
    reading: flags.Reading,
    inference: flags.Inference,
    as_json: flags.Json = False,
) -> None:
    """Sample responses to each problem. Running it again resumes."""
    if not (share := re.fullmatch(r"(\d+)/(\d+)", shard)):
        raise AnabranchError(f"--shard takes I/N, such as 2/4, not '{shard}'.")
    data, part = reading.data(source), (int(share[1]), int(share[2]))
    tally = offline.sample(
        data, out=out, samples=samples, shard=part, grader=grader or "math", **inference.arguments(model)
    )
    _show(tally, as_json)


@app.command()
@flags.with_groups
def verify(
    sources: Sources,
    *,
    out: flags.Out,
    settings: offline.Verification,
    grader: flags.GraderName = None,
    reading: flags.Reading,
    as_json: flags.Json = False,
) -> None:
    """Reward each response +1 or -1, by rules, a judge model, or both."""
    data = [reading.data(source) for source in sources]
    _show(offline.verify(*data, out=out, settings=settings, grader=grader or RunSettings(sources[0]).grader()), as_json)


@app.command("filter")
@flags.with_groups
def filter_traces(
    sources: Sources,
    *,
    out: flags.Out,
    max_positive_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Drop correct responses that are longer.")
    ] = None,
    tokenizer: Tokenizer = None,
    reading: flags.Reading,
    as_json: flags.Json = False,
) -> None:
    """Drop problems whose responses are all right or all wrong, and over-long right responses."""
    data = [reading.data(source) for source in sources]
    _show(offline.filter_traces(*data, out=out, max_positive_tokens=max_positive_tokens, tokenizer=tokenizer), as_json)


def _show(tally: offline.Tally, as_json: bool) -> None:
    print(json.dumps(vars(tally), indent=2) if as_json else tally)
