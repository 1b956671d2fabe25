"""Shows a response on a terminal while it is written, with its paths filling in side by side."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.segment import SegmentLines

from anabranch.cli.display import response_panel
from anabranch.core.grammar import RESULT, RESULT_END
from anabranch.core.markup import Block
from anabranch.core.problem import Problem
from anabranch.engine.stream import Piece, Token, TokenCounts, joined

_FRAMES_A_SECOND = 15


def show(problem: Problem, steps: Iterable[list[Token]], console: Console | None = None) -> None:
    """A `view` for `generate`. It draws only on a terminal, and erases itself at the end."""
    view = LiveView(problem.text)
    with Live(view, console=console or Console(), refresh_per_second=_FRAMES_A_SECOND, transient=True):
        for tokens in steps:
            view.tokens += tokens


@dataclass
class LiveView:
    """One response, or as much of its end as fits the screen."""

    problem: str
    tokens: list[Token] = field(default_factory=list)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        tokens = self.tokens.copy()  # rich draws from a thread of its own, while more are added.
        if not tokens:
            return
        counts, pieces = TokenCounts.of(tokens), joined(token.piece for token in tokens if token.piece)
        facts = f"{counts.total} tokens · {counts.critical} on the critical path"
        cuts = [(piece.block, piece.path) for piece in pieces if piece.limit]
        panel = response_panel(self.problem, _parts(pieces), cuts, facts, options.max_width)
        lines = console.render_lines(panel, options, pad=False)
        yield SegmentLines(lines[-max(console.height - 1, 1) :], new_lines=True)


def _parts(pieces: Sequence[Piece]) -> Iterator[str | Block]:
    texts: defaultdict[tuple[int, str], dict[int, str]] = defaultdict(dict)
    latest: dict[tuple[int, int], dict[int, str]] = {}  # A result goes into the part that its branch wrote last.
    for block, part, path, text, *_ in pieces:
        if part == "result":
            text = RESULT + text + RESULT_END
        else:
            latest[block, path] = texts[block, part]
        own = latest.get((block, path), texts[block, "main"])
        own[path] = own.get(path, "") + text

    def of(block: int, part: str) -> tuple[str, ...]:
        return tuple(texts[block, part].values())

    for block in dict.fromkeys(piece.block for piece in pieces):
        plan = of(block, "plan")
        if paths := of(block, "path") or ("",) * len(plan):  # While a plan is written, each item has its column.
            yield Block(paths, "".join(of(block, "summary")), plan)
        yield from of(block, "thinking") + of(block, "main")
