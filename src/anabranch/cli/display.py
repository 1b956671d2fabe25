"""Tables of results, and traces with their paths side by side, on standard output."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from rich import box
from rich.console import Console, Group, RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from anabranch.core.decision import Decision
from anabranch.core.markup import Block
from anabranch.core.trace import Trace
from anabranch.core.wording import counted
from anabranch.evaluation.scores import Score, with_average
from anabranch.report import tables
from anabranch.report.tables import Cell, TextTable, estimate, number, percent
from anabranch.report.typeset import shortened, visible

_NARROWEST_PATH = 24
_WIDEST_PANEL = 120
_SHOWN_OF_A_CANDIDATE = 240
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


def show_stages(results: Mapping[str, Sequence[Score]]) -> None:
    rows: list[dict[str, Cell | str]] = [
        {
            "stage": stage,
            "data": score.data,
            "accuracy (95% interval)": estimate(score.accuracy),
            "parallel": percent(score.parallel_ratio),
            "tokens": number(score.total_tokens),
            "critical": number(score.critical_tokens),
            "cut paths": number(score.cut_paths or None, 2),
            "reward": tables.reward(score.reward_interval or score.reward),
        }
        for stage, scores in results.items()
        for score in with_average(scores)
    ]
    show_table(tables.table(rows, labels=2))


def show_scores(scores: Sequence[Score]) -> None:
    """Print a column for each benchmark, and a row for each figure that any of them has."""
    scores = with_average(scores)
    columns = [_figures(score) for score in scores]
    for low, high in sorted({(bucket["from"], bucket["to"]) for score in scores for bucket in score.by_length}):
        for score, column in zip(scores, columns, strict=True):
            column[f"accuracy at {low}–{high} tokens"] = _accuracy_from(low, score)
    names = [name for name in columns[0] if any(column[name] for column in columns)]
    rows = [[Cell(name), *(Cell(column[name]) for column in columns)] for name in names]
    show_table(TextTable(["", *(score.data for score in scores)], rows, labels=1))


def show_trace(trace: Trace) -> None:
    facts = [trace.verdict, f"{trace.total_tokens} tokens", f"{trace.critical_tokens} on the critical path"]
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
            drawn += _block(part, cut, across=max(1, (width - 4) // _NARROWEST_PATH))
        elif part.strip():
            drawn.append(_text(part))
    return Panel(Group(*drawn), subtitle=footer, width=width)


def _candidates(decision: Decision, width: int) -> Iterator[Table]:
    """Each wave's candidates side by side, with only the end of each."""
    across = max(1, width // _NARROWEST_PATH)
    for _, members in groupby(enumerate(decision.candidates), lambda pair: pair[1].wave):
        wave = list(members)
        for first in range(0, len(wave), across):
            table = Table(box=box.ROUNDED, width=width, border_style="cyan")
            for index, each in wave[first : first + across]:
                mark = (" (winner)", "green") if index == decision.winner else (" (stopped)" * each.stopped, "red")
                answer = f": {shortened(each.extracted, _NARROWEST_PATH)}" if each.extracted else ""
                table.add_column(Text.assemble(_text(f"candidate {index + 1}{answer}"), mark), ratio=1, overflow="fold")
            table.add_row(*(_text(_ending(each.text.strip())) for _, each in wave[first : first + across]))
            yield table


def _ending(text: str) -> str:
    return text if len(text) <= _SHOWN_OF_A_CANDIDATE else f"…{text[-_SHOWN_OF_A_CANDIDATE:]}"


def _figures(score: Score) -> dict[str, str]:
    of_several_samples = {
        "pass@k": str(estimate(score.pass_at_k)),
        "k": number(score.k),
        "majority vote": str(estimate(score.majority)),
        "samples in a vote": number(score.votes, 1),
    }
    return {
        "problems × samples": tables.size(score),
        "problems too long to score": number(score.too_long or None),
        "accuracy": str(estimate(score.accuracy)),
        **(of_several_samples if score.responses > score.problems else dict.fromkeys(of_several_samples, "")),
        "reward": str(tables.reward(score.reward_interval or score.reward)),
        "parallel ratio": percent(score.parallel_ratio),
        "paths in a block": number(score.width, 1),
        "block position": percent(score.block_position),
        "paths disagree": percent(score.path_disagreement),
        "path similarity": percent(score.path_similarity),
        "no answer": percent(score.no_answer),
        "truncated": percent(score.truncated),
        "cut paths in a response": number(score.cut_paths or None, 2),
        "grader timed out": percent(score.timeout or None),
        "total tokens": number(score.total_tokens),
        "critical-path tokens": number(score.critical_tokens),
        "seconds": number(score.seconds, 1),
    }


def _accuracy_from(tokens: int, score: Score) -> str:
    """The accuracy in the bucket of lengths that starts at this many tokens."""
    for bucket in score.by_length:
        if bucket["from"] == tokens:
            return f"{percent(bucket['accuracy'])} of {bucket['responses']}"
    return ""


def _block(block: Block, cut: Collection[int], across: int) -> list[RenderableType]:
    """The paths in rows of `across`, and then the summary."""
    drawn: list[RenderableType] = []
    for first in range(0, len(block.paths), across):
        table = Table(box=box.ROUNDED, expand=True, border_style="cyan")
        paths = block.paths[first : first + across]
        for index in range(first, first + len(paths)):
            item = f": {block.plan[index].strip()}" if block.plan else ""
            mark = (" (cut)" if index + 1 in cut else "", "red")
            table.add_column(Text.assemble(_text(f"path {index + 1}{item}"), mark), ratio=1, overflow="fold")
        table.add_row(*map(_text, paths))
        drawn.append(table)
    if block.summary:
        drawn.append(Text.assemble(("summary  ", "cyan"), _text(block.summary)))
    return drawn


def _console() -> Console:
    """Away from a terminal nothing limits the width, so tables need not be squeezed."""
    return Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else 200)


def _text(text: str, style: str = "") -> Text:
    """A model's or a file's words, with terminal escapes made harmless."""
    return Text(visible(text.strip()), style)
