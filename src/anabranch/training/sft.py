"""Supervised fine-tuning: the mean negative log-likelihood of demonstrations, each on its own graph."""

from anabranch.core import scoring
from anabranch.model.model import Model
from anabranch.training.dataset import TokenizedDataset
from anabranch.training.learner import Learner
from anabranch.training.order import batch_rows, fill_packs
from anabranch.training.settings import Stage
from anabranch.training.step import StepResult


def packs_of(spool: TokenizedDataset, pack_tokens: int | None, seed: str) -> list[list[int]]:
    """The rows of each unit of a batch."""
    lengths = [entry.tokens for entry in spool.entries]
    return fill_packs(lengths, pack_tokens, seed) if pack_tokens else [[i] for i in range(len(lengths))]


class Sft:
    def __init__(
        self, model: Model, stage: Stage, demonstrations: TokenizedDataset, pack_tokens: int | None = None
    ) -> None:
        self._stage = stage
        self._spool = demonstrations
        self._seed = f"{model.sampling.seed} {stage.name}"
        self._packs = packs_of(demonstrations, pack_tokens, self._seed)
        self.learner = Learner(model, stage, stage.total_steps(len(self._packs)))

    def step(self, step: int) -> StepResult:
        report, spool, flat = StepResult(), self._spool, self._stage.scoring == "flat"
        packs = batch_rows(len(self._packs), self._stage.batch, step, self._seed)
        ranks = self.learner.model.mesh.world
        traces = spool.read_share([row for pack in packs for row in self._packs[pack]], ranks)
        examples = [scoring.as_demonstration(trace, flat=flat) for trace in traces]
        tokens = sum(ranks.gather(sum(len(example.labels) for example in examples)))
        with report.timing("train"):
            loss, _ = self.learner.backward(examples, lambda logprobs, _: -logprobs.sum(), tokens)
            report.metrics |= {"loss": loss, **self.learner.update(step), "trained_tokens": tokens}
        return report
