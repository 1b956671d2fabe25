"""Step 2: sample several responses to each problem, into a log that a killed run goes on from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anabranch.core import dates, progress
from anabranch.core.problem import Problem
from anabranch.core.settings import EngineSettings, Prompt, Sampling
from anabranch.core.trace import Trace
from anabranch.data import Data, Source, load_problems
from anabranch.data.entry import fingerprint
from anabranch.errors import AnabranchError
from anabranch.functions.calling import Function
from anabranch.grading.verdicts import TraceGrader
from anabranch.offline.rows import Tally
from anabranch.storage import files, outputs
from anabranch.storage.identity import Identity, digest
from anabranch.storage.log import Log

if TYPE_CHECKING:
    from anabranch.distributed.mesh import Mesh
    from anabranch.engine.request import ModelInfo, Request, Sampler
    from anabranch.model.model import Model

_Key = tuple[str, int]
"""A digest of a prompt's ids, and a sample's number."""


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
    from anabranch.tokenizer.templated import marked

    data, out = Data.parse(data), Path(out)
    share, shares = shard
    if not 1 <= share <= shares:
        raise AnabranchError(f"There is no shard {share} of {shares}; they count from 1.")
    if samples < 1:
        raise AnabranchError(f"samples must be at least 1, not {samples}.")
    Log(out, outputs.SAMPLES).check(data.source)
    rules = TraceGrader(grader)
    data = data.for_function(not rules.needs_gold)
    problems = load_problems(data, purpose="train", need_answer=rules.is_maths)
    rules.check_golds(problems)
    opened, sampler = open_sampler(model, engine)
    prompt, sampling = opened.prompt_with(prompt), opened.sampling_with(sampling)
    problems = marked(problems, opened.tokenizer, prompt, data.label)
    first = next(iter(Log(out)), None)
    with dates.fixed(first.get("date") if isinstance(first, dict) else None):
        return sample_into(out, opened, sampler, problems, prompt, sampling, samples, step=int(pilot), shard=shard)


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
    shard: tuple[int, int] = (1, 1),
    mesh: "Mesh | None" = None,
) -> Tally:
    """In a run, the ranks of `mesh` share the problems and leave the log in order, with no other rows."""
    from anabranch.distributed.ranks import Ranks
    from anabranch.engine.request import requests_for
    from anabranch.evaluation.job import sample_missing

    if samples > 1 and sampling.temperature == 0:
        raise AnabranchError("At temperature 0 all samples of a problem would be the same.")
    if sampling.penalties:
        raise AnabranchError(f"These samples are for training, which takes no {sampling.penalties[0]}.")
    # The shares are taken from all the requests, so that a prompt which is in two shares gets other draws in each.
    wanted = {
        (digest(request.prompt_ids), request.sample): replace(request, stage=stage, step=step)
        for place, request in enumerate(requests_for(model, problems, prompt, sampling, samples))
        if place // samples % shard[1] + 1 == shard[0]
    }
    prompt_digest = fingerprint(repr(prompt.identity())).hex()
    identity = Identity.of(model, prompt=prompt_digest, stream=f"{stage} {step}", sampling=sampling.identity())
    origin = {key: value for key, value in identity.values.items() if key != "sampling"}  # The trace has that.
    more = {"origin": origin} | ({"date": dates.now().isoformat()} if model.tokenizer.writes_date else {})
    log = Log(out, outputs.SAMPLES)
    world, requesting = (mesh.world, mesh.requesting) if mesh else (Ranks(), Ranks())

    def store(key: _Key, trace: Trace) -> None:
        log.append(_with_problem(trace.to_row(), wanted[key].problem) | more, requesting.rank)

    def put_in_order() -> None:
        places = {key: place for place, key in enumerate(wanted)}
        log.recover()
        log.sort(lambda row: places.get(_key(row)))

    with world.locked(out.parent, out.name):
        if mesh and world.on_first(lambda: any(isinstance(row["origin"]["model"], str) for row in log.recover())):
            _ = identity.earliest  # The first rank will need it, and cannot compute it alone.
        done = world.on_first(lambda: _resume(log, identity, wanted, in_run=bool(mesh)))
        if step and not mesh and {prompt for prompt, _ in done} - {prompt for prompt, _ in wanted}:
            raise AnabranchError(f"{out} holds a pilot of other problems, which would be selected. Name another file.")
        world.together(lambda: sample_missing(sampler, wanted, done, store, "sample", requesting))
        if mesh:
            world.on_first(put_in_order)
    new = len(wanted.keys() - done)
    tally = Tally("responses", kept=len(wanted) if mesh else len(done) + new)
    tally.notes.update({"problems": len(wanted) // samples, "sampled now": new, "there already": len(done)})
    return tally


def _key(row: Mapping[str, Any]) -> _Key:
    return digest(row["prompt_ids"]), row["sample"]


def _resume(log: Log, identity: Identity, wanted: Mapping[_Key, "Request"], *, in_run: bool) -> set[_Key]:
    """The samples that the log has. They are given the golds and columns that their problems have now.

    In a run, samples whose prompt an earlier release built otherwise are taken again.
    """
    by_prompt = {prompt: request for (prompt, _), request in wanted.items()}
    chats = {digest(request.problem.text, request.problem.messages) for request in by_prompt.values()}

    def brought_up_to_date(row: dict[str, Any]) -> dict[str, Any]:
        key = _key(row)
        request = wanted.get(key) or by_prompt.get(key[0])
        return _with_problem(row, request.problem) if request else row

    done, outdated = set(), 0
    for row in log.recover():
        if not isinstance(row, dict) or not isinstance(row.get("origin"), dict):
            raise AnabranchError(f"{log.path} holds rows that `offline sample` did not write. Name another file.")
        stored = row["origin"] | {"sampling": Sampling.parse(row["sampling"]).identity()}
        identity.check(stored, f"{log.path} holds samples", "Name another file.")
        done.add(key := _key(row))
        if not in_run and key[0] not in by_prompt and digest(row["problem"], row.get("messages")) in chats:
            raise AnabranchError(
                f"{log.path} holds samples of problem {row['id']} with another prompt. Name another file."
            )
        outdated += files.encode_line(row) != files.encode_line(brought_up_to_date(row))
    if outdated:
        files.write_lines(log.path, map(brought_up_to_date, log))
        progress.log.warning(
            f"{outdated:,} samples in {log.path} now have the changed ids, golds and columns. Verify them again."
        )
    if others := sum(prompt not in by_prompt for prompt, _ in done):
        progress.log.warning(f"{log.path} also holds {others:,} samples of problems that are not in this data.")
    log.path.touch()
    return done


def _with_problem(row: dict[str, Any], problem: Problem) -> dict[str, Any]:
    optional = {"extra": dict(problem.extra), "messages": problem.messages and list(map(dict, problem.messages))}
    own = {"id": problem.id, "problem": problem.text, "answer": problem.answer}
    return row | own | {name: value for name, value in optional.items() if value or name in row}
