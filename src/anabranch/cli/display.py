"""Tables of results, and traces with their paths side by side, on standard output."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from anabranch.core.markup import Block
from anabranch.core.trace import Trace
from anabranch.evaluation.scores import Score, average
from anabranch.evaluation.statistics import Estimate

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_NARROWEST_PATH = 24
_WIDEST_PANEL = 120


def _console() -> Console:
    """Away from a terminal nothing limits the width, so tables need not be squeezed."""
    return Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else 120)


def show_stages(results: Mapping[str, Sequence[Score]]) -> None:
    rewarded = any(score.reward is not None for scores in results.values() for score in scores)
    table = _table("stage", "data", "accuracy (95% interval)", "parallel", "tokens", "critical", *["reward"] * rewarded)
    for stage, scores in results.items():
        for score in _with_average(scores):
            lengths = _number(score.total_tokens), _number(score.critical_tokens)
            reward = [_number(score.reward, 3)] * rewarded
            table.add_row(
                stage, _text(score.data), _estimate(score.accuracy), _percent(score.parallel_ratio), *lengths, *reward
            )
    _console().print(table)


def show_scores(scores: Sequence[Score]) -> None:
    """A column for each benchmark, and a row for each figure that any of them has."""
    scores = _with_average(scores)
    rows = {
        "problems × samples": [f"{s.problems} × {s.responses / s.problems:.3g}" for s in scores],
        "accuracy": [_estimate(s.accuracy) for s in scores],
        "pass@k": [_estimate(s.pass_at_k if s.responses > s.problems else None) for s in scores],
        "k": [_number(s.k if s.responses > s.problems else None) for s in scores],
        "majority vote": [_estimate(s.majority if s.responses > s.problems else None) for s in scores],
        "samples in a vote": [_number(s.votes if s.responses > s.problems else None, 1) for s in scores],
        "reward": [_number(s.reward, 3) for s in scores],
        "parallel ratio": [_percent(s.parallel_ratio) for s in scores],
        "paths in a block": [_number(s.width, 1) for s in scores],
        "block position": [_percent(s.block_position) for s in scores],
        "paths disagree": [_percent(s.path_disagreement) for s in scores],
        "path similarity": [_percent(s.path_similarity) for s in scores],
        "no answer": [_percent(s.no_answer) for s in scores],
        "truncated": [_percent(s.truncated) for s in scores],
        "grader timed out": [_percent(s.timeout or None) for s in scores],
        "total tokens": [_number(s.total_tokens) for s in scores],
        "critical-path tokens": [_number(s.critical_tokens) for s in scores],
        "seconds": [_number(s.seconds, 1) for s in scores],
    }
    for low, high in sorted({(bucket["from"], bucket["to"]) for s in scores for bucket in s.by_length}):
        found = [next((bucket for bucket in s.by_length if bucket["from"] == low), None) for s in scores]
        rows[f"accuracy at {low}–{high} tokens"] = [
            f"{_percent(bucket['accuracy'])} of {bucket['responses']}" if bucket else "" for bucket in found
        ]
    table = _table("", *(score.data for score in scores))
    for name, cells in rows.items():
        if any(cells):
            table.add_row(name, *cells)
    _console().print(table)


def show_trace(trace: Trace) -> None:
    console = _console()
    facts = [trace.verdict, f"{trace.total_tokens} tokens", f"{trace.critical_tokens} on the critical path"]
    facts += ["cut short"] * (trace.finish == "length")
    console.print(response_panel(trace.problem, trace.parts, " · ".join(filter(None, facts)), console.width))


def response_panel(problem: str, parts: Iterable[str | Block], footer: str, width: int) -> Panel:
    width = min(width, _WIDEST_PANEL)
    drawn: list[RenderableType] = [_text(problem, "bold")]
    for part in parts:
        if isinstance(part, Block):
            drawn += _block(part, across=max(1, (width - 4) // _NARROWEST_PATH))
        elif part.strip():
            drawn.append(_text(part))
    return Panel(Group(*drawn), subtitle=footer, width=width)


def _block(block: Block, across: int) -> list[RenderableType]:
    tables: list[RenderableType] = []
    for first in range(0, len(block.paths), across):
        table = Table(box=box.ROUNDED, expand=True, border_style="cyan")
        paths = block.paths[first : first + across]
        for number in range(first, first + len(paths)):
            item = f": {block.plan[number].strip()}" if block.plan else ""
            table.add_column(_text(f"path {number + 1}{item}"), ratio=1, overflow="fold")
        table.add_row(*map(_text, paths))
        tables.append(table)
    return [*tables, Text.assemble(("summary  ", "cyan"), _text(block.summary))] if block.summary else tables


def _table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for header in headers:
        table.add_column(_text(header), overflow="fold", justify="left" if header in ("", "stage", "data") else "right")
    return table


def _with_average(scores: Sequence[Score]) -> list[Score]:
    return [*scores, average(scores)] if len(scores) > 1 else list(scores)


def _text(text: str, style: str = "") -> Text:
    """A model's or a file's words, with terminal escapes made harmless."""
    return Text(_CONTROL.sub(lambda match: repr(match[0])[1:-1], text.strip()), style)


def _estimate(share: Estimate | None) -> str:
    return "" if share is None else f"{share.value:.1%} ({100 * share.low:.1f}–{100 * share.high:.1f})"


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def _number(value: float | None, digits: int = 0) -> str:
    return "" if value is None else f"{value:.{digits}f}"
