"""How a model is spread over devices. Recipes read these settings without loading torch."""

from typing import Literal

from anabranch.core.settings import Settings


class Sharding(Settings):
    """How weights, gradients and the optimiser's state are spread over the ranks."""

    across: Literal["all", "node"] = "all"
    """`node` shards within each machine and replicates across them, for more memory and less traffic."""
    offload: bool = False
    """Keep and update the shards in the host's memory, and under `checkpoint_activations` keep those there too."""
