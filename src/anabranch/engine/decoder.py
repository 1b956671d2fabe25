"""Runs passes of a frozen network over its KV pool, with the fastest attention that the device has."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from anabranch.core.graph import SegmentSlice
from anabranch.engine import cuda_graphs
from anabranch.kernels.cpu import ops
from anabranch.kernels.kv_pool import KVPool, PoolAttention, gathering
from anabranch.kernels.tiles import Keys
from anabranch.model import inference
from anabranch.model.network import Batch, Network


class Decoder:
    """It lives for no longer than the weights stay the same."""

    def __init__(self, network: Network, kernel: inference.Kernel, capacity: int) -> None:
        self.network = inference.prepare_for_inference(network, kernel)
        self._device = network.device
        self._pool = KVPool(capacity + 1, network.heads)  # The last slot takes what padding writes.
        self._attention: PoolAttention = gathering
        if kernel != "plain" and inference.compiles(network):
            self._attention = ops.CpuPagedAttention
        self._replayer: cuda_graphs.Replayer | None = None
        with self._on_device():
            if kernel == "compiled" and self._device.type == "cuda" and cuda_graphs.available(network.heads):
                self._replayer = cuda_graphs.Replayer(self.network, self._pool, cuda_graphs.CudaRecorder())
                self._attention = cuda_graphs.unrecorded

    def hidden(self, slices: Sequence[SegmentSlice], slots: Keys, rows: Sequence[int]) -> Tensor:
        """Write the slices to the pool, and return the input of the output embedding at some of their rows."""
        wanted = torch.tensor(rows, dtype=torch.int64, device=self._device)
        with self._on_device():
            if self._replayer and (states := self._replayer.hidden(slices, slots)) is not None:
                return states[wanted]
            batch = Batch.of(slices, self._attention(slices, slots, self._pool), self._device)
            return self.network.hidden(batch, wanted)

    def _on_device(self) -> AbstractContextManager[object]:
        """Triton and CUDA graphs launch on the current device, wherever their tensors are."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()
