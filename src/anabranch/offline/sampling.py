"""Step 2: sample several responses to each problem, into a log that a killed run goes on from."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anabranch.core import progress
from anabranch.core.problem import Problem
from anabranch.core.settings import EngineSettings, Prompt, Sampling, differences
from anabranch.data import Data, Source, load_problems
from anabranch.data.reader import fingerprint
from anabranch.errors import AnabranchError
from anabranch.offline.rows import Tally
from anabranch.storage import files

if TYPE_CHECKING:
    from anabranch.distributed.ranks import Ranks
    from anabranch.engine.request import ModelInfo, Request, Sampler
    from anabranch.model.model import Model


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
) -> Tally:
    """Append traces to `out`. `shard = (2, 4)` takes the second of four shares, which together are the whole.

    A `pilot` sample has random numbers of its own, so that selecting by it does not bias the main one.
    """
    from anabranch.clients.opening import open_sampler

    data, out, (share, shares) = Data.parse(data), Path(out), shard
    if not 1 <= share <= shares:
        raise AnabranchError(f"There is no shard {share} of {shares}; they count from 1.")
    if samples < 1:
        raise AnabranchError(f"samples must be at least 1, not {samples}.")
    files.check_output(out, data.source)
    problems = load_problems(data, purpose="train")[share - 1 :: shares]
    policy, sampler = open_sampler(model, engine)
    settings = policy.prompt_with(prompt), policy.sampling_with(sampling)
    return sample_into(out, policy, sampler, problems, *settings, samples, step=int(pilot))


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
    ranks: "Ranks | None" = None,
) -> Tally:
    """A run's `ranks` share the problems, and leave the log in their order. It must then hold no other problems."""
    from anabranch.distributed.ranks import ALONE
    from anabranch.engine.request import requests_for

    if samples > 1 and sampling.temperature == 0:
        raise AnabranchError("At temperature 0 all samples of a problem would be the same.")
    requests = [
        replace(each, stage=stage, step=step) for each in requests_for(model, problems, prompt, sampling, samples)
    ]
    origin = {
        "model": model.fingerprint(),
        "prompt": fingerprint(repr(prompt.identity())).hex(),
        "stream": f"{stage} {step}",
    }
    expected = {**origin, "sampling": sampling.identity()}
    team = ranks or ALONE
    wanted = {(fingerprint(request.problem.text), request.sample): request for request in requests}
    places = {key: i for i, key in enumerate(wanted)}

    def merge() -> None:
        if ranks:
            files.merge_parts(out, lambda row: places[fingerprint(row["problem"]), row["sample"]])

    def draw(missing: list["Request"]) -> None:
        own = team.share(missing, lambda request: request.problem.text)
        before = (len(wanted) - len(missing)) // team.size
        with progress.bar(team.titled("sample"), before + len(own), before) as advance:
            for _, trace in sampler.sample(own):
                files.append_lines(files.part_of(out, team.rank), [trace.to_row() | {"origin": origin}])
                advance()

    with team.locked(out.parent, out.name):
        team.on_first(merge)
        done = team.on_first(lambda: _resume(out, expected))
        missing = [request for key, request in wanted.items() if key not in done]
        team.together(lambda: draw(missing))
        team.on_first(merge)
    tally = Tally("responses", kept=len(done) + len(missing))
    tally.notes.update({"problems": len(problems), "sampled now": len(missing), "there already": len(done)})
    return tally


def _resume(out: Path, expected: dict[str, Any]) -> set[tuple[bytes, int]]:
    """The samples that the log has, by problem and number."""
    done = set()
    for row in files.read_lines(out) if out.exists() else ():
        if not isinstance(row, dict) or not isinstance(row.get("origin"), dict):
            raise AnabranchError(f"{out} holds rows that `offline sample` did not write. Name another file.")
        if changed := differences({**row["origin"], "sampling": Sampling.parse(row["sampling"]).identity()}, expected):
            raise AnabranchError(f"{out} holds samples with another {', '.join(changed)}. Name another file.")
        done.add((fingerprint(row["problem"]), row["sample"]))
    files.recover_lines(out)
    files.append_lines(out, [])
    return done
