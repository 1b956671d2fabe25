"""Runs an evaluation. Each trace is stored when it is finished, so an interrupted one goes on where it stopped.

A stored trace is found by its prompt and its sample's number, which is all that decides it under one identity. Grading
comes last and is always done afresh, so a changed gold, id or reward costs no sampling and is never stale.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from anabranch.clients.chat import TOO_LONG
from anabranch.clients.endpoint import EndpointSampler
from anabranch.clients.http import NoReplyError
from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.settings import Prompt, Sampling
from anabranch.core.trace import Trace
from anabranch.core.wording import counted, first_few
from anabranch.distributed import interrupts
from anabranch.distributed.mesh import Mesh
from anabranch.engine.request import ModelInfo, Request, SamplerOf, fitting, requests_for
from anabranch.errors import AnabranchError
from anabranch.evaluation.behaviour import warn_of_cut_paths, warn_of_timeouts
from anabranch.evaluation.job import sample_missing
from anabranch.evaluation.sampling import with_strategy
from anabranch.evaluation.scorer import Evaluation, Scorer
from anabranch.evaluation.scores import Score
from anabranch.storage.evaluation_folder import EvaluationFolder
from anabranch.storage.identity import Identity, digest
from anabranch.tokenizer.prompts import turns_of


class Evaluator:
    """One model on some benchmarks. On several ranks, each makes one and calls `run` with the same folder."""

    def __init__(
        self,
        model: ModelInfo | EndpointSampler,
        benchmarks: Mapping[str, Sequence[Problem]],
        scorer: Scorer,
        prompt: Prompt,
        sampling: Sampling,
    ) -> None:
        self._scorer = scorer
        self._benchmarks = benchmarks
        self._requests: dict[str, list[Request]] = {}
        for name, problems in benchmarks.items():
            samples = 1 if scorer.settings.strategy else scorer.settings.samples_for(name)
            if isinstance(model, EndpointSampler):
                self._requests[name] = model.requests_for(problems, samples)
                continue
            kept = fitting(model.tokenizer, model.context, problems, prompt, sampling)
            self._requests[name] = requests_for(model, kept, prompt, sampling, samples)
        self._model = model
        self._prompt = prompt
        self._sampling = sampling

    @cached_property
    def identity(self) -> Identity:
        model, settings = self._model, self._scorer.settings
        if isinstance(model, EndpointSampler):
            plain = model.identity
        else:
            plain = Identity.of(model, prompt=self._prompt.identity(), sampling=self._sampling.identity())
        sampling = dict(plain.values["sampling"])
        toolbox = next((each.toolbox for problems in self._benchmarks.values() for each in problems), None)
        sampling |= toolbox.digests if toolbox else {}
        if settings.strategy:
            sampling |= settings.model_dump(include={"strategy", "rounds"})
            sampling["candidates"] = max(map(settings.samples_for, self._requests))
            sampling["answers_are"] = "maths" if self._scorer.grader.is_maths else "text"
        return replace(plain, values=plain.values | {"sampling": sampling})

    def run(
        self,
        sampler: SamplerOf[Trace | NoReplyError],
        folder: EvaluationFolder | None,
        title: str = "eval",
        mesh: Mesh | None = None,
    ) -> Evaluation:
        """All ranks get the scores, and the first gets the traces too. The caller has claimed and locked `folder`."""
        mesh = mesh or Mesh(torch.device("cpu"))
        sampler = with_strategy(sampler, self._model, self._prompt, self._scorer.grader, self._scorer.settings)
        wanted = {self._key(each): each for own in self._requests.values() for each in own}
        stored = mesh.world.on_first(lambda: set(_by_key(folder.recover() if folder else ())))
        unstored: list[dict[str, Any]] = []
        traces: list[Trace] = []
        clock = time.perf_counter()

        def store(key: str, trace: Trace) -> None:
            # Each row has the wall time since the row before, so those of a benchmark add up to its wall time.
            nonlocal clock
            previous, clock = clock, time.perf_counter()
            row = trace.to_row() | {"seconds": (clock - previous) / mesh.requesting.size}
            row |= {} if trace.prompt_ids and not _row_of(wanted[key]) else {"request": key}
            if folder:
                folder.traces.append(row, mesh.requesting.rank)
            else:
                unstored.append(row)

        @interrupts.allowed()
        def sample() -> None:
            if failures := sample_missing(sampler, wanted, stored, store, title, mesh.requesting):
                self._leave_out(failures)

        @interrupts.allowed()
        def conclude() -> list[Score]:
            rows = _by_key(folder.recover() if folder else unstored)
            responses = {
                name: [(rows[self._key(each)], each.problem) for each in requests]
                for name, requests in self._requests.items()
            }
            unscored = [row for key, row in rows.items() if key not in wanted]
            too_long = {name: self._report_too_long(name) for name in self._requests}
            evaluation = self._scorer.score(responses, folder, too_long, unscored)
            traces.extend(evaluation.traces)
            warn_of_cut_paths(traces)
            warn_of_timeouts(traces)
            return evaluation.scores

        mesh.world.together(sample)
        return Evaluation(mesh.world.on_first(conclude), traces, folder.path if folder else None)

    def _leave_out(self, failures: Mapping[str, NoReplyError]) -> None:
        """Only an endpoint can tell that a prompt is too long for it. Any other failure may pass, so it is an error."""
        if failed := sum(failure.reason != TOO_LONG for failure in failures.values()):
            raise AnabranchError(f"Nothing is scored, since {counted(failed, 'request')} failed.")
        for name, requests in self._requests.items():
            ids = {each.problem.id for each in requests if self._key(each) in failures}
            if 2 * len(ids) > len(self._benchmarks[name]):
                raise AnabranchError(f"Most problems of {name} do not fit the endpoint's context. Lower max_tokens.")
            self._requests[name] = [each for each in requests if each.problem.id not in ids]

    def _report_too_long(self, name: str) -> int:
        """Warn of the benchmark's problems that are not scored, and return their number."""
        kept = {each.problem.id for each in self._requests[name]}
        if ids := [problem.id for problem in self._benchmarks[name] if problem.id not in kept]:
            log.warning(
                f"{name} is scored without {counted(len(ids), 'problem')} whose prompt leaves no room for "
                f"max_tokens in the model's context: id {first_few(ids)}"
            )
        return len(ids)

    def _key(self, request: Request) -> str:
        """An endpoint's prompt has no ids, so its messages stand for it, and its row keeps the key.

        So does one with an environment, whose state the prompt may not show.
        """
        return digest(request.prompt_ids or turns_of(request.problem, self._prompt), request.sample, *_row_of(request))


def _row_of(request: Request) -> tuple[Any, ...]:
    start = request.problem.toolbox and request.problem.toolbox.start
    return (start.row, start.seed) if start else ()


def _by_key(rows: Iterable[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """A strategy's answer is its problem's only one, whichever sample won."""
    asked = ((row.get("decision", row), row) for row in rows)
    return {row.get("request") or digest(each["prompt_ids"], each.get("sample", 0)): row for each, row in asked}
