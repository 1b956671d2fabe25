"""Tie an answer to one of the options that its problem lists."""

import re
from functools import lru_cache

from anabranch.grading.choices import MultipleChoice, read_choice
from anabranch.grading.notation import MAX_LENGTH, normalize
from anabranch.grading.rules import matches
from anabranch.grading.sentences import REASON, value_in

_LABEL = re.compile(r"(?=[(A-J])(?<![^\s{$,])\(?([A-J])[).:]\}?")
_LEADING_LETTER = re.compile(r"(?:[Oo]ption )?(?![AI] )\(?([A-J])\)?,? [a-z]{2}")


def as_option(answer: str, problem: str, *, marked: bool = True) -> str | None:
    """Return "(B) green" for that option's letter, its text or both, so that either may be the gold."""
    options = _options(problem)
    if not options or len(answer) > MAX_LENGTH or not (marked or "\n" not in answer):
        return None
    text = normalize(answer)
    label = _LABEL.match(text)
    rest = text[label.end() :].strip() if label else text
    named = [letter for letter, option in options.items() if rest.lower() == option.lower()]
    text = text if named else REASON.sub(r"\1", text)
    choice = MultipleChoice(label[1], rest) if label and named else read_choice(text, expected=marked and not named)
    if marked and not (choice or named) and (leading := _LEADING_LETTER.match(text)):
        return f"({leading[1]}) or another"
    rest = choice.text if choice else rest
    # An option that has words around its value, such as "falls by 5", is named only by all of its text.
    values = {letter: option for letter, option in options.items() if value_in(option) == option}
    # After a letter, a few words are an option's text, and more are an explanation.
    is_text = rest and not (choice and (rest.count(" ") > 2 or re.match(r"\(.* is ", rest)))
    named = named or [letter for letter, value in values.items() if is_text and matches(rest, value, lambda *_: False)]
    if choice and choice.letter in options and choice.letter not in named:
        own, said = options[choice.letter].lower(), rest.lower()
        differs = label and is_text and not all(map(str.__eq__, own.split(), said.split()))
        if named or differs or re.match(r",? \(?(?:or |and \S+$)", said.removeprefix(own)):
            return f"({choice.letter}) or another"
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
