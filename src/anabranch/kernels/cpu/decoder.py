"""All the layers of a decoder of Llama's form in one call of `decoder.c`.

Streaming the weights empties the processor's caches, so each of the fifty small operations in a layer would start
cold. With one row in a pass, they would take longer than the products do.
"""

from collections.abc import Mapping
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from anabranch.core.graph import Segment
from anabranch.kernels import check, layers
from anabranch.kernels.cpu import native
from anabranch.kernels.cpu.ops import PanelLinear
from anabranch.kernels.cpu.paged_attention import CpuPagedAttention
from anabranch.kernels.interface import Heads, Variant, end_to_end
from anabranch.kernels.kv_pool import KVPool

_TRIAL_POSITIONS = [0, 1, 2, 7, 300]


def fused(backbone: Any, heads: Mapping[int, Heads]) -> nn.Module | None:
    """A stand-in for a transformers backbone, or None if it is of another form or has adapters."""
    if backbone.config.model_type not in layers.LLAMA_FAMILIES or not all(map(_is_plain, backbone.layers)):
        return None
    if 2 * len(backbone.rotary_emb.inv_freq) != heads[0].width:  # The C code would read past the end of its angles.
        return None
    if backbone.rotary_emb.rope_type in ("dynamic", "longrope"):  # A table that passed the context would change them.
        return None
    decoder = FusedDecoder(backbone, heads)
    return decoder if check.outputs_agree(_trial(decoder, heads), _trial(backbone, heads), heads[0].dtype) else None


def _is_plain(layer: Any) -> bool:
    return layers.is_swiglu(layer.mlp) and all(type(each) is nn.Linear for part in _linears(layer) for each in part)


def _linears(layer: Any) -> list[list[nn.Linear]]:
    """The linear layers that make up each of a layer's four products."""
    attention, mlp = layer.self_attn, layer.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    return [qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]


@torch.no_grad()
def _trial(backbone: nn.Module, heads: Mapping[int, Heads]) -> Tensor:
    rows = len(_TRIAL_POSITIONS)
    attend = CpuPagedAttention(*end_to_end([Segment([0] * rows)]), KVPool(rows, heads))
    ids, positions = torch.arange(rows)[None], torch.tensor([_TRIAL_POSITIONS])
    with torch.autocast("cpu", heads[0].dtype, enabled=heads[0].dtype != torch.float32):
        return backbone(input_ids=ids, position_ids=positions, use_cache=False, attend=attend).last_hidden_state


class FusedDecoder(nn.Module):
    def __init__(self, backbone: Any, heads: Mapping[int, Heads]) -> None:
        super().__init__()
        queries, groups, width, precision, *_ = heads[0]
        self.embed_tokens = backbone.embed_tokens
        self._rotary = backbone.rotary_emb
        self._pool: KVPool | None = None
        self._cos = self._sin = torch.empty(0)
        self._final_norm = _weight(backbone.norm)
        self._epsilon = float(backbone.norm.variance_epsilon)
        self._layers = range(len(backbone.layers))
        self._products: Any = nn.ModuleList()
        self._fields: list[native.Field] = []
        for number, layer in enumerate(backbone.layers):
            attention = layer.self_attn
            products = [PanelLinear(sources, precision) for sources in _linears(layer)]
            norms = [_weight(layer.input_layernorm), _weight(layer.post_attention_layernorm)]
            norms += [_weight(getattr(attention, name)) for name in ("q_norm", "k_norm") if hasattr(attention, name)]
            rotates = bool(getattr(attention, "use_rope", True))
            self._products += products
            self._fields += [*(each.struct for each in products), *norms, *[None] * (4 - len(norms)), rotates]
            window = backbone.config.sliding_window if "window" in heads[number].features else None
            self._fields += native.variant_fields(Variant(attention.scaling, window))
        self._layer_structs = native.struct(*self._fields)
        shape = len(self._layers), len(self._final_norm), queries, groups, width
        self._struct = native.struct(self._layer_structs, *shape, precision == torch.bfloat16)
        linears: list[Any] = list(self._products)
        self._most_inputs = max(each.in_features for each in linears)
        self._most_outputs = max(each.out_features for each in linears)

    def forward(self, input_ids: Tensor, position_ids: Tensor, attend: CpuPagedAttention, **_: Any) -> Any:
        rows = attend.rows
        states = self.embed_tokens(input_ids).float()
        assert states.shape == (1, rows, len(self._final_norm))
        if self._pool is not attend.pool:
            self._pool = attend.pool
            self._pool_structs = native.struct(*chain.from_iterable(map(attend.pool_fields, self._layers)))
        scratch = native.empty(rows, self._most_inputs), native.empty(rows, self._most_outputs)
        inputs = states, *self._angles(position_ids[0]), self._pool_structs, attend.struct
        native.call("decode", self._struct, self._epsilon, *inputs, *scratch, rows)
        native.call("rms_norm", states, self._final_norm, states, None, rows, len(self._final_norm), self._epsilon)
        return SimpleNamespace(last_hidden_state=states)

    def _angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The rotary embedding's cosines and sines, from a table that grows as it is needed."""
        last = int(positions.max())
        if last >= len(self._cos):
            (self._cos,), (self._sin,) = self._rotary(self._final_norm, torch.arange(2 * last + 1)[None])
        return self._cos.index_select(0, positions), self._sin.index_select(0, positions)


def _weight(norm: Any) -> Tensor:
    return norm.weight.detach().float().contiguous()
