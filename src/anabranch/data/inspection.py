"""What a data set holds, and what is wrong with it, found in one pass that keeps no text."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from anabranch.core.problem import Problem
from anabranch.data.chats import is_reply
from anabranch.data.loading import golds_conflict, load_problems
from anabranch.data.overlap import NearDuplicateIndex
from anabranch.data.reader import EMPTY, Reader
from anabranch.data.settings import Data, Source
from anabranch.grading import gold_fault

_EXAMPLES = 5
DAMAGE = {
    "ends_on_colon": re.compile(r":\Z"),
    "form_feed_in_frac": re.compile("\x0crac"),
    # These are what is left of \boxed, \times, \right and the like where a backslash was read as an escape.
    "control_character": re.compile(
        r"[\x01-\x08\v\x0e-\x1f]|\f(?!rac)|\t(?:imes|heta|ext|an|riangle|frac)\b|\r(?:ight|ho|angle|floor|ceil)"
    ),
    "broken_encoding": re.compile("[\ufffd\ud800-\udfff\0]|â€|Ã[\x80-\xbf—]"),
}


@dataclass
class Finding:
    count: int = 0
    examples: list[str] = field(default_factory=list)
    """The places of the first few."""

    def add(self, where: str) -> None:
        self.count += 1
        if len(self.examples) < _EXAMPLES:
            self.examples.append(where)


@dataclass(frozen=True)
class Lengths:
    """The spread of a text's length, in characters."""

    min: int
    median: int
    p95: int
    max: int


@dataclass(frozen=True)
class BenchmarkSize:
    rows: int
    distinct: int


@dataclass
class Contamination:
    """How far the data set repeats one evaluation set."""

    data: str
    problems: int
    found: int = 0
    """Evaluation problems with a near-duplicate in the data set."""
    verbatim: int = 0
    """Those of them that appear word for word."""
    near_duplicates: Finding = field(default_factory=Finding)
    """The data set's distinct problems that repeat one of them."""


@dataclass
class Inspection:
    data: str
    rows: int = 0
    distinct: int = 0
    """Problems, counted once in each benchmark."""
    duplicates: int = 0
    """Rows that repeat an earlier problem."""
    responses: int = 0
    unwrapped: int = 0
    """Rows whose own prompt holds more than the problem."""
    columns: dict[str, list[str]] = field(default_factory=dict)
    """The columns that each role was read from."""
    other_columns: list[str] = field(default_factory=list)
    benchmarks: dict[str, BenchmarkSize] = field(default_factory=dict)
    lengths: dict[str, Lengths] = field(default_factory=dict)
    empty_problems: Finding = field(default_factory=Finding)
    missing_golds: Finding = field(default_factory=Finding)
    unreadable_golds: Finding = field(default_factory=Finding)
    conflicting_golds: Finding = field(default_factory=Finding)
    """This counts problems, while the other findings count rows."""
    damaged: dict[str, Finding] = field(default_factory=lambda: {kind: Finding() for kind in DAMAGE})
    against: list[Contamination] = field(default_factory=list)


def inspect(data: Data | Source, *, against: Sequence[Data | Source] = ()) -> Inspection:
    """Count rows, repeats and faults, and look for the problems of the evaluation sets in `against`."""
    reader = Reader(data)
    report = Inspection(reader.data.label)
    searches = [_ContaminationSearch(Data.parse(evaluation)) for evaluation in against]
    golds: dict[tuple[str | None, bytes], str | None] = {}
    conflicts = set()
    rows: Counter[str | None] = Counter()
    lengths: dict[str, array[int]] = defaultdict(lambda: array("I"))
    for entry in reader.up_to_limit():
        problem, where = entry.problem, entry.row.where
        key = problem.benchmark, entry.key(reader.data.same_if)
        if key not in golds:
            for search in searches:
                search.look_at(problem, where)
        if golds.get(key) is None:
            golds[key] = problem.answer
        elif key not in conflicts and golds_conflict(golds[key], problem.answer):
            conflicts.add(key)
            report.conflicting_golds.add(f"{where}: {problem.answer!r:.40} after {golds[key]!r:.40}")
        rows[problem.benchmark] += 1
        for part, text in (("problem", problem.text), ("answer", problem.answer), ("response", problem.response)):
            if text is not None:
                lengths[part].append(len(text))
        _note_faults(report, problem, where)
    for where in reader.warnings[EMPTY]:
        report.empty_problems.add(where)
    distinct = Counter(benchmark for benchmark, _ in golds)
    report.rows = reader.count
    report.distinct = len(golds)
    report.duplicates = rows.total() - len(golds)
    for role, column in reader.used:
        report.columns.setdefault(role, []).extend(column.split(",") if role == "options" else [column])
    used = {column for columns in report.columns.values() for column in columns}
    report.other_columns = [column for column in reader.columns if column not in used]
    report.benchmarks = {name: BenchmarkSize(count, distinct[name]) for name, count in rows.items() if name is not None}
    report.lengths = {part: _spread(sorted(values)) for part, values in lengths.items()}
    report.against = [search.result for search in searches]
    return report


def _note_faults(report: Inspection, problem: Problem, where: str) -> None:
    report.responses += problem.response is not None or any(map(is_reply, problem.dialogue or ()))
    report.unwrapped += problem.messages is not None and problem.messages[-1]["content"].strip() != problem.text.strip()
    if problem.answer is None:
        report.missing_golds.add(where)
    elif fault := gold_fault(problem.answer):
        report.unreadable_golds.add(f"{where}: {problem.answer!r:.40}: {fault}")
    for kind, sign in DAMAGE.items():
        if sign.search(problem.text):
            report.damaged[kind].add(where)


def _spread(ordered: Sequence[int]) -> Lengths:
    return Lengths(ordered[0], ordered[len(ordered) // 2], ordered[len(ordered) * 95 // 100], ordered[-1])


class _ContaminationSearch:
    """Looks for the problems of one evaluation set."""

    def __init__(self, evaluation: Data) -> None:
        self.problems = load_problems(evaluation, need_answer=False)
        self.index = NearDuplicateIndex([problem.text for problem in self.problems])
        self.result = Contamination(evaluation.label, len(self.problems))
        self.found: set[int] = set()
        self.verbatim: set[int] = set()

    def look_at(self, problem: Problem, where: str) -> None:
        matches = self.index.matches(problem.text)
        for index in matches:
            self.found.add(index)
            if " ".join(self.problems[index].text.split()) in " ".join(problem.text.split()):
                self.verbatim.add(index)
        if matches:
            self.result.found = len(self.found)
            self.result.verbatim = len(self.verbatim)
            self.result.near_duplicates.add(f"{where} repeats id {self.problems[matches[0]].id}")
