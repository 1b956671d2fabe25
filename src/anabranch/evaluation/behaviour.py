"""How responses are built, whatever their answers are. Training steps and evaluations both report it."""

import re
from collections.abc import Iterable, Sequence
from itertools import combinations, pairwise
from statistics import fmean

from anabranch.core.trace import Trace
from anabranch.grading import canonical, extract

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:[./]\d+)?")


def mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return fmean(values) if values else None


def shape(traces: Sequence[Trace]) -> dict[str, float | None]:
    return {
        "parallel_ratio": mean(bool(trace.spans) for trace in traces),
        "width": mean(len(span.paths) for trace in traces for span in trace.spans),
        "block_position": mean(span.start / len(trace.ids) for trace in traces for span in trace.spans),
        "total_tokens": mean(trace.total_tokens for trace in traces),
        "critical_tokens": mean(trace.critical_tokens for trace in traces),
        "truncated": mean(trace.finish == "length" for trace in traces),
    }


def path_disagreement(traces: Sequence[Trace]) -> float | None:
    """Of the blocks in which two or more paths reach a result, the share in which the results differ.

    A planned block does not count, since its paths have different questions.
    """
    unplanned = (block for trace in traces for block in trace.blocks if not block.plan)
    blocks = ([result for path in block.paths if (result := _result(path))] for block in unplanned)
    return mean(len(set(results)) > 1 for results in blocks if len(results) > 1)


def path_similarity(traces: Sequence[Trace]) -> float | None:
    """The mean Jaccard similarity of the token bigrams of two sibling paths."""
    blocks = (
        [set(pairwise(trace.ids[path.start : path.stop])) for path in span.paths]
        for trace in traces
        for span in trace.spans
    )
    return mean(len(one & other) / len(one | other) for paths in blocks for one, other in combinations(paths, 2))


def _result(path: str) -> str | None:
    """A path seldom marks an answer, so its last number stands in."""
    found = extract(path) or next(reversed(_NUMBER.findall(path)), None)
    return found and canonical(found)
