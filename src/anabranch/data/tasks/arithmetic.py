"""A generated task that a tiny model learns in a minute: add a row of digits.

A config is a level, then optionally a style of demonstration, then optionally `hasty`: `hard`, `easy-parallel`,
`mixed-hasty`. Hasty demonstrations are imperfect on purpose: some state the sum with no working, which a
small model cannot imitate reliably. That leaves RL something to find.
"""

import hashlib
import random
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, chain, cycle, islice, pairwise, product

from anabranch.core.markup import Block, render
from anabranch.core.settings import suggest
from anabranch.errors import AnabranchError

_TERMS = {"easy": (3,), "hard": (5,), "mixed": (3, 4, 5)}
_CONFIGS = [f"{level}{style}{haste}" for level in _TERMS for style in ("", "-parallel") for haste in ("", "-hasty")]
_SPLITS = ("train", "validation", "test")
_ROWS = 12_000
_HASTY_SHARE = 0.4


def rows(config: str | None, split: str) -> Iterator[dict[str, str]]:
    """The configs with a style repeat problems in `train`, with fresh demonstrations. No problem is in two splits."""
    config = config or "hard"
    check_names("arithmetic", config, _CONFIGS, split)
    level, *style = config.split("-")
    rng = random.Random(f"{level} {split}")
    pools = [list(_sums(count)[split]) for count in _TERMS[level]]
    for pool in pools:
        rng.shuffle(pool)
    distinct = len(pools) * min(map(len, pools))
    repeats = split == "train" and style
    # The pools take turns, and one that runs out starts again.
    turns = chain.from_iterable(zip(*map(cycle, pools), strict=True))
    for terms in islice(turns, _ROWS if repeats else min(_ROWS, distinct)):
        if "hasty" in style and rng.random() < _HASTY_SHARE:
            working = ""
        elif "parallel" in style:
            paths = tuple(_add_either_way(terms, rng) for _ in range(2))
            working = render([Block(paths, f"Both give {sum(terms)}"), "\n"])
        else:
            working = _add_either_way(terms, rng) + "\n"
        problem = "+".join(map(str, terms))
        yield {
            "id": problem,
            "problem": problem,
            "answer": str(sum(terms)),
            "response": f"{working}Final Answer: {sum(terms)}",
        }


def check_names(task: str, config: str, configs: Sequence[str], split: str) -> None:
    if config not in configs:
        raise AnabranchError(f"{task} has no config '{config}'. {suggest(config, configs)}")
    if split not in _SPLITS:
        raise AnabranchError(f"{task} has no split '{split}'. {suggest(split, _SPLITS)}")


def _add_either_way(terms: Sequence[int], rng: random.Random) -> str:
    direction = rng.choice((1, -1))
    return add_up(terms[::direction])


@cache
def _sums(count: int) -> dict[str, list[tuple[int, ...]]]:
    splits: dict[str, list[tuple[int, ...]]] = {split: [] for split in _SPLITS}
    for terms in product(range(1, 10), repeat=count):
        splits[split_of(terms)].append(terms)
    return splits


def split_of(terms: Sequence[int]) -> str:
    # The terms are sorted, so that no reordering of a held-out problem is trained on.
    tenth = hashlib.blake2b(bytes(sorted(terms)), digest_size=4).digest()[0] % 10
    return {0: "test", 1: "validation"}.get(tenth, "train")


def add_up(terms: Sequence[int]) -> str:
    return ", ".join(f"{before}+{after - before}={after}" for before, after in pairwise(accumulate(terms)))
