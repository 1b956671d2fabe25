"""Runs passes of a frozen network over its KV pool, with the fastest attention that the device has."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anabranch.graph import Stretch
from anabranch.model import frozen
from anabranch.model.kernels import cpu
from anabranch.model.network import Batch, Network
from anabranch.model.pool import OverPool, Pool, gathering
from anabranch.model.tiles import Keys


class Decoder:
    """It lives for no longer than the weights stay the same."""

    def __init__(self, network: Network, kernel: frozen.Kernel, capacity: int) -> None:
        self.network = frozen.freeze(network, kernel)
        self._device = network.device
        self._pool = Pool(capacity + 1, network.heads)
        self._attention: OverPool = gathering
        if kernel != "plain" and frozen.compiles(network):
            self._attention = cpu.InPlace

    def hidden(self, stretches: Sequence[Stretch], slots: Keys, rows: Sequence[int]) -> Tensor:
        """Write the stretches to the pool, and return the input of the output embedding at some of their rows."""
        device = self._device
        batch = Batch.of(stretches, self._attention(stretches, slots, self._pool), device)
        return self.network.hidden(batch, torch.tensor(rows, dtype=torch.int64, device=device))
