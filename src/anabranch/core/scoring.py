"""From a finished trace to the graph that the trainer scores, and which token predicts which."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, takewhile

from anabranch.core import graph
from anabranch.core.grammar import ALLOW_ALL
from anabranch.core.graph import Segment
from anabranch.core.structure import Source, Structure
from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError


@dataclass(frozen=True)
class Example:
    """A graph and its scored tokens. The three lists have an entry for each scored token, in reading order."""

    name: str
    """The problem's id, for messages."""
    prefix: Segment
    """The prompt without its last token. Examples that are packed together share it."""
    body: list[Segment]
    predictors: list[int]
    """The row whose logits predict each label. The rows are the tokens of the body's segments, laid end to end."""
    labels: list[int]
    allowed: list[int]
    """The `ALLOW_` bits under which each label is scored."""
    temperature: float

    @property
    def body_tokens(self) -> int:
        return sum(len(segment.ids) for segment in self.body)


def as_sampled(trace: Trace, *, flat: bool = False) -> Example:
    """Score the sampled tokens under the bans and the temperature that they were drawn with."""
    allowed = [record.allowed for record in trace.graph.records if record.source == "model"]
    return replace(_example(trace, flat, "model"), allowed=allowed, temperature=trace.sampling.temperature or 1.0)


def as_demonstration(trace: Trace, *, flat: bool = False) -> Example:
    """Score at temperature 1 with no bans. A `reencode` model also learns the forced tags, which a flat one needs."""
    return _example(trace, flat, "model", "runtime") if trace.join == "reencode" else _example(trace, flat, "model")


def as_offline(trace: Trace, *, flat: bool = False) -> Example:
    """Score only what the model wrote, at temperature 1 with no bans."""
    return _example(trace, flat, "model")


def as_rejoined(trace: Trace, block: int, subsets: Sequence[Sequence[int]]) -> Example:
    """Score what followed a block, up to the next one, once after each subset of the block's paths.

    `block` and the subsets hold indices from 0. The joins share all that comes before them, and under `merge` the
    paths too. Each has the same labels, so the scores divide evenly among them.
    """
    span = trace.spans[block]
    start = span.paths[-1].stop
    stop = min((later.start + 1 for later in trace.spans[block + 1 :]), default=len(trace.ids))
    scored = [index for index in _written_by(trace, "model") if start <= index < stop]
    prefix = Segment(trace.prompt_ids[:-1])
    body = _body(trace, trace.graph, prefix)[: span.join]
    paths = [body[parent] for parent in trace.graph.segments[span.join].parents]
    predictors = []
    for subset in subsets:
        joined = graph.join([paths[index] for index in subset], trace.join)
        row_of_start = sum(len(segment.ids) for segment in (*body, joined))
        predictors += [row_of_start + index - start - 1 for index in scored]
        joined.ids += trace.ids[start : stop - 1]
        body.append(joined)
    labels = [trace.ids[index] for index in scored] * len(subsets)
    return Example(trace.id, prefix, body, predictors, labels, [ALLOW_ALL] * len(labels), 1.0)


def _written_by(trace: Trace, *sources: Source) -> list[int]:
    records = trace.graph.records
    sampled = [record.source == "model" for record in records]
    if len(records) != len(trace.ids) or sampled != [logprob is not None for logprob in trace.logprobs]:
        raise AnabranchError(
            f"The ids and log-probabilities in the trace of problem {trace.id} do not match its graph. "
            "A trace can be scored only with the ids that it was made with."
        )
    return [index for index, record in enumerate(records) if record.source in sources]


def _example(trace: Trace, flat: bool, *sources: Source) -> Example:
    scored = _written_by(trace, *sources)
    structure = trace.graph.flat() if flat else trace.graph
    prefix = Segment(trace.prompt_ids[:-1])
    body = _body(trace, structure, prefix)
    predictors = _predictors(structure, body)
    body[-1].ids.pop()  # The last token predicts nothing.
    return Example(
        name=trace.id,
        prefix=prefix,
        body=body,
        predictors=[predictors[index] for index in scored],
        labels=[trace.ids[index] for index in scored],
        allowed=[ALLOW_ALL] * len(scored),
        temperature=1.0,
    )


def _body(trace: Trace, structure: Structure, prefix: Segment) -> list[Segment]:
    """The segments that the sampler wrote, from the prompt's last token on."""
    body: list[Segment] = []
    for record, own in zip(structure.segments, structure.ranges, strict=True):
        parents = [body[parent] for parent in record.parents]
        segment = graph.join(parents, trace.join) if parents else Segment(trace.prompt_ids[-1:], [prefix])
        segment.ids += trace.ids[own.start : own.stop]
        body.append(segment)
    return body


def _predictors(structure: Structure, body: Sequence[Segment]) -> list[int]:
    """For each of the response's tokens, the row of the body that predicts it.

    A segment's rows end with its own tokens. Before them may come the prompt's last token, or the copies of paths that
    a `reencode` join makes. Its first row follows the last row of its first parent.
    """
    stops = list(accumulate(len(segment.ids) for segment in body))
    predictors: list[int] = []
    for record, own, segment, stop in zip(structure.segments, structure.ranges, body, stops, strict=True):
        first = stops[record.parents[0]] - 1 if record.parents else -1
        by_row = [first, *range(stop - len(segment.ids), stop - 1)]
        predictors += by_row[len(by_row) - len(own) :]
        # A demonstration teaches a later path's forced start as flat text, after the paths before it. Only its copy
        # sees those paths.
        copy = 0
        for parent in record.parents[1:] if len(segment.ids) > len(own) else ():
            path = structure.ranges[parent]
            forced = takewhile(lambda run: run.record.source == "runtime", structure.segments[parent].runs)
            length = sum(run.length for run in forced)
            predictors[path.start : path.start + length] = by_row[copy : copy + length]
            copy += len(path)
    return predictors
