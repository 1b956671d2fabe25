"""The plain twin of every attention kernel: the graph's rule, written out as one dense mask."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from anabranch.core.graph import SegmentSlice
from anabranch.kernels.interface import Keys


class PlainAttention:
    def __init__(self, slices: Sequence[SegmentSlice], keys: Keys, device: torch.device) -> None:
        self.visible: list[list[int]] = []
        """The keys that each row sees."""
        for segment, start, stop in slices:
            inherited = [key for ancestor in segment.ancestors for key in keys[ancestor]]
            for offset in range(start, stop):
                self.visible.append([*inherited, *keys[segment][: offset + 1]])

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        mask = torch.zeros(len(query), len(key), dtype=torch.bool, device=query.device)
        for row, visible in enumerate(self.visible):
            mask[row, visible] = True
        query, key, value = (states.transpose(0, 1) for states in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True).transpose(0, 1)
