"""`anabranch doctor`."""

import json
from typing import Annotated, Any

import typer

from anabranch.cli.flags import Json, Machine, Nproc, launch_ranks, with_groups
from anabranch.distributed.launch import first_rank_reports, launched_rank


@with_groups
def doctor(
    context: typer.Context,
    machine: Machine,
    nproc: Nproc = 1,
    tensor: Annotated[int, typer.Option(min=1, metavar="N", help="Split each layer over N of those devices.")] = 1,
    as_json: Json = False,
) -> None:
    if nproc > 1:
        launch_ranks(context, nproc)
    from anabranch.doctor import examine

    with first_rank_reports():
        report = examine(machine.device, machine.precision, tensor)
    if not launched_rank():
        print(json.dumps(report, indent=2) if as_json else _as_text(report))
    raise typer.Exit(0 if report["healthy"] else 1)


def _as_text(report: dict[str, Any]) -> str:
    rows = [
        ("Versions", ", ".join(f"{name} {version}" for name, version in report["versions"].items())),
        ("Device", f"{report['device']} in {report['precision']}; ranks: {report['ranks']}"),
        ("Model", report["model"]),
        ("Sampler", f"engine.kernel = {report['sampler']}"),
        *(("Passed" if passed else "FAILED", name) for name, passed in report["kernels"].items()),
        *((join, _step_as_text(step)) for join, step in report["steps"].items()),
        ("Memory", f"{report['peak_gb']:.1f} GB a device at the peak, and {report['estimated_gb']:.1f} estimated"),
        ("Verdict", "All is well." if report["healthy"] else "Something FAILED. Any warnings above give the reason."),
    ]
    return "\n".join(f"{title:10}{text}" for title, text in rows)


def _step_as_text(step: dict[str, Any]) -> str:
    if "error" in step:
        return f"FAILED: {step['error']}"
    return (
        f"logprob_gap {step['logprob_gap']:.1e}; tokens a second on each device: "
        f"{step['sampled_per_second']:,} sampled, {step['trained_per_second']:,} trained"
    )
