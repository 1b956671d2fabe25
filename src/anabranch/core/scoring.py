"""From a finished trace to the graph that the trainer scores, and which token predicts which."""

from collections.abc import Sequence
from dataclasses import dataclass

from anabranch.core import graph
from anabranch.core.budget import Budget, Spent
from anabranch.core.grammar import ALLOW_ALL, State
from anabranch.core.graph import Segment
from anabranch.core.structure import BlockSpan
from anabranch.core.trace import Trace

_STATE_IN = {"main": State.MAIN, "plan": State.PLAN, "path": State.PATH, "summary": State.SUMMARY, None: State.JOINED}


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
    scored = _sampled_indices(trace)
    return _example(trace, flat, scored, _replay_bans(trace, scored), trace.sampling.temperature or 1.0)


def as_demonstration(trace: Trace, *, flat: bool = False) -> Example:
    """Score at temperature 1 with no bans. A `reencode` model also learns the forced tags, to run on any engine."""
    scored = list(range(len(trace.ids))) if trace.join == "reencode" else _sampled_indices(trace)
    return _example(trace, flat, scored, [ALLOW_ALL] * len(scored), 1.0)


def as_offline(trace: Trace, *, flat: bool = False) -> Example:
    """Score only what the model wrote, at temperature 1 with no bans."""
    scored = _sampled_indices(trace)
    return _example(trace, flat, scored, [ALLOW_ALL] * len(scored), 1.0)


def as_rejoined(trace: Trace, block: int, subsets: Sequence[Sequence[int]]) -> Example:
    """Score what followed a block, up to the next one, once after each subset of the block's paths.

    `block` and the subsets hold indices from 0. The joins share all that comes before them, and under `merge` the
    paths too. Each has the same labels, so the scores divide evenly among them.
    """
    span = trace.spans[block]
    start = span.paths[-1].stop
    stop = min((later.start + 1 for later in trace.spans[block + 1 :]), default=len(trace.ids))
    scored = [index for index in _sampled_indices(trace) if start <= index < stop]
    prefix = Segment(trace.prompt_ids[:-1])
    *body, _ = _body(trace, trace.spans[: block + 1], prefix)
    paths = body[-len(span.paths) :]
    predictors = []
    for subset in subsets:
        joined = graph.join([paths[index] for index in subset], trace.join)
        row_of_start = sum(len(segment.ids) for segment in (*body, joined))
        predictors += [row_of_start + index - start - 1 for index in scored]
        joined.ids += trace.ids[start : stop - 1]
        body.append(joined)
    labels = [trace.ids[index] for index in scored] * len(subsets)
    return Example(trace.id, prefix, body, predictors, labels, [ALLOW_ALL] * len(labels), 1.0)


def _sampled_indices(trace: Trace) -> list[int]:
    return [i for i, logprob in enumerate(trace.logprobs) if logprob is not None]


def _replay_bans(trace: Trace, indices: list[int]) -> list[int]:
    """The `ALLOW_` bits under which each of these tokens was sampled."""
    budget, spans, roles = Budget(trace.grammar, trace.sampling), trace.spans, trace.token_roles
    max_items = [budget.max_plan_items(Spent.before(span.start + 1, spans)) for span in spans if span.plan]
    allowed = []
    for index in indices:
        part, block, path = roles[index]
        items_left = max_items[block - 1] - path if part == "plan" else 0
        spent = Spent.before(index, spans) if part == "main" else Spent()  # Only there does it decide a ban.
        allowed.append(budget.allowed(_STATE_IN[part], spent, block, items_left))
    return allowed


def _example(trace: Trace, flat: bool, scored: list[int], allowed: list[int], temperature: float) -> Example:
    spans = [] if flat else trace.spans
    prefix = Segment(trace.prompt_ids[:-1])
    predictors = _predictors(trace, spans)
    return Example(
        name=trace.id,
        prefix=prefix,
        body=_body(trace, spans, prefix),
        predictors=[predictors[index] for index in scored],
        labels=[trace.ids[index] for index in scored],
        allowed=allowed,
        temperature=temperature,
    )


def _body(trace: Trace, spans: list[BlockSpan], prefix: Segment) -> list[Segment]:
    """The segments that the sampler wrote, from the prompt's last token on."""
    trunk = Segment(trace.prompt_ids[-1:], [prefix])
    body = [trunk]
    written = 0
    for span in spans:
        trunk.ids += trace.ids[written : span.paths[0].start]
        paths = [Segment(trace.ids[path.start : path.stop], [trunk]) for path in span.paths]
        trunk = graph.join(paths, trace.join)
        body += [*paths, trunk]
        written = span.paths[-1].stop
    trunk.ids += trace.ids[written:]
    trunk.ids.pop()  # The last token predicts nothing.
    return body


def _predictors(trace: Trace, spans: list[BlockSpan]) -> list[int]:
    """For each of the response's tokens, the row of the body that predicts it.

    The body is the prompt's last token and then the response in reading order, so row i predicts token i. (That is
    wrong for the forced tags around a `merge` block's paths, which are never scored.) A `reencode` join copies all
    paths but the first onto the trunk, and so shifts the rows that follow.
    """
    if trace.join == "merge":
        return list(range(len(trace.ids)))
    predictors: list[int] = []
    shift = 0
    for span in spans:
        copied = range(span.paths[0].stop, span.paths[-1].stop)
        predictors += range(len(predictors) + shift, copied.stop + shift)
        shift += len(copied)
        # A demonstration teaches a later path's forced start as flat text, after the paths before it. Only the copy
        # on the trunk sees those paths. The very first copied token follows path 1, which has no copy.
        for number in range(1, len(span.paths)):
            start = span.paths[number].start
            item_copy = trace.grammar.item_copy(span.plan[number]) if span.plan else []
            for index in range(max(start, copied.start + 1), start + 1 + len(item_copy)):
                predictors[index] += len(copied)
    predictors += range(len(predictors) + shift, len(trace.ids) + shift)
    return predictors
