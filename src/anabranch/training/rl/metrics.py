"""What a GRPO step logs about its rollouts and its updates, over all ranks."""

from collections import defaultdict
from collections.abc import Sequence
from math import fsum
from typing import NamedTuple

import torch

from anabranch.distributed.ranks import Ranks
from anabranch.evaluation import behaviour
from anabranch.training.rl import losses
from anabranch.training.rl.advantages import teaches
from anabranch.training.rl.rollouts import RolloutGroup
from anabranch.training.settings import GrpoStage

StepMetrics = dict[str, float | None]


class _GroupMean(NamedTuple):
    value: float | None
    weight: int


def describe_rollouts(groups: Sequence[RolloutGroup], stage: GrpoStage, ranks: Ranks) -> StepMetrics:
    """Each rank describes the groups that it sampled, so that no trace has to be sent."""
    own = [_describe_group(group, stage) for group in groups if group.traces]
    described = [group for share in ranks.gather(own) for group in share]
    return {name: _pool([group[name] for group in described]) for name in described[0]} | _reward_parts(groups, ranks)


def _reward_parts(groups: Sequence[RolloutGroup], ranks: Ranks) -> StepMetrics:
    """A part that a response lacks counts as 0, so that the parts' means add up to the mean reward."""
    own = [trace.reward_parts or {} for group in groups for trace in group.traces if not trace.timed_out]
    responses = [parts for share in ranks.gather(own) for parts in share]
    names = sorted({name for parts in responses for name in parts})
    return {f"reward_{name}": fsum(parts.get(name, 0) for parts in responses) / len(responses) for name in names}


def _describe_group(group: RolloutGroup, stage: GrpoStage) -> dict[str, _GroupMean]:
    traces = group.traces
    rewards = [trace.reward for trace in traces if trace.reward is not None and not trace.timed_out]
    values: dict[str, Sequence[float]] = {
        "reward": rewards,
        "accuracy": [trace.correct for trace in traces if trace.verdict is not None],
        "no_answer": [trace.verdict == "no_answer" for trace in traces if trace.verdict is not None],
        "no_signal": [not teaches(traces)],
        # Tokens are drawn from the whole distribution, so this mean is an unbiased estimate of the entropy.
        "entropy": [-logprob for trace in traces for logprob in trace.sampled_logprobs],
    }
    if stage.advantage == "distill":  # Likewise, this mean estimates KL(student, teacher).
        values["teacher_kl"] = [-advantage for trace in traces for advantage in trace.sampled_advantages]
    means = {name: _GroupMean(behaviour.mean(each), len(each)) for name, each in values.items()}
    blocks = sum(len(trace.spans) for trace in traces)
    for name, value in (behaviour.shape(traces) | (behaviour.tool_use(traces) if stage.has_tools else {})).items():
        means[name] = _GroupMean(value, blocks if name in ("width", "block_position") else len(traces))
    return means


def _pool(means: Sequence[_GroupMean]) -> float | None:
    total = sum(mean.weight for mean in means)
    return fsum(value * weight for value, weight in means if value is not None) / total if total else None


class TokenSums:
    """Sums over the tokens of one update, taken a micro-batch at a time."""

    def __init__(self, stage: GrpoStage) -> None:
        self._stage = stage
        self._sums: defaultdict[str, float] = defaultdict(float)

    @torch.no_grad()
    def add(self, batch: losses.LossInputs) -> None:
        stage = self._stage
        values = {
            "capped": losses.importance_weights(batch, stage.importance_cap) >= stage.importance_cap,
            "gap": (batch.trainer_logprobs - batch.sampler_logprobs).abs(),
        }
        if stage.built_in_objective:
            values["clipped"] = losses.is_clipped(stage.built_in_objective, batch, stage.clip_low, stage.clip_high)
        if batch.reference_logprobs is not None:
            values["kl"] = losses.kl_estimate(batch.logprobs, batch.reference_logprobs)
        self._sums["scored"] += len(batch.logprobs)
        for name, value in values.items():
            self._sums[name] += value.float().sum().item()

    def metrics(self, ranks: Ranks, total_tokens: int, *, first: bool, corrected: bool) -> StepMetrics:
        """The gap is measured only in the `first` update of a step, whose weights are still the sampler's.

        Under `lag` they are one step further, and the same figure is the drift.
        """
        shares = ranks.gather(self._sums)

        def total(name: str) -> float:
            return sum(share[name] for share in shares)

        scored = total("scored")
        has_gap = first and (corrected or self._stage.scoring == "exact")
        gap_name = "logprob_drift" if self._stage.lag else "logprob_gap"
        metrics = {
            "clip_share": total("clipped") / max(total_tokens, 1) if self._stage.built_in_objective else None,
            "kl": total("kl") / scored if scored and self._stage.has_reference else None,
            gap_name: total("gap") / scored if scored and has_gap else None,
        }
        if corrected:
            metrics["capped_share"] = total("capped") / max(total_tokens, 1)
        return metrics


def average(updates: Sequence[StepMetrics]) -> StepMetrics:
    """The mean of each metric over those of a step's updates that have it."""
    columns = {name: [update[name] for update in updates] for name in updates[0]}
    return {name: behaviour.mean(each for each in column if each is not None) for name, column in columns.items()}
