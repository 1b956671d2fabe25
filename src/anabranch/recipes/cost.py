"""What a stage or an evaluation costs in tokens, disk and hours. Every response is taken to use all its tokens."""

import math
from typing import Any

from anabranch.recipes.estimate import FP32, Estimator
from anabranch.recipes.stages import Size
from anabranch.training.settings import GrpoStage, Stage

Rates = tuple[float, float]
"""The tokens that a device samples, and that it trains on, in a second."""

# The arithmetic that one device is assumed to do in a second, in sampling and in training. The CPU's figures are for
# two cores, and below what the benchmark reaches. The GPU's are a little below what an H100 reaches at 4B.
_CPU_FLOPS = 0.7e11, 1e11
_GPU_FLOPS = 3e13, 2e14
_STORED_TOKEN_BYTES = 32  # Its id, its log-probability and its text, as JSON.
_OFFLINE_FILES = 3  # The samples, those that are verified and those that are kept.


def of_stage(model: Estimator, rates: Rates | None, stage: Stage, size: Size) -> dict[str, Any]:
    checkpoints = stage.keep_checkpoints + 2  # While one is written, the latest ones and the best are still there.
    if size.steps:
        checkpoints = min(checkpoints, math.ceil(size.steps / stage.save_every))
    copies = 3 + stage.has_reference  # AdamW's moments are two of them.
    disk = FP32 * model.trained * (copies * checkpoints + 1)
    if not isinstance(stage, GrpoStage):
        disk += _OFFLINE_FILES * _STORED_TOKEN_BYTES * size.all_sampled
    rates = rates or _assumed_rates(model, recomputes=stage.checkpoint_activations)
    return _row(model, rates, sampled=size.all_sampled, trained=size.all_trained, disk=disk)


def of_evaluation(model: Estimator, rates: Rates | None, tokens: int) -> dict[str, Any]:
    return _row(model, rates or _assumed_rates(model), sampled=tokens, trained=0, disk=_STORED_TOKEN_BYTES * tokens)


def _assumed_rates(model: Estimator, *, recomputes: bool = False) -> Rates:
    sampling, training = _CPU_FLOPS if model.on_cpu else _GPU_FLOPS
    forward = 2 * model.parameters  # A backward pass costs twice as much.
    return sampling / forward, training / (forward * (4 if recomputes else 3))


def _row(model: Estimator, rates: Rates, *, sampled: int, trained: int, disk: float) -> dict[str, Any]:
    sampling, training = rates
    seconds = sampled / (sampling * model.samplers) + trained / (training * model.trainers)
    return {
        "sampled_tokens": sampled,
        "trained_tokens": trained,
        "disk_gb": round(disk / 1e9, 2),
        "hours": round(seconds / 3600, 2),
        "rates": {"sampled": round(sampling), "trained": round(training)},
    }
