"""Forward passes over packed examples, which ranks with unequal work make in step."""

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


def passes(model: Model, examples: Sequence[Example], max_tokens: int) -> Iterator[tuple[list[int], Tensor]]:
    """Each micro-batch's examples, by index, and their log-probabilities [P].

    A pass needs every rank's shards, so a rank that has run out of examples makes idle ones, which have no members.
    Take each one's gradient before asking for the next, and ask to the end: that completes the gradient.
    """
    batches = packing.split(examples, max_tokens)
    idle = max(model.mesh.world.together(lambda: len(batches))) - len(batches)
    shared = [] if model.shards else worth_sharing(examples, len(batches))  # FSDP2 wants each backward in its turn.
    stem = SharedPrefix(model.network, shared) if shared else None
    try:
        for members in batches + [[]] * idle:
            model.mesh.world.together(interrupts.check)
            chosen = [examples[i] for i in members] or [_idle()]
            packed = packing.pack(chosen, model.device)
            yield members, model.network(*stem.without(*packed) if stem else packed, model.bans)
    except interrupts.Stopped:
        model.settle()
        raise
    if stem:
        stem.backward()
    model.settle()


@torch.no_grad()
def score(model: Model, examples: Sequence[Example], max_tokens: int) -> list[Tensor]:
    """Each example's log-probabilities."""
    scores: dict[int, Tensor] = {}
    for members, logprobs in passes(model, examples, max_tokens):
        scores |= by_example(examples, members, logprobs)
    return [scores[i] for i in range(len(examples))]


def by_example(examples: Sequence[Example], members: list[int], logprobs: Tensor) -> dict[int, Tensor]:
    lengths = [len(examples[i].labels) for i in members]
    return dict(zip(members, logprobs.split(lengths) if members else (), strict=True))


def _idle() -> Example:
    prefix = Segment([0])
    return Example("", prefix, [Segment([0], [prefix])], [0], [0], [ALLOW_ALL], 1.0)
