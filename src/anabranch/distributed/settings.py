"""How a model is spread over devices. Recipes read these settings without loading torch."""

from typing import Literal, NamedTuple

from pydantic import Field

from anabranch.core.settings import Settings
from anabranch.errors import AnabranchError


class Layout(NamedTuple):
    """The sizes of the device mesh's dimensions."""

    replicate: int
    shard: int
    tensor: int


class Sharding(Settings):
    """How weights, gradients and the optimiser's state are spread over the ranks."""

    across: Literal["all", "node"] = "all"
    """`node` shards within each machine and replicates across them, for more memory and less traffic."""
    offload: bool = False
    """Keep and update the shards in the host's memory, and under `checkpoint_activations` keep those there too."""
    tensor: int = Field(default=1, ge=1)
    """Split each layer, and each example's activations, over this many neighbouring ranks."""
    samplers: int = Field(default=0, ge=0)
    """Set the last this many ranks aside to sample. The others only train."""

    def layout(self, ranks: int, per_node: int) -> Layout:
        trainers = ranks - self.samplers
        if trainers < 1 or trainers % self.tensor:
            raise AnabranchError(
                f"With sharding.tensor = {self.tensor} and sharding.samplers = {self.samplers}, a run needs "
                f"{self.samplers + self.tensor} ranks, or {self.samplers + 2 * self.tensor}, and so on. "
                f"It has {ranks}. Set --nproc."
            )
        copy = min(per_node, trainers) if self.across == "node" else trainers
        if trainers % copy or copy % self.tensor:
            raise AnabranchError(
                "sharding.across = 'node' needs the same number of training ranks on every machine, and that must be "
                "a multiple of sharding.tensor."
            )
        return Layout(trainers // copy, copy // self.tensor, self.tensor)
