"""`anabranch data`: look into, convert and make data sets."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated

import typer

from anabranch import data
from anabranch.cli import coldstart, flags
from anabranch.core.progress import log
from anabranch.core.wording import counted

app = typer.Typer()


@app.command()
@flags.with_groups
def inspect(
    source: flags.Source,
    *,
    against: Annotated[
        list[str] | None, typer.Option(metavar="SRC", help="An evaluation set to look for in the data. Repeatable.")
    ] = None,
    reading: flags.Reading,
    as_json: flags.Json = False,
) -> None:
    """Show a data set's columns, size, repeats and faults."""
    report = data.inspect(reading.data(source), against=against or ())
    if as_json:
        print(json.dumps(asdict(report), indent=2))
        return
    for title, value in _table(report):
        line = f"{title:<22} {value}".rstrip()
        print(line.encode(errors="backslashreplace").decode())  # Damaged text may hold half a surrogate pair.


@app.command()
@flags.with_groups
def convert(
    source: flags.Source,
    *,
    out: flags.Out,
    distinct: Annotated[
        bool, typer.Option("--distinct", help="Write each problem once, and none whose golds conflict.")
    ] = False,
    reading: flags.Reading,
) -> None:
    """Write a data set as JSON Lines of id, problem, answer and response."""
    rows = data.convert(reading.data(source), out, distinct=distinct)
    log.info(f"Wrote {counted(rows, 'row')} to {out}.")


app.command()(coldstart.check)
app.command()(coldstart.coldstart)


def _table(report: data.Inspection) -> Iterator[tuple[str, str]]:
    yield "Data", report.data
    for role, columns in report.columns.items():
        yield f"{role.capitalize()} column", ", ".join(columns)
    if report.other_columns:
        yield "Other columns", ", ".join(report.other_columns)
    yield "Rows", f"{report.rows:,}"
    yield "Distinct problems", f"{report.distinct:,}"
    if len(report.benchmarks) > 1:
        for name, size in report.benchmarks.items():
            yield f"  {name}", f"{size.distinct:,} in {size.rows:,} rows"
    yield "Duplicate rows", f"{report.duplicates:,}"
    yield "Responses", f"{report.responses:,}"
    yield "Instruction removed", f"{report.unwrapped:,}"
    for part, spread in report.lengths.items():
        yield (
            f"{part.capitalize()} length",
            f"{spread.min:,} to {spread.max:,} characters; median {spread.median:,}, 95th percentile {spread.p95:,}",
        )
    findings = {
        "Empty problems": report.empty_problems,
        "Missing golds": report.missing_golds,
        "Unreadable golds": report.unreadable_golds,
        "Conflicting golds": report.conflicting_golds,
        **{kind.replace("_", " ").capitalize(): finding for kind, finding in report.damaged.items()},
    }
    for title, finding in findings.items():
        yield title, f"{finding.count:,}"
        yield from (("", f"  {example}") for example in finding.examples[:3])
    for overlap in report.against:
        yield (
            f"Against {overlap.data}",
            f"{overlap.found:,} of its {overlap.problems:,} problems found, {overlap.verbatim:,} of them verbatim; "
            f"{overlap.near_duplicates.count:,} near-duplicates here",
        )
        yield from (("", f"  {example}") for example in overlap.near_duplicates.examples[:3])
