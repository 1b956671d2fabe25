"""How a stage that is given problems gets responses to train on: by offline RL's four steps, or by stitching."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from anabranch import offline
from anabranch.coldstart.pipeline import write_demonstrations
from anabranch.coldstart.stitch import stitch
from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.settings import Sampling
from anabranch.data import Data, stream_demonstrations
from anabranch.data.entry import fingerprint
from anabranch.errors import AnabranchError
from anabranch.grading.verdicts import TraceGrader
from anabranch.model.model import Model
from anabranch.offline.sampling import sample_into
from anabranch.offline.selection import select_with
from anabranch.offline.verification import verify_with
from anabranch.storage import checkpoints, files
from anabranch.storage.identity import digest
from anabranch.storage.run_folder import RunFolder
from anabranch.storage.traces import read_traces
from anabranch.training.samplers import Samplers
from anabranch.training.settings import OfflineStage, SftStage

_EARLIEST_NAME = 12
"""The length of a work folder's name in the earliest runs."""


def collect(
    stage: OfflineStage,
    problems: list[Problem],
    model: Model,
    samplers: Samplers,
    grader: TraceGrader,
    folder: RunFolder,
) -> Data:
    """Sample, verify and filter, or take up the files of an earlier call. Return the responses to train on."""
    how: list[object] = [stage.name, stage.pilot, stage.min_mean_tokens, stage.samples]
    how += ["remote"] if samplers.remote else []
    how += [grader.digest] if stage.pilot and not grader.is_maths else []
    work = _work_folder(how, problems, model, folder)
    _sample(stage, problems, model, samplers, grader, work)
    samples, verified, kept = (work / f"{name}.jsonl" for name in ("samples", "verified", "kept"))
    tally = model.mesh.world.on_first(
        lambda: verify_with(grader, [Data.parse(samples)], verified, stage.verify, problems)
    )
    _report(stage, "verify", tally, work)
    longest = stage.max_positive_tokens
    tally = model.mesh.world.on_first(lambda: offline.filter_traces(verified, out=kept, max_positive_tokens=longest))
    _report(stage, "filter", tally, work)
    return Data.parse(kept)


def stitched(
    stage: SftStage, problems: list[Problem], model: Model, samplers: Samplers, grader: TraceGrader, folder: RunFolder
) -> Iterable[Problem]:
    """Sample ordinary solutions, or take up those of an earlier call. Return the demonstrations that they make."""
    work = _work_folder([stage.name, stage.stitch, bool(samplers.remote)], problems, model, folder)
    samples, demonstrations = work / "samples.jsonl", work / "demonstrations.jsonl"
    # A stage that has begun goes on with its demonstrations, which another release may have stitched otherwise.
    saved = folder.checkpoints(stage.name)
    if grader.is_maths and model.mesh.world.on_first(lambda: demonstrations.exists() and checkpoints.steps_in(saved)):
        return _read(demonstrations, problems)
    with samplers.on(model) as (sampled, sampler):
        settings = model.prompt, one_path(model.sampling), stage.stitch
        sample_into(samples, sampled, sampler, problems, *settings, stage=stage.name, mesh=model.mesh)

    def write() -> None:
        traces = read_traces(samples)  # They are in the order of their problems.
        paired = ((problem, list(islice(traces, stage.stitch))) for problem in problems)
        kept, report = stitch(paired, grader, paths=model.sampling.paths, joins=stage.joins)
        if not kept:
            reasons = "; ".join(f"{count} with {reason}" for reason, count in report.skipped.items())
            raise AnabranchError(f"Stage {stage.name} could stitch no problem: {reasons}. Its samples are in {work}.")
        write_demonstrations(demonstrations, kept, grader)

    model.mesh.world.on_first(write)
    return _read(demonstrations, problems)


def _read(demonstrations: Path, problems: list[Problem]) -> Iterable[Problem]:
    """A file does not record that its problems were sent as raw text."""
    return (replace(each, is_templated=problems[0].is_templated) for each in stream_demonstrations(demonstrations))


def one_path(sampling: Sampling) -> Sampling:
    """For a solution that is to become a path, and so has only its share of a response's tokens."""
    return sampling.replace(fork="never", max_tokens=max(sampling.max_tokens // sampling.paths, 1), min_tokens=0)


def _work_folder(how: list[object], problems: list[Problem], model: Model, folder: RunFolder) -> Path:
    """It is named after all that decides the samples, and nothing that decides only training."""
    asked = [(problem.id, problem.text, problem.answer, problem.messages) for problem in problems]
    settings: list[object] = [model.prompt.identity(), model.sampling.identity(), asked, *how]
    if toolbox := problems[0].toolbox:
        settings += [toolbox.digests, [problem.extra for problem in problems]]
    name = digest(model.identity(), settings)
    earliest = None
    if model.mesh.world.on_first(lambda: any(folder.path.glob("offline/" + "?" * _EARLIEST_NAME))):
        earliest = folder.path / "offline" / fingerprint(repr((model.fingerprint(), *settings))).hex()[:_EARLIEST_NAME]

    def open_folder() -> Path:
        work = earliest if earliest and earliest.exists() else folder.offline(name)
        for derived in ("hard", "verified", "kept"):  # They are made again from the samples.
            (work / f"{derived}.jsonl").unlink(missing_ok=True)
        return work

    return model.mesh.world.on_first(open_folder)


def _sample(
    stage: OfflineStage, problems: list[Problem], model: Model, samplers: Samplers, grader: TraceGrader, work: Path
) -> None:
    with samplers.on(model) as (sampled, sampler):

        def sample(file: Path, samples: int, step: int) -> offline.Tally:
            settings = model.prompt, model.sampling, samples
            return sample_into(
                file, sampled, sampler, problems, *settings, stage=stage.name, step=step, mesh=model.mesh
            )

        if stage.pilot:
            pilot, hard = work / "pilot.jsonl", work / "hard.jsonl"
            _report(stage, "pilot", sample(pilot, stage.pilot, 1), work)
            selecting = partial(
                select_with, grader, [Data.parse(pilot)], hard, stage.min_mean_tokens, problems=problems
            )
            tally = model.mesh.world.on_first(selecting)
            _report(stage, "select", tally, work)
            ids = {row["id"] for row in files.read_lines(hard)}
            problems = [problem for problem in problems if problem.id in ids]
        _report(stage, "sample", sample(work / "samples.jsonl", stage.samples, 0), work)


def _report(stage: OfflineStage, step: str, tally: offline.Tally, work: Path) -> None:
    log.info(f"{step}: {tally}")
    if not tally.kept:
        raise AnabranchError(f"Stage {stage.name} has nothing left after `{step}`. Its files are in {work}.")
