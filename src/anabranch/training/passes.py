"""Forward passes over packed examples. All ranks make the same number of passes, however much work each has."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from anabranch.core.grammar import ALLOW_ALL
from anabranch.core.graph import Segment
from anabranch.core.scoring import Example
from anabranch.distributed import interrupts
from anabranch.model.model import Model
from anabranch.training import packing
from anabranch.training.shared_prefix import SharedPrefix, worth_sharing


def passes(
    model: Model, examples: Sequence[Example], max_tokens: int, *, offload_activations: bool = False
) -> Iterator[tuple[list[int], Tensor]]:
    """For each micro-batch, the indices of its examples and their log-probabilities [tokens].

    A pass needs the shards of every rank, so a rank that has run out of examples makes idle passes, with no indices.
    The caller must run each backward pass before it asks for the next, and must iterate to the end.
    """
    micro_batches = packing.split(examples, max_tokens)
    # FSDP2 needs each backward pass right after its forward pass, and that of a shared prefix would come last.
    # A recurrent state is shared only within a pass.
    shared_ids = [] if model.shards or model.network.is_recurrent else worth_sharing(examples, len(micro_batches))
    shared_prefix = SharedPrefix(model.network, shared_ids) if shared_ids else None
    idle_passes = max(model.mesh.data.gather(len(micro_batches))) - len(micro_batches)
    try:
        for indices in micro_batches + [[]] * idle_passes:
            model.mesh.world.together(interrupts.check)
            batch, targets = packing.pack([examples[i] for i in indices] or [_idle_example()], model.device)
            if shared_prefix:
                batch, targets = shared_prefix.remove_from(batch, targets)
            yield indices, model.network(batch, targets, model.bans, offload_activations=offload_activations)
    except interrupts.Stopped:
        model.settle()
        raise
    if shared_prefix:
        shared_prefix.backward()
    model.settle()


@torch.no_grad()
def score(model: Model, examples: Sequence[Example], max_tokens: int) -> list[Tensor]:
    """Each example's log-probabilities."""
    scores: dict[int, Tensor] = {}
    for indices, logprobs in passes(model, examples, max_tokens):
        scores |= by_example(examples, indices, logprobs)
    return [scores[i] for i in range(len(examples))]


def by_example(examples: Sequence[Example], indices: list[int], logprobs: Tensor) -> dict[int, Tensor]:
    """Split the log-probabilities of a micro-batch among its examples."""
    lengths = [len(examples[i].labels) for i in indices]
    return dict(zip(indices, logprobs.split(lengths), strict=True)) if indices else {}


def _idle_example() -> Example:
    prefix = Segment([0])
    return Example("", prefix, [Segment([0], [prefix])], [0], [0], [ALLOW_ALL], 1.0)
