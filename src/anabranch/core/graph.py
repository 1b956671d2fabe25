"""The graph of token segments that the sampler's cache and the trainer's mask both come from.

A token sees its segment's ancestors and the earlier tokens of its own segment. A segment's positions start after the
largest position among its parents.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple


class Segment:
    """A run of tokens. It may grow until it has children, and it equals only itself."""

    __slots__ = ("__weakref__", "ancestors", "ids", "start")

    def __init__(self, ids: Iterable[int], parents: Sequence["Segment"] = ()) -> None:
        self.ids = list(ids)
        self.ancestors: tuple[Segment, ...] = tuple(
            dict.fromkeys(seen for parent in parents for seen in (*parent.ancestors, parent))
        )
        self.start: int = max((parent.start + len(parent.ids) for parent in parents), default=0)


class SegmentSlice(NamedTuple):
    """The tokens `segment.ids[start:stop]`, which one forward pass computes."""

    segment: Segment
    start: int
    stop: int


def join(paths: Sequence[Segment], how: Literal["merge", "reencode"]) -> Segment:
    """The segment that follows a block's paths."""
    if how == "merge":
        return Segment((), paths)
    return Segment((token for path in paths[1:] for token in path.ids), paths[:1])


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """How many leading items two sequences have in common."""
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
