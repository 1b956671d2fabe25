"""Chooses the responses that a report shows. No choice looks at a verdict, so the page is a fair sample of the run."""

import re
import zlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby, islice, zip_longest
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from markupsafe import Markup

from anabranch.core.grammar import ALL_TAGS, CALL_TAGS, TAGS
from anabranch.core.trace import Trace
from anabranch.core.wording import counted
from anabranch.errors import AnabranchError
from anabranch.report.folders import EvaluationView, RunView
from anabranch.report.page import templates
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


class ShownResponse:
    """`when` names the evaluation or the training step that it comes from."""

    def __init__(self, when: str, trace: Trace, reward_name: str | None = None) -> None:
        self.when, self.reward_name = when, reward_name
        self.total_tokens, self.critical_tokens = trace.total_tokens, trace.critical_tokens
        self.widths = [len(block.paths) for block in trace.blocks]
        self._has_plans = any(block.plan for block in trace.blocks)
        self.trace = replace(trace, prompt_ids=[], ids=[], logprobs=[])  # These take far more memory than the text.

    def pieces(self) -> list[tuple[str, str]]:
        """The trace's own text, as each tag with the words after it. The long ones share equally what room is left."""
        trace = self.trace
        shown: tuple[str, ...] = (ALL_TAGS if self._has_plans else TAGS) if self.widths else ()
        shown += CALL_TAGS if trace.has_results else ()
        split = re.split(f"({'|'.join(shown) or '(?!)'})", trace.prefill + trace.text)
        tags, texts = ["", *split[1::2]], split[::2]
        limits = range(1, _RESPONSE_CHARACTERS + 1)
        limit = bisect_right(limits, _RESPONSE_CHARACTERS, key=lambda most: sum(min(len(text), most) for text in texts))
        return [(tag, _clipped(text, limit)) for tag, text in zip(tags, texts, strict=True)]

    def paths(self) -> Iterator[tuple[str, str | None, str]]:
        """For each path in reading order: its title, the limit that cut it, and its advantage if tokens differ."""
        trace = self.trace
        for block, width in enumerate(self.widths):
            for path in range(width):
                advantage = self.advantage(trace.spans[block].paths[path]) if isinstance(trace.advantage, list) else ""
                yield f"path {path + 1} of {width}", trace.cuts.get((block + 1, path + 1)), advantage

    def advantage(self, tokens: range | None = None) -> str:
        """The advantage of these tokens or of all, as one number or as the least and the greatest."""
        stored = self.trace.advantage
        values = [stored[i] for i in tokens or range(len(stored))] if isinstance(stored, list) else [stored]
        known = sorted(value for value in values if value is not None)
        return " to ".join(dict.fromkeys(f"{value:+.3g}" for value in known[:1] + known[-1:]))


_Problem = list[ShownResponse]
"""The responses to one problem, the earliest first."""


def shown_problems(folder: RunView) -> tuple[list[Markup], str]:
    """The HTML of as many problems as fit on a page, and a sentence that says what is left out."""
    evaluations = folder.evaluations
    rollouts = [
        (f"{stage['name']}, step {step}", path)
        for stage in folder.stages
        for step, path in folder.run.rollouts(stage["name"]).items()
    ]
    groups = _rollout_groups(rollouts)
    room = _ROLLOUT_BYTES if evaluations else _BYTES
    trained = dict(zip(groups, _rendered(groups.values(), room, "training"), strict=False))
    chosen = dict(_spread(list(evaluations.items()), _EVALUATIONS))
    problems, all_problems, all_responses = _evaluated_problems(chosen)
    evaluated = _rendered(problems, _BYTES - sum(len(html.encode()) for html in trained.values()))
    held = []
    if evaluated:
        responses = sum(len(problem) for problem in problems[: len(evaluated)])
        where = f" in {len(chosen)} of the {len(evaluations)} evaluations" if len(chosen) < len(evaluations) else ""
        held.append(
            f"{len(evaluated):,} of {counted(all_problems, 'evaluated problem')}, picked blindly, with "
            f"{responses:,} of the {counted(all_responses, 'response')}{where}"
        )
    if trained:
        held.append(f"rollouts from {len({step for step, _ in trained})} of {counted(len(rollouts), 'training step')}")
    note = f"This page holds {', and '.join(held)}. The rest are in the folder's JSON Lines files."
    return evaluated + [trained[place] for place in sorted(trained)], note


def notebook_html(trace: Trace) -> str:
    return templates().get_template("notebook.html").render(responses=[ShownResponse("", trace)], clipped=_clipped)


def _evaluated_problems(evaluations: Mapping[str, EvaluationView]) -> tuple[list[_Problem], int, int]:
    """The chosen problems, and the numbers of all problems and of all responses."""
    # The evaluations of one run share their problems.
    keys = {key for first in islice(evaluations.values(), 1) for key, _ in _rows(first)}
    chosen: dict[tuple[str, str], dict[str, _Problem]] = {key: defaultdict(list) for key in _shuffled(keys)[:_PROBLEMS]}
    responses = 0
    for name, evaluation in evaluations.items():
        for key, row in _rows(evaluation):
            responses += 1
            if key in chosen and len(chosen[key][name]) < _SAMPLES:
                chosen[key][name].append(ShownResponse(name, Trace.from_row(row), evaluation.reward))
    problems = []
    for stages in chosen.values():  # Long responses get fewer samples, so that more problems fit.
        characters = sum(min(len(own[0].trace.text), _RESPONSE_CHARACTERS) for own in stages.values())
        samples = max(1, _PROBLEM_CHARACTERS // (characters + 1))
        problems.append([response for own in stages.values() for response in own[:samples]])
    return problems, len(keys), responses


def _rows(evaluation: EvaluationView) -> Iterator[tuple[tuple[str, str], dict[str, Any]]]:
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


def _rollout_groups(rollouts: Sequence[tuple[str, Path]]) -> dict[tuple[int, int], _Problem]:
    """Groups by their file's number and their number in it, in the order in which they get room on the page."""
    steps = dict.fromkeys(step for count in _STEP_GRIDS for step in reversed(_spread(range(len(rollouts)), count)))
    groups = {}
    for step in steps:
        when, path = rollouts[step]
        by_problem = groupby(read_traces(path), lambda trace: trace.id)
        for number, (_, traces) in enumerate(islice(by_problem, _GROUPS_IN_A_STEP)):
            groups[step, number] = [ShownResponse(when, trace) for trace in islice(traces, _SAMPLES)]
    return {place: groups[place] for place in sorted(groups, key=lambda place: place[1])}


def _rendered(problems: Iterable[_Problem], room: int, source: str = "") -> list[Markup]:
    """The HTML of the first problems that together fit in `room` bytes."""
    template, kept = templates().get_template("problem.html"), []
    for problem in problems:
        html = Markup(template.render(responses=problem, source=source, clipped=_clipped))
        room -= len(html.encode())
        if room < 0:
            break
        kept.append(html)
    return kept


def _spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` evenly spaced items, with the first and the last."""
    return [items[round(place)] for place in np.linspace(0, len(items) - 1, min(count, len(items)))]


def _clipped(text: str, limit: int) -> str:
    left_out = len(text) - limit
    if left_out <= 0:
        return text
    return f"{text[: limit // 2]}\n[… {left_out:,} characters left out …]\n{text[limit // 2 + left_out :]}"
