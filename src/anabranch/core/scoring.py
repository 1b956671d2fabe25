"""From a finished trace to the graph that the trainer scores, and which token predicts which."""

from dataclasses import dataclass

from anabranch.core import graph
from anabranch.core.grammar import ALLOW_ALL
from anabranch.core.graph import Segment
from anabranch.core.trace import Trace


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
    scored, allowed = _unforced(trace), trace.grammar.replay(trace.ids, trace.sampling)
    return _example(trace, flat, scored, [allowed[i] for i in scored], trace.sampling.temperature or 1.0)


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
        write(trunk, span.paths[0].start)
        paths = [Segment((), [trunk]) for _ in span.paths]
        for segment, path in zip(paths, span.paths, strict=True):
            write(segment, path.stop)
        trunk = graph.join(paths, trace.join)
        body += [*paths, trunk]
        if trunk.ids:
            # What the runtime puts at a later path's start follows the paths before it, which only the trunk sees.
            copied = span.paths[1].start
            told = [len(trace.grammar.told(item)) for item in span.plan] or [0] * len(span.paths)
            for path, length in zip(span.paths, told, strict=True):
                for at in range(max(path.start, copied + 1), path.start + 1 + length):
                    predictors[at] = size + at - copied - 1
            size += len(trunk.ids)
    write(trunk, len(ids))
    trunk.ids.pop()  # The last token predicts nothing.
    return Example(
        trace.id, prefix, body, [predictors[i] for i in scored], [ids[i] for i in scored], allowed, temperature
    )
