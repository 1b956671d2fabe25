"""Chooses the responses that a report shows. No choice looks at a verdict, so the page is a fair sample of the run."""

import zlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from markupsafe import Markup

from anabranch.core.markup import Block
from anabranch.core.trace import Trace
from anabranch.core.wording import counted
from anabranch.errors import AnabranchError
from anabranch.report.folders import RunView
from anabranch.report.page import templates
from anabranch.storage.evaluation_folder import EvaluationFolder
from anabranch.storage.traces import read_traces

# plotly takes about 5 MB of the 10 that a page may have, and the curves less than one.
_BYTES = 3_000_000
_ROLLOUT_BYTES = 1_000_000
_RESPONSE_CHARACTERS = 12_000
_PROBLEM_CHARACTERS = 60_000
_PROBLEMS = 60
_SAMPLES = 4
_EVALUATIONS = 6
_GROUPS_IN_A_STEP = 2
_STEP_GRIDS = (2, 3, 7, 13, 25)
"""Rollouts come from ever finer grids of steps, so that they span the whole run however few of them fit."""

T = TypeVar("T")


class ShownResponse(NamedTuple):
    """What the page shows of a trace. Its ids and log-probabilities would take far more memory."""

    when: str
    """The evaluation or the training step that it comes from."""
    sample: int
    parts: list[str | Block]
    verdict: str | None
    extracted: str
    reward: float | None
    total_tokens: int
    critical_tokens: int
    truncated: bool
    cuts: Mapping[tuple[int, int], str]


@dataclass
class ShownProblem:
    source: str
    text: str = ""
    answer: str = ""
    responses: list[ShownResponse] = field(default_factory=list)

    def add(self, when: str, trace: Trace) -> None:
        self.text = _clipped(trace.problem, 4000)
        self.answer = _clipped(trace.answer or "", 300)
        response = ShownResponse(
            when=when,
            sample=trace.sample,
            parts=_shortened([trace.prefill, *trace.parts]),
            verdict=trace.verdict,
            extracted=_clipped(trace.extracted or "", 300),
            reward=trace.reward,
            total_tokens=trace.total_tokens,
            critical_tokens=trace.critical_tokens,
            truncated=trace.finish == "length",
            cuts=trace.cuts,
        )
        self.responses.append(response)


def shown_problems(folder: RunView) -> tuple[list[Markup], str]:
    """The HTML of as many problems as fit on a page, and a sentence that says what is left out."""
    evaluations = folder.evaluations
    rollouts = [
        (f"{stage['name']}, step {step}", path)
        for stage in folder.stages
        for step, path in folder.run.rollouts(stage["name"]).items()
    ]
    groups = _rollout_groups(rollouts)
    trained = dict(zip(groups, _rendered(groups.values(), _ROLLOUT_BYTES if evaluations else _BYTES), strict=False))
    chosen = dict(_spread(list(evaluations.items()), _EVALUATIONS))
    problems, all_problems, all_responses = _evaluated_problems(chosen)
    evaluated = _rendered(problems, _BYTES - sum(len(html.encode()) for html in trained.values()))
    held = []
    if evaluated:
        responses = sum(len(problem.responses) for problem in problems[: len(evaluated)])
        where = f" in {len(chosen)} of the {len(evaluations)} evaluations" if len(chosen) < len(evaluations) else ""
        held.append(
            f"{len(evaluated):,} of {counted(all_problems, 'evaluated problem')}, picked blindly, with "
            f"{responses:,} of the {counted(all_responses, 'response')}{where}"
        )
    if trained:
        held.append(f"rollouts from {len({step for step, _ in trained})} of {counted(len(rollouts), 'training step')}")
    note = f"This page holds {', and '.join(held)}. The rest are in the folder's JSON Lines files."
    return evaluated + [trained[place] for place in sorted(trained)], note


def _evaluated_problems(evaluations: Mapping[str, EvaluationFolder]) -> tuple[list[ShownProblem], int, int]:
    """The chosen problems, and the numbers of all problems and of all responses."""
    keys: set[tuple[str, str]] = set()
    for evaluation in islice(evaluations.values(), 1):  # The evaluations of one run share their problems.
        keys = {key for key, _ in _rows(evaluation)}
    problems = {key: ShownProblem(source=key[0]) for key in _shuffled(keys)[:_PROBLEMS]}
    responses = 0
    for name, evaluation in evaluations.items():
        for key, row in _rows(evaluation):
            responses += 1
            if key in problems and row["sample"] < _SAMPLES:
                problems[key].add(name, Trace.from_row(row))
    for problem in problems.values():  # Long responses get fewer samples, so that more problems fit.
        characters = sum(sum(_lengths(each.parts)) for each in problem.responses if each.sample == 0)
        samples = max(1, _PROBLEM_CHARACTERS // (characters + 1))
        problem.responses = [each for each in problem.responses if each.sample < samples]
    return list(problems.values()), len(keys), responses


def _rows(evaluation: EvaluationFolder) -> Iterator[tuple[tuple[str, str], dict[str, Any]]]:
    """Each trace with its benchmark and problem. An unfinished evaluation shows the traces that it has so far."""
    for number, row in enumerate(evaluation.scored_rows() if evaluation.results() else evaluation.traces, 1):
        if not isinstance(row, dict) or not {"benchmark", "id", "sample"} <= row.keys():
            raise AnabranchError(f"{evaluation.traces.path}, line {number}, is not a trace.")
        yield (row["benchmark"], row["id"]), row


def _shuffled(keys: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Benchmarks take turns, and problems come in an order that is arbitrary and the same in every report."""
    by_benchmark = defaultdict(list)
    for key in sorted(keys, key=lambda key: zlib.crc32(ascii(key).encode())):
        by_benchmark[key[0]].append(key)
    return [key for key in chain(*zip_longest(*by_benchmark.values())) if key]


def _rollout_groups(rollouts: Sequence[tuple[str, Path]]) -> dict[tuple[int, int], ShownProblem]:
    """Groups by their file's number and their number in it, in the order in which they get room on the page."""
    steps = dict.fromkeys(step for count in _STEP_GRIDS for step in reversed(_spread(range(len(rollouts)), count)))
    groups = {}
    for step in steps:
        when, path = rollouts[step]
        by_problem = groupby(read_traces(path), lambda trace: trace.id)
        for number, (_, traces) in enumerate(islice(by_problem, _GROUPS_IN_A_STEP)):
            groups[step, number] = ShownProblem(source="training")
            for trace in islice(traces, _SAMPLES):
                groups[step, number].add(when, trace)
    return {place: groups[place] for place in sorted(groups, key=lambda place: place[1])}


def _rendered(problems: Iterable[ShownProblem], room: int) -> list[Markup]:
    """The HTML of the first problems that together fit in `room` bytes."""
    kept = []
    for problem in problems:
        html = Markup(templates().get_template("problem.html").render(problem=problem))
        room -= len(html.encode())
        if room < 0:
            break
        kept.append(html)
    return kept


def _spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` evenly spaced items, with the first and the last."""
    if len(items) <= count:
        return list(items)
    return [items[round(i * (len(items) - 1) / (count - 1))] for i in range(count)]


def _lengths(parts: Sequence[str | Block]) -> list[int]:
    lengths: list[int] = []
    for part in parts:
        lengths += [len(part)] if isinstance(part, str) else map(len, (*part.plan, *part.paths, part.summary))
    return lengths


def _shortened(parts: Sequence[str | Block]) -> list[str | Block]:
    """Short parts stay whole, and the long ones share equally what is left of a response's characters."""
    lengths = _lengths(parts)
    limits = range(1, _RESPONSE_CHARACTERS + 1)
    limit = bisect_right(limits, _RESPONSE_CHARACTERS, key=lambda limit: sum(min(each, limit) for each in lengths))

    def clip(text: str) -> str:
        return _clipped(text, limit)

    def clip_block(block: Block) -> Block:
        return Block(tuple(map(clip, block.paths)), clip(block.summary), tuple(map(clip, block.plan)))

    return [clip(part) if isinstance(part, str) else clip_block(part) for part in parts]


def _clipped(text: str, limit: int) -> str:
    left_out = len(text) - limit
    if left_out <= 0:
        return text
    return f"{text[: limit // 2]}\n[… {left_out:,} characters left out …]\n{text[limit // 2 + left_out :]}"
