"""Finds columns that have no role and may hold a part of the problem.

Such a part is made of sentences or lines, and changes with the problem. A licence, a source or a type is a label, or
is the same in many rows. A solution ends with the gold.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from anabranch.data.cells import fold, mostly, parsed
from anabranch.data.columns import USUAL
from anabranch.data.entry import Entry

_PROSE = re.compile(r"""\n|[.?!。？！]["'”’)$]*\Z""")
_ABOUT_THE_ANSWER = {*USUAL["answer"], *USUAL["response"]} - {*USUAL["problem"]}
_WORD = re.compile(r"-?\w+(?:[.,/]\d+)*")
_ENDING = 20


def columns_left_out(entries: Sequence[Entry], *, is_guessed: bool) -> Iterator[str]:
    """Yield each such column with a place. `is_guessed` says that the user did not name the response's column."""
    found: defaultdict[str, list[tuple[Entry, str]]] = defaultdict(list)
    for entry in entries:
        columns, order = entry.record.columns, list(entry.row.values)
        used = {*columns.values(), *columns.get("options", "").split(",")}
        unused = [name for name in order if name not in used and fold(name) not in _ABOUT_THE_ANSWER]
        # A response follows its question, so a `text` that comes first is more likely what the question is about.
        if is_guessed and columns.get("response") == "text" and columns["problem"] in order[order.index("text") :]:
            unused.append("text")
        for name in unused:
            if text := _as_text(parsed(entry.row.values[name])).strip():
                found[name].append((entry, text))
    for name, cells in found.items():
        changes = 2 * len({text for _, text in cells}) > len(cells)
        if changes and mostly(_may_belong(text, entry) for entry, text in cells):
            yield f"{cells[0][0].row.where}, in '{name}'"


def _as_text(value: Any) -> str:
    """A list of lists is a table, and so has lines."""
    if isinstance(value, list):
        return ("\n" if any(isinstance(item, list) for item in value) else " ").join(map(_as_text, value))
    return value if isinstance(value, str) else ""


def _may_belong(text: str, entry: Entry) -> bool:
    problem = entry.problem
    shown = "\n".join([problem.text, *(turn["content"] for turn in problem.messages or ())])
    if text in shown or problem.text in text or not _PROSE.search(text):
        return False
    return (problem.answer or "").lower() not in _WORD.findall(text[-_ENDING:].lower())
