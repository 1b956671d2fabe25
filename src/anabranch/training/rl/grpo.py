"""GRPO: sample a group of responses to each problem, and move toward those with a higher reward than the rest.

Unlike the code of Parallel-R1, it scores the graph that was sampled, and puts no loss on tokens that were forced.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from anabranch.core.progress import log
from anabranch.distributed import interrupts
from anabranch.distributed.ranks import Ranks
from anabranch.engine.request import Request, Sampler
from anabranch.errors import AnabranchError
from anabranch.grading import Grader
from anabranch.model.model import Model
from anabranch.training.learner import Learner
from anabranch.training.rl import advantages, losses, metrics
from anabranch.training.rl.mini_batch import MiniBatch
from anabranch.training.rl.rollouts import RolloutGroup, Rollouts
from anabranch.training.rl.weight_sync import REMOTE_GAP, Samplers
from anabranch.training.settings import GrpoStage
from anabranch.training.step import BeforeUpdate, StepResult

_NO_SIGNAL_WARNING_SHARE = 0.9


class Grpo:
    """Build it before loading a checkpoint, since the weights that it finds become the reference policy."""

    def __init__(
        self, model: Model, stage: GrpoStage, prompts: list[Request], samplers: Samplers, grader: Grader
    ) -> None:
        self.learner = Learner(model, stage, stage.total_steps(len(prompts)), reference=bool(stage.kl))
        self._stage = stage
        self._mesh = model.mesh
        self._samplers = samplers
        self._remote = samplers.remote is not None
        self._rollouts = Rollouts(model, stage, prompts, grader)
        self._advantage: advantages.Advantage = partial(advantages.group_relative, scaled=stage.scale_advantages)
        objective = losses.OBJECTIVES[stage.objective]
        self._objective: losses.Objective = partial(objective, low=stage.clip_low, high=stage.clip_high)
        self._average = stage.average or ("responses" if stage.objective == "gspo" else "tokens")
        self._max_tokens = prompts[0].sampling.max_tokens
        self._warned = False

    def step(self, step: int) -> StepResult:
        result = StepResult()
        groups = self._sample_and_reward(step, result)
        with result.timing("train"):
            weighted = [advantages.weigh(group.traces, self._advantage) for group in groups]
            updates = []
            for mini_batch in self._split(weighted):
                # After the first update, the run cannot be saved until the step is complete.
                with nullcontext() if mini_batch.first else interrupts.held():
                    update = self._backward(mini_batch, entropy=result.metrics["entropy"] or 0.0)
                    self._check_gap(update["logprob_gap"], step)
                    updates.append(update | self.learner.update(step))
        result.metrics |= metrics.average(updates)
        return result

    def _sample_and_reward(self, step: int, result: StepResult) -> list[RolloutGroup]:
        """The groups to train on. Dynamic sampling replaces those whose rewards are all equal."""
        stage, rollouts = self._stage, self._rollouts
        groups: list[RolloutGroup] = []
        with self._sampler(result) as sampler:
            for requests in rollouts.requests(step):
                with _failing_together(self._mesh.world), interrupts.allowed():
                    traces = rollouts.sample(sampler, requests)
                    with result.timing("reward"):
                        rewards = rollouts.reward(traces, requests)
                groups += rollouts.group(traces, rewards)
                if sum(group.has_signal for group in groups) >= stage.batch:
                    break
        self._describe(groups[: stage.batch], result)
        if stage.dynamic_sampling:
            result.metrics["sampled_groups"] = len(groups)
            groups = [group for group in groups if group.has_signal][: stage.batch]
            result.metrics["trained_groups"] = len(groups)
        return groups

    def _loss(self, batch: losses.LossInputs, entropy: float) -> Tensor:
        """The summed loss of one micro-batch."""
        stage = self._stage
        loss = self._objective(batch)
        if batch.reference_logprobs is not None:
            loss = loss + stage.kl * losses.kl_estimate(batch.logprobs, batch.reference_logprobs)
        if stage.entropy_bonus:
            loss = loss + stage.entropy_bonus * losses.entropy_loss(batch.logprobs, entropy)
        if self._remote:
            loss = loss * losses.importance_weights(batch, stage.importance_cap)
        if self._average == "responses":
            loss = loss / losses.response_lengths(batch)
        return loss.sum()

    def _backward(self, mini_batch: MiniBatch, entropy: float) -> metrics.StepMetrics:
        sums = metrics.TokenSums(self._stage)

        def micro_batch_loss(logprobs: Tensor, indices: list[int]) -> Tensor:
            batch = mini_batch.loss_inputs(logprobs, indices)
            sums.add(batch)
            return self._loss(batch, entropy)

        tokens, responses = mini_batch.total_tokens, mini_batch.total_responses
        denominators = {"tokens": tokens, "responses": responses, "budget": responses * self._max_tokens}
        loss, _ = self.learner.backward(mini_batch.examples, micro_batch_loss, denominators[self._average])
        return {"loss": loss} | sums.metrics(self._mesh.data, tokens, first=mini_batch.first, remote=self._remote)

    def _split(self, groups: list[list[advantages.WeightedTrace]]) -> list[MiniBatch]:
        count = self._stage.mini_batches
        mini_batches = []
        for index in range(count):
            responses = list(chain.from_iterable(groups[index::count]))
            mini_batches.append(MiniBatch(responses, self.learner, self._stage, first=index == 0, remote=self._remote))
        return mini_batches

    @contextmanager
    def _sampler(self, result: StepResult) -> Iterator[Sampler]:
        """No weight changes within the block, so after an error that all ranks raise the run can still be saved."""
        opened = self._samplers.on(self.learner.model, self._stage.max_logprob_gap, self.learner.allocated_copies)
        try:
            with result.timing("sample"), opened as (_, sampler):
                yield sampler
        except AnabranchError as error:
            if self._mesh.world.all_raise(error):
                raise BeforeUpdate(str(error)) from error
            raise
        result.times["sample"] -= result.times["reward"]

    def _describe(self, first_batch: list[RolloutGroup], result: StepResult) -> None:
        """Only the first batch is described, as it was sampled, so that dynamic sampling does not bias the metrics."""
        result.metrics |= metrics.describe_rollouts(first_batch, self._mesh.data)
        result.rollouts = self._rollouts.gather(first_batch[: self._stage.keep_rollouts])
        no_signal = result.metrics["no_signal"] or 0.0
        if no_signal >= _NO_SIGNAL_WARNING_SHARE and not self._warned:
            self._warned = True
            log.warning(
                f"In stage {self._stage.name}, {no_signal:.0%} of a step's groups had equal rewards and so taught "
                "nothing. If that lasts, change the problems or the reward, or raise samples."
            )

    def _check_gap(self, gap: float | None, step: int) -> None:
        local_limit = 1e-3 if self.learner.model.network.precision == torch.float32 else 0.05
        limit = self._stage.max_logprob_gap or (REMOTE_GAP if self._remote else local_limit)
        if gap is not None and not gap <= limit:
            raise AnabranchError(
                f"At step {step} of stage {self._stage.name}, the sampler's and the trainer's log-probabilities differ "
                f"by {gap:.2g} on average, which passes max_logprob_gap = {limit:g}. No update was applied."
            )


@contextmanager
def _failing_together(ranks: Ranks) -> Iterator[None]:
    """If the block fails or is interrupted on any rank, all ranks raise that error at its end."""
    failure = None
    try:
        yield
    except BaseException as error:
        failure = error

    def outcome() -> None:
        if failure is not None:
            raise failure

    ranks.together(outcome)
