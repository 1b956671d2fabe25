"""The settings of LoRA and of quantization. Recipes read them without loading torch."""

from typing import Literal

from pydantic import Field

from anabranch.core.settings import Settings

Quantize = Literal["int8"]


class Lora(Settings):
    """Train low-rank adapters, and the embeddings of the tags and the end token, on a frozen model."""

    rank: int = Field(default=16, ge=1)
    """The rank of each adapter."""
    alpha: float = Field(default=32.0, gt=0)
    """An adapter's output is scaled by this over `rank`."""
    targets: list[str] = Field(default_factory=list)
    """The names of the linear layers to adapt, such as `q_proj`; by default all but the head."""
