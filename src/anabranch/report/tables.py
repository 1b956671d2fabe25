"""Tables of plain text, which a page, a terminal and a model card each draw in their own way."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from anabranch.evaluation.scores import Score, with_average
from anabranch.evaluation.statistics import Estimate


class Cell(NamedTuple):
    text: str
    aside: str = ""
    """A note that is set in smaller type, such as an interval."""
    tone: str = ""
    """`good` or `bad`, for a cell that is coloured."""

    def __str__(self) -> str:
        return f"{self.text} ({self.aside})" if self.aside else self.text


class TextTable(NamedTuple):
    headers: list[str]
    rows: list[list[Cell]]
    labels: int
    """How many of the first columns hold words and not numbers."""


def table(rows: Sequence[Mapping[str, Cell | str]], labels: int) -> TextTable:
    """Each row maps the same headers to its cells. A column of numbers is left out where it is empty throughout."""
    names = list(rows[0]) if rows else []
    headers = names[:labels] + [name for name in names[labels:] if any(str(row[name]) for row in rows)]
    return TextTable(headers, [[_cell(row[name]) for name in headers] for row in rows], labels)


def results_table(results: Mapping[str, Sequence[Score]]) -> TextTable:
    ks = {score.k for scores in results.values() for score in scores if score.k and score.k > 1}
    common_k = ks.pop() if len(ks) == 1 else None
    rows: list[dict[str, Cell | str]] = [
        {
            "stage": stage,
            "data": score.data,
            "problems × samples": size(score),
            "too long": number(score.too_long or None),
            "accuracy": estimate(score.accuracy),
            f"pass@{common_k or 'k'}": _pass_at_k(score, common_k),
            "majority": estimate(score.majority).text if score.responses > score.problems else "",
            "reward": reward(score.reward_interval or score.reward),
            "parallel": percent(score.parallel_ratio),
            "paths": number(score.width, 1),
            "no answer": percent(score.no_answer),
            "cut short": percent(score.truncated),
            "cut paths": number(score.cut_paths or None, 2),
            "tokens": number(score.total_tokens),
            "critical path": number(score.critical_tokens),
        }
        for stage, scores in results.items()
        for score in with_average(scores)
    ]
    return table(rows, labels=2)


def size(score: Score) -> str:
    return f"{score.problems} × {score.responses / score.problems:.3g}"


def estimate(share: Estimate | None) -> Cell:
    return Cell("") if share is None else Cell(percent(share.value), f"{100 * share.low:.1f}–{100 * share.high:.1f}")


def reward(mean: Estimate | float | None) -> Cell:
    """A mean reward, with its interval where it has one."""
    if not isinstance(mean, Estimate):
        return Cell(number(mean, 3))
    return Cell(number(mean.value, 3), f"{number(mean.low, 3)} to {number(mean.high, 3)}")


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def number(value: float | None, digits: int = 0) -> str:
    return "" if value is None else f"{value:,.{digits}f}"


def _cell(content: Cell | str) -> Cell:
    return Cell(content) if isinstance(content, str) else content


def _pass_at_k(score: Score, common_k: int | None) -> Cell:
    """A cell names its own k unless the column's header does."""
    if not score.pass_at_k or score.responses == score.problems or common_k not in (None, score.k):
        return Cell("")
    return Cell(percent(score.pass_at_k.value), f"k = {score.k}" if score.k and not common_k else "")
