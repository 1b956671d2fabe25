"""Multiple choice. The options go into the problem with letters, and the gold becomes a letter."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise, takewhile
from string import ascii_lowercase, ascii_uppercase, digits
from typing import Any, NamedTuple

from anabranch.data.cells import cell, mostly, parsed, scalar
from anabranch.data.row import Row
from anabranch.errors import AnabranchError

_LETTERED_COLUMN = re.compile(r"(?i)(?:option|choice|opt?|answer(?=.?[a-z]))?[ _-]?(?:[a-z]|(?<=.)\d)")
_LABELS = (ascii_lowercase, digits, digits[1:])
_USUAL_COUNT = 4


class Option(NamedTuple):
    letter: str
    label: str
    """What the row itself calls the option. In a plain list, this is its index from 0."""
    text: str


def option_columns(names: Iterable[str], rows: Sequence[Row], golds: Sequence[str | None]) -> list[str]:
    """Return the columns that each hold one option, as `option_a` or `choice_1` do.

    Columns such as `A` or `answer_a` may also be operands or parts of the answer, so their golds must be their letters.
    """
    lettered = {name.strip().lower(): name.strip() for name in names if _LETTERED_COLUMN.fullmatch(name.strip())}
    series = [[name[:-1] + label for label in labels] for name in lettered for labels in _LABELS]
    longest = max((list(takewhile(lettered.__contains__, each)) for each in series), key=len, default=[])
    if len(longest) < 2:
        return []
    columns, letters = [lettered[name] for name in longest], set(ascii_uppercase[: len(longest)])
    known = [(row, gold) for row, gold in zip(rows, golds, strict=True) if gold]
    if longest[0].startswith(("option", "choice")) or mostly(_bare(gold) in letters for _, gold in known):
        return columns
    is_in_a_cell = [gold in (scalar(cell(row.values, column)) for column in columns) for row, gold in known]
    # Variables are usually few, or in lower case.
    if (len(columns) < _USUAL_COUNT or columns[0] == "a") and not (known and all(is_in_a_cell)):
        return []
    raise AnabranchError(
        f"{rows[0].where}: the columns {', '.join(columns)} may be options to choose from, or other values. Say which "
        f"with --options-column {','.join(columns)} or --options-column none (options_column in a recipe)."
    )


def options_in_columns(row: Row, columns: Sequence[str]) -> list[Option]:
    labels = [column[-1] if _LETTERED_COLUMN.fullmatch(column) else index for index, column in enumerate(columns)]
    return _lettered([(label, cell(row.values, column)) for label, column in zip(labels, columns, strict=True)])


def options_in_cell(value: Any) -> list[Option]:
    value = parsed(value)
    return _lettered(_labelled(_split(value) if isinstance(value, str) else value))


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
    by_label = {option.letter for option in options if _bare(gold) in (option.label.upper(), option.letter)}
    by_text = {option.letter for option in options if option.text in (gold, _unlettered(gold, option.letter))}
    named = by_label if is_number and by_label else by_label | by_text
    if len(named) == 1:
        return named.pop()
    return None if re.fullmatch(r"-?\d+|[A-Z]", gold) else gold


def _bare(gold: str) -> str:
    return gold.lstrip("(").rstrip(").").upper()


def _split(text: str) -> dict[str, str]:
    """Read options that are written in one string, as in `a ) 21 , b ) 27` or `A. 21 B. 27`."""
    rest = text.strip()[1:-1] if text.startswith("[") else text.strip()
    # A space alone divides them only if nothing else does, since an option may hold `( a + b )`.
    gap = r"[,;\n] *" if re.search(r"(?i)[,;\n] *\(?b ?[.):]", rest) else r"\s"
    options = {}
    for letter, following in pairwise(ascii_uppercase):
        if _unlettered(rest, letter) == rest:
            break
        options[letter], *later = re.split(rf"(?i){gap}(?=\(?{following} ?[.):])", rest, maxsplit=1)
        rest = "".join(later)
    return options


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
    return re.sub(rf"(?i)^\(?{letter}(?:[.:]| ?\))\s*", "", text)
