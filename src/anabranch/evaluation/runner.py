"""Runs an evaluation, keeping each trace as it is graded so that an interrupted one goes on where it stopped."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from anabranch.core import progress
from anabranch.core.problem import Problem
from anabranch.core.settings import Prompt, Sampling, differences
from anabranch.core.trace import Trace
from anabranch.distributed.ranks import ALONE, Ranks
from anabranch.engine.request import ModelInfo, Request, Sampler, requests_for
from anabranch.errors import AnabranchError, check_version
from anabranch.evaluation.graded import sample_graded
from anabranch.evaluation.scores import Score, average, score
from anabranch.evaluation.settings import EvalSettings
from anabranch.grading import Grader
from anabranch.grading.rewards import Reward
from anabranch.storage import files

VERSION = 1
_TRACES = "traces.jsonl"


@dataclass(frozen=True)
class Evaluation:
    scores: list[Score]
    """One for each benchmark."""
    traces: list[Trace]
    folder: Path | None

    @property
    def average(self) -> Score:
        return average(self.scores)


class _Store:
    """The traces so far and the time spent on them, in memory and, given a folder, on disk."""

    def __init__(self, folder: Path | None, writer: int = 0) -> None:
        self._folder = folder
        self._writer = writer
        self._traces: dict[tuple[str | None, str, int], Trace] = {}
        self._seconds: dict[tuple[str | None, str, int], float] = {}

    def read(self) -> None:
        if self._folder and (self._folder / _TRACES).exists():
            for row in files.read_lines(self._folder / _TRACES):
                self._remember(Trace.from_row(row), row["seconds"])

    def merge(self, requests: Sequence[Request]) -> None:
        """Put all ranks' traces into one file, in the order of the requests, whichever finished first."""
        places = {(each.problem.benchmark, each.problem.id, each.sample): i for i, each in enumerate(requests)}

        def place(row: dict[str, Any]) -> tuple[int, str]:
            key = row.get("benchmark"), row["id"], row["sample"]
            return places.get(key, len(places)), repr(key)

        if self._folder:
            files.merge_parts(self._folder / _TRACES, place)

    def find(self, request: Request) -> Trace | None:
        problem = request.problem
        trace = self._traces.get((problem.benchmark, problem.id, request.sample))
        if trace and (trace.prompt_ids, trace.answer) != (request.prompt_ids, problem.answer):
            raise AnabranchError(
                f"Problem {problem.id} has changed since {self._folder} was written. Use a new folder."
            )
        return trace

    def add(self, trace: Trace, seconds: float) -> None:
        """`seconds` is the wall time since the trace before, so a benchmark's sum to its wall time."""
        self._remember(trace, seconds)
        if self._folder:
            files.append_lines(
                files.part_of(self._folder / _TRACES, self._writer), [trace.to_row() | {"seconds": seconds}]
            )

    def seconds(self, traces: Sequence[Trace]) -> float:
        return sum(self._seconds[trace.benchmark, trace.id, trace.sample] for trace in traces)

    def _remember(self, trace: Trace, seconds: float) -> None:
        key = (trace.benchmark, trace.id, trace.sample)
        self._traces[key], self._seconds[key] = trace, seconds


def _claim(folder: Path, identity: dict[str, Any]) -> None:
    if (header := folder / "evaluation.json").exists():
        stored = files.read_json(header)
        check_version(stored.pop("version", None), VERSION, header)
        if changed := differences(stored, identity):
            raise AnabranchError(f"{folder} holds an evaluation with another {', '.join(changed)}. Use a new folder.")
    elif (folder / _TRACES).exists() or (folder / "results.json").exists():
        raise AnabranchError(f"{folder} holds results that are not an evaluation's. Use a new folder.")
    files.write_json(header, {"version": VERSION, **identity})


def run_evaluation(
    model: ModelInfo,
    sampler: Sampler,
    benchmarks: Mapping[str, Sequence[Problem]],
    settings: EvalSettings,
    prompt: Prompt,
    sampling: Sampling,
    folder: Path | None,
    title: str = "eval",
    ranks: Ranks = ALONE,
) -> Evaluation:
    """Several ranks share the problems, and need a folder. All get the scores, and the first the traces too."""
    reward = Reward(settings.reward) if settings.reward else None
    requests = {
        name: requests_for(model, problems, prompt, sampling, settings.samples_for(name))
        for name, problems in benchmarks.items()
    }
    identity = {"model": model.fingerprint(), "prompt": prompt.identity(), "sampling": sampling.identity()}
    everything = [request for each in requests.values() for request in each]
    store, everyone = _Store(folder, ranks.rank), list[Trace]()

    def draw(missing: list[Request]) -> None:
        own = ranks.share(missing, lambda request: (request.problem.benchmark, request.problem.id))
        done = (len(everything) - len(missing)) // ranks.size
        with Grader() as grader, progress.bar(ranks.titled(title), done + len(own), done) as advance:
            clock = time.perf_counter()
            for _, trace in sample_graded(sampler, grader, own):
                before, clock = clock, time.perf_counter()
                store.add(trace, (clock - before) / ranks.size)
                advance()

    def conclude() -> list[Score]:
        store.merge(everything)
        if ranks.size > 1:
            store.read()
        scores = []
        for name, each in requests.items():
            traces = [
                replace(found, reward=reward(found, request.problem)) if reward else found
                for request in each
                if (found := store.find(request))
            ]
            seconds = store.seconds(traces)
            scores.append(score(name, traces, k=settings.k, vote_tokens=settings.vote_tokens, seconds=seconds))
            everyone.extend(traces)
        if folder:
            files.write_json(folder / "results.json", [each.to_row() for each in scores])
        return scores

    def resume() -> list[int]:
        if folder:
            _claim(folder, identity)
        store.merge(everything)
        store.read()
        return [i for i, request in enumerate(everything) if store.find(request) is None]

    with ranks.locked(folder):
        missing = [everything[i] for i in ranks.on_first(resume)]
        ranks.together(lambda: draw(missing))
        return Evaluation(ranks.on_first(conclude), everyone, folder)
