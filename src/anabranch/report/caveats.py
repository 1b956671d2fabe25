"""What a comparison says about itself: what its intervals cover, and the ways in which its groups were not alike."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import ceil
from typing import Any

from anabranch.core.wording import counted
from anabranch.report import tables
from anabranch.report.groups import ComparedEvaluation, Groups, by_model, same_seeds
from anabranch.report.outcomes import Figures
from anabranch.report.redaction import redacted

_NEARLY_EQUAL = 1.02
"""Costs within this ratio count as equal."""


def covers(groups: Groups, baseline: str) -> str:
    single = [name for name, members in groups.items() if len(by_model(members)) == 1]
    text = "Intervals are 95%, and cover the choice of problems and samples"
    if len(single) == len(groups):
        text += ". They do not cover the training seed, which takes several runs in a group."
    else:
        text += f", and the training seed except for {', '.join(single)}." if single else ", and the training seed."
    others = [name for name in groups if name != baseline]
    paired = [name for name in others if same_seeds(groups[name], groups[baseline])]
    by_seed = " and by seed" if paired == others else f", and for {', '.join(paired)} by seed" if paired else ""
    text += f" Differences are paired by problem{by_seed}." if others else ""
    for name, members in groups.items():
        if strategy := members[0].evaluation.strategy:
            text += f" Each answer of {name} was chosen by the strategy {strategy}, and its tokens count them all."
    return text


def unlike_runs(groups: Groups) -> Iterator[str]:
    for name, members in groups.items():
        for member in members:
            last = member.folder.stages[-1]["name"] if member.folder.stages else member.stage
            if member.given == member.folder.path and last not in member.folder.results:
                yield f"{member.given.name} has not finished, and counts as it was at {member.stage}."
        stages = {member.stage for member in members if member.folder.recipe}
        if len(stages) > 1:
            yield f"The runs of {name} are at different stages: {', '.join(sorted(stages))}."
        seeds = [member.seed for member, *_ in by_model(members) if member.folder.recipe]
        if len(set(seeds)) < len(seeds):
            yield f"Some runs of {name} share a seed, so its intervals may be too narrow."


def unlike_protocols(groups: Groups) -> Iterator[str]:
    protocols = [(name, redacted(member.evaluation.protocol)) for name in groups for member in groups[name]]
    for key in dict.fromkeys(key for _, protocol in protocols for key in protocol):
        yield from _differing(key, [(name, protocol[key]) for name, protocol in protocols if key in protocol])
    for name, members in groups.items():
        if unknown := [key for key in ("max_tokens", "top_k", "top_p") if key in members[0].evaluation.unknown]:
            yield f"The endpoint of {name} chose its own {', '.join(unknown)}."


def unlike_samples(data: str, figures: Mapping[str, Figures]) -> Iterator[str]:
    counts = [(name, int(model.mean())) for name, own in figures.items() for model in own["samples"]]
    return _differing(f"the number of samples on {data}", counts)


def unlike_rewards(groups: Groups) -> Iterator[str]:
    rewards = [
        (name, member.evaluation.reward)
        for name in groups
        for member in groups[name]
        if any(score.reward is not None for score in member.scores.values())
    ]
    for warning in _differing("reward", [(name, reward) for name, reward in rewards if reward]):
        yield f"{warning} Different rewards are neither subtracted nor averaged."
    unnamed = dict.fromkeys(name for name, reward in rewards if not reward)
    if unnamed and len(rewards) > 1:
        yield f"Nothing records which reward scored {', '.join(unnamed)}, so it is not set against any other."


def reward_of(members: Sequence[ComparedEvaluation]) -> str | None:
    """The name of the reward that all of a group's evaluations are known to have."""
    names = {member.evaluation.reward for member in members}
    return names.pop() if len(names) == 1 else None


def unequal_tokens(data: str, figures: Mapping[str, Figures], baseline: str) -> Iterator[str]:
    """A warning for each group whose votes do not cost what a response of the baseline does."""
    budget = figures[baseline]["total_tokens"].mean()
    for name, own in figures.items():
        spent, samples = own["total_tokens"].mean(), int(own["samples"].min())
        sides = f"On {data}, {name} spends {spent:,.0f} tokens and {baseline} {budget:,.0f}"
        if spent > budget * _NEARLY_EQUAL:
            yield f"{sides}, since even one of its responses costs more. Make it the baseline."
        elif spent * _NEARLY_EQUAL < budget:
            yield f"{sides}, since it has {counted(samples, 'sample')}, and needs {ceil(samples * budget / spent)}."


def _differing(what: str, values: Iterable[tuple[str, Any]]) -> Iterator[str]:
    """A warning that says which groups have which value, unless all have the same."""
    holders: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for name, value in values:
        holders[repr(value), tables.setting(value, 60)][name] = None
    if len(holders) > 1:
        sides = (f"{text} for {', '.join(names)}" for (_, text), names in holders.items())
        yield f"The evaluations differ in {what}: {'; '.join(sides)}."
