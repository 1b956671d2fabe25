"""GRPO's groups: each is sampled and rewarded on one rank, and the others learn only a summary of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import fsum
from statistics import fmean

from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.settings import Prompt, Sampling
from anabranch.core.trace import Trace
from anabranch.distributed import interrupts
from anabranch.engine.request import Request, Sampler, check_context, check_sampling
from anabranch.errors import AnabranchError
from anabranch.evaluation import behaviour
from anabranch.evaluation.graded import sample_graded
from anabranch.grading import Grader
from anabranch.grading.rewards import Reward
from anabranch.model.model import Model
from anabranch.tokenizer.tokenizer import Tokenizer
from anabranch.training.order import batch_rows
from anabranch.training.rl import losses
from anabranch.training.rl.weight_sync import Samplers
from anabranch.training.settings import GrpoStage
from anabranch.training.step import BeforeUpdate, StepResult

_NEARLY_ALL = 0.9


def usable_prompts(
    tokenizer: Tokenizer,
    context: int,
    stage: GrpoStage,
    problems: Sequence[Problem],
    prompt: Prompt,
    sampling: Sampling,
) -> list[Request]:
    """A request for each problem whose prompt is short enough."""
    check_sampling(tokenizer.grammar, sampling)
    requests = [
        Request(each, tokenizer.encode_prompt(each, prompt), sampling, stage=stage.name, tag_names=prompt.tag_names)
        for each in problems
    ]
    if limit := stage.max_prompt_tokens:
        requests = [request for request in requests if len(request.prompt_ids) <= limit]
        if not requests:
            raise AnabranchError(f"Every prompt of stage {stage.name} is longer than max_prompt_tokens = {limit}.")
        if dropped := len(problems) - len(requests):
            log.warning(f"Stage {stage.name} drops {dropped} problems whose prompts are longer than {limit} tokens.")
    for request in requests:
        check_context(context, request.problem, request.prompt_ids, sampling)
    return requests


@dataclass(frozen=True)
class Group:
    """The responses to one problem."""

    place: int
    """In its batch."""
    lengths: list[int]
    """The sampled tokens of each response, or 0 for one that is masked."""
    advantages: list[float]
    signal: bool
    """Whether the rewards differ, before any penalty for length."""
    figures: dict[str, tuple[float | None, int]]
    """Each metric's mean, and over how many values."""
    stored: list[Trace]
    traces: list[Trace]
    """Empty on every rank but the one that sampled them."""


class Rollouts:
    def __init__(
        self, model: Model, stage: GrpoStage, prompts: list[Request], samplers: Samplers, grader: Grader
    ) -> None:
        self._model = model
        self._stage = stage
        self._prompts = prompts
        self._samplers = samplers
        self._grader = grader
        self._reward = Reward(stage.reward, stage.reward_timeout)
        self._seed = f"{model.sampling.seed} {stage.name}"
        self._warned = False

    def collect(self, step: int, report: StepResult) -> list[Group]:
        """The groups to train on. The report describes the first batch, which no filter has touched."""
        stage, seen = self._stage, Counter[int]()
        try:
            with report.timing("sample"), self._samplers.on(self._model, stage.max_logprob_gap) as (_, sampler):
                groups = first = self._batch(sampler, self._requests(step, 0, seen), report)
                drawn = 1
                while drawn <= stage.dynamic_sampling and sum(group.signal for group in groups) < stage.batch:
                    groups = groups + self._batch(sampler, self._requests(step, drawn, seen), report)
                    drawn += 1
        except AnabranchError as error:
            if self._model.mesh.world.all_raise(error):
                raise BeforeUpdate(str(error)) from error
            raise
        report.times["sample"] -= report.times["reward"]
        report.metrics |= self._describe(first)
        report.rollouts = [trace for group in first for trace in group.stored]
        if stage.dynamic_sampling:
            report.metrics["sampled_groups"] = len(groups)
            groups = [group for group in groups if group.signal][: stage.batch]
            report.metrics["trained_groups"] = len(groups)
        return groups

    def _requests(self, step: int, extra: int, seen: Counter[int]) -> list[list[Request]]:
        """Extra batches have an order of their own, so that the step alone still says where the data stands."""
        samples, groups = self._stage.samples, []
        seed = f"{self._seed} extra {extra}" if extra else self._seed
        for row in batch_rows(len(self._prompts), self._stage.batch, step, seed):
            # A problem that comes twice in a step must not get the same random numbers twice.
            groups.append([replace(self._prompts[row], step=step, sample=seen[row] + i) for i in range(samples)])
            seen[row] += samples
        return groups

    def _batch(self, sampler: Sampler, requests: list[list[Request]], report: StepResult) -> list[Group]:
        ranks, own = self._model.mesh.world, dict[int, Group]()
        # Dealt out a mini-batch at a time, so that every update keeps all ranks at work.
        places = sorted(range(len(requests)), key=lambda place: place % self._stage.mini_batches)
        asked = {place: requests[place] for place in places[ranks.rank :: ranks.size]}
        shares = ranks.together(partial(self._sample, sampler, asked, own, report))
        everyone = {group.place: group for share in shares for group in share} | own
        return [everyone[place] for place in range(len(requests))]

    def _sample(
        self, sampler: Sampler, asked: dict[int, list[Request]], own: dict[int, Group], report: StepResult
    ) -> list[Group]:
        """Fill `own`, and return what the other ranks need of it."""
        with interrupts.allowed():
            traces = dict(sample_graded(sampler, self._grader, [each for group in asked.values() for each in group]))
            with report.timing("reward"):
                for place, group in asked.items():
                    rewards = [self._reward(traces[each], each.problem, each.step) for each in group]
                    own[place] = self._group(place, [traces[each] for each in group], rewards)
        return [replace(group, traces=[]) for group in own.values()]

    def _group(self, place: int, traces: list[Trace], rewards: list[float]) -> Group:
        stage, signal = self._stage, min(rewards) < max(rewards)
        if stage.overlong_tokens:
            excess = (losses.overlong(t.total_tokens, t.sampling.max_tokens, stage.overlong_tokens) for t in traces)
            rewards = [reward - stage.overlong_penalty * share for reward, share in zip(rewards, excess, strict=True)]
        traces = [replace(trace, reward=reward) for trace, reward in zip(traces, rewards, strict=True)]
        sampled = [[logprob for logprob in trace.logprobs if logprob is not None] for trace in traces]
        masked = [stage.mask_truncated and trace.finish == "length" for trace in traces]
        graded = [trace.correct for trace in traces if trace.verdict is not None]
        blocks = sum(len(trace.spans) for trace in traces)
        figures = {
            "reward": (fmean(rewards), len(rewards)),
            "accuracy": (behaviour.mean(graded), len(graded)),
            "no_signal": (float(min(rewards) == max(rewards)), 1),
            # The samples come from the whole distribution, so their mean surprise is an unbiased estimate.
            "entropy": (behaviour.mean(-logprob for each in sampled for logprob in each), sum(map(len, sampled))),
        }
        for name, value in behaviour.shape(traces).items():
            figures[name] = value, blocks if name in ("width", "block_position") else len(traces)
        return Group(
            place=place,
            lengths=[0 if mask else len(each) for each, mask in zip(sampled, masked, strict=True)],
            advantages=losses.group_advantages(rewards, scaled=stage.scale_advantages),
            signal=signal,
            figures=figures,
            stored=traces if place < stage.keep_rollouts else [],
            traces=traces,
        )

    def _describe(self, groups: Sequence[Group]) -> dict[str, float | None]:
        means: dict[str, float | None] = {}
        for name in groups[0].figures:
            values = [(mean, count) for mean, count in (group.figures[name] for group in groups) if mean is not None]
            total = sum(count for _, count in values)
            means[name] = fsum(mean * count for mean, count in values) / total if total else None
        if (no_signal := means["no_signal"] or 0) >= _NEARLY_ALL and not self._warned:
            self._warned = True
            log.warning(
                f"In stage {self._stage.name}, {no_signal:.0%} of a step's groups had equal rewards and so taught "
                "nothing. If that lasts, change the problems or the reward, or raise samples."
            )
        return means
