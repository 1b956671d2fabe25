"""A generated task that needs search: a lock's code has a checksum of 0, and its first digit is missing.

A problem, such as `?1939 even`, has a hint of whether that digit is odd or even. A try repeats the hint, fills in a
digit from 1 to 8, and works out the checksum. Only the `ideal` demonstrations heed the hint. The others toss a coin
for each try, between 1 and 2, then between 3 and 4, and so on:

- `planned` names one to four tries in a plan, and gives each a path.
- `sequential-N` makes N tries in turn, and stops at the first that fits. So it can be matched to a deadline.
- `unplanned` has four paths. They cannot tell each other apart, so each picks any digit.

If no try fits, a demonstration guesses a digit that it has not tried.
"""

import hashlib
import random
from collections.abc import Iterator, Sequence
from functools import reduce

from anabranch.core.markup import Block, render
from anabranch.data.tasks.arithmetic import check_names

_CONFIGS = ("planned", "unplanned", "ideal", "sequential-1", "sequential-2", "sequential-3", "sequential-4")
_NAMES = dict(zip("12345678", ("one", "two", "three", "four", "five", "six", "seven", "eight"), strict=True))
_PAIRS = ("12", "34", "56", "78")
# This is the table of Damm's check digit. Unlike a remainder, a wrong checksum does not say how far off a try was.
_TABLE = (
    "0317598642",
    "7092154863",
    "4206871359",
    "1750983426",
    "6123045978",
    "3674209581",
    "5869720134",
    "8945362017",
    "9438617205",
    "2581436790",
)
_TRAINING_PASSES = 3


def rows(config: str | None, split: str) -> Iterator[dict[str, str]]:
    """The configs have the same problems. With a config, the training split repeats them with other tries."""
    check_names("lock", config or "planned", _CONFIGS, split)
    starts = map(str, range(1000, 9000))
    # The table has zeros on its diagonal, so digits that are followed by their own checksum have a checksum of 0.
    codes = [code for code in (start + reduce(_combine, start) for start in starts) if _split_of(code) == split]
    random.Random(f"lock {split}").shuffle(codes)
    rng = random.Random(f"tries {split}")
    for code in codes * (_TRAINING_PASSES if config and split == "train" else 1):
        problem = f"?{code[1:]} {_parity(code[0])}"
        response = _demonstration(config or "planned", code, rng)
        yield {"id": problem, "problem": problem, "answer": code[0], "response": response}


def _split_of(code: str) -> str:
    sixteenth = hashlib.blake2b(code.encode(), digest_size=1).digest()[0] % 16
    return {0: "test", 1: "validation"}.get(sixteenth, "train")


def _demonstration(config: str, code: str, rng: random.Random) -> str:
    answer = code[0]
    tried = _tries(config, answer, rng)
    is_sequential = config.startswith("sequential")
    if is_sequential and answer in tried:
        tried = tried[: tried.index(answer) + 1]
    final = answer if answer in tried else rng.choice([digit for digit in _NAMES if digit not in tried])
    summary = answer if answer in tried else "none"
    # A model this small learns to heed the hint only if it has just written it.
    items = tuple(f"{_parity(answer)} {digit}" for digit in tried)
    checks = tuple(_check(digit + code[1:]) for digit in tried)
    with_items = tuple(f"{item}\n{check}" for item, check in zip(items, checks, strict=True))
    if is_sequential:
        working = "\n".join(with_items)
    elif config == "unplanned":
        working = render([Block(with_items, summary)])
    else:
        working = render([Block(checks, summary, plan=items)])
    return f"{working}\nFinal Answer: {final}"


def _tries(config: str, answer: str, rng: random.Random) -> Sequence[str]:
    if config == "ideal":
        return [digit for digit in _NAMES if _parity(digit) == _parity(answer)]
    if config == "unplanned":
        return rng.choices(list(_NAMES), k=len(_PAIRS))
    count = rng.randint(1, len(_PAIRS)) if config == "planned" else int(config[-1])
    return [rng.choice(pair) for pair in _PAIRS[:count]]


def _parity(digit: str) -> str:
    return "odd" if int(digit) % 2 else "even"


def _combine(checksum: str, digit: str) -> str:
    return _TABLE[int(checksum)][int(digit)]


def _check(code: str) -> str:
    """The working for a checksum, in which `58>8` says that the table has 8 in row 5 and column 8."""
    checksum, steps = code[0], []
    for digit in code[1:]:
        steps.append(f"{checksum}{digit}>{_combine(checksum, digit)}")
        checksum = _combine(checksum, digit)
    return " ".join([*steps, f"yes, {_NAMES[code[0]]}" if checksum == "0" else "no"])
