"""Says which settings to change when memory runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from anabranch.errors import AnabranchError

TO_HOLD_THE_MODEL = "use more devices (--nproc), sharding.offload = true or [model.lora]"
# The CPU's and Apple's allocators raise a plain RuntimeError.
_MESSAGES = ("can't allocate memory", "not enough memory", "out of memory")


@contextmanager
def advising(doing: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in _MESSAGES):
            raise AnabranchError(f"Out of memory while {doing}. {advice} `run --dry-run` estimates the need.") from None
        raise
