"""Runs passes of a frozen network over its KV pool, with the fastest attention that the device has."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from anabranch.graph import Stretch
from anabranch.model import frozen
from anabranch.model.kernels import cpu, replay
from anabranch.model.network import Batch, Network
from anabranch.model.pool import OverPool, Pool, gathering
from anabranch.model.tiles import Keys


class Decoder:
    """It lives for no longer than the weights stay the same."""

    def __init__(self, network: Network, kernel: frozen.Kernel, capacity: int) -> None:
        self.network = frozen.freeze(network, kernel)
        self._device = network.device
        self._pool = Pool(capacity + 1, network.heads)  # The last slot takes what padding writes.
        self._attention: OverPool = gathering
        if kernel != "plain" and frozen.compiles(network):
            self._attention = cpu.InPlace
        self._replayer: replay.Replayer | None = None
        with self._on_device():
            if kernel == "compiled" and self._device.type == "cuda" and replay.available(network.heads):
                self._replayer = replay.Replayer(self.network, self._pool, replay.CudaRecorder())
                self._attention = replay.unrecorded

    def hidden(self, stretches: Sequence[Stretch], slots: Keys, rows: Sequence[int]) -> Tensor:
        """Write the stretches to the pool, and return the input of the output embedding at some of their rows."""
        wanted = torch.tensor(rows, dtype=torch.int64, device=self._device)
        with self._on_device():
            if self._replayer and (states := self._replayer.hidden(stretches, slots)) is not None:
                return states[wanted]
            batch = Batch.of(stretches, self._attention(stretches, slots, self._pool), self._device)
            return self.network.hidden(batch, wanted)

    def _on_device(self) -> AbstractContextManager[object]:
        """Triton and CUDA graphs launch on the current device, wherever their tensors are."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()
