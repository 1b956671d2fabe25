"""`anabranch generate` and `anabranch eval`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from anabranch.cli import flags
from anabranch.core.decision import DEFAULT_ROUNDS
from anabranch.core.settings import Sampling
from anabranch.errors import AnabranchError


@flags.with_groups
def generate(
    problem: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="The problem to answer.")] = None,
    *,
    model: flags.ModelName,
    data: Annotated[str | None, typer.Option(metavar="SRC", help="Answer a data set instead.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the traces here, as JSON Lines.")] = None,
    samples: Annotated[int, typer.Option(min=1, metavar="N", help="Responses to each problem.")] = 1,
    strategy: flags.Strategy = None,
    rounds: flags.Rounds = DEFAULT_ROUNDS,
    grader: flags.GraderName = None,
    sampling: Sampling,
    asking: flags.Asking,
    reading: flags.Reading,
    machine: flags.Machine,
    engine: flags.ServedEngine,
    as_json: flags.Json = False,
) -> None:
    if (problem is None) == (data is None):
        raise AnabranchError("Give either a PROMPT or --data.")
    prompt = asking.changes()

    import anabranch
    from anabranch.cli import display, live

    source = None if data is None else reading.data(data)
    loaded = machine.load_unless_served(model, engine)
    view = live.watching() if problem is not None and samples == 1 and sys.stdout.isatty() and not as_json else None
    traces = anabranch.generate(
        loaded,
        problem,
        data=source,
        samples=samples,
        strategy=strategy,
        rounds=rounds,
        grader=grader or "math",
        prompt=prompt,
        sampling=sampling,
        engine=engine,
        out=out,
        view=view,
    )
    for trace in traces if out is None or problem is not None else ():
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
    protocol: Annotated[
        str | None, typer.Option(metavar="NAME", help="A paper's data and settings: parallel-r1 or pcl-reasoner.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep traces and results here; by default under runs/.")
    ] = None,
    samples: Annotated[int | None, typer.Option(min=1, metavar="N", help="Responses to each problem.")] = None,
    k: Annotated[int | None, typer.Option("--k", min=1, help="The k of pass@k; by default the samples.")] = None,
    vote_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Vote among the first samples that fit in N tokens.")
    ] = None,
    strategy: flags.Strategy = None,
    rounds: flags.Rounds = DEFAULT_ROUNDS,
    grader: flags.GraderName = None,
    reward: Annotated[str | None, typer.Option(metavar="NAME|FILE.py:FUNCTION", help="Also report a reward.")] = None,
    reward_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="Time allowed for one call of your reward or grader.")
    ] = 60,
    sampling: Sampling,
    asking: flags.Asking,
    reading: flags.Reading,
    machine: flags.Machine,
    engine: flags.ServedEngine,
    as_json: flags.Json = False,
) -> None:
    prompt = asking.changes()

    import anabranch
    from anabranch.cli import display
    from anabranch.core.progress import log

    sources = [reading.data(source) for source in (*(data or ()), *(more or ()))]
    evaluation = anabranch.evaluate(
        machine.load_unless_served(model, engine),
        *sources,
        protocol=protocol,
        samples=samples,
        strategy=strategy,
        rounds=rounds,
        k=k,
        vote_tokens=vote_tokens,
        limit=reading.limit,
        grader=grader,
        reward=reward,
        reward_timeout=reward_timeout,
        prompt=prompt,
        sampling=sampling,
        engine=engine,
        out=out,
        under="runs",
    )
    if as_json:
        scores = [*evaluation.scores, *[evaluation.average] * (len(evaluation.scores) > 1)]
        print(json.dumps([score.to_row() for score in scores], indent=2))
    else:
        display.show_scores(evaluation.scores)
    log.info(f"The traces and results are in {evaluation.folder}.")
