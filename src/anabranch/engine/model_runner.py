"""Runs a scheduled pass over the KV pool, with the device's fastest attention, and samples the next tokens."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from anabranch.core.response import Branch
from anabranch.engine import cuda_graphs
from anabranch.engine.batch_sampler import BatchSampler
from anabranch.engine.scheduler import SchedulerOutput
from anabranch.engine.sequence import Sequence
from anabranch.kernels.cpu import allocators
from anabranch.kernels.cpu.paged_attention import CpuPagedAttention
from anabranch.kernels.interface import Keys
from anabranch.kernels.kv_pool import KVPool, PoolAttention, gathering
from anabranch.kernels.recurrence import StatePool
from anabranch.model import head, inference
from anabranch.model.model import Model
from anabranch.model.network import Batch

_LARGE_POOL = 2**29  # Bytes. Beside the time that it takes to fill these, faulting other pages in again costs little.


class ModelRunner:
    """It may hold a copy of the weights, so it must be made again whenever they change."""

    def __init__(self, model: Model, kernel: inference.Kernel, capacity: int) -> None:
        network = model.network
        self.network = inference.prepare_for_inference(network, kernel)
        self._bans = model.bans
        self._device = network.device
        on_gpu = self._device.type == "cuda"
        # Triton and CUDA graphs launch on the current device, wherever their tensors are.
        self._on_device = torch.cuda.device(self._device) if on_gpu else nullcontext()
        self._pool = KVPool(capacity + 1, network.heads)  # Padding rows write to the last slot.
        self._tokens_until_large = _LARGE_POOL // network.token_bytes
        self._states = StatePool()
        self._branches: list[tuple[Sequence, Branch]] = []
        self._samplers: list[BatchSampler] = []
        self._attention: PoolAttention = gathering
        self._replayer: cuda_graphs.Replayer | None = None
        with self._on_device:
            has_triton = kernel == "compiled" and on_gpu and all(map(cuda_graphs.available, network.heads.values()))
            self.network.compile_layers(has_triton)
            if kernel != "plain" and inference.compiles(network):
                self._attention = CpuPagedAttention
            elif has_triton:
                self._attention = cuda_graphs.unrecorded
                if not network.is_recurrent:  # A recording needs its inputs in fixed places, and states have none.
                    self._replayer = cuda_graphs.Replayer(self.network, self._pool, cuda_graphs.CudaRecorder())

    @torch.inference_mode()
    def run(self, batch: SchedulerOutput, slots: Keys) -> list[tuple[int, float]]:
        """Return a token and its log-probability for each of the batch's branches."""
        with self._on_device:
            hidden = self._forward(batch, slots)
        chunks = head.chunks(len(hidden), len(self.network.output.weight))
        if batch.branches is not self._branches:
            self._branches = batch.branches
            self._samplers = [BatchSampler(batch.branches[chunk], self._bans, self._device) for chunk in chunks]
        sampled = []
        for chunk, sampler in zip(chunks, self._samplers, strict=True):
            sampled += sampler(self.network.logits(hidden[chunk]))
        return sampled

    @torch.inference_mode()
    def logits(self, batch: SchedulerOutput, slots: Keys) -> Tensor:
        """Run a small pass on a CPU, and return its logits, of which the caller may `draw` from some."""
        return self.network.logits(self._forward(batch, slots))

    @torch.inference_mode()
    def draw(self, branches: list[tuple[Sequence, Branch]], logits: Tensor) -> list[tuple[int, float]]:
        return BatchSampler(branches, self._bans, self._device)(logits)

    def release(self) -> None:
        """Free the pool now. Compiling leaves cycles that refer to it, and they last until a garbage collection."""
        self._pool.clear()

    def _forward(self, batch: SchedulerOutput, slots: Keys) -> Tensor:
        """Write the batch's keys and values to the pool, and return the last hidden states of its logit rows."""
        wanted = torch.from_numpy(np.array(batch.logit_rows, dtype=np.int64)).to(self._device)
        replayed = self._replayer.hidden(batch.slices, slots) if self._replayer else None
        if replayed is not None:
            return replayed[wanted]
        attend = self._attention(batch.slices, slots, self._pool)
        tokens = Batch.of(batch.slices, slots, attend, self._device, self._states)
        if 0 <= self._tokens_until_large < len(tokens.ids):
            allocators.release()  # The pool would otherwise grow beside the pages that training has left idle.
        self._tokens_until_large -= len(tokens.ids)
        hidden = self.network.hidden(tokens, wanted)
        if self._states:
            self._states.keep_only_ends(slots)
        return hidden
