"""Path credit: a response's advantage goes to its paths, and to their items in the plan, by what each one added.

Each block is joined again without each of its paths in turn. What a path added is how much less likely the summary and
the answer become without it. Nothing is sampled and no reward is called, and under `merge` the joins share the paths.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from anabranch.core import scoring
from anabranch.core.trace import Trace
from anabranch.training.rl.rollouts import RolloutGroup

_BASE_NATS = 1.0
"""Every path counts as having added this much, so that paths which change nothing share alike."""


def credit_paths(
    groups: Sequence[RolloutGroup], score: Callable[[list[scoring.Example]], list[Tensor]]
) -> list[RolloutGroup]:
    """Every rank must call this, since `score` needs the shards of all."""
    taught = [trace for group in groups for trace in group.traces if trace.advantage]
    blocks = [(trace, block) for trace in taught for block, span in enumerate(trace.spans) if len(span.paths) > 1]
    examples = [scoring.as_rejoined(trace, block, _subsets(trace, block)) for trace, block in blocks]
    weights: dict[int, dict[tuple[int, int], float]] = {id(trace): {} for trace in taught}
    for (trace, block), logprobs in zip(blocks, score(examples), strict=True):
        for path, weight in enumerate(_weights(logprobs, len(trace.spans[block].paths)), 1):
            weights[id(trace)][block + 1, path] = weight
    return [
        replace(group, traces=[_credited(trace, weights.get(id(trace))) for trace in group.traces]) for group in groups
    ]


def _subsets(trace: Trace, block: int) -> list[list[int]]:
    """All the paths, and then all but each one."""
    paths = range(len(trace.spans[block].paths))
    return [[path for path in paths if path != left_out] for left_out in (None, *paths)]


def _weights(logprobs: Tensor, paths: int) -> list[float]:
    """A weight for each path. Their mean is 1."""
    with_all, *without_each = (each.sum().item() for each in logprobs.tensor_split(paths + 1))
    added = [_BASE_NATS + max(with_all - without, 0.0) for without in without_each]
    return [paths * each / sum(added) for each in added]


def _credited(trace: Trace, weights: dict[tuple[int, int], float] | None) -> Trace:
    """A plan's tags decide how many paths there are, which is no one path's doing, so they keep their advantage."""
    if not weights:
        return trace
    roles, sampled = trace.token_roles, iter(trace.sampled_advantages)
    by_id = []
    for role, following, logprob in zip(roles, [*roles[1:], None], trace.logprobs, strict=True):
        ends_item = role.part == "plan" and following != role
        weight = 1.0 if ends_item else weights.get((role.block, role.path), 1.0)
        by_id.append(None if logprob is None else next(sampled) * weight)
    return replace(trace, advantage=by_id)
