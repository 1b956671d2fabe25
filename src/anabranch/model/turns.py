"""A machine's ranks take turns to load a model, if they could not all hold it at once.

Most weights stay mapped from their files until they are sharded, but some are copied as they load, such as experts.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from anabranch.distributed.host_memory import free_host_bytes
from anabranch.distributed.launch import ranks_per_node
from anabranch.distributed.ranks import Ranks
from anabranch.kernels.cpu import allocators
from anabranch.model import sources

_MOST_GROWTH = 4  # Files in 4 bits load as bf16.


@contextmanager
def loading_in_turn(name: str | Path, ranks: Ranks) -> Iterator[None]:
    """The block must make no collective call, and must keep only this rank's shards."""

    def turns_needed() -> int:
        stored = sum(path.stat().st_size for path in sources.weight_files(name))
        return 1 if _MOST_GROWTH * stored < free_host_bytes() else ranks_per_node()

    turns = max(ranks.together(turns_needed)) if ranks.size > 1 else 1
    for turn in range(turns):
        with ranks.failing_together():
            if turn == ranks.rank % turns:
                yield
                if turns > 1:
                    allocators.release()
