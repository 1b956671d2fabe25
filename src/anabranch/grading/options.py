"""Tie an answer to one of the options that its problem lists."""

import re
from functools import lru_cache

from anabranch.grading.choices import MultipleChoice, read_choice
from anabranch.grading.notation import MAX_LENGTH, normalize
from anabranch.grading.rules import matches
from anabranch.grading.sentences import value_in

_LABEL = re.compile(r"(?=[(A-J])(?<![^\s{$,])\(?([A-J])[).:]\}?")


def as_option(answer: str, problem: str, *, marked: bool = True) -> str | None:
    """Return "(B) green" for that option's letter, its text or both, so that either may be the gold."""
    options = _options(problem)
    if not options or len(answer) > MAX_LENGTH or not (marked or "\n" not in answer):
        return None
    text = normalize(answer)
    label = _LABEL.match(text)
    rest = text[label.end() :].strip() if label else text
    named = [letter for letter, option in options.items() if rest.lower() == option.lower()]
    choice = MultipleChoice(label[1], rest) if label and named else read_choice(text, expected=marked and not named)
    # An option that has words around its value, such as "falls by 5", is named only by all of its text.
    values = {letter: option for letter, option in options.items() if value_in(option) == option}
    named = named or [letter for letter, value in values.items() if rest and matches(rest, value, lambda *_: False)]
    if choice and named and choice.letter not in named:
        return f"({choice.letter}) or ({named[0]})"
    letter = choice.letter if choice and (marked or named) else named[0] if len(named) == 1 else ""
    if letter not in options:
        return None
    option = f"({letter}) {options[letter]}"
    return option.replace("¤", "$") if read_choice(option) else letter


@lru_cache(256)
def _options(problem: str) -> dict[str, str]:
    """Return the last run of texts that are labelled A, B and so on."""
    options: dict[str, str] = {}
    _, *pieces = _LABEL.split(problem)
    for letter, text in zip(pieces[::2], pieces[1::2], strict=True):
        options = {} if letter == "A" else options
        if letter == chr(ord("A") + len(options)):
            options[letter] = normalize(text.strip().partition("\n")[0][:MAX_LENGTH])
    return options if len(options) > 1 else {}
