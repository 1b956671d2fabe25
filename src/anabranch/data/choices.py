"""Multiple choice. The options go into the problem with letters, and the gold becomes a letter."""

import re
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from anabranch.data.cells import Cells, parsed, scalar

COLUMNS = ("choices", "options", "answer_choices", "answer_options")
_OPTION_COLUMN = re.compile(r"(?:(?i:option|choice)[ _-]?|(?=[A-Z]))([A-Za-z\d])")


def find_options(cells: Cells) -> tuple[list[str], dict[str, str]]:
    """Return the columns that hold a row's options, and each option's text by its label."""
    for column, value in map(cells.get, COLUMNS):
        if options := _labelled(parsed(value)):
            return [column], options
    # A table has a column for each option: `A`, `B` and so on, or `option_a` or `choice_1`.
    matches = {key: _OPTION_COLUMN.fullmatch(str(key)) for key in cells.values}
    labels = {key: match[1].upper() for key, match in matches.items() if match}
    in_order = any(run.startswith("".join(labels.values())) for run in (ascii_uppercase, "0123456789", "123456789"))
    # Two columns called A and B are more often a problem's operands.
    if len(labels) < 2 or list(labels) == ["A", "B"] or not in_order:
        return [], {}
    texts = [scalar(cells.values[key]) for key in labels]
    return list(labels), {letter: text for letter, text in zip(ascii_uppercase, texts, strict=False) if text}


def with_options(problem: str, options: Mapping[str, str]) -> str:
    """Add the options below a problem, unless it lists them already."""
    if all(re.search(rf"\b{re.escape(label)}\W+{re.escape(text)}", problem) for label, text in options.items()):
        return problem
    return f"{problem}\n\n" + "\n".join(f"{label}. {text}" for label, text in options.items())


def gold_label(gold: str, is_number: bool, options: Mapping[str, str]) -> str | None:
    """Return the label of the option that a gold names by its text, or by its index from 0.

    Return None for a whole number that names no option, or that could name either of two.
    """
    if gold in options:
        return gold
    by_text = [label for label, text in options.items() if text == gold]
    by_index = [label for index, label in enumerate(options) if str(index) == gold]
    named = set(by_index if is_number and by_index else by_index + by_text)
    if len(named) == 1:
        return named.pop()
    return None if gold.removeprefix("-").isdecimal() else gold


def _labelled(value: Any) -> dict[str, str]:
    """Read a list of texts, a mapping from labels to texts, or either of ARC's layouts with `label` and `text`."""
    labels: Any = ascii_uppercase
    if isinstance(value, Mapping) and "text" in value:
        labels, value = parsed(value.get("label", labels)), parsed(value["text"])
    elif isinstance(value, Mapping) and all(len(str(key)) == 1 for key in value):
        labels, value = list(value), list(value.values())
    if not (isinstance(value, list | tuple) and isinstance(labels, list | str) and 1 < len(value) <= len(labels)):
        return {}
    options = {}
    for label, option in zip(labels, value, strict=False):
        if isinstance(option, Mapping):
            label, option = option.get("label", label), option.get("text")
        if text := scalar(option):
            options[str(label)] = text
    # Some data sets write the letters into the options, as in "A)21".
    unlettered = {label: re.sub(rf"^\(?{re.escape(label)}[.):]\s*", "", text) for label, text in options.items()}
    return unlettered if all(unlettered[label] != options[label] for label in options) else options
