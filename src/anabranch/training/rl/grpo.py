"""GRPO: sample a group of responses to each problem, and move toward those with a higher reward than the rest.

Unlike the code of Parallel-R1, it scores the graph that was sampled, and puts no loss on tokens that were forced.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from anabranch.clients.backend import MAX_GAP
from anabranch.core.progress import log
from anabranch.distributed import interrupts
from anabranch.engine.request import Request, Sampler
from anabranch.errors import AnabranchError
from anabranch.grading.verdicts import TraceGrader
from anabranch.model.model import Model
from anabranch.training.learner import Learner
from anabranch.training.rl import losses, metrics
from anabranch.training.rl.lag import Lookahead
from anabranch.training.rl.mini_batch import MiniBatch
from anabranch.training.rl.no_signal import explain_no_signal
from anabranch.training.rl.objectives import objective_of
from anabranch.training.rl.path_credit import credit_paths
from anabranch.training.rl.rollouts import RolloutGroup, Rollouts
from anabranch.training.samplers import Samplers
from anabranch.training.settings import GrpoStage
from anabranch.training.step import BeforeUpdate, StepResult


class Grpo:
    """Build it before loading a checkpoint, since the weights that it finds become the reference policy."""

    def __init__(
        self, model: Model, stage: GrpoStage, prompts: list[Request], samplers: Samplers, grader: TraceGrader
    ) -> None:
        self.learner = Learner(model, stage, stage.total_steps(len(prompts)), reference=stage.has_reference)
        self._stage = stage
        self._mesh = model.mesh
        self._samplers = samplers
        self._corrected = bool(samplers.remote or stage.lag) or model.network.precision != torch.float32
        """Whether the sampler's distribution may differ from the trainer's by enough that the loss corrects for it."""
        self._lookahead = Lookahead(self.learner)
        self._rollouts = Rollouts(model, stage, prompts, grader)
        self._objective = objective_of(stage)
        self._average = stage.average or ("responses" if stage.objective == "gspo" else "tokens")
        self._sampling = prompts[0].sampling
        self._warned = False

    def step(self, step: int) -> StepResult:
        """Sample, reward, advantage, loss, update. The sampler's memory is given back before training needs it."""
        result = StepResult()
        with self._lookahead.step(), self._all_or_nothing():
            groups = self._roll_out(step, result)
            if self._stage.advantage == "path-credit":
                with result.timing("credit"):
                    groups = credit_paths(groups, self.learner.score)
            groups = self._select(groups, result)
            with result.timing("train"):
                self._learn(groups, step, result)
        return result

    def _roll_out(self, step: int, result: StepResult) -> list[RolloutGroup]:
        groups: list[RolloutGroup] = []
        with self._sampler(result) as sampler:
            if self._stage.lag:
                result.metrics["logprob_gap"] = self._samplers.probe(self.learner.model, sampler)
                self._check_gap(result.metrics["logprob_gap"], step)
            for requests in self._rollouts.requests(step):  # There are several batches only under dynamic sampling.
                with result.timing("reward"):  # Responses are graded while others are still being sampled.
                    with self._on_this_rank():
                        sampled = result.timing_each("sample", self._lookahead.sample(sampler, requests))
                        own = self._rollouts.weigh(sampled, requests)
                    groups += self._rollouts.redistribute(own)
                if sum(group.has_signal for group in groups) >= self._stage.batch:
                    break
            if self._stage.lag and step < self.learner.steps:
                with self._on_this_rank():
                    requests = next(self._rollouts.requests(step + 1))
                    self._lookahead.start(sampler, requests, beside_training=self._samplers.are_apart)
        return groups

    def _learn(self, groups: list[RolloutGroup], step: int, result: StepResult) -> None:
        loss = partial(self._loss, entropy=result.metrics["entropy"] or 0.0)
        updates = []
        for mini_batch in self._split(groups):
            # After the first update, the run cannot be saved until the step is complete.
            with nullcontext() if mini_batch.first else interrupts.held():
                measured = self._backward(mini_batch, loss)
                self._check_gap(measured.get("logprob_gap"), step)
                updates.append(measured | self.learner.update(step))
        result.metrics |= metrics.average(updates)

    def _loss(self, batch: losses.LossInputs, entropy: float) -> Tensor:
        """The summed loss of one micro-batch."""
        stage = self._stage
        loss = self._objective(batch)
        if stage.kl and batch.reference_logprobs is not None:
            loss = loss + stage.kl * losses.kl_estimate(batch.logprobs, batch.reference_logprobs)
        if stage.entropy_bonus:
            loss = loss + stage.entropy_bonus * losses.entropy_loss(batch.logprobs, entropy)
        if self._corrected:
            loss = loss * losses.importance_weights(batch, stage.importance_cap)
        if self._average == "responses":
            loss = loss / losses.response_lengths(batch)
        return loss.sum()

    def _backward(self, mini_batch: MiniBatch, loss: Callable[[losses.LossInputs], Tensor]) -> metrics.StepMetrics:
        sums = metrics.TokenSums(self._stage)

        def micro_batch_loss(logprobs: Tensor, indices: list[int]) -> Tensor:
            batch = mini_batch.loss_inputs(logprobs, indices)
            sums.add(batch)
            return loss(batch)

        tokens, responses = mini_batch.total_tokens, mini_batch.total_responses
        denominators = {"tokens": tokens, "responses": responses, "budget": responses * self._sampling.max_tokens}
        mean, _ = self.learner.backward(mini_batch.examples, micro_batch_loss, denominators[self._average])
        return {"loss": mean} | sums.metrics(self._mesh.data, tokens, first=mini_batch.first, corrected=self._corrected)

    def _select(self, groups: list[RolloutGroup], result: StepResult) -> list[RolloutGroup]:
        """Describe the groups, and return those to train on. Dynamic sampling drops the ones that have no signal."""
        stage = self._stage
        self._describe(groups[: stage.batch], result)
        if not stage.dynamic_sampling:
            return groups
        kept = [group for group in groups if group.has_signal][: stage.batch]
        result.metrics |= {"sampled_groups": len(groups), "trained_groups": len(kept)}
        return kept

    def _split(self, groups: list[RolloutGroup]) -> list[MiniBatch]:
        count = self._stage.mini_batches
        mini_batches = []
        for index in range(count):
            responses = [trace for group in groups[index::count] for trace in group.traces]
            mini_batches.append(
                MiniBatch(responses, self.learner, self._stage, first=index == 0, corrected=self._corrected)
            )
        return mini_batches

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """An error that all ranks raise becomes `BeforeUpdate`, if the step has made no update or can undo them."""
        restore = self.learner.backup() if self._stage.needs_backup else None
        updates_before = self.learner.updates
        try:
            yield
        except AnabranchError as error:
            if restore:
                restore()
            if self._mesh.world.all_raise(error) and (restore or self.learner.updates == updates_before):
                raise BeforeUpdate(str(error)) from error
            raise

    @contextmanager
    def _on_this_rank(self) -> Iterator[None]:
        """Work that needs no other rank. Ctrl-C may cut it short, and an error in it is raised on every rank."""
        with self._mesh.world.failing_together(), interrupts.allowed():
            yield

    @contextmanager
    def _sampler(self, result: StepResult) -> Iterator[Sampler]:
        opened = self._samplers.on(self.learner.model, self._stage.max_logprob_gap)
        with result.timing("sample"), opened as (_, sampler):
            yield sampler

    def _describe(self, first_batch: list[RolloutGroup], result: StepResult) -> None:
        """Only the first batch is described, as it was sampled, so that dynamic sampling does not bias the metrics."""
        result.metrics |= metrics.describe_rollouts(first_batch, self._stage, self._mesh.data)
        shares = self._mesh.data.gather(first_batch[: self._stage.keep_rollouts])
        result.rollouts = [trace for each in zip(*shares, strict=True) for group in each for trace in group.traces]
        warning = None if self._warned else explain_no_signal(result.metrics, self._stage, self._sampling)
        if warning:
            self._warned = True
            log.warning(warning)

    def _check_gap(self, gap: float | None, step: int) -> None:
        local_limit = 1e-3 if self.learner.model.network.precision == torch.float32 else 0.1
        limit = self._stage.max_logprob_gap or (MAX_GAP if self._samplers.remote else local_limit)
        with self._mesh.world.failing_together():
            if gap is not None and not gap <= limit:
                raise AnabranchError(
                    f"At step {step} of stage {self._stage.name}, the sampler's and the trainer's log-probabilities "
                    f"differ by {gap:.2g} on average, which passes max_logprob_gap = {limit:g}. No update was applied."
                )
