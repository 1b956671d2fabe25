"""Supervised fine-tuning: the mean negative log-likelihood of demonstrations, each on its own graph."""

from torch import Tensor

from anabranch.core import scoring
from anabranch.model.model import Model
from anabranch.training.dataset import TokenizedDataset
from anabranch.training.learner import Learner
from anabranch.training.order import batch_rows, fill_packs
from anabranch.training.settings import Stage
from anabranch.training.step import StepResult


def packs_of(dataset: TokenizedDataset, pack_tokens: int | None, seed: str) -> list[list[int]]:
    """The rows of each pack. A batch is counted in packs, and without `pack_tokens` each row is a pack of its own."""
    lengths = [entry.tokens for entry in dataset.entries]
    return fill_packs(lengths, pack_tokens, seed) if pack_tokens else [[row] for row in range(len(lengths))]


def dft_loss(logprobs: Tensor) -> Tensor:
    """Each token's loss, weighted by its probability (arXiv 2508.05629). It makes a model surer of what it prefers."""
    return -logprobs.detach().exp() * logprobs


class Sft:
    def __init__(
        self, model: Model, stage: Stage, demonstrations: TokenizedDataset, pack_tokens: int | None = None
    ) -> None:
        self._stage = stage
        self._dataset = demonstrations
        self._ranks = model.mesh.data
        self._seed = f"{model.sampling.seed} {stage.name}"
        self._pack_tokens = pack_tokens
        self._packs = self._pack()
        self.learner = Learner(model, stage, stage.total_steps(len(self._packs)))

    def step(self, step: int) -> StepResult:
        packs = batch_rows(len(self._packs), self._stage.batch, step, self._seed)
        traces = self._dataset.read_share([row for pack in packs for row in self._packs[pack]], self._ranks)
        examples = [scoring.as_demonstration(trace, flat=self._stage.scoring == "flat") for trace in traces]
        result = StepResult()
        with result.timing("train"):
            loss, tokens = self._backward(examples)
            result.metrics |= {"loss": loss, **self.learner.update(step), "trained_tokens": tokens}
        return result

    def _pack(self) -> list[list[int]]:
        return packs_of(self._dataset, self._pack_tokens, self._seed)

    def _backward(self, examples: list[scoring.Example]) -> tuple[float, int]:
        """The loss, and the tokens that it is over."""
        tokens = self._count_tokens(examples)
        return self.learner.backward(examples, lambda logprobs, _: self._losses(logprobs).sum(), tokens)[0], tokens

    def _losses(self, logprobs: Tensor) -> Tensor:
        return -logprobs

    def _count_tokens(self, examples: list[scoring.Example]) -> int:
        return sum(self._ranks.gather(sum(len(example.labels) for example in examples)))


class Dft(Sft):
    def _losses(self, logprobs: Tensor) -> Tensor:
        return dft_loss(logprobs)
