"""Shows a response on a terminal while it is written, with its paths filling in side by side."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.segment import SegmentLines

from anabranch.cli.display import response_panel
from anabranch.core.markup import Block
from anabranch.core.structure import Part
from anabranch.engine.request import Request
from anabranch.engine.stream import Token, TokenCounts, Watch

_FRAMES_A_SECOND = 15


@contextmanager
def watching(console: Console | None = None) -> Iterator[Watch]:
    """A `view` for `generate`. It erases itself at the end, and draws nothing if the output is not a terminal."""
    view = LiveView()
    with Live(view, console=console or Console(), refresh_per_second=_FRAMES_A_SECOND, transient=True):
        yield view.watch


@dataclass
class _PartialResponse:
    texts: dict[tuple[int, Part, int], str] = field(default_factory=dict)
    counts: TokenCounts = field(default_factory=TokenCounts)
    cuts: set[tuple[int, int]] = field(default_factory=set)

    def add(self, tokens: Sequence[Token]) -> None:
        for token in tokens:
            self.counts.add(token)
            if token.piece:
                block, part, path, text, _, is_cut = token.piece
                self.texts[block, part, path] = self.texts.get((block, part, path), "") + text
                if is_cut and part == "path":
                    self.cuts.add((block, path))

    def parts(self) -> Iterator[str | Block]:
        texts: dict[tuple[int, Part], tuple[str, ...]] = {}
        for (block, part, _), text in self.texts.items():
            texts[block, part] = (*texts.get((block, part), ()), text)
        for (block, part), own in texts.items():
            plan = texts.get((block, "plan"), ())
            if part == "main":
                yield from own
            elif part == ("plan" if plan else "path"):  # While a plan is written, each item already has its column.
                paths = texts.get((block, "path"), ("",) * len(plan))
                yield Block(paths, self.texts.get((block, "summary", 0), ""), plan)


class LiveView:
    """The oldest response that is still being written, or as much of its end as fits the screen."""

    def __init__(self) -> None:
        self._responses: dict[Request, _PartialResponse] = {}
        self._shown: Request | None = None
        self._lock = threading.Lock()  # rich draws from a thread of its own.

    def watch(self, step: Mapping[Request, Sequence[Token]]) -> None:
        with self._lock:
            for request, tokens in step.items():
                self._responses.setdefault(request, _PartialResponse()).add(tokens)
            self._shown = next(iter(step), self._shown)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        with self._lock:
            if self._shown is None:
                return
            response = self._responses[self._shown]
            facts = f"{response.counts.total} tokens · {response.counts.critical} on the critical path"
            if len(self._responses) > 1:
                facts = f"sample {self._shown.sample + 1} · {facts}"
            panel = response_panel(self._shown.problem.text, response.parts(), response.cuts, facts, options.max_width)
        lines = console.render_lines(panel, options, pad=False)
        yield SegmentLines(lines[-max(console.height - 1, 1) :], new_lines=True)
