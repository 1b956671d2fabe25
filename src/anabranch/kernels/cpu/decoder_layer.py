"""A whole decoder layer in one call of `decode.c`, for layers that compute what Llama's or Qwen's does.

Streaming the weights empties the processor's caches, so each of the fifty small operations in a layer starts cold.
With one row in a pass they take nearly as long as the products do.
"""

import copy
import ctypes
from array import array
from typing import Any

import torch
from torch import Tensor, nn

from anabranch.core.graph import Segment, SegmentSlice
from anabranch.kernels import layers
from anabranch.kernels.cpu import ops
from anabranch.kernels.interface import Heads
from anabranch.kernels.kv_pool import KVPool

_PARTS = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
_HEAD_NORMS = ("q_norm", "k_norm")
_TRIAL_POSITIONS = [0, 1, 7, 300]


def fused(layer: Any, heads: Heads, backbone: Any) -> nn.Module | None:
    """A copy of the layer that runs in C, or None if the layer is of another form.

    `backbone` is the transformers model that the layer belongs to. Its rotary embedding is needed to try the copy.
    """
    if not _has_llama_shapes(layer, heads):
        return None
    fused_layer = copy.copy(layer)
    fused_layer.forward = _FusedForward(layer, heads)
    try:
        found = _trial_residual(fused_layer, heads, backbone)
        expected = _trial_residual(layer, heads, backbone)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None
    return fused_layer if (found - expected).norm() <= 1e-4 * expected.norm() else None


def _has_llama_shapes(layer: Any, heads: Heads) -> bool:
    """Check all that the C code needs to stay inside its buffers. A trial then shows whether its result is right."""
    if dict(layer.named_children()).keys() != _PARTS or not layers.is_swiglu(layer.mlp):
        return False
    attention, mlp = layer.self_attn, layer.mlp
    projections: list[Any] = [getattr(attention, name, None) for name in _PROJECTIONS]
    linears = [*projections, mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    norms = [layer.input_layernorm, layer.post_attention_layernorm, *_head_norms(attention)]
    if any(type(each) is not nn.Linear for each in linears) or not all(map(layers.is_rms_norm, norms)):
        return False
    width = mlp.up_proj.weight.shape[1]
    queries, keys = heads.queries * heads.width, heads.groups * heads.width
    shapes = [(queries, width), (keys, width), (keys, width), (width, queries)]
    return (
        width % ops.LANES == 0
        and [each.weight.shape for each in projections] == shapes
        and [len(each.weight) for each in norms] in ([width, width], [width, width, heads.width, heads.width])
        and hasattr(attention, "scaling")
    )


def _head_norms(attention: nn.Module) -> list[Any]:
    return [getattr(attention, name) for name in _HEAD_NORMS if hasattr(attention, name)]


@torch.no_grad()
def _trial_residual(layer: nn.Module, heads: Heads, backbone: Any) -> Tensor:
    """What the layer adds to a few states. The states are small, so that rounding the sum hides none of it."""
    rows = len(_TRIAL_POSITIONS)
    positions = torch.tensor([_TRIAL_POSITIONS])
    states = 0.01 * torch.randn(1, rows, backbone.config.hidden_size, generator=torch.Generator().manual_seed(0))
    segment = Segment([0] * rows)
    slots = {segment: array("q", range(rows))}
    attend = ops.CpuPagedAttention([SegmentSlice(segment, 0, rows)], slots, KVPool(rows, heads))
    angles = backbone.rotary_emb(states, positions)
    output = layer(states, attention_mask=None, position_embeddings=angles, position_ids=positions, attend=attend)
    return output - states


class _FusedForward:
    def __init__(self, layer: Any, heads: Heads) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        matrices = (
            ops.PanelLinear(attention.q_proj, attention.k_proj, attention.v_proj),
            ops.PanelLinear(attention.o_proj),
            ops.PanelLinear(mlp.up_proj, gate=mlp.gate_proj),
            ops.PanelLinear(mlp.down_proj),
        )
        norms = layer.input_layernorm, layer.post_attention_layernorm, *_head_norms(attention)
        self._tensors = [tensor for matrix in matrices for tensor in (matrix.panels, matrix.biases)]
        self._tensors += [norm.weight.detach().contiguous() for norm in norms]
        inner, self._width = mlp.up_proj.weight.shape
        self._head_width = heads.width

        # This is `decode.c`'s `Layer`. Its 12 pointers end with two nulls if the heads have no norms.
        pointers = [tensor.data_ptr() for tensor in self._tensors]
        pointers += [0] * (12 - len(pointers))
        self._struct = (ctypes.c_int64 * 17)(*pointers, self._width, inner, heads.queries, heads.groups, heads.width)
        self._epsilon = layer.input_layernorm.variance_epsilon
        self._scale = attention.scaling
        self._index = attention.layer_idx
        self._scratch_per_row = 2 * self._width + inner + 2 * (heads.queries + heads.groups) * heads.width

    def __call__(
        self, states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], attend: ops.CpuPagedAttention, **_: Any
    ) -> Tensor:
        rows = attend.rows
        states, cos, sin = (tensor.contiguous() for tensor in (states, *position_embeddings))
        if states.numel() != rows * self._width or not cos.numel() == sin.numel() == rows * self._head_width:
            raise ValueError("only a rotation of the whole head can be fused")
        scratch = states.new_empty(rows * self._scratch_per_row)
        output = torch.empty_like(states)
        inputs = states.data_ptr(), cos.data_ptr(), sin.data_ptr(), *attend.pointers(self._index)
        outputs = scratch.data_ptr(), output.data_ptr()
        ops.library().layer(self._struct, self._epsilon, self._scale, *inputs, *outputs, rows, torch.get_num_threads())
        return output
