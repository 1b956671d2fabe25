"""Rollouts are the responses that a GRPO step samples and rewards. One rank makes all those to one problem."""

from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.settings import Prompt, Sampling
from anabranch.core.trace import Trace
from anabranch.engine.request import Request, check_context, check_sampling, no_room_to_fork, request_for
from anabranch.errors import AnabranchError
from anabranch.evaluation.sampling import grade_sampled
from anabranch.evaluation.scorer import rewarded
from anabranch.grading.rewards import Reward
from anabranch.grading.verdicts import TraceGrader
from anabranch.model.model import Model
from anabranch.tokenizer.tokenizer import Tokenizer
from anabranch.training.order import batch_rows
from anabranch.training.rl.advantages import advantage_of, teaches, weigh
from anabranch.training.settings import GrpoStage


@dataclass(frozen=True)
class RolloutGroup:
    """The responses to one problem, with their rewards and advantages."""

    traces: list[Trace]
    """The list is empty on the ranks that do not hold the group."""
    has_signal: bool
    """Whether dynamic sampling keeps the group."""


class Rollouts:
    """A rank's requests are a flat list, with one of its groups after another."""

    def __init__(self, model: Model, stage: GrpoStage, prompts: list[Request], grader: TraceGrader) -> None:
        self._stage = stage
        self._prompts = prompts
        self._grader = grader
        self._reward = Reward(stage.reward, stage.reward_timeout)
        self._advantage = advantage_of(stage, model)
        self._seed = f"{model.sampling.seed} {stage.name}"
        self._mesh = mesh = model.mesh
        # Problems are dealt out a mini-batch at a time, so that every update keeps all ranks at work.
        positions = sorted(range(stage.batch), key=lambda position: position % stage.mini_batches)
        self._trained_positions = positions[mesh.data.rank :: mesh.data.size]
        self._own_positions = self._trained_positions[mesh.tensor.rank :: mesh.tensor.size]
        if mesh.link:
            self._own_positions = positions if mesh.world.first else []

    def requests(self, step: int) -> Iterator[list[Request]]:
        """The step's batch, and then the extra batches that dynamic sampling may ask for."""
        stage = self._stage
        samples_so_far = Counter[tuple[int, ...]]()
        for extra in range(1 + stage.dynamic_sampling):
            # Extra batches have an order of their own, so that the step alone still says where the data stands.
            seed = f"{self._seed} extra {extra}" if extra else self._seed
            groups = []
            for row in batch_rows(len(self._prompts), stage.batch, step, seed):
                # A prompt that comes twice in a step must not get the same random numbers twice.
                prompt = tuple(self._prompts[row].prompt_ids)
                samples = range(samples_so_far[prompt], samples_so_far[prompt] + stage.samples)
                samples_so_far[prompt] = samples.stop
                groups.append([replace(self._prompts[row], step=step, sample=sample) for sample in samples])
            yield [request for position in self._own_positions for request in groups[position]]

    def weigh(self, sampled: Iterable[tuple[Request, Trace]], requests: list[Request]) -> dict[int, RolloutGroup]:
        """Grade, reward and weigh this rank's responses. Return its groups by their positions in the batch."""
        graded, samples = grade_sampled(sampled, self._grader), self._stage.samples
        traces = [graded[request] for request in requests]
        values = self._reward(traces, [each.problem for each in requests], requests[0].step) if requests else []
        traces = [rewarded(trace, value) for trace, value in zip(traces, values, strict=True)]
        return {
            position: self._group(traces[index * samples : (index + 1) * samples])
            for index, position in enumerate(self._own_positions)
        }

    def redistribute(self, own: dict[int, RolloutGroup]) -> list[RolloutGroup]:
        """The whole batch in order. Each group moves from the rank that weighed it to those that train on it."""
        mesh, trained = self._mesh, self._trained_positions
        has_signal = ChainMap(*mesh.world.gather({position: group.has_signal for position, group in own.items()}))
        if mesh.link:  # The first rank holds the whole batch.
            wanted = mesh.world.gather(trained)
            held = mesh.world.scatter([{position: own[position] for position in each} for each in wanted if own])
        else:
            held = dict(ChainMap(*mesh.tensor.gather(own)))
        return [
            held[position] if position in trained else RolloutGroup([], has_signal[position])
            for position in range(self._stage.batch)
        ]

    def _group(self, traces: list[Trace]) -> RolloutGroup:
        """As in DAPO, the penalty for length is no reason to keep a group. A response that timed out is left out."""
        kept = [trace for trace in traces if not trace.timed_out]
        weighed = weigh([self._with_length_penalty(trace) for trace in kept], self._advantage) if kept else []
        rewards_differ = len({trace.reward for trace in kept}) > 1
        left_out = [trace for trace in traces if trace.timed_out]
        return RolloutGroup(weighed + left_out, rewards_differ if self._stage.compares_rewards else teaches(weighed))

    def _with_length_penalty(self, trace: Trace) -> Trace:
        """DAPO's penalty starts `overlong_tokens` before the limit, and rises evenly up to it."""
        margin = self._stage.overlong_tokens
        if not margin:
            return trace
        excess = max(trace.total_tokens - (trace.sampling.max_tokens - margin), 0)
        return replace(trace, reward=(trace.reward or 0.0) - self._stage.overlong_penalty * (excess / margin))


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
    if warning := no_room_to_fork(tokenizer.grammar, sampling):
        log.warning(f"In stage {stage.name}, {warning}")
    requests = [request_for(tokenizer, each, prompt, sampling, stage.name) for each in problems]
    if limit := stage.max_prompt_tokens:
        requests = [request for request in requests if len(request.prompt_ids) <= limit]
        if not requests:
            raise AnabranchError(f"Every prompt of stage {stage.name} is longer than max_prompt_tokens = {limit}.")
        if dropped := len(problems) - len(requests):
            log.warning(f"Stage {stage.name} drops {dropped} problems whose prompts are longer than {limit} tokens.")
    for request in requests:
        check_context(context, request.problem, request.prompt_ids, sampling)
    return requests
