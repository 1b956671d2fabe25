"""Which rows a step trains on. It is a function of the step, so a resumed run needs no state for it."""

import random
from functools import lru_cache


def batch_rows(rows: int, batch: int, step: int, seed: str) -> list[int]:
    """Every epoch is shuffled afresh, and a batch may span two, so that batches are full and no row is left out."""
    places = (divmod(place, rows) for place in range((step - 1) * batch, step * batch))
    return [_shuffled(rows, f"{seed} {epoch}")[offset] for epoch, offset in places]


@lru_cache(maxsize=2)
def _shuffled(rows: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(rows), rows)
