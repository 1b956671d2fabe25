"""The graph of token segments that the sampler's cache and the trainer's mask both come from.

A token sees its segment's ancestors and the earlier tokens of its own segment. A segment's positions start after the
largest position among its parents. In a layer with a sliding window, a token sees only those of them whose positions
are within the window.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple


class Segment:
    """A run of tokens, which may grow until it has children. Segments are compared and hashed by identity."""

    __slots__ = ("__weakref__", "ancestors", "ids", "start")

    def __init__(self, ids: Iterable[int], parents: Sequence["Segment"] = ()) -> None:
        self.ids = list(ids)
        lineage = [segment for parent in parents for segment in (*parent.ancestors, parent)]
        self.ancestors: tuple[Segment, ...] = tuple(dict.fromkeys(lineage))
        self.start: int = max((parent.start + len(parent.ids) for parent in parents), default=0)


class SegmentSlice(NamedTuple):
    """The tokens `segment.ids[start:stop]`, which one forward pass computes."""

    segment: Segment
    start: int
    stop: int

    @property
    def positions(self) -> range:
        return range(self.segment.start + self.start, self.segment.start + self.stop)


def join(paths: Sequence[Segment], how: Literal["merge", "reencode"]) -> Segment:
    """The segment that follows a block's paths.

    Under `merge` it sees every path. Under `reencode` it continues the first path, and starts with copies of the rest.
    """
    if how == "merge":
        return Segment((), paths)
    return Segment((token for path in paths[1:] for token in path.ids), paths[:1])


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """How many leading items two sequences have in common."""
    for index, (left, right) in enumerate(zip(one, other, strict=False)):
        if left != right:
            return index
    return min(len(one), len(other))
