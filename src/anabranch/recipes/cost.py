"""What a stage or an evaluation costs in tokens, disk and hours. Every response is taken to use all its tokens."""

from typing import Any, NamedTuple, Self

from anabranch.recipes.estimate import Estimator
from anabranch.recipes.stages import Size
from anabranch.training.settings import GrpoStage, Stage

# The arithmetic that one device is assumed to do in a second, in sampling and in training. The CPU's figures are for
# two cores, and below what the benchmark reaches. The GPU's are a little below what an H100 reaches at 4B.
_CPU_FLOPS = 0.7e11, 1e11
_GPU_FLOPS = 3e13, 2e14
_FP32 = 4
_STORED_TOKEN_BYTES = 32  # Its id, its log-probability and its text, as JSON.
_OFFLINE_FILES = 3  # The samples, those that are verified and those that are kept.


class Rates(NamedTuple):
    """Tokens a second on each device."""

    sampled: float
    trained: float

    @classmethod
    def assumed(cls, model: Estimator, recomputes: bool) -> Self:
        sampling, training = _CPU_FLOPS if model.on_cpu else _GPU_FLOPS
        return cls(sampling / (2 * model.parameters), training / ((8 if recomputes else 6) * model.parameters))


class Costs:
    def __init__(self, model: Estimator, ranks: int, samplers: int, rates: Rates | None) -> None:
        self._model = model
        self._trainers = ranks - samplers
        self._samplers = samplers or ranks
        self._rates = rates

    def stage(self, stage: Stage, size: Size) -> dict[str, Any]:
        """While a checkpoint is written, the latest ones and the best are still there."""
        copies = 3 + (isinstance(stage, GrpoStage) and stage.has_reference)
        checkpoints = min(stage.keep_checkpoints + 2, -(-(size.steps or 2**31) // stage.save_every))
        disk = _FP32 * self._model.trained * (copies * checkpoints + 1)
        if not isinstance(stage, GrpoStage):
            disk += _OFFLINE_FILES * _STORED_TOKEN_BYTES * size.all_sampled
        return self._row(size.all_sampled, size.all_trained, disk, stage.checkpoint_activations)

    def evaluation(self, tokens: int) -> dict[str, Any]:
        return self._row(tokens, 0, _STORED_TOKEN_BYTES * tokens, recomputes=False)

    def _row(self, sampled: int, trained: int, disk: float, recomputes: bool) -> dict[str, Any]:
        rates = self._rates or Rates.assumed(self._model, recomputes)
        seconds = sampled / (rates.sampled * self._samplers) + trained / (rates.trained * self._trainers)
        return {
            "sampled_tokens": sampled,
            "trained_tokens": trained,
            "disk_gb": round(disk / 1e9, 2),
            "hours": round(seconds / 3600, 2),
            "rates": {name: round(rate) for name, rate in rates._asdict().items()},
        }
