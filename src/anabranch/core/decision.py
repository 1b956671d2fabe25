"""The record of how a strategy turned several responses to a problem into one answer."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

StrategyName = Literal["vote", "confidence", "aggregate"]
DEFAULT_ROUNDS = 2


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One of the responses that a strategy sampled."""

    wave: int
    """Counts from 1. The candidates of a wave are written at the same time, after those of the wave before."""
    text: str
    extracted: str | None
    total_tokens: int | None
    """Both counts are None if an endpoint gave none."""
    critical_tokens: int | None
    confidence: float | None = None
    stopped: bool = False
    """Whether it was dropped before its end, and so has no say."""


@dataclass(frozen=True)
class Decision:
    strategy: StrategyName
    prompt_ids: list[int]
    """The problem's own prompt. Under `aggregate`, the winner had a longer one."""
    candidates: Sequence[Candidate]
    winner: int
    """An index into `candidates`."""
    sample: int = 0
    """How many times the same prompt was asked before."""

    @property
    def total_tokens(self) -> int:
        """This is 0 unless every candidate was counted."""
        counts = [each.total_tokens or 0 for each in self.candidates]
        return sum(counts) if all(counts) else 0

    @property
    def critical_tokens(self) -> int:
        """The longest critical path of each wave, added up."""
        longest: dict[int, int] = {}
        for each in self.candidates:
            longest[each.wave] = max(longest.get(each.wave, 0), each.critical_tokens or 0)
        return sum(longest.values()) if self.total_tokens else 0

    def to_row(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        return cls(**{**row, "candidates": [Candidate(**each) for each in row["candidates"]]})
