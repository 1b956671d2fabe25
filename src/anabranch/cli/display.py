"""Tables of results, and traces with their paths side by side, on standard output."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from rich import box
from rich.console import Console, Group, RenderableType
from rich.panel import Panel
from rich.table import Column, Table
from rich.text import Text

from anabranch.core.decision import Decision
from anabranch.core.markup import EXCHANGE_PATTERN, Block
from anabranch.core.trace import Trace
from anabranch.core.wording import counted
from anabranch.evaluation.scores import Score, with_average
from anabranch.report import tables
from anabranch.report.tables import Cell, TextTable
from anabranch.report.typeset import shortened, visible

_NARROWEST_PATH = 24
_WIDEST_PANEL = 120
_SHOWN_OF_A_CANDIDATE = 240
_ONLY_ON_A_PAGE = ("problems × samples", "pass@k", "k", "majority vote", "paths in a block", "no answer", "cut short")
_TONES = {"good": "green", "bad": "red", "": ""}


def show_table(table: TextTable, title: str = "") -> None:
    drawn = Table(box=box.SIMPLE_HEAD)
    for column, header in enumerate(table.headers):
        drawn.add_column(_text(header), overflow="fold", justify="left" if column < table.labels else "right")
    for row in table.rows:
        drawn.add_row(*(_text(str(cell), _TONES[cell.tone]) for cell in row))
    if title:
        _console().print(_text(title, "bold"))
    _console().print(drawn)


def show_stages(results: Mapping[str, Sequence[Score]], rewards: Mapping[str, str | None]) -> None:
    """`rewards` names each stage's reward."""
    show_table(tables.results_table(results, rewards).without(*_ONLY_ON_A_PAGE), title="Scores, with 95% intervals")


def show_scores(scores: Sequence[Score]) -> None:
    """Print a column for each benchmark, and a row for each figure that any of them has."""
    scores = with_average(scores)
    columns = [tables.figures(score) for score in scores]
    for low, high in sorted({(bucket["from"], bucket["to"]) for score in scores for bucket in score.by_length}):
        for score, column in zip(scores, columns, strict=True):
            own = (f"{each['accuracy']:.1%} of {each['responses']}" for each in score.by_length if each["from"] == low)
            column[f"accuracy at {low}–{high} tokens"] = next(own, "")
    table = tables.table(columns, labels=1)
    (_, *headers), *rows = zip(map(Cell, table.headers), *table.rows, strict=True)
    show_table(TextTable(["", *map(str, headers)], list(map(list, rows)), labels=1))


def show_trace(trace: Trace) -> None:
    facts = [trace.verdict, f"{trace.total_tokens} tokens", f"{trace.critical_tokens} on the critical path"]
    if trace.calls:
        facts.append(f"{counted(len(trace.calls), 'call')} in {counted(trace.call_rounds, 'round')}")
    if trace.cut_paths:
        facts.append(f"{counted(trace.cut_paths, 'path')} cut")
    if trace.finish == "length":
        facts.append("cut short")
    console = _console()
    footer = " · ".join(filter(None, facts))
    if trace.decision:
        console.print(*_candidates(trace.decision, min(console.width, _WIDEST_PANEL)))
    console.print(response_panel(trace.problem, trace.parts, trace.cuts, footer, console.width))


def response_panel(
    problem: str, parts: Iterable[str | Block], cuts: Collection[tuple[int, int]], footer: str, width: int
) -> Panel:
    """`cuts` has the numbers of the block and of the path, for each path that was cut."""
    width = min(width, _WIDEST_PANEL)
    drawn: list[RenderableType] = [_text(problem, "bold")]
    blocks = 0
    for part in parts:
        if isinstance(part, Block):
            blocks += 1
            cut = {path for block, path in cuts if block == blocks}
            drawn += _block(part, cut, width - 4)
        elif part.strip():
            drawn.append(_with_calls(part))
    return Panel(Group(*drawn), subtitle=footer, width=width)


def _candidates(decision: Decision, width: int) -> Iterator[Table]:
    """Each wave's candidates side by side, with only the end of each."""
    for _, wave in groupby(enumerate(decision.candidates), lambda pair: pair[1].wave):
        columns = []
        for index, each in wave:
            mark = (" (winner)", "green") if index == decision.winner else (" (stopped)" * each.stopped, "red")
            answer = f": {shortened(each.extracted, _NARROWEST_PATH)}" if each.extracted else ""
            columns.append((Text.assemble(_text(f"candidate {index + 1}{answer}"), mark), _ending(each.text.strip())))
        yield from _side_by_side(columns, width)


def _ending(text: str) -> str:
    return text if len(text) <= _SHOWN_OF_A_CANDIDATE else f"…{text[-_SHOWN_OF_A_CANDIDATE:]}"


def _block(block: Block, cut: Collection[int], width: int) -> Iterator[RenderableType]:
    columns = []
    for index, path in enumerate(block.paths):
        item = f": {block.plan[index].strip()}" if block.plan else ""
        columns.append((Text.assemble(_text(f"path {index + 1}{item}"), (" (cut)" * (index + 1 in cut), "red")), path))
    yield from _side_by_side(columns, width)
    if block.summary:
        yield Text.assemble(("summary  ", "cyan"), _with_calls(block.summary))


def _side_by_side(columns: Sequence[tuple[Text, str]], width: int) -> Iterator[Table]:
    """Texts under their headings, in as many rows as they need."""
    across = max(1, width // _NARROWEST_PATH)
    for first in range(0, len(columns), across):
        headings, texts = zip(*columns[first : first + across], strict=True)
        headers = (Column(heading, ratio=1, overflow="fold") for heading in headings)
        table = Table(*headers, box=box.ROUNDED, width=width, border_style="cyan")
        table.add_row(*map(_with_calls, texts))
        yield table


def _console() -> Console:
    """Away from a terminal nothing limits the width, so tables need not be squeezed."""
    return Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else 200)


def _with_calls(text: str) -> Text:
    """A call and its result have colours in place of their tags, and the result ends its line."""
    start, *exchanges = EXCHANGE_PATTERN.split(visible(text.strip()))
    drawn = Text(start)
    for tag, inside, following in zip(*(exchanges[offset::3] for offset in range(3)), strict=True):
        drawn.append(inside, "yellow") if tag == "Call" else drawn.append(f" → {inside}\n", "green")
        drawn.append(following)
    drawn.rstrip()
    return drawn


def _text(text: str, style: str = "") -> Text:
    """A model's or a file's words, with terminal escapes made harmless."""
    return Text(visible(text.strip()), style)
