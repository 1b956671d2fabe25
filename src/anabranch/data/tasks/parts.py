"""A generated task that splits into independent parts: add up each of two to five rows, and give the largest sum.

The configs have the same problems, and differ in their demonstrations. `sequential` works row after row, `planned`
names the rows in a plan and gives each a path, and `mixed` does either at random.
"""

import hashlib
import random
from collections.abc import Iterator, Sequence
from itertools import cycle, islice

from anabranch.core.markup import Block, render
from anabranch.data.tasks.arithmetic import add_up, check_names, split_of

_CONFIGS = ("sequential", "planned", "mixed")
_LABELS = "abcde"
_TERMS = 4
_ROWS = {"train": 16_000, "validation": 2_000, "test": 2_000}


def rows(config: str | None, split: str) -> Iterator[dict[str, str]]:
    """The numbers of parts take turns, so any first rows have them in equal shares. No problem is in two splits."""
    config = config or "sequential"
    check_names("parts", config, _CONFIGS, split)
    rng = random.Random(f"parts {split}")
    styles = random.Random(f"styles {split}")
    for count in islice(cycle(range(2, len(_LABELS) + 1)), _ROWS[split]):
        parts = dict(zip(_LABELS, _draw(count, split, rng), strict=False))
        answer = str(max(map(sum, parts.values())))
        if config == "planned" or (config == "mixed" and styles.random() < 0.5):
            working = render([Block(tuple(map(add_up, parts.values())), answer, plan=tuple(parts)), "\n"])
        else:
            working = "".join(f"{label}\n{add_up(terms)}\n" for label, terms in parts.items())
        problem = "Largest of " + ", ".join(f"{label}={'+'.join(map(str, terms))}" for label, terms in parts.items())
        yield {
            "id": hashlib.blake2b(problem.encode(), digest_size=6).hexdigest(),
            "problem": problem,
            "answer": answer,
            "response": f"{working}Final Answer: {answer}",
            "parts": str(count),
        }


def _draw(count: int, split: str, rng: random.Random) -> Sequence[Sequence[int]]:
    while True:
        parts = [rng.choices(range(1, 10), k=_TERMS) for _ in range(count)]
        if split_of([term for terms in parts for term in terms]) == split:
            return parts
