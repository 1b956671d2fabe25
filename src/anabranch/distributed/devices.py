"""Choosing a device and a precision, and measuring its memory."""

import torch

from anabranch.core.progress import log
from anabranch.core.settings import suggest
from anabranch.distributed.host_memory import free_host_bytes
from anabranch.errors import AnabranchError

_PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        if not accelerator and torch.version.cuda and torch.cuda.device_count():
            log.warning(
                f"This machine has a GPU, but PyTorch's build for CUDA {torch.version.cuda} cannot use it, so the CPU "
                "computes. The driver may be older than the build."
            )
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise AnabranchError(f"'{name}' is not a device. Try auto, cpu, cuda, cuda:1 or mps.") from None
    if device.type == "cpu":
        return device
    if not accelerator or accelerator.type != device.type or (device.index or 0) >= torch.accelerator.device_count():
        raise AnabranchError(f"PyTorch finds no device '{name}' here.")
    return device


def describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return "the CPU"
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"{device}, which Anabranch was never tested on,"


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    """`auto` chooses bf16 only on a GPU, so that results on a CPU do not depend on its instructions."""
    if name == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    if name not in _PRECISIONS:
        raise AnabranchError(f"'{name}' is not a precision. {suggest(name, ['auto', *_PRECISIONS])}")
    return _PRECISIONS[name]


def precision_name(dtype: torch.dtype) -> str:
    names = {precision: name for name, precision in _PRECISIONS.items()}
    return names.get(dtype, str(dtype))


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor from the host without waiting for CUDA's queue, so that the host can prepare the next work."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def free_bytes(device: torch.device) -> int:
    """How much more memory this process may use on the device."""
    if device.type in ("cpu", "mps"):
        return free_host_bytes()
    torch.accelerator.empty_cache()
    return torch.accelerator.get_memory_info(device)[0]


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU and on Apple's GPU it is a plain error."""
    messages = ("can't allocate memory", "not enough memory", "out of memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in messages)
