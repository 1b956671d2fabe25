"""Measures of how responses are built, whatever their answers. Training steps and evaluations both report them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations, pairwise
from statistics import fmean

from anabranch.core.progress import log
from anabranch.core.trace import Trace
from anabranch.grading import canonical, extract

_MANY_CUT = 0.1
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:[./]\d+)?")


def mean(values: Iterable[float]) -> float | None:
    """The mean, or None if there are no values."""
    values = list(values)
    return fmean(values) if values else None


def shape(traces: Sequence[Trace]) -> dict[str, float | None]:
    """How often, how wide and where the responses branch, and how long they are, as far as their traces say."""
    blocks = [trace.blocks for trace in traces]
    counted = traces if all(trace.total_tokens for trace in traces) else []
    return {
        "parallel_ratio": mean(map(bool, blocks)),
        "width": mean(len(block.paths) for own in blocks for block in own),
        "block_position": mean(span.start / len(trace.ids) for trace in traces for span in trace.spans),
        "total_tokens": mean(trace.total_tokens for trace in counted),
        "critical_tokens": mean(trace.critical_tokens for trace in counted),
        "truncated": mean(trace.finish == "length" for trace in traces),
        "cut_paths": mean(trace.cut_paths for trace in counted),
    }


def tool_use(traces: Sequence[Trace]) -> dict[str, float | None]:
    """Each is a mean over the responses."""
    return {
        "calls": mean(len(trace.calls) for trace in traces),
        "failed_calls": mean(sum(call.fault is not None for call in trace.calls) for trace in traces),
        "call_rounds": mean(trace.call_rounds for trace in traces),
        "timed_out": mean(trace.timed_out for trace in traces),
    }


def warn_of_timeouts(traces: Sequence[Trace]) -> None:
    if late := sum(trace.timed_out for trace in traces):
        log.warning(f"In {late:,} of {len(traces):,} responses a call took too long. Raise tool_timeout.")


def warn_of_cut_paths(traces: Sequence[Trace]) -> None:
    """Name the limit to raise, if more than a few paths ran out of room."""
    paths = sum(len(span.paths) for trace in traces for span in trace.spans)
    limits = Counter(limit for trace in traces for limit in trace.cuts.values())
    if limits and limits.total() >= _MANY_CUT * paths:
        limit = max(limits, key=limits.__getitem__)
        fewer = ", or lower paths" if limit == "max_tokens" else ""
        log.warning(
            f"{limits.total():,} of {paths:,} paths ran out of room and were cut. "
            f"Raise {limit} from {getattr(traces[0].sampling, limit)}{fewer}."
        )


def path_disagreement(traces: Sequence[Trace]) -> float | None:
    """Of the blocks in which two or more paths reach a result, the share in which the results differ.

    A planned block does not count, since its paths have different questions.
    """
    disagreements = []
    for trace in traces:
        for block in trace.blocks:
            results = [result for path in block.paths if (result := _result(path, trace.problem))]
            if len(results) > 1 and not block.plan:
                disagreements.append(len(set(results)) > 1)
    return mean(disagreements)


def path_similarity(traces: Sequence[Trace]) -> float | None:
    """The mean Jaccard similarity of the token bigrams of two sibling paths."""
    similarities = []
    for trace in traces:
        for span in trace.spans:
            bigrams = [set(pairwise(trace.ids[path.start : path.stop])) for path in span.paths]
            similarities += [len(one & other) / len(one | other) for one, other in combinations(bigrams, 2)]
    return mean(similarities)


def _result(path: str, problem: str) -> str | None:
    """The answer that a path marks. Paths seldom mark one, so otherwise it is the path's last number."""
    marked = extract(path, problem)
    if marked:
        return canonical(marked)
    numbers = _NUMBER.findall(path)
    return canonical(numbers[-1]) if numbers else None
