"""Traces with other tokens than those that they were made with."""

from dataclasses import replace

from anabranch.core.migration import graph_of_version_1


def with_tokens(trace, ids=None, logprobs=None):
    """Without `logprobs`, every token counts as sampled."""
    ids = trace.ids if ids is None else ids
    logprobs = logprobs or [0.0] * len(ids)
    graph = graph_of_version_1(trace.grammar, trace.sampling, ids, logprobs)
    return replace(trace, ids=ids, logprobs=logprobs, graph=graph)
