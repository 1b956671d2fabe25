"""The four steps by which an offline stage turns problems into rewarded responses."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from anabranch import offline
from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.data import Data, load_problems, stream_demonstrations
from anabranch.data.reader import fingerprint
from anabranch.errors import AnabranchError
from anabranch.grading.verdicts import TraceGrader
from anabranch.model.model import Model
from anabranch.offline.sampling import sample_into
from anabranch.offline.selection import select_with
from anabranch.offline.verification import verify_with
from anabranch.storage.identity import digest
from anabranch.storage.run_folder import RunFolder
from anabranch.training.rl.weight_sync import Samplers
from anabranch.training.settings import OfflineStage


def collect(
    stage: OfflineStage,
    problems: list[Problem],
    model: Model,
    samplers: Samplers,
    grader: TraceGrader,
    folder: RunFolder,
) -> Iterable[Problem]:
    """Sample, verify and filter, or take up the files of an earlier call. Return the responses to train on."""
    work = _work_folder(stage, problems, model, samplers.remote is not None, grader, folder)
    _sample(stage, problems, model, samplers, grader, work)
    samples, verified, kept = (work / f"{name}.jsonl" for name in ("samples", "verified", "kept"))
    tally = model.mesh.world.on_first(
        lambda: verify_with(grader, [Data.parse(samples)], verified, stage.verify, problems)
    )
    _report(stage, "verify", tally, work)
    longest = stage.max_positive_tokens
    tally = model.mesh.world.on_first(lambda: offline.filter_traces(verified, out=kept, max_positive_tokens=longest))
    _report(stage, "filter", tally, work)
    return stream_demonstrations(kept)


def _work_folder(
    stage: OfflineStage, problems: list[Problem], model: Model, remote: bool, grader: TraceGrader, folder: RunFolder
) -> Path:
    """It is named after all that decides the samples, and nothing that decides only training."""
    asked = [(problem.id, problem.text, problem.answer, problem.messages) for problem in problems]
    settings: list[object] = [model.prompt.identity(), model.sampling.identity(), asked]
    settings += [stage.name, stage.pilot, stage.min_mean_tokens, stage.samples]
    settings += ["remote"] if remote else []
    settings += [grader.digest] if stage.pilot and not grader.is_maths else []
    name = digest(model.identity(), settings)
    legacy = folder.path / "offline" / fingerprint(repr((model.fingerprint(), *settings))).hex()[:12]
    return model.mesh.world.on_first(lambda: legacy if legacy.exists() else folder.offline(name))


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
            texts = {problem.text for problem in load_problems(hard, need_answer=False)}
            problems = [problem for problem in problems if problem.text in texts]
        _report(stage, "sample", sample(work / "samples.jsonl", stage.samples, 0), work)


def _report(stage: OfflineStage, step: str, tally: offline.Tally, work: Path) -> None:
    log.info(f"{step}: {tally}")
    if not tally.kept:
        raise AnabranchError(f"Stage {stage.name} has nothing left after `{step}`. Its files are in {work}.")
