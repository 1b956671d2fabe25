"""Says which settings to change when memory runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

from anabranch.distributed.devices import is_out_of_memory
from anabranch.errors import AnabranchError

TO_HOLD_THE_MODEL = "use more devices (--nproc), sharding.offload = true or [model.lora]"


@contextmanager
def advising(doing: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise AnabranchError(f"Out of memory while {doing}. {advice} `run --dry-run` estimates the need.") from None
        raise
