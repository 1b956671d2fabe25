"""An accelerator whose tensors are the CPU's in disguise. Like a real one it refuses to mix them, and it has no fp64.

PyTorch cannot forget a back end, so use it only in a process of its own.
"""

from contextlib import contextmanager

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_COPIES = {aten.copy_, aten._to_copy, aten.to}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class _OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        assert values.dtype != torch.float64, "the device has no fp64"
        layout = values.shape, values.stride(), values.storage_offset()
        with torch.inference_mode(False):  # Otherwise no view could be taken of a weight while sampling.
            tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device="standin:0")
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        return _run(operator, arguments, options or {})

    def tolist(self):
        return self.on_host.tolist()


def _run(operator, arguments, options):
    tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
    given = {id(each.on_host): each for each in tensors if isinstance(each, _OnDevice)}
    # As on CUDA, a scalar or an index may stay on the host.
    must_move = [tensors[0], *arguments[2:3]] if operator.overloadpacket in _INDEXING else tensors
    if given and operator.overloadpacket not in _COPIES:
        assert all(isinstance(each, _OnDevice) or not each.ndim for each in must_move), f"{operator} mixes devices"
    targets = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.device)]
    stays = targets[0].type == "standin" if targets else bool(given)
    arguments, options = tree_map_only(_OnDevice, lambda each: each.on_host, (arguments, options))
    if stays:
        arguments, options = tree_map_only(torch.device, lambda _: torch.device("cpu"), (arguments, options))
    result = operator(*arguments, **options)
    if not stays or (operator.overloadpacket is aten.copy_ and id(result) not in given):
        return result
    return tree_map_only(torch.Tensor, lambda each: given[id(each)] if id(each) in given else _OnDevice(each), result)


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if set(types) - {torch.Tensor, _OnDevice}:
            return NotImplemented  # A frozen weight comes back as the calls that it makes.
        return _run(operator, arguments, options or {})


class _Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


@contextmanager
def device():
    backend_registration._setup_privateuseone_for_python_backend("standin", _Module())
    # `torch.tensor` and an index that is a list reach the device by these two, out of sight of `_Operators`.
    library = torch.library.Library("aten", "IMPL")
    library.impl(
        "empty_strided", lambda *shape, dtype, **_: _OnDevice(torch.empty_strided(*shape, dtype=dtype)), "PrivateUse1"
    )
    library.impl("_copy_from", lambda source, target, *_: (target.on_host.copy_(source), target)[1], "PrivateUse1")
    torch.accelerator.empty_cache, torch.accelerator.get_memory_info = lambda: None, lambda _: (10**9, 10**9)
    torch.__future__.set_swap_module_params_on_conversion(True)
    with _Operators(), torch.autograd.set_multithreading_enabled(False):
        yield torch.device("standin:0")
