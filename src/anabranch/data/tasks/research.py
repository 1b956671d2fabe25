"""A generated task for tools: follow each of four keys through a table to a digit, and give the largest.

A chain takes two or three lookups, and every problem has a table of its own. The configs have the same problems, and
differ in their demonstrations. `sequential` makes one call at a time, `batched` makes the next call of every chain in
one turn, and `planned` gives each chain a path.
"""

import hashlib
import random
from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest

from anabranch.core.calls import CallError
from anabranch.core.grammar import CALL, CALL_END, RESULT, RESULT_END
from anabranch.core.markup import Block, render
from anabranch.data.tasks.arithmetic import check_names

_CONFIGS = ("sequential", "batched", "planned")
_ITEMS = 4
_PLACES = {"train": slice(None, 9_600), "validation": slice(-4_000, -2_000), "test": slice(-2_000, None)}
_KEYS = frozenset(f"{letter}{number}" for letter in "abc" for number in range(10, 100))


def lookup(table: int, key: str) -> str:
    """Read an entry of a table, which is another key or a digit.

    Args:
        table: The table's number.
        key: A key, such as a17.
    """
    if str(key) not in _KEYS:
        raise CallError("No such key.")
    coin, number = divmod(int.from_bytes(hashlib.blake2b(f"{table} {key}".encode(), digest_size=8).digest()) % 180, 90)
    letter = {"a": "b", "b": "c" * coin, "c": ""}[key[0]]
    return f"{letter}{10 + number}" if letter else str(number % 10)


def rows(config: str | None, split: str) -> Iterator[dict[str, str]]:
    config = config or "sequential"
    check_names("research", config, _CONFIGS, split)
    for table in random.Random("research").sample(range(10_000, 100_000), 90_000)[_PLACES[split]]:
        keys = [f"a{number}" for number in random.Random(table).sample(range(10, 100), _ITEMS)]
        chains = [_chain(table, key) for key in keys]
        answer = max(chain[-1][1] for chain in chains)
        one_by_one = tuple("".join(_round(table, [step]) for step in chain) for chain in chains)
        if config == "planned":
            working = render([Block(one_by_one, answer, plan=tuple(keys))])
        elif config == "batched":
            working = "".join(_round(table, list(filter(None, steps))) for steps in zip_longest(*chains))
        else:
            working = "".join(one_by_one)
        yield {
            "id": str(table),
            "problem": f"Table {table}. Largest of {' '.join(keys)}",
            "answer": answer,
            "response": f"{working}\nFinal Answer: {answer}",
        }


def _chain(table: int, key: str) -> list[tuple[str, str]]:
    """Each key that is looked up, with its entry."""
    entries = [key]
    while entries[-1] in _KEYS:
        entries.append(lookup(table, entries[-1]))
    return list(pairwise(entries))


def _round(table: int, steps: Sequence[tuple[str, str]]) -> str:
    calls = ";".join(f'lookup({table},"{key}")' for key, _ in steps)
    return CALL + calls + CALL_END + "".join(RESULT + entry + RESULT_END for _, entry in steps)
