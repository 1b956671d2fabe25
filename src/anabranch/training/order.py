"""Which rows a step trains on. It is a function of the step, so a resumed run needs no state for it."""

import random
from collections.abc import Sequence
from functools import lru_cache

_OPEN_PACKS = 32


def batch_rows(rows: int, batch: int, step: int, seed: str) -> list[int]:
    """Every epoch is shuffled afresh, and a batch may span two, so that batches are full and no row is left out."""
    chosen = []
    for position in range((step - 1) * batch, step * batch):
        epoch, offset = divmod(position, rows)
        chosen.append(_shuffled(rows, f"{seed} {epoch}")[offset])
    return chosen


@lru_cache(maxsize=2)
def _shuffled(rows: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(rows), rows)


def fill_packs(lengths: Sequence[int], tokens: int, seed: str) -> list[list[int]]:
    """Put each shuffled row into the first pack with room. Sorted rows would make each pack all long or all short."""
    packs: list[list[int]] = []
    room: dict[int, int] = {}  # The tokens left in each pack that is still open.
    for row in _shuffled(len(lengths), f"{seed} packs"):
        pack = next((pack for pack, left in room.items() if left >= lengths[row]), None)
        if pack is None:
            if len(room) == _OPEN_PACKS:
                fullest = min(room, key=lambda each: room[each])
                del room[fullest]
            pack = len(packs)
            packs.append([])
        packs[pack].append(row)
        room[pack] = room.get(pack, tokens) - lengths[row]
    return packs
