"""`score`: the log-probabilities of sampled tokens, for an advantage or a training loop of the user's own."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from anabranch.core import scoring
from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError
from anabranch.model.loading import load_model
from anabranch.model.model import Model
from anabranch.training import packing, passes


def score(model: Model | str | Path, traces: Iterable[Trace], *, micro_batch_tokens: int = 2048) -> list[Tensor]:
    """For each trace, the log-probabilities of its sampled tokens, in reading order. Forced tokens are left out.

    Each token is scored on the graph, under the bans and at the temperature that it was sampled with. The tensors have
    gradients if the model is trainable, and the activations of all the traces are then kept until the backward pass.
    """
    listed = list(traces) if isinstance(traces, Iterable) else None
    if listed is None or not all(isinstance(trace, Trace) for trace in listed):
        raise AnabranchError("score takes a list of traces, such as generate and read_traces return.")
    if not isinstance(model, Model):
        with torch.no_grad():
            return score(load_model(model), listed, micro_batch_tokens=micro_batch_tokens)
    examples = [_example(model, trace) for trace in listed]
    scores: dict[int, Tensor] = {}
    # The trainer's own passes need each backward pass before the next forward pass, which a caller cannot give.
    for indices in packing.split(examples, micro_batch_tokens):
        batch, targets = packing.pack([examples[i] for i in indices], model.device)
        scores |= passes.by_example(examples, indices, model.network(batch, targets, model.bans))
    return [scores[i] for i in range(len(examples))]


def _example(model: Model, trace: Trace) -> scoring.Example:
    ids = trace.prompt_ids + trace.ids
    grammar = model.tokenizer.grammar
    tags = [
        *zip(trace.grammar.tags, grammar.tags, strict=False),
        *zip(trace.grammar.calls, grammar.calls, strict=False),
    ]
    if max(ids) >= model.tokenizer.size or any(theirs != ours for theirs, ours in tags):
        raise AnabranchError(
            f"The trace of problem {trace.id} was sampled with tokens or tags that this model does not have."
        )
    if len(ids) > model.context:
        raise AnabranchError(
            f"The trace of problem {trace.id} has {len(ids)} tokens, and the model's context is {model.context}."
        )
    return scoring.as_sampled(trace)
