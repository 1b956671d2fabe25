"""How a model is held while it trains. Recipes read these without loading torch."""

from typing import Literal

from pydantic import Field

from anabranch.settings import Settings


class Lora(Settings):
    """Train low-rank adapters, and the embeddings of the tags and the end token, on a frozen model."""

    rank: int = Field(default=16, ge=1)
    """The rank of each adapter."""
    alpha: float = Field(default=32.0, gt=0)
    """An adapter's output is scaled by this over `rank`."""
    targets: list[str] = Field(default_factory=list)
    """The names of the linear layers to adapt, such as `q_proj`; by default all but the head."""


class Sharding(Settings):
    """How weights, gradients and the optimiser's state are spread over the ranks."""

    across: Literal["all", "node"] = "all"
    """`node` shards within each machine and replicates across them, for more memory and less traffic."""
    offload: bool = False
    """Keep and update the shards in the host's memory, and under `checkpoint_activations` keep those there too."""
