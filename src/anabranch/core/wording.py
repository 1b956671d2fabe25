"""How messages count and list things."""

from collections.abc import Sequence

_NAMED = 5


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(places: Sequence[str]) -> str:
    """List the first few of the places that a message is about."""
    rest = len(places) - _NAMED
    return "; ".join(places[:_NAMED]) + (f"; and {rest:,} more" if rest > 0 else "")
