"""`anabranch data coldstart` and `anabranch data check`."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from anabranch.cli import flags
from anabranch.coldstart import pipeline
from anabranch.core.settings import EndpointSettings, EngineSettings, Sampling

CheckAnswer = Annotated[bool, typer.Option("--check-answer", help="Keep only responses whose answer is right.")]

_TITLES = {
    "passed_stack_check": "Pass the stack check",
    "without_block": "  with no block",
    "disagreeing": "  with a wrong path",
    "failed": "Failed requests",
}
_RATES = {"passed_stack_check": "pass_rate", "usable": "usable_rate"}


@flags.with_groups
def coldstart(
    source: flags.Source,
    *,
    model: Annotated[str, typer.Option(metavar="M", help="The teacher: a Hub id, a folder, or an endpoint's model.")],
    out: flags.Out,
    endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="An OpenAI-compatible server, such as http://localhost:8000/v1.")
    ] = None,
    method: Annotated[
        pipeline.Method, typer.Option(help="Ask for whole blocks, ask for each piece, or stitch ordinary solutions.")
    ] = "prompt",
    check_answer: CheckAnswer = False,
    grader: flags.GraderName = None,
    samples: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Replies to each problem: 1, or twice the paths to stitch.")
    ] = None,
    sampling: Sampling,
    asking: flags.Asking,
    reading: flags.Reading,
    requests: EndpointSettings,
    machine: flags.Machine,
    engine: EngineSettings,
    as_json: flags.Json = False,
) -> None:
    """Make demonstrations for SFT with a teacher. Running it again resumes."""
    made = pipeline.coldstart(
        reading.data(source),
        model,
        out,
        endpoint=endpoint,
        method=method,
        check_answer=check_answer,
        grader=grader,
        samples=samples,
        prompt=asking.changes(),
        sampling=sampling,
        requests=requests,
        engine=engine,
        **machine._asdict(),
    )
    _show(asdict(made.report) | {"failed": made.failed}, as_json)


@flags.with_groups
def check(
    source: flags.Source,
    *,
    check_answer: CheckAnswer = False,
    grader: flags.GraderName = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the usable rows here.")] = None,
    reading: flags.Reading,
    as_json: flags.Json = False,
) -> None:
    """Count the demonstrations that are well formed, and say why the others are not."""
    report = pipeline.check(reading.data(source), check_answer=check_answer, grader=grader, out=out)
    _show(asdict(report), as_json)


def _show(report: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
        return
    rows = list(_table(report))
    width = max(len(title) for title, _, _ in rows)
    for title, count, rate in rows:
        print(f"{title:<{width}} {count:>9,}  {rate}".rstrip())


def _table(report: Mapping[str, Any]) -> Iterator[tuple[str, int, str]]:
    for key, value in report.items():
        title = _TITLES.get(key, key.capitalize())
        if isinstance(value, dict):
            yield title, sum(value.values()), ""
            yield from ((f"  {reason}", count, "") for reason, count in value.items())
        elif key not in _RATES.values():
            yield title, value, f"{report[_RATES[key]]:.1%}" if key in _RATES else ""
