"""NCCL hangs, or corrupts its buffers, unless the ranks of a group make the same calls with the same sizes.

Four of 16 ranks are played in turn, in a process group that moves no data.
"""

from unittest import mock

import torch
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import forked
import tiny
from anabranch.core import scoring
from anabranch.distributed import mesh
from anabranch.distributed.ranks import Ranks
from anabranch.distributed.settings import Layout
from anabranch.model.settings import Lora
from anabranch.training import passes

LAYOUT = Layout(replicate=2, shard=4, tensor=2)
EXAMPLES_BY_RANK = {0: 2, 1: 2, 2: 1, 8: 0}
"""The first two split the same examples. The third has other shards than the first, and the last is its replica."""


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if any(issubclass(each, distributed.tensor.DTensor) for each in types):
            return NotImplemented  # It comes back as the calls that it makes.
        if "c10d" in operator.namespace and (group := group_among(arguments)):
            tensors = [(each.shape, each.dtype) for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
            self.calls.append(
                {"group": distributed.get_process_group_ranks(group), "name": str(operator), "tensors": tensors}
            )
        return operator(*arguments, **options or {})


def group_among(arguments):
    if isinstance(arguments[-1], str):
        return distributed.distributed_c10d._resolve_process_group(arguments[-1])
    boxed = (each for each in arguments if isinstance(each, torch.ScriptObject))
    return next(map(distributed.ProcessGroup.unbox, boxed), None)


def calls_of(lora, own_mesh, count):
    model = tiny.model(num_hidden_layers=1)
    traces = tiny.sample(model, tiny.requests(model, 2, 1, max_tokens=8, fork="never"))
    examples = [*map(scoring.as_sampled, traces[:count])]
    if lora:
        model.adapt(lora, "base")
    model.shard(own_mesh)
    model.network.checkpoint_activations(bool(lora))
    # The only number that these gather is that of the micro-batches.
    gather = mock.patch.object(
        Ranks, "gather", lambda _, own: [*EXAMPLES_BY_RANK.values()] if isinstance(own, int) else [own]
    )
    with gather, Recorder() as recorder:
        model.for_sampling()
        passes.score(model, examples, max_tokens=1)
        for _, logprobs in passes.passes(model, examples, max_tokens=1):
            logprobs.sum().backward()
    return recorder.calls


def play(rank, out):
    distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=16)
    with mock.patch.object(mesh.rendezvous, "own_group"):
        own_mesh = mesh._arrange(Ranks(rank, 16), torch.device("cpu"), LAYOUT)
    torch.save(
        [call for lora in (None, Lora(rank=2)) for call in calls_of(lora, own_mesh, EXAMPLES_BY_RANK[rank])], out
    )


def test_ranks_with_unequal_work_make_the_same_collective_calls(tmp_path):
    for rank in EXAMPLES_BY_RANK:
        forked.call(play, rank, tmp_path / str(rank))
    calls = {rank: torch.load(tmp_path / str(rank)) for rank in EXAMPLES_BY_RANK}
    for other in (1, 2, 8):
        first, second = ([call for call in calls[rank] if {0, other} <= {*call["group"]}] for rank in (0, other))
        assert first == second != []
        assert [call["name"] for call in calls[other]] == [call["name"] for call in calls[0]]
