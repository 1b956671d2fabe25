"""Tables of plain text, which a page, a terminal and a model card each draw in their own way."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from anabranch.evaluation.scores import Score, average
from anabranch.evaluation.statistics import Estimate


class Cell(NamedTuple):
    text: str
    aside: str = ""
    """An interval, set more quietly."""
    tone: str = ""
    """`good` or `bad`."""

    def __str__(self) -> str:
        return f"{self.text} ({self.aside})" if self.aside else self.text


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[Cell]]
    labels: int
    """How many of the first columns hold words and not numbers."""


def table(rows: Sequence[Mapping[str, Cell | str]], labels: int) -> Table:
    """Each row maps the same headers to its cells. A column of numbers is left out where it is empty throughout."""
    names = rows[0] if rows else ()
    headers = [name for i, name in enumerate(names) if i < labels or any(str(row[name]) for row in rows)]
    cells = [[Cell(cell) if isinstance(cell := row[name], str) else cell for name in headers] for row in rows]
    return Table(headers, cells, labels)


def results_table(results: Mapping[str, Sequence[Score]]) -> Table:
    rows: list[dict[str, Cell | str]] = []
    ks = {score.k for scores in results.values() for score in scores if score.k and score.k > 1}
    one_k = len(ks) == 1
    for stage, scores in results.items():
        for score in [*scores, average(scores)] if len(scores) > 1 else scores:
            several = score.responses > score.problems
            passes = estimate(score.pass_at_k if several and (score.k in ks or not one_k) else None).text
            rows.append(
                {
                    "stage": stage,
                    "data": score.data,
                    "problems × samples": f"{score.problems} × {score.responses / score.problems:.3g}",
                    "accuracy": estimate(score.accuracy),
                    f"pass@{min(ks) if one_k else 'k'}": Cell(
                        passes, f"k = {score.k}" if passes and score.k and not one_k else ""
                    ),
                    "majority": estimate(score.majority if several else None).text,
                    "reward": number(score.reward, 3),
                    "parallel": percent(score.parallel_ratio),
                    "no answer": percent(score.no_answer),
                    "cut short": percent(score.truncated),
                    "tokens": number(score.total_tokens),
                    "critical path": number(score.critical_tokens),
                }
            )
    return table(rows, labels=2)


def estimate(share: Estimate | None) -> Cell:
    return Cell("") if share is None else Cell(percent(share.value), f"{100 * share.low:.1f}–{100 * share.high:.1f}")


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def number(value: float | None, digits: int = 0) -> str:
    return "" if value is None else f"{value:,.{digits}f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
