"""Multiple choice. The options go into the problem with letters, and the gold becomes a letter."""

import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from anabranch.data.cells import Cells, parsed, scalar

COLUMNS = ("choices", "options", "answer_choices", "answer_options", "endings")
_OPTION_COLUMN = re.compile(r"(?:(?i:option|choice|opt?|answer(?=.?[a-z]))[ _-]?|(?=[A-Z]))([A-Za-z\d])")
_USUAL_COUNT = 4


class Option(NamedTuple):
    letter: str
    label: str
    """What the row itself calls the option. In a plain list, this is its index from 0."""
    text: str


def find_options(cells: Cells) -> tuple[list[str], list[Option]]:
    """Return the columns that hold a row's options, and the options."""
    for column, value in map(cells.get, COLUMNS):
        if options := _lettered(_labelled(parsed(value))):
            return [column], options
    # A table has a column for each option: `A`, `B` and so on, or `option_a` or `choice_1`.
    labels = {key: match[1].upper() for key in cells.values if (match := _OPTION_COLUMN.fullmatch(str(key)))}
    run = "".join(sorted(labels.values()))
    if not (run and any(whole.startswith(run) for whole in (ascii_uppercase, "0123456789", "123456789"))):
        return [], []
    # A few columns such as `A` or `answer_a` are operands or parts of the answer, unless a cell picks one of them.
    prefix = str(next(iter(labels)))[:-1].lower()
    is_doubtful = prefix.startswith("answer") or (not prefix and len(run) < _USUAL_COUNT)
    picks = {(scalar(value) or "").upper() for column, value in cells.values.items() if column not in labels}
    if is_doubtful and picks.isdisjoint(run):
        return [], []
    options = _lettered([(labels[key], cells.values[key]) for key in sorted(labels, key=labels.__getitem__)])
    return list(labels) if options else [], options


def with_options(problem: str, options: Sequence[Option]) -> str:
    """Add the options below a problem, unless it lists them already."""
    if all(re.search(rf"\b{option.letter}\W+{re.escape(option.text)}", problem) for option in options):
        return problem
    return f"{problem}\n\n" + "\n".join(f"{option.letter}. {option.text}" for option in options)


def gold_letter(gold: str, is_number: bool, options: Sequence[Option]) -> str | None:
    """Return the letter of the option that a gold names by its letter, its label or its text.

    A gold that is stored as a number is a label before it is a text. Return None for a whole number or a letter
    that names no option or could name either of two, and any other such gold as it is.
    """
    if any(option.letter == gold for option in options):
        return gold
    name = gold.lstrip("(").rstrip(").").upper()
    by_label = {option.letter for option in options if name in (option.label.upper(), option.letter)}
    by_text = {option.letter for option in options if option.text in (gold, _unlettered(gold, option.letter))}
    named = by_label if is_number and by_label else by_label | by_text
    if len(named) == 1:
        return named.pop()
    return None if re.fullmatch(r"-?\d+|[A-Z]", gold) else gold


def _labelled(value: Any) -> list[tuple[Any, Any]]:
    """Read a list of texts, a mapping from labels to texts, or either of ARC's layouts with `label` and `text`."""
    if isinstance(value, Mapping) and "text" in value:
        labels, texts = parsed(value.get("label")), _labelled(parsed(value["text"]))
        is_labelled = isinstance(labels, list) and len(labels) == len(texts)
        return [(labels[index], text) for index, text in texts] if is_labelled else texts
    if isinstance(value, Mapping):
        return list(value.items()) if all(len(str(key)) == 1 for key in value) else []
    return [
        (item.get("label", index), item.get("text")) if isinstance(item, Mapping) else (index, item)
        for index, item in enumerate(value if isinstance(value, list | tuple) else ())
    ]


def _lettered(labelled: Sequence[tuple[Any, Any]]) -> list[Option]:
    options = [
        Option(letter, str(label), text)
        for letter, (label, value) in zip(ascii_uppercase, labelled, strict=False)
        if (text := scalar(value))
    ]
    if len(options) < 2 or len(labelled) > len(ascii_uppercase):
        return []
    # Some data sets write the letters into the options, as in "A)21".
    bare = [option._replace(text=_unlettered(option.text, option.letter)) for option in options]
    return bare if set(bare).isdisjoint(options) else options


def _unlettered(text: str, letter: str) -> str:
    return re.sub(rf"(?i)^\(?{letter}[.):]\s*", "", text)
