"""Attention for decoding on a CPU, which `paged_attention.c` computes over the KV pool in place."""

from collections.abc import Sequence
from functools import cache

from torch import Tensor

from anabranch.core.graph import SegmentSlice
from anabranch.kernels import check
from anabranch.kernels.cpu import attention, native
from anabranch.kernels.interface import Heads, Keys, Variant
from anabranch.kernels.kv_pool import KVPool


@cache
def available(heads: Heads) -> bool:
    name = "the compiled decoding"
    return attention.fits(heads) and check.passes(name, lambda: check.pool_trial(CpuPagedAttention, heads), heads.dtype)


class CpuPagedAttention:
    """A `PoolAttention`. The pool may be in bf16, and the arithmetic is in fp32."""

    def __init__(self, slices: Sequence[SegmentSlice], keys: Keys, pool: KVPool) -> None:
        self._metadata = pool.metadata(slices, keys)
        self.pool = pool
        self.rows = len(self._metadata.written)
        self.struct = native.struct(*self._metadata)

    def pool_fields(self, layer: int) -> tuple[native.Field, ...]:
        """The fields of a `Pool`."""
        keys, values = self.pool[layer]
        return *native.numbers(keys), *native.numbers(values), *keys.stride()[:2]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        heads, groups, width, *_ = self.pool.heads[layer]
        assert query.shape == (self.rows, heads, width) and key.shape == value.shape == (self.rows, groups, width)
        states = [each.float() if each.stride(2) == 1 else each.float().contiguous() for each in (query, key, value)]
        inputs = [native.struct(each, *each.stride()[:2]) for each in states]
        output = native.empty(*query.shape)
        pool = native.struct(*self.pool_fields(layer))
        shape = self.rows, groups, heads // groups, width
        if variant.sinks is not None:
            variant = variant._replace(sinks=variant.sinks.float().contiguous())
        fields = native.struct(*native.variant_fields(variant))
        native.call("attend", *inputs, pool, self.struct, output, *shape, fields)
        return output.to(query.dtype)
