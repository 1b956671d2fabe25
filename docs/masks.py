"""Prints images/masks.svg: one response's attention mask and positions under each join, as the graph gives them."""

from html import escape
from itertools import groupby
from typing import NamedTuple

from anabranch.core import graph

PROMPT = ["problem", "<Parallel>"]
PATHS = [["<Path>", "a", "b", "</Path>"], ["<Path>", "c", "</Path>"]]
AFTER = ["</Parallel>", "\\n", "<Summary>", "d", "</Summary>"]
WORDS = [*PROMPT, *PATHS[0], *PATHS[1], *AFTER]

CELL = 17
LABEL_WIDTH = 190
TOP = 128
MARGIN = 16

# The picture paints its own background, so it stays readable on a page whose theme differs from the system's.
STYLE = """
svg { --paper: #fff; --ink: #1f2328; --faint: #59636e; --hidden: #eef0f3; font: 12px sans-serif; fill: var(--ink) }
@media (prefers-color-scheme: dark) { svg { --paper: #0d1117; --ink: #e6edf3; --faint: #9aa4af; --hidden: #21262d } }
.paper { fill: var(--paper) } .hidden { fill: var(--hidden) } .faint { fill: var(--faint) }
.title { font-size: 15px; font-weight: bold } .token { font-family: monospace } .end { text-anchor: end }
.main, .summary { fill: #7d8896 } .path-1 { fill: #2f81f7 } .path-2 { fill: #d9730d }
"""


class Token(NamedTuple):
    word: str
    part: str
    segment: graph.Segment
    position: int

    @property
    def colour(self):
        return self.part.removesuffix(" again").replace(" ", "-")

    def sees(self, other):
        if other.segment is self.segment:
            return other.position <= self.position
        return other.segment in self.segment.ancestors


def ids_of(words):
    return [WORDS.index(word) for word in words]


def tokens_under(join):
    """Every token that the model computes for the response, in order."""
    trunk = graph.Segment(ids_of(PROMPT))
    paths = [graph.Segment(ids_of(words), [trunk]) for words in PATHS]
    joined = graph.join(paths, join)
    repeated = len(joined.ids)
    joined.ids += ids_of(AFTER)

    tokens = []
    for segment, part in [(trunk, "main"), (paths[0], "path 1"), (paths[1], "path 2"), (joined, "summary")]:
        for offset, token_id in enumerate(segment.ids):
            is_repeat = segment is joined and offset < repeated
            tokens.append(
                Token(WORDS[token_id], "path 2 again" if is_repeat else part, segment, segment.start + offset)
            )
    return tokens


def text(x, y, words, style="", turn=0):
    return f'<text transform="translate({x} {y}) rotate({turn})" class="{style}">{escape(words)}</text>'


def box(x, y, width, height, style):
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" rx="2" class="{style}"/>'


def panel(join, tokens, left):
    grid = left + LABEL_WIDTH
    yield text(left, MARGIN + 12, f'join = "{join}"', "title")
    yield text(grid - 6, TOP - 6, "position", "faint end")
    for row, token in enumerate(tokens):
        y = TOP + row * CELL
        yield text(grid + row * CELL + 12, TOP - 6, token.word, "token", turn=-90)
        yield text(grid - 30, y + 12, token.word, "token end")
        yield text(grid - 6, y + 12, str(token.position), "token end")
        for column, other in enumerate(tokens):
            yield box(grid + column * CELL, y, CELL - 2, CELL - 2, other.colour if token.sees(other) else "hidden")

    y = TOP
    for part, members in groupby(tokens, key=lambda token: token.part):
        rows = list(members)
        yield box(left, y, 3, len(rows) * CELL - 2, rows[0].colour)
        yield text(left + 8, y + 12, part, "faint")
        y += len(rows) * CELL


def picture():
    shapes = []
    left = MARGIN
    bottom = TOP
    for join in ("merge", "reencode"):
        tokens = tokens_under(join)
        shapes += panel(join, tokens, left)
        left += LABEL_WIDTH + len(tokens) * CELL + 2 * MARGIN
        bottom = max(bottom, TOP + len(tokens) * CELL)
    shapes.append(text(MARGIN, bottom, "A filled cell: the row's token sees the column's token.", "faint"))

    width = left - MARGIN
    height = bottom + MARGIN
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {height}">'
    return "\n".join([opening, f"<style>{STYLE}</style>", box(0, 0, width, height, "paper"), *shapes, "</svg>"])


if __name__ == "__main__":
    print(picture())
