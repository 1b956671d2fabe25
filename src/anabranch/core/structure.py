"""The record of a response's graph: its segments, and where each token lies, who wrote it and under which bans."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import Any, Literal, NamedTuple, Self

from anabranch.core.grammar import ALLOW_ALL

TRUNK = 0
"""The number of the branch that holds the main chain, the plans and the summaries. Paths count from 1."""

Part = Literal["main", "plan", "path", "summary", "result"]
Source = Literal["model", "runtime", "outside"]
Limit = Literal["max_tokens", "max_critical_tokens"]


class TokenRole(NamedTuple):
    """Where a token lies in its response. The fields mean what they do in the server's streamed pieces."""

    part: Part | None
    """A tag belongs to the part that it ends or, if it ends none, to the part that it opens. None marks what the
    runtime puts between parts: `</Parallel>`, the newline after it, and a path's copy of its plan item. `result`
    marks what came from the outside, such as a tool's result or a user's turn between two replies."""
    block: int
    """Blocks are numbered from 1. In the main chain, this is the number of blocks before the token."""
    path: int
    """Paths are numbered from 1 in each block, and a plan's item has the number of its path. Elsewhere it is 0."""

    @property
    def branch(self) -> int:
        return TRUNK if self.part == "plan" else self.path


class TokenRecord(NamedTuple):
    """All that is known of a token besides its id and its log-probability."""

    role: TokenRole
    source: Source
    allowed: int = ALLOW_ALL
    """The `ALLOW_` bits under which it was sampled."""
    cut: Limit | None = None
    """The limit that made the runtime close a path with this token."""


class Run(NamedTuple):
    """Neighbouring tokens that have the same record."""

    length: int
    record: TokenRecord


class SegmentRecord(NamedTuple):
    parents: tuple[int, ...]
    """Indices of earlier segments. The first segment has none, and follows the prompt."""
    branch: int
    runs: tuple[Run, ...]


class BlockSpan(NamedTuple):
    """Where a block lies among a response's tokens."""

    start: int
    """The index of `<Parallel>`."""
    paths: tuple[range, ...]
    """Each path's range includes its two tags."""
    join: int
    """The index of the segment that follows the paths."""


@dataclass(frozen=True)
class Structure:
    """A response's segments, which hold its tokens one after another in reading order."""

    segments: tuple[SegmentRecord, ...] = ()

    @classmethod
    def of(cls, records: Iterable[TokenRecord]) -> Self:
        """Group the tokens by branch. A path follows the trunk, and the trunk follows all the paths since its last."""
        runs = (Run(len(list(same)), record) for record, same in groupby(records))
        segments: list[SegmentRecord] = []
        trunk = -1
        for branch, own in groupby(runs, lambda run: run.record.role.branch):
            parents = tuple(range(trunk + 1, len(segments))) if branch == TRUNK else (trunk,)
            if branch == TRUNK:
                trunk = len(segments)
            segments.append(SegmentRecord(parents, branch, tuple(own)))
        return cls(tuple(segments))

    @property
    def runs(self) -> list[Run]:
        return [run for segment in self.segments for run in segment.runs]

    @property
    def records(self) -> list[TokenRecord]:
        """One for each token."""
        return [record for length, record in self.runs for _ in range(length)]

    @cached_property
    def ranges(self) -> tuple[range, ...]:
        """Where each segment lies among the tokens."""
        lengths = (sum(run.length for run in segment.runs) for segment in self.segments)
        return tuple(range(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0)))

    @cached_property
    def spans(self) -> tuple[BlockSpan, ...]:
        spans = []
        for join, segment in enumerate(self.segments):
            if segment.branch == TRUNK and segment.parents:
                (fork,) = self.segments[segment.parents[0]].parents
                plan = sum(length for length, record in self.segments[fork].runs if record.role.part == "plan")
                paths = tuple(self.ranges[parent] for parent in segment.parents)
                spans.append(BlockSpan(paths[0].start - plan - 1, paths, join))
        return tuple(spans)

    def flat(self) -> "Structure":
        """The same tokens as plain text, in which each sees all before it."""
        return Structure((SegmentRecord((), TRUNK, tuple(self.runs)),))

    def off_critical_path(self, stop: int) -> int:
        """How many tokens before `stop` are in a path that is not the longest of its block."""
        lengths = [[len(path) for path in span.paths] for span in self.spans if span.paths[-1].stop <= stop]
        return sum(sum(paths) - max(paths) for paths in lengths)

    def to_rows(self) -> list[dict[str, Any]]:
        return [
            {"parents": list(parents), "branch": branch, "runs": [_run_to_row(run) for run in runs]}
            for parents, branch, runs in self.segments
        ]

    @classmethod
    def from_rows(cls, rows: Iterable[Mapping[str, Any]]) -> Self:
        return cls(
            tuple(SegmentRecord(tuple(row["parents"]), row["branch"], tuple(map(_run_of, row["runs"]))) for row in rows)
        )


def _run_to_row(run: Run) -> str:
    """A run is stored as words, since Parquet and `datasets` take no list of mixed types."""
    role, source, allowed, cut = run.record
    return f"{run.length} {role.part or '-'} {role.block} {role.path} {source} {allowed} {cut or ''}".rstrip()


def _run_of(row: Any) -> Run:
    length, part, block, path, source, allowed, *cut = row.split()
    role = TokenRole(None if part == "-" else part, int(block), int(path))
    return Run(int(length), TokenRecord(role, source, int(allowed), *cut))
