"""Supervised fine-tuning: the mean negative log-likelihood of demonstrations, each on its own graph."""

from collections import Counter
from collections.abc import Iterable

from anabranch import scoring
from anabranch.errors import AnabranchError
from anabranch.grammar import FormatError
from anabranch.model.codec import Codec
from anabranch.model.model import Model
from anabranch.problem import Problem
from anabranch.progress import log
from anabranch.settings import Prompt, Sampling
from anabranch.trace import Trace
from anabranch.training.learner import Learner
from anabranch.training.order import batch_rows
from anabranch.training.settings import SftStage
from anabranch.training.step import Report


def usable_demonstrations(
    codec: Codec, context: int, stage: SftStage, problems: Iterable[Problem], prompt: Prompt, sampling: Sampling
) -> list[Trace]:
    """Drop and count those that are malformed or too long. None is ever cut."""
    max_length = min(stage.max_length or context, context)
    traces, dropped = [], Counter[str]()
    for problem in problems:
        try:
            trace = codec.demonstration(problem, prompt, sampling)
        except FormatError as fault:
            dropped[str(fault)] += 1
            continue
        if len(trace.prompt_ids) + len(trace.ids) > max_length:
            dropped[f"longer than {max_length} tokens"] += 1
        else:
            traces.append(trace)
    reasons = "; ".join(f"{count} {reason}" for reason, count in dropped.most_common())
    if not traces:
        raise AnabranchError(f"Stage {stage.name} has no usable demonstration in {stage.data.label}: {reasons}.")
    if dropped:
        log.warning(f"Stage {stage.name} keeps {len(traces)} demonstrations and drops {dropped.total()}: {reasons}.")
    return traces


class Sft:
    def __init__(self, model: Model, stage: SftStage, demonstrations: list[Trace]) -> None:
        self.learner = Learner(model, stage, stage.total_steps(len(demonstrations)))
        self._stage = stage
        self._demonstrations = demonstrations
        self._seed = f"{model.sampling.seed} {stage.name}"

    def step(self, step: int) -> Report:
        report, flat = Report(), self._stage.scoring == "flat"
        rows = batch_rows(len(self._demonstrations), self._stage.batch, step, self._seed)
        examples = [scoring.as_demonstration(self._demonstrations[row], flat=flat) for row in rows]
        tokens = sum(len(example.labels) for example in examples)
        with report.timing("train"):
            loss, _ = self.learner.backward(examples, lambda logprobs, _: -logprobs.sum(), tokens)
            report.metrics |= {"loss": loss, **self.learner.update(step), "trained_tokens": tokens}
        return report
