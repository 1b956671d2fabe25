"""A whole decoder layer in one call of `decode.c`, for layers that prove to compute what Llama's or Qwen's does.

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
from anabranch.kernels.kv_pool import KVPool
from anabranch.model.network import Network

_PARTS = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
_HEAD_NORMS = ("q_norm", "k_norm")
_TRIAL_POSITIONS = [0, 1, 7, 300]


def fused(layer: Any, network: Network) -> nn.Module | None:
    """The layer with a forward function that runs in C, or None where it is of another form."""
    if not _looks_right(layer, network):
        return None
    twin = copy.copy(layer)
    twin.forward = _Forward(layer, network)
    try:
        found, expected = _change(twin, network), _change(layer, network)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None
    return twin if (found - expected).norm() <= 1e-4 * expected.norm() else None


def _looks_right(layer: Any, network: Network) -> bool:
    """All that the C code relies on to stay inside its buffers. Whether it is right is then shown by trial."""
    if dict(layer.named_children()).keys() != _PARTS or not layers.is_swiglu(layer.mlp):
        return False
    attention, mlp, (heads, groups, head_width, *_) = layer.self_attn, layer.mlp, network.heads
    linears: list[Any] = [getattr(attention, name, None) for name in _PROJECTIONS]
    linears += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    norms = [layer.input_layernorm, layer.post_attention_layernorm, *_head_norms(attention)]
    if any(type(each) is not nn.Linear for each in linears) or not all(map(layers.is_rms_norm, norms)):
        return False
    width, queries, keys = mlp.up_proj.weight.shape[1], heads * head_width, groups * head_width
    shapes = [(queries, width), (keys, width), (keys, width), (width, queries)]
    return (
        not width % ops.LANES
        and [each.weight.shape for each in linears[:4]] == shapes
        and [len(each.weight) for each in norms] in ([width] * 2, [width] * 2 + [head_width] * 2)
        and hasattr(attention, "scaling")
    )


def _head_norms(attention: nn.Module) -> list[Any]:
    return [getattr(attention, name) for name in _HEAD_NORMS if hasattr(attention, name)]


@torch.no_grad()
def _change(layer: nn.Module, network: Network) -> Tensor:
    """What the layer adds to a few states. They are small, so that rounding them hides none of it."""
    rows, positions = len(_TRIAL_POSITIONS), torch.tensor([_TRIAL_POSITIONS])
    width = network.transformer.config.hidden_size
    states = 0.01 * torch.randn(1, rows, width, generator=torch.Generator().manual_seed(0))
    segment = Segment([0] * rows)
    attend = ops.CpuPagedAttention(
        [SegmentSlice(segment, 0, rows)], {segment: array("q", range(rows))}, KVPool(rows, network.heads)
    )
    angles = network.transformer.base_model.rotary_emb(states, positions)
    return (
        layer(states, attention_mask=None, position_embeddings=angles, position_ids=positions, attend=attend) - states
    )


class _Forward:
    def __init__(self, layer: Any, network: Network) -> None:
        attention, mlp, (heads, groups, head_width, *_) = layer.self_attn, layer.mlp, network.heads
        matrices = (
            ops.Linear(attention.q_proj, attention.k_proj, attention.v_proj),
            ops.Linear(attention.o_proj),
            ops.Linear(mlp.up_proj, gate=mlp.gate_proj),
            ops.Linear(mlp.down_proj),
        )
        norms = layer.input_layernorm, layer.post_attention_layernorm, *_head_norms(attention)
        self._tensors = [tensor for each in matrices for tensor in (each.panels, each.biases)]
        self._tensors += [each.weight.detach().contiguous() for each in norms]
        inner, self._width = mlp.up_proj.weight.shape
        pointers = [*(tensor.data_ptr() for tensor in self._tensors), 0, 0][:12]
        self._layer = (ctypes.c_int64 * 17)(*pointers, self._width, inner, heads, groups, head_width)  # C's `Layer`
        self._constants = norms[0].variance_epsilon, attention.scaling
        self._number, self._head_width = attention.layer_idx, head_width
        self._scratch = 2 * self._width + inner + 2 * (heads + groups) * head_width

    def __call__(
        self, states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], attend: ops.CpuPagedAttention, **_: Any
    ) -> Tensor:
        rows, given = attend.rows, [each.contiguous() for each in (states, *position_embeddings)]
        if [each.numel() for each in given] != [rows * self._width, *[rows * self._head_width] * 2]:
            raise ValueError("only a rotation of the whole head can be fused")
        scratch, output = states.new_empty(rows * self._scratch), torch.empty_like(given[0])
        ops.library().layer(
            self._layer,
            *self._constants,
            *[each.data_ptr() for each in given],
            *attend.pointers(self._number),
            *(scratch.data_ptr(), output.data_ptr(), rows, torch.get_num_threads()),
        )
        return output
