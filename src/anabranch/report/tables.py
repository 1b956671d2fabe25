"""Tables of plain text, which a page, a terminal and a model card each draw in their own way."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from anabranch.evaluation.scores import Score, with_average
from anabranch.evaluation.statistics import Estimate
from anabranch.report.typeset import shortened

_DETAILS = ("samples in a vote", "block position", "paths disagree", "path similarity", "seconds")
"""The figures that a table of several stages has no room for."""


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

    def without(self, *headers: str) -> "TextTable":
        kept = [column for column, header in enumerate(self.headers) if header not in headers]
        labels = sum(column < self.labels for column in kept)
        return TextTable([self.headers[i] for i in kept], [[row[i] for i in kept] for row in self.rows], labels)


def table(rows: Sequence[Mapping[str, Cell | str]], labels: int) -> TextTable:
    """Each row maps headers to its cells. A column of numbers is left out where it is empty throughout."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    headers = names[:labels] + [name for name in names[labels:] if any(str(row.get(name, "")) for row in rows)]
    return TextTable(headers, [[_cell(row.get(name, "")) for name in headers] for row in rows], labels)


def results_table(results: Mapping[str, Sequence[Score]], rewards: Mapping[str, str | None]) -> TextTable:
    """A row for each stage and benchmark. `rewards` names each stage's reward, and each has a column of its own."""
    rows = [
        {"stage": stage} | figures(score, rewards.get(stage), rewards.values())
        for stage, scores in results.items()
        for score in with_average(scores)
    ]
    return table(rows, labels=2).without(*_DETAILS)


def figures(score: Score, own_reward: str | None = None, rewards: Iterable[str | None] = ()) -> dict[str, Cell | str]:
    """Every figure of a score, by its header. The other `rewards` get empty cells, so that all stand together."""
    has_several = score.responses > score.problems
    return {
        "data": score.data,
        "problems × samples": f"{score.problems} × {score.responses / score.problems:.3g}",
        "too long": number(score.too_long or None),
        "accuracy": estimate(score.accuracy),
        "pass@k": estimate(score.pass_at_k if has_several else None),
        "k": number(score.k if has_several else None),
        "majority vote": estimate(score.majority if has_several else None),
        "samples in a vote": number(score.votes if has_several else None, 1),
        **dict.fromkeys(map(reward_header, rewards), ""),
        reward_header(own_reward): reward(score.reward_interval or score.reward),
        "parallel ratio": percent(score.parallel_ratio),
        "paths in a block": number(score.width, 1),
        "block position": percent(score.block_position),
        "paths disagree": percent(score.path_disagreement),
        "path similarity": percent(score.path_similarity),
        "no answer": percent(score.no_answer),
        "cut short": percent(score.truncated),
        "cut paths": number(score.cut_paths or None, 2),
        "grader timed out": percent(score.timeout or None),
        "calls": number(score.calls, 1),
        "failed calls": number(score.failed_calls, 2),
        "rounds of calls": number(score.call_rounds, 1),
        "a call timed out": percent(score.timed_out or None),
        "tokens": number(score.total_tokens),
        "critical path": number(score.critical_tokens),
        "seconds": number(score.seconds, 1),
    }


def reward_header(name: str | None) -> str:
    return f"reward: {name}" if name else "reward"


def setting(value: Any, limit: int = 300) -> str:
    if value in (None, [], {}):
        return "none"
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        value = ", ".join(value)
    return shortened(value if isinstance(value, str) else json.dumps(value, default=str), limit)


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
