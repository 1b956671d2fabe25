"""All the layers of a decoder of a common form in one call of `decoder.c`.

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
from anabranch.kernels import check, frozen, layers
from anabranch.kernels.cpu import native
from anabranch.kernels.cpu.ops import Panels
from anabranch.kernels.cpu.paged_attention import CpuPagedAttention
from anabranch.kernels.interface import Heads, Variant, end_to_end
from anabranch.kernels.kv_pool import KVPool

_TRIAL_POSITIONS = [0, 1, 2, 7, 300]

_FIRST, _SECOND = "input_layernorm", "post_attention_layernorm"
_THIRD, _FOURTH = "pre_feedforward_layernorm", "post_feedforward_layernorm"
_NORMS = {
    **dict.fromkeys((*layers.LLAMA_FAMILIES, "gemma"), (_FIRST, None, _SECOND, None)),
    **dict.fromkeys(("olmo2", "olmo3"), (None, _SECOND, None, _FOURTH)),
    **dict.fromkeys(("gemma2", "gemma3_text"), (_FIRST, _SECOND, _THIRD, _FOURTH)),
}
"""For each model type, the names of its norms before and after the attention, and before and after the MLP."""


def fused(backbone: Any, heads: Mapping[int, Heads]) -> nn.Module | None:
    """A stand-in for a transformers backbone, or None if it is of another form."""
    config = backbone.config
    if config.model_type not in _NORMS or _activation(config) not in ("silu", "gelu_pytorch_tanh"):
        return None
    rope_types = backbone.rotary_emb.rope_type
    if {"dynamic", "longrope"} & ({rope_types} if isinstance(rope_types, str) else set(rope_types.values())):
        return None  # A table that passed the context would change their angles.
    decoder = FusedDecoder(backbone, heads)
    if decoder.angles(torch.tensor([0])).shape[-1] != heads[0].width:  # The C code would read past their end.
        return None
    return decoder if check.outputs_agree(_trial(decoder, heads), _trial(backbone, heads), heads[0].dtype) else None


def _activation(config: Any) -> str:
    return getattr(config, "hidden_activation", None) or config.hidden_act


@torch.no_grad()
def _trial(backbone: nn.Module, heads: Mapping[int, Heads]) -> Tensor:
    rows = len(_TRIAL_POSITIONS)
    attend = CpuPagedAttention(*end_to_end([Segment([0] * rows)]), KVPool(rows, heads))
    ids, positions = torch.arange(rows)[None], torch.tensor([_TRIAL_POSITIONS])
    with torch.autocast("cpu", heads[0].dtype, enabled=heads[0].dtype != torch.float32):
        return backbone(input_ids=ids, position_ids=positions, use_cache=False, attend=attend).last_hidden_state


class FusedDecoder(nn.Module):
    """It shares the panels of frozen weights, and packs a copy of the others."""

    def __init__(self, backbone: Any, heads: Mapping[int, Heads]) -> None:
        super().__init__()
        config = backbone.config
        queries, groups, width, self._precision, *_ = heads[0]
        self.embed_tokens = backbone.embed_tokens
        self._rotary = backbone.rotary_emb
        # Where the rotary embedding differs between kinds of layer, it takes the kind as an argument.
        by_kind = not isinstance(self._rotary.rope_type, str)
        rotations = [(config.layer_types[number],) if by_kind else () for number in range(len(heads))]
        self._rotations = list(dict.fromkeys(rotations))
        self._angles = torch.empty(0)
        self._pool: KVPool | None = None
        self._kept: list[Any] = []  # All that the structs point to.
        self._final_norm = self._norm(backbone.norm)
        self._epsilon = float(config.rms_norm_eps)
        self._layers = range(len(heads))
        fields: list[native.Field] = []
        for number, layer in enumerate(backbone.layers):
            attention, mlp = layer.self_attn, layer.mlp
            linears = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
            fields += map(self._weights, (*linears, mlp.gate_proj, mlp.up_proj, mlp.down_proj))
            fields += [self._norm(getattr(layer, name)) if name else None for name in _NORMS[config.model_type]]
            head_norms = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
            fields += [self._norm(each) if each else None for each in head_norms]
            fields.append(all(each and len(each.weight) == width for each in head_norms))
            fields.append(1 + self._rotations.index(rotations[number]) if getattr(attention, "use_rope", True) else 0)
            window = config.sliding_window if "window" in heads[number].features else None
            softcap = config.attn_logit_softcapping if "softcap" in heads[number].features else None
            fields += native.variant_fields(Variant(attention.scaling, window, softcap))
        shape = len(heads), config.hidden_size, queries, groups, width
        modes = _activation(config) != "silu", self._precision == torch.bfloat16
        self._struct = native.struct(self._keep(native.struct(*fields)), *shape, *modes, self._epsilon)
        self._most_inputs = max(config.hidden_size, queries * width, config.intermediate_size)
        self._most_outputs = max(config.hidden_size, (queries + 2 * groups) * width, 2 * config.intermediate_size)

    def forward(self, input_ids: Tensor, position_ids: Tensor, attend: CpuPagedAttention, **_: Any) -> Any:
        rows = attend.rows
        states = self.embed_tokens(input_ids).float()
        assert states.shape == (1, rows, len(self._final_norm))
        if self._pool is not attend.pool:
            self._pool = attend.pool
            self._pool_structs = native.struct(*chain.from_iterable(map(attend.pool_fields, self._layers)))
        scratch = native.empty(rows, self._most_inputs), native.empty(rows, self._most_outputs)
        inputs = states, self.angles(position_ids[0]), len(self._rotations), self._pool_structs, attend.struct
        native.call("decode", self._struct, *inputs, *scratch, rows)
        native.call("rms_norm", states, self._final_norm, states, None, rows, len(self._final_norm), self._epsilon)
        return SimpleNamespace(last_hidden_state=states)

    def angles(self, positions: Tensor) -> Tensor:
        """The cosines and sines of each rotation, [T, rotations, 2, D], from a table that grows as it is needed."""
        last = int(positions.max())
        if last >= len(self._angles):
            tables = [
                self._rotary(self._final_norm, torch.arange(2 * last + 1)[None], *each) for each in self._rotations
            ]
            self._angles = torch.stack([torch.stack(pair, 2)[0] for pair in tables], 1)
        return self._angles.index_select(0, positions)

    def _weights(self, linear: nn.Module) -> native.Field:
        weight, bias, adapter, scale = layers.parts_of(linear)
        pair = []
        if adapter:
            down, up = adapter
            scales = torch.full((len(down),), scale, dtype=torch.float32)
            pair = [Panels(down, self._precision, scales), Panels(up, self._precision)]
        structs = [self._keep(self._keep(each).struct()) for each in pair]
        panels = self._keep(frozen.panels_of(weight, self._precision))
        return self._keep(panels.struct(None if bias is None else self._keep(bias.detach().float()), *structs))

    def _norm(self, norm: Any) -> Tensor:
        """What the norm multiplies by. Gemma's add 1 to their weights. So large an input leaves epsilon no effect."""
        with torch.no_grad():
            return self._keep(type(norm).forward(norm, torch.full((len(norm.weight),), 2.0**20, dtype=torch.float32)))

    def _keep(self, owner: Any) -> Any:
        self._kept.append(owner)
        return owner
