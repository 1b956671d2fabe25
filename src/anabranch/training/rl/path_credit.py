"""Path credit: a response's advantage goes to its paths, and to their items in the plan, by what each one added.

Each block is joined again without each of its paths in turn. What a path added is how much less likely the summary and
the answer become without it. Nothing is sampled and no reward is called, and under `merge` the joins share the paths.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from anabranch.core import scoring
from anabranch.core.trace import Trace
from anabranch.training.rl.advantages import WeightedGroup, WeightedTrace

_BASE_NATS = 1.0
"""Every path counts as having added this much, so that paths which change nothing share alike."""


def credit_paths(
    groups: Sequence[WeightedGroup], score: Callable[[list[scoring.Example]], list[Tensor]]
) -> list[WeightedGroup]:
    """Every rank must call this, since `score` needs the shards of all."""
    taught = [each.trace for group in groups for each in group.weighted if any(each.advantages)]
    blocks = [(trace, block) for trace in taught for block, span in enumerate(trace.spans) if len(span.paths) > 1]
    examples = [scoring.as_rejoined(trace, block, _subsets(trace, block)) for trace, block in blocks]
    weights: dict[int, dict[tuple[int, int], float]] = {id(trace): {} for trace in taught}
    for (trace, block), logprobs in zip(blocks, score(examples), strict=True):
        for path, weight in enumerate(_weights(logprobs, len(trace.spans[block].paths)), 1):
            weights[id(trace)][block + 1, path] = weight
    return [
        replace(group, weighted=[_reweighted(each, weights.get(id(each.trace), {})) for each in group.weighted])
        for group in groups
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


def _reweighted(weighted: WeightedTrace, weights: dict[tuple[int, int], float]) -> WeightedTrace:
    """A plan's tags decide how many paths there are, which is no one path's doing, so they keep their advantage."""
    trace, roles = weighted.trace, weighted.trace.token_roles
    factors = []
    for role, following, logprob in zip(roles, [*roles[1:], None], trace.logprobs, strict=True):
        if logprob is not None:
            ends_item = role.part == "plan" and following != role
            factors.append(1.0 if ends_item else weights.get((role.block, role.path), 1.0))
    return WeightedTrace(trace, [each * factor for each, factor in zip(weighted.advantages, factors, strict=True)])
