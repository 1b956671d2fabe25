"""The plain twin of every attention kernel: the graph's rule, written out as one dense mask."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anabranch.core.graph import SegmentSlice
from anabranch.kernels.interface import Keys, Variant


class PlainAttention:
    def __init__(self, slices: Sequence[SegmentSlice], keys: Keys, device: torch.device) -> None:
        self._distances: list[dict[int, int]] = []
        """For each row, how many positions behind it each of its keys is."""
        for segment, start, stop in slices:
            seen = {key: each.start + i for each in segment.ancestors for i, key in enumerate(keys[each])}
            for offset, own_key in enumerate(keys[segment][:stop]):
                here = seen[own_key] = segment.start + offset
                if offset >= start:
                    self._distances.append({key: here - position for key, position in seen.items()})

    def visible(self, window: int | None = None) -> list[list[int]]:
        """The keys that each row sees."""
        return [[key for key in row if row[key] < window] if window else list(row) for row in self._distances]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        bias = torch.full((len(query), len(key)), -torch.inf)
        for row, visible in enumerate(self.visible(variant.window)):
            bias[row, visible] = 0
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
        query, key, value = (states.transpose(0, 1) for states in (query, key, value))
        sinks = None if variant.sinks is None else variant.sinks[:, None]
        return attend_densely(query, key, value, bias.to(query.device), variant._replace(sinks=sinks)).transpose(0, 1)


def attend_densely(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, variant: Variant) -> Tensor:
    """[..., T, D], [..., L, D], [..., L, D] -> [..., T, D]. The bias holds the window, and the sinks fit [..., T]."""
    with torch.autocast(query.device.type, enabled=False):
        scores = query.float() @ key.float().mT * variant.scale
        if variant.softcap:
            scores = variant.softcap * torch.tanh(scores / variant.softcap)
        scores = scores + bias
        output = scores.softmax(-1) @ value.float()
        if variant.sinks is not None:
            output = output * beside_sinks(scores.logsumexp(-1), variant.sinks)
    return output.to(query.dtype)


def beside_sinks(logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """The share of a softmax that its sink leaves to the keys, [..., 1]."""
    return torch.sigmoid(logsumexp - sinks)[..., None]
