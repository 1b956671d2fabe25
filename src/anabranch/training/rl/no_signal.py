"""Says why a step's groups taught nothing. A group has no signal when all of its advantages are zero."""

from anabranch.core.settings import Sampling
from anabranch.training.rl.metrics import StepMetrics
from anabranch.training.settings import GrpoStage

_WARNING_SHARE = 0.9
_MOST = 0.5


def explain_no_signal(metrics: StepMetrics, stage: GrpoStage, sampling: Sampling) -> str | None:
    """A warning that names the likeliest cause, if nearly all of a step's groups had no signal."""
    no_signal = metrics["no_signal"] or 0.0
    if no_signal < _WARNING_SHARE:
        return None
    equal = "had equal rewards" if stage.compares_rewards else "had no advantage"
    effect = "taught nothing" if stage.built_in_objective else "gave your objective only advantages of 0"
    cause = _cause(metrics, stage, sampling)
    return f"In stage {stage.name}, {no_signal:.0%} of a step's groups {equal} and so {effect}. {cause}"


def _cause(metrics: StepMetrics, stage: GrpoStage, sampling: Sampling) -> str:
    truncated, no_answer, accuracy = metrics["truncated"] or 0.0, metrics["no_answer"] or 0.0, metrics["accuracy"]
    if accuracy is not None and accuracy >= _MOST:
        return f"{accuracy:.0%} of the responses were right. If that lasts, use harder problems."
    more_room = f"Raise max_tokens from {sampling.max_tokens}"
    if sampling.max_critical_tokens:
        more_room += f", or max_critical_tokens from {sampling.max_critical_tokens}"
    if truncated >= _MOST:
        return f"{truncated:.0%} of the responses ran out of tokens. {more_room}."
    if (cut_paths := metrics["cut_paths"] or 0.0) >= _MOST:
        return f"A response had {cut_paths:.1f} paths that ran out of room, on average. {more_room}."
    if no_answer >= _MOST:
        return (
            f"{no_answer:.0%} of the responses marked no answer. Use a prompt that asks for a 'Final Answer:' line or "
            "a \\boxed{}, or teach that form in an SFT stage first."
        )
    return f"If that lasts, change the problems or the reward, or raise samples from {stage.samples}."
