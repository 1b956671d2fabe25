"""Whether an answer matches a gold."""

from collections.abc import Callable


class Undecided(Exception):
    """Rules cannot tell, and algebra must."""


def matches(answer: str, gold: str, algebra: Callable[[str, str], bool] | None = None) -> bool:
    return canonical(answer) == canonical(gold)


def canonical(answer: str) -> str:
    return answer.strip().replace(",", "").removesuffix(".0").lstrip("0") or "0"


def gold_fault(gold: str) -> str | None:
    return None if gold.strip() else "is empty"
