"""Read the letter of a multiple choice, and the option's text after it."""

import re
from typing import NamedTuple

# "C", "(c)", "option C." and the like.
_LABEL = re.compile(
    r"(?:(?i:option|choice|answer) )?(?:[(\[] ?(?P<bracketed>[A-Ja-j]) ?[)\]]|(?P<plain>[A-J])(?:[).:]|$))"
)
_BARE_LABEL = re.compile(
    r"""(?:(?i:option|choice|answer)[ ])?
    (?!A[ ].*(?<![\\a-z])[a-z]{3})                    # In "A 30% rise", the letter is an article.
    (?P<plain>[A-J])(?:,|[ ][-—]|(?![ ][a-z]{2}))     # Only a formula may follow without a comma or a dash.
    (?=[ ](?![a-j]$|.*\b[A-J]\b))""",
    re.VERBOSE,
)
_OPERATOR = r" ?(?:[\^_+*/=<>]|- |\\(?:cdot|cup|cap|subset|supset|setminus|in|neq|approx|mid|to)(?:eq)?(?![a-z]))"
# The letter is a variable in a formula, or the subject of a sentence.
_CONTINUATION = re.compile(rf"{_OPERATOR}|\(\D| (?:or|and|is)\b|.* is (?:wrong|incorrect)")
_OTHER_LABEL = re.compile(rf"\([A-J]\)|\b[A-J][).:]|(?:^|,|and|or(?: [a-z]+)?|/) ?[A-J]\b(?! [a-z]|\(|{_OPERATOR})")
_ARGUMENTS = re.compile(r"(?<=\b[A-Za-z])\([^()]*\)|\([^()]*\)(?= ?=)")
_LABEL_AFTER_VALUE = re.compile(r"^(?!.* (?:or|not) )(.*[\d})]) \((?:option |choice )?([A-J])\)$")


class MultipleChoice(NamedTuple):
    letter: str
    text: str


def read_choice(text: str, *, expected: bool = False) -> MultipleChoice | None:
    """Return the single choice that normalized text makes. Where one is `expected`, "d" and "D 14" are choices too."""
    label = _LABEL.match(text)
    if expected and not label:
        text = text.upper() if len(text) == 1 else _LABEL_AFTER_VALUE.sub(r"(\2) \1", text)
        text = text if _BARE_LABEL.match(text) else text.rpartition(" is ")[2]
        label = _LABEL.match(text) or _BARE_LABEL.match(text)
    if not label:
        return None
    letter = label[label.lastgroup or 0]
    rest = text[label.end() :]
    # The (A) in P(A) is no label, and (i) numbers the first part of an answer.
    names_another = _OTHER_LABEL.search(_ARGUMENTS.sub("(x)", rest))
    if rest and (names_another or _CONTINUATION.match(rest) or letter == "i"):
        return None
    return MultipleChoice(letter.upper(), rest.strip())
