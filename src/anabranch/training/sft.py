"""Supervised fine-tuning: the mean negative log-likelihood of demonstrations, each on its own graph."""

from anabranch import scoring
from anabranch.model.model import Model
from anabranch.training.learner import Learner
from anabranch.training.order import batch_rows, fill_packs
from anabranch.training.settings import Stage
from anabranch.training.spool import Spool
from anabranch.training.step import Report


class Sft:
    def __init__(self, model: Model, stage: Stage, demonstrations: Spool, pack_tokens: int | None = None) -> None:
        self._stage = stage
        self._spool = demonstrations
        self._seed = f"{model.sampling.seed} {stage.name}"
        lengths = [entry.tokens for entry in demonstrations.entries]
        self._packs = (
            fill_packs(lengths, pack_tokens, self._seed) if pack_tokens else [[i] for i in range(len(lengths))]
        )
        self.learner = Learner(model, stage, stage.total_steps(len(self._packs)))

    def step(self, step: int) -> Report:
        report, spool, flat = Report(), self._spool, self._stage.scoring == "flat"
        packs = batch_rows(len(self._packs), self._stage.batch, step, self._seed)
        traces = (spool.read(spool.entries[row]) for pack in packs for row in self._packs[pack])
        examples = [scoring.as_demonstration(trace, flat=flat) for trace in traces]
        tokens = sum(len(example.labels) for example in examples)
        with report.timing("train"):
            loss, _ = self.learner.backward(examples, lambda logprobs, _: -logprobs.sum(), tokens)
            report.metrics |= {"loss": loss, **self.learner.update(step), "trained_tokens": tokens}
        return report
