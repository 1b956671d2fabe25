"""A stage's objective: one of those in `losses`, or a user's function, whose loss and gradient are checked."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, repeat

import torch
from torch import Tensor

from anabranch.core.trace import Trace
from anabranch.functions.calling import UserFunction
from anabranch.training.rl.losses import OBJECTIVES, LossInputs, Objective
from anabranch.training.settings import FUNCTION_PARAMETERS, GrpoStage


def objective_of(stage: GrpoStage) -> Objective:
    if stage.built_in_objective:
        return partial(OBJECTIVES[stage.built_in_objective], low=stage.clip_low, high=stage.clip_high)
    function = UserFunction(stage.objective, "objective", FUNCTION_PARAMETERS["objective"], stage.reward_timeout)
    return partial(_checked, function)


def _checked(objective: UserFunction, batch: LossInputs) -> Tensor:
    """Every fault shows here, before the model's backward pass, in which the other ranks would be waiting."""
    where = _locate(batch.traces)
    loss = objective(batch, where=where)
    tokens = len(batch.logprobs)
    if not isinstance(loss, Tensor) or loss.shape != (tokens,):
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise objective.error(
            f"returned {found} {where}; it must return a tensor of {tokens} losses, one for each token."
        )
    _check_finite(objective, batch, loss, "a loss")
    gradient = None
    if loss.requires_grad:
        try:
            (gradient,) = torch.autograd.grad(loss.sum(), batch.logprobs, retain_graph=True, allow_unused=True)
        except (Exception, SystemExit) as error:
            raise objective.error(f"returned a loss whose backward pass raised {error!r} {where}.") from error
    if gradient is None:
        raise objective.error(
            f"returned a loss without a gradient {where}; it must be computed from batch.logprobs with PyTorch."
        )
    _check_finite(objective, batch, gradient, "a loss with a gradient")
    return loss.to(batch.logprobs.device)


def _check_finite(objective: UserFunction, batch: LossInputs, values: Tensor, what: str) -> None:
    finite = values.isfinite().tolist()
    if not all(finite):
        token = finite.index(False)
        trace = list(chain.from_iterable(map(repeat, batch.traces, batch.lengths)))[token]
        where = f"on problem {trace.id} (sample {trace.sample})"
        raise objective.error(f"returned {what} of {values[token].item()} {where}; it must be finite.")


def _locate(traces: Sequence[Trace]) -> str:
    names = list(dict.fromkeys(trace.id for trace in traces))
    return f"on problem {names[0]}" if len(names) == 1 else f"on the micro-batch with problems {', '.join(names)}"
