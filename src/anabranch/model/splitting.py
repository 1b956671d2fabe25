"""How a network is split under `sharding.tensor`. transformers says which way each family's linear layers can go."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from anabranch.distributed.tensor_parallel import TensorParallel
from anabranch.errors import AnabranchError
from anabranch.kernels.cpu import training_layers
from anabranch.kernels.products import is_mixed
from anabranch.model import architecture
from anabranch.model.network import Network

_IN_LAYER = "layers.*."
_SPLIT = ("colwise", "rowwise")
_PLAIN_PARTS = {"self_attn", "mlp"}


def plan_of(network: Network, ranks: int) -> dict[str, Any]:
    """Refuse a network that cannot be split over this many ranks. It needs no weights."""
    config = network.transformer.config
    stated = {name.removeprefix(_IN_LAYER): style for name, style in (config.base_model_tp_plan or {}).items()}
    plan = {name: style for name, style in stated.items() if style in _SPLIT and name.split(".")[0] in _PLAIN_PARTS}
    for layer in network.layers:
        for name, weight in layer.named_parameters():
            is_norm = weight.ndim == 1 and "norm" in name
            if not is_norm and not any(name.startswith(f"{linear}.") for linear in plan):
                raise AnabranchError(
                    f"sharding.tensor cannot split {config.model_type}, because of its {name.removesuffix('.weight')}. "
                    "It takes dense families such as Llama, Qwen3, Mistral and Gemma 3."
                )
    _, groups, _ = architecture.typical_heads(config)
    if groups % ranks or config.intermediate_size % ranks:
        raise AnabranchError(
            f"sharding.tensor = {ranks} must divide the model's {groups} key-value heads, and its MLP's width of "
            f"{config.intermediate_size}."
        )
    return plan


def tensor_parallel(network: Network, mesh: DeviceMesh) -> TensorParallel:
    is_ours = is_mixed(torch.device(mesh.device_type), network.precision) and training_layers.suits(
        network.transformer.config
    )
    carried = torch.float32 if is_ours else network.precision  # Our CPU layers round only within their products.
    return TensorParallel(mesh, plan_of(network, mesh.size()), carried)
