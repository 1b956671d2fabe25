"""Puts frozen weights in the place of a transformer's matrices, and ordinary ones back."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from anabranch.kernels import products
from anabranch.kernels.cpu import allocators, training_layers
from anabranch.kernels.frozen import FrozenWeight, plain


def packs(config: Any, device: torch.device, precision: torch.dtype) -> bool:
    """Whether our CPU kernels would sample from this model, so that its weights are best held in their layout."""
    onednn_wins = precision == torch.bfloat16 and products.has_matrix_units()
    return training_layers.suits(config) and not onednn_wins and products.is_mixed(device, precision)


def matrices(root: nn.Module) -> list[Tensor]:
    """The weights of the linear layers and embeddings. One that is tied counts once."""
    layers: list[Any] = [each for each in root.modules() if type(each) is nn.Linear or isinstance(each, nn.Embedding)]
    return list(dict.fromkeys(each.weight for each in layers))


def freeze(root: nn.Module, precision: torch.dtype, device: torch.device, *, in_int8: bool) -> None:
    """Stop all training, and freeze the matrices on the device. They are erased, so only `root` may hold them."""
    root.requires_grad_(False)
    sharers = Counter(each.untyped_storage().data_ptr() for each in root.parameters())
    replacements = {}
    for weight in matrices(root):
        if in_int8 or weight.itemsize <= precision.itemsize:  # Some families keep a router in fp32.
            replacements[weight] = nn.Parameter(FrozenWeight.of(weight.to(device), precision, in_int8=in_int8), False)
            if sharers[weight.untyped_storage().data_ptr()] == 1:  # In a .bin file, tensors may overlap.
                allocators.erase(weight)
    _replace(root, replacements)


def thaw(root: nn.Module, dtype: torch.dtype | None = None) -> None:
    frozen = [each for each in root.parameters() if isinstance(each, FrozenWeight)]
    _replace(root, {each: nn.Parameter(plain(each, dtype)) for each in frozen})


@contextmanager
def thawed_tables(transformer: Any) -> Iterator[None]:
    """Let the embeddings and the head be changed. The rows that stay the same keep their values exactly."""

    def tables() -> nn.Module:
        return nn.ModuleList([transformer.get_input_embeddings(), transformer.get_output_embeddings()])

    before = transformer.get_input_embeddings().weight
    if not isinstance(before, FrozenWeight):
        yield
        return
    precision, device, in_int8 = before.dtype, before.device, before.in_int8
    del before
    thaw(tables(), torch.float32 if in_int8 else None)
    yield
    freeze(tables(), precision, device, in_int8=in_int8)
    allocators.release()


def is_quantized(root: nn.Module) -> bool:
    return any(isinstance(each, FrozenWeight) and each.in_int8 for each in root.parameters())


def _replace(root: nn.Module, replacements: Mapping[Any, nn.Parameter]) -> None:
    for module in root.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, replacements.get(parameter, parameter))
