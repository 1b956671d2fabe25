"""Chooses the responses that a report shows. Only those are held in memory, and no choice looks at a verdict."""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby, islice, zip_longest
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from anabranch.core import markup
from anabranch.core.grammar import FormatError
from anabranch.errors import AnabranchError
from anabranch.report.folders import Folder
from anabranch.storage import files

CHARACTERS = 12_000
"""A longer response loses the middle of its longest parts."""
_SAMPLES = 4
_EVALUATIONS = 6
_ROLLOUT_STEPS = 24
_GROUPS_IN_A_STEP = 2
_PROBLEM_CHARACTERS = 60_000

T = TypeVar("T")


class Response(NamedTuple):
    when: str
    """The evaluation or the training step that it comes from."""
    sample: int
    parts: list[str | markup.Block]
    verdict: str | None
    extracted: str | None
    reward: float | None
    total_tokens: int
    critical_tokens: int
    truncated: bool

    @property
    def parallel(self) -> bool:
        return any(isinstance(part, markup.Block) for part in self.parts)


class Example(NamedTuple):
    """A problem and responses to it, the earliest first."""

    source: str
    problem: str
    answer: str | None
    responses: list[Response]


@dataclass
class EvaluationIndex:
    """Where each evaluated response lies in its file, by benchmark and problem, and then by evaluation."""

    files: dict[str, BinaryIO] = field(default_factory=dict)
    places: dict[tuple[str, str], dict[str, list[tuple[int, int]]]] = field(default_factory=dict)
    """Pairs of a sample's number and its offset."""

    def examples(self) -> Iterator[Example]:
        """Benchmarks take turns, and problems come in an order that is arbitrary and the same in every report."""
        by_benchmark = defaultdict(list)
        for key in sorted(self.places, key=lambda key: zlib.crc32(ascii(key).encode())):
            by_benchmark[key[0]].append(key)
        for key in filter(None, chain.from_iterable(zip_longest(*by_benchmark.values()))):
            places = {name: sorted(offsets) for name, offsets in self.places[key].items()}
            firsts = [self._row(name, offsets[0][1]) for name, offsets in places.items()]
            characters = sum(min(len(row["text"]), CHARACTERS) for row in firsts)
            samples = max(1, min(_SAMPLES, _PROBLEM_CHARACTERS // (characters + 1)))
            rows = ((name, self._row(name, at)) for name, offsets in places.items() for _, at in offsets[:samples])
            yield _example(key[0], firsts[-1], [_response(name, row) for name, row in rows])

    def add(self, evaluation: str, file: BinaryIO) -> None:
        self.files[evaluation], offset = file, 0
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                break
            try:
                row = json.loads(line)
                key, sample = (row.get("benchmark") or "evaluation", row["id"]), row["sample"]
            except (ValueError, KeyError, AttributeError):
                raise AnabranchError(f"{file.name}, line {number}, is not a trace.") from None
            self.places.setdefault(key, {}).setdefault(evaluation, []).append((sample, offset))
            offset += len(line)

    def _row(self, evaluation: str, offset: int) -> dict[str, Any]:
        self.files[evaluation].seek(offset)
        return json.loads(self.files[evaluation].readline())


@contextmanager
def indexed_evaluations(folder: Folder) -> Iterator[EvaluationIndex]:
    """The files stay open, because an evaluation that ends replaces its file with a sorted one."""
    paths = [(name, path) for name, own in folder.evaluations.items() if (path := own / "traces.jsonl").exists()]
    index = EvaluationIndex()
    with ExitStack() as opened:
        for name, path in _spread(paths, _EVALUATIONS):
            index.add(name, opened.enter_context(path.open("rb")))
        yield index


def rollout_files(folder: Folder) -> list[Path]:
    stages = (folder.path / "rollouts" / stage["name"] for stage in folder.stages)
    return [path for stage in stages for path in sorted(stage.glob("[0-9]*.jsonl"))]


def rollout_examples(paths: Sequence[Path]) -> Iterator[tuple[tuple[int, int], Example]]:
    """Groups from evenly spaced steps, each with its place in the run.

    The last step comes first and then the first, and the rest fill the gaps, so that any start spans the whole run.
    """
    steps = _spread(paths, _ROLLOUT_STEPS)
    order = sorted(range(len(steps)), key=lambda i: (i != len(steps) - 1, f"{i:08b}"[::-1]))
    for nth in range(_GROUPS_IN_A_STEP):
        for i in order:
            when = f"{steps[i].parent.name}, step {steps[i].stem.lstrip('0')}"
            for _, group in islice(groupby(files.read_lines(steps[i]), lambda row: row["id"]), nth, nth + 1):
                rows = list(islice(group, _SAMPLES))
                yield (i, nth), _example("training", rows[0], [_response(when, row) for row in rows])
                break


def _spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` evenly spaced items, with the first and the last."""
    if len(items) <= count:
        return list(items)
    return [items[round(i * (len(items) - 1) / (count - 1))] for i in range(count)]


def _example(source: str, row: dict[str, Any], responses: list[Response]) -> Example:
    answer = row.get("answer")
    return Example(source, _clipped(row["problem"], 4000), answer and _clipped(answer, 300), responses)


def _response(when: str, row: dict[str, Any]) -> Response:
    text = (row.get("prefill") or "") + row["text"]
    try:
        parts = markup.parse(text, plans=row.get("sampling", {}).get("plan", False))
    except FormatError:
        parts = [text]
    extracted = row.get("extracted")
    return Response(
        when,
        row["sample"],
        _shortened(parts),
        row.get("verdict"),
        extracted and _clipped(extracted, 300),
        row.get("reward"),
        row["total_tokens"],
        row["critical_tokens"],
        row.get("finish") == "length",
    )


def _shortened(parts: list[str | markup.Block]) -> list[str | markup.Block]:
    texts = (
        text
        for part in parts
        for text in ([part] if isinstance(part, str) else [*part.plan, *part.paths, part.summary])
    )
    lengths, room, most = sorted(map(len, texts)), CHARACTERS, CHARACTERS
    for i, length in enumerate(lengths):  # Short parts stay whole, and the long ones share what is left.
        if length > (most := room // (len(lengths) - i)):
            break
        room -= length
    clip = partial(_clipped, most=most)
    return [
        clip(part)
        if isinstance(part, str)
        else markup.Block(tuple(map(clip, part.paths)), clip(part.summary), tuple(map(clip, part.plan)))
        for part in parts
    ]


def _clipped(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}\n[… {len(text) - most:,} characters left out …]\n{text[len(text) - (most + 1) // 2 :]}"
