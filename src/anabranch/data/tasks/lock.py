"""A generated task that needs search: a lock's code is a multiple of 11, and its first dial has slipped.

A try puts a digit on that dial and divides by 11, writing each remainder. The dial never slips by more than two clicks,
but no problem says so, and only the `ideal` demonstrations know it. The others try digits at random:

- `planned` names one to four digits in a plan, and gives each a path.
- `unplanned` has four paths, each of which picks its own digit.
- `sequential` makes one to four tries in turn, and stops at the first that fits.

If no try fits, a demonstration guesses a digit that it has not tried.
"""

import hashlib
import random
from collections.abc import Iterator, Sequence
from functools import cache

from anabranch.core.markup import Block, render
from anabranch.data.tasks.arithmetic import check_names

_CONFIGS = ("planned", "unplanned", "sequential", "ideal")
_DIGITS = "0123456789"
_DIALS = 5
_DIVISOR = 11
_SLIPS = (-1, 1, -2, 2)


def rows(config: str | None, split: str) -> Iterator[dict[str, str]]:
    """The configs have the same problems. No code is in two splits, however it has slipped."""
    config = config or "planned"
    check_names("lock", config, _CONFIGS, split)
    problems = [(_turned(code[0], slip) + code[1:], code[0]) for code in _codes()[split] for slip in _SLIPS]
    random.Random(f"lock {split}").shuffle(problems)
    rng = random.Random(f"tries {split}")
    for shown, answer in problems:
        yield {"id": shown, "problem": shown, "answer": answer, "response": _demonstration(config, shown, answer, rng)}


def _demonstration(config: str, shown: str, answer: str, rng: random.Random) -> str:
    tried = _tries(config, shown, rng)
    if config == "sequential" and answer in tried:
        tried = tried[: tried.index(answer) + 1]
    divisions = tuple(_divide(digit + shown[1:]) for digit in tried)
    with_digits = tuple(f"{digit}\n{division}" for digit, division in zip(tried, divisions, strict=True))
    final = answer if answer in tried else rng.choice([digit for digit in _DIGITS if digit not in tried])
    summary = answer if answer in tried else "none"
    if config == "sequential":
        working = "\n".join(with_digits)
    elif config == "unplanned":
        working = render([Block(with_digits, summary)])
    else:
        working = render([Block(divisions, summary, plan=tuple(tried))])
    return f"{working}\nFinal Answer: {final}"


def _tries(config: str, shown: str, rng: random.Random) -> Sequence[str]:
    if config == "ideal":
        return [_turned(shown[0], slip) for slip in _SLIPS]
    if config == "unplanned":
        return rng.choices(_DIGITS, k=len(_SLIPS))
    return rng.sample(_DIGITS, rng.randint(1, len(_SLIPS)))


def _divide(code: str) -> str:
    """Long division, in which `58>3` says that 58 leaves 3."""
    remainder, steps = int(code[0]), []
    for digit in code[1:]:
        part = f"{remainder}{digit}"
        remainder = int(part) % _DIVISOR
        steps.append(f"{part}>{remainder}")
    return " ".join([*steps, "no" if remainder else f"yes {code[0]}"])


def _turned(digit: str, clicks: int) -> str:
    return str((int(digit) + clicks) % len(_DIGITS))


@cache
def _codes() -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {"train": [], "validation": [], "test": []}
    for number in range(0, 10**_DIALS, _DIVISOR):
        code = f"{number:0{_DIALS}}"
        tenth = hashlib.blake2b(code.encode(), digest_size=4).digest()[0] % 10
        splits[{0: "test", 1: "validation"}.get(tenth, "train")].append(code)
    return splits
