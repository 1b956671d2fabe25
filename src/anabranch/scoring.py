"""From a finished trace to the graph that the trainer scores, and which token predicts which."""

from dataclasses import dataclass
from itertools import accumulate

from anabranch import graph
from anabranch.grammar import ALLOW_ALL, PARALLEL
from anabranch.graph import Segment
from anabranch.trace import Trace


@dataclass(frozen=True)
class Example:
    """A graph and its scored tokens. The three lists have an entry for each scored token, in reading order."""

    name: str
    """The problem's id, for messages."""
    prefix: Segment
    """The prompt without its last token. Examples that are packed together share it."""
    body: list[Segment]
    predictors: list[int]
    """Which of the body's tokens, counted through its segments in order, predicts the label."""
    labels: list[int]
    allowed: list[int]
    temperature: float

    @property
    def body_tokens(self) -> int:
        return sum(len(segment.ids) for segment in self.body)


def as_sampled(trace: Trace, *, flat: bool = False) -> Example:
    """Score the sampled tokens under the bans and the temperature that they were drawn with."""
    scored = _unforced(trace)
    grammar = trace.grammar
    states = grammar.states(trace.ids)
    blocks = list(accumulate((grammar.tag_of.get(token) == PARALLEL for token in trace.ids), initial=0))
    allowed = [grammar.allowed(states[i], trace.sampling, i, blocks[i]) for i in scored]
    return _example(trace, flat, scored, allowed, trace.sampling.temperature or 1.0)


def as_demonstration(trace: Trace, *, flat: bool = False) -> Example:
    """Score at temperature 1 with no bans. A `reencode` model also learns the forced tags, to run on any engine."""
    scored = list(range(len(trace.ids))) if trace.join == "reencode" else _unforced(trace)
    return _example(trace, flat, scored, [ALLOW_ALL] * len(scored), 1.0)


def as_offline(trace: Trace, *, flat: bool = False) -> Example:
    """Score only what the model wrote, at temperature 1 with no bans."""
    scored = _unforced(trace)
    return _example(trace, flat, scored, [ALLOW_ALL] * len(scored), 1.0)


def _unforced(trace: Trace) -> list[int]:
    return [i for i, logprob in enumerate(trace.logprobs) if logprob is not None]


def _example(trace: Trace, flat: bool, scored: list[int], allowed: list[int], temperature: float) -> Example:
    ids = trace.ids
    prefix = Segment(trace.prompt_ids[:-1])
    trunk = Segment(trace.prompt_ids[-1:], [prefix])
    body = [trunk]
    predictors: list[int] = []
    size = 1

    def write(segment: Segment, stop: int) -> None:
        """Append the response's next tokens, each predicted by the body's token before it."""
        nonlocal size
        tokens = ids[len(predictors) : stop]
        segment.ids += tokens
        predictors.extend(range(size - 1, size - 1 + len(tokens)))
        size += len(tokens)

    for span in [] if flat else trace.spans:
        write(trunk, span.start + 1)
        paths = [Segment((), [trunk]) for _ in span.paths]
        for segment, path in zip(paths, span.paths, strict=True):
            write(segment, path.stop)
        trunk = graph.join(paths, trace.join)
        body += [*paths, trunk]
        if trunk.ids:
            # From the third path on, `<Path>` follows the trunk's copy of the path before it, not the leaf.
            for path in span.paths[2:]:
                predictors[path.start] = size + path.start - span.paths[1].start - 1
            size += len(trunk.ids)
    write(trunk, len(ids))
    trunk.ids.pop()  # The last token predicts nothing.
    return Example(
        trace.id, prefix, body, [predictors[i] for i in scored], [ids[i] for i in scored], allowed, temperature
    )
