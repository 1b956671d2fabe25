"""Step 2: sample several responses to each problem, into a log that a killed run goes on from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anabranch.core import progress
from anabranch.core.problem import Problem
from anabranch.core.settings import EngineSettings, Prompt, Sampling
from anabranch.data import Data, Source, load_problems
from anabranch.data.reader import fingerprint
from anabranch.errors import AnabranchError
from anabranch.functions.calling import Function
from anabranch.grading.verdicts import TraceGrader
from anabranch.offline.rows import Tally
from anabranch.storage import files, outputs
from anabranch.storage.identity import Identity
from anabranch.storage.log import Log

if TYPE_CHECKING:
    from anabranch.distributed.mesh import Mesh
    from anabranch.engine.request import ModelInfo, Request, Sampler
    from anabranch.model.model import Model

_Key = tuple[bytes, int]
"""A digest of a problem's text, and a sample's number."""


def sample(
    data: Source,
    model: "Model | str | Path",
    out: str | Path,
    *,
    samples: int = 8,
    shard: tuple[int, int] = (1, 1),
    prompt: Prompt | str | None = None,
    sampling: Sampling | None = None,
    engine: EngineSettings | None = None,
    pilot: bool = False,
    grader: Function = "math",
) -> Tally:
    """Append traces to `out`. `shard = (2, 4)` takes the second of four shares, which together are the whole.

    A `pilot` sample has random numbers of its own, so that selecting by it does not bias the main one. Nothing is
    graded here, but `grader` decides which golds the problems need.
    """
    from anabranch.clients.opening import open_sampler

    data, out = Data.parse(data), Path(out)
    share, shares = shard
    if not 1 <= share <= shares:
        raise AnabranchError(f"There is no shard {share} of {shares}; they count from 1.")
    if samples < 1:
        raise AnabranchError(f"samples must be at least 1, not {samples}.")
    outputs.check_output(out, outputs.SAMPLES, data.source)
    rules = TraceGrader(grader)
    data = data.for_function(not rules.needs_gold)
    problems = load_problems(data, purpose="train", need_answer=rules.is_maths)[share - 1 :: shares]
    rules.check_golds(problems)
    opened, sampler = open_sampler(model, engine)
    prompt, sampling = opened.prompt_with(prompt), opened.sampling_with(sampling)
    return sample_into(out, opened, sampler, problems, prompt, sampling, samples, step=int(pilot))


def sample_into(
    out: Path,
    model: "ModelInfo",
    sampler: "Sampler",
    problems: Sequence[Problem],
    prompt: Prompt,
    sampling: Sampling,
    samples: int,
    *,
    stage: str = "offline",
    step: int = 0,
    mesh: "Mesh | None" = None,
) -> Tally:
    """In a run, the ranks of `mesh` share the problems and leave the log in order. It must hold no other problems."""
    from anabranch.distributed.ranks import Ranks
    from anabranch.engine.request import requests_for
    from anabranch.evaluation.sampling import sample_share

    if samples > 1 and sampling.temperature == 0:
        raise AnabranchError("At temperature 0 all samples of a problem would be the same.")
    if sampling.penalties:
        raise AnabranchError(f"These samples are for training, which takes no {sampling.penalties[0]}.")
    wanted = {
        _key(request.problem.text, request.sample): replace(request, stage=stage, step=step)
        for request in requests_for(model, problems, prompt, sampling, samples)
    }
    prompt_digest = fingerprint(repr(prompt.identity())).hex()
    identity = Identity.of(model, prompt=prompt_digest, stream=f"{stage} {step}", sampling=sampling.identity())
    origin = {key: value for key, value in identity.values.items() if key != "sampling"}  # The trace has that.
    log = Log(out, outputs.SAMPLES)
    world, requesting = (mesh.world, mesh.requesting) if mesh else (Ranks(), Ranks())

    def sample_missing() -> None:
        for request, trace in sample_share(sampler, missing, requesting, "sample", len(wanted) - len(missing)):
            log.append(trace.to_row(request.problem) | {"origin": origin}, requesting.rank)

    def put_in_order() -> None:
        places = {key: place for place, key in enumerate(wanted)}
        log.recover()
        log.sort(lambda row: places[_key(row["problem"], row["sample"])])

    with world.locked(out.parent, out.name):
        if world.size > 1:
            _ = identity.earliest  # The first rank may need it, and cannot compute it alone.
        done = world.on_first(lambda: _resume(log, identity, wanted))
        missing = [request for key, request in wanted.items() if key not in done]
        world.together(sample_missing)
        if mesh:
            world.on_first(put_in_order)
    tally = Tally("responses", kept=len(done) + len(missing))
    tally.notes.update({"problems": len(problems), "sampled now": len(missing), "there already": len(done)})
    return tally


def _key(problem: str, sample: int) -> _Key:
    return fingerprint(problem), sample


def _resume(log: Log, identity: Identity, wanted: Mapping[_Key, "Request"]) -> set[_Key]:
    """The samples that the log has. They are given the golds that their problems have now."""
    requests = {text: request for (text, _), request in wanted.items()}
    done, outdated = set(), 0
    for row in log.recover():
        if not isinstance(row, dict) or not isinstance(row.get("origin"), dict):
            raise AnabranchError(f"{log.path} holds rows that `offline sample` did not write. Name another file.")
        stored = row["origin"] | {"sampling": Sampling.parse(row["sampling"]).identity()}
        identity.check(stored, f"{log.path} holds samples", "Name another file.")
        done.add(_key(row["problem"], row["sample"]))
        if request := requests.get(fingerprint(row["problem"])):
            if row["prompt_ids"] != request.prompt_ids:
                raise AnabranchError(
                    f"{log.path} holds samples of problem {row['id']} with another prompt. Name another file."
                )
            outdated += files.encode_line(row) != files.encode_line(_with_current_problem(row, request.problem))

    def with_current_gold(row: dict[str, Any]) -> dict[str, Any]:
        request = requests.get(fingerprint(row["problem"]))
        return _with_current_problem(row, request.problem) if request else row

    if outdated:
        files.write_lines(log.path, map(with_current_gold, log))
        progress.log.warning(
            f"{outdated:,} samples in {log.path} now have the changed golds and columns. Verify them again."
        )
    if others := sum(text not in requests for text, _ in done):
        progress.log.warning(f"{log.path} also holds {others:,} samples of problems that are not in this data.")
    log.path.touch()
    return done


def _with_current_problem(row: dict[str, Any], problem: Problem) -> dict[str, Any]:
    """Version 0.1 stored no other columns, and its rows stay as they are in that."""
    return row | {"answer": problem.answer} | ({"extra": dict(problem.extra)} if "extra" in row else {})
