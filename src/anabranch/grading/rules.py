"""Decide whether an answer matches a gold. Rules settle what they can, and hand single expressions to algebra."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction

from anabranch.grading.arithmetic import evaluate, far_apart
from anabranch.grading.choices import read_choice
from anabranch.grading.notation import MAX_LENGTH, WORD, normalize, squeeze
from anabranch.grading.sentences import value_in
from anabranch.grading.units import compatible
from anabranch.grading.values import Compound, Equation, Quantity, Value, expand_signs, is_list, read, unknowns

Algebra = Callable[[str, str], bool]

_INTEGER = re.compile(r"([-+]?)([0-9]++)(?:\.0*+)?")
# Most answers are such numbers. A gold with more decimal places may be a stored float, which has a rule of its own.
_PLAIN_NUMBER = re.compile(r"\s*[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d++)(?:\.\d{0,13})?\s*", re.ASCII)
# What pandas and spreadsheets write in an empty or broken cell.
_MISSING = re.compile(r"(?i:[-+]?nan|null|n/a|<na>)|None|#[A-Z/0]+[!?]?")
# A gold written without escapes has a tab and "ext" where it meant \text, or a carriage return and "ight".
_LOST_BACKSLASH = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffd]|\t(?:ext|imes|frac|heta|an)|\right")
_ANY_VALUE = re.compile(r"[^\W_]|[<>]|\{ ?\\?\}")
_STORED_FLOAT = re.compile(r"-?\d+\.\d{14,}")
_NUMBER_AND_LETTER = re.compile(r"([\d.]+)([a-zA-Z](?:\^\{\d\})?)")
# Articles, hyphens and an exclamation mark, which do not tell two answers in words apart.
_WORD_TRIMMINGS = re.compile(r"^(?:the|an?) |!$|(?<=[a-z])-(?=[a-z])")
# Bases, times, ratios, money, ellipses, numbers side by side and unfinished sums.
_NOT_ALGEBRA = re.compile(r"[\dA-F)]_\{\d|[:?¤%\"]|\.\.|\d \d|\\[lc]?dots|[^ -~°]|^[a-z]{2,} \d|\d [a-z]{2} \d|[-+]$")
_SHORT_WORD = re.compile(r"\b(?:or|no|if)\b")
_WORDED_PART = re.compile(r"[^a-zA-Z]*\d[^a-zA-Z]*, [a-z ]{4,}$")
_UNORDERED = ("list", "union")


class Undecided(Exception):
    """The comparison could not be made: by rules, so that algebra must try, or by algebra either."""


def _undecided(answer: str, gold: str) -> bool:
    raise Undecided


def matches(answer: str, gold: str, algebra: Algebra = _undecided) -> bool:
    """Compare an extracted answer with a gold. Without `algebra`, this takes bounded time and may raise `Undecided`."""
    if _PLAIN_NUMBER.fullmatch(number := answer.removeprefix("$")) and _PLAIN_NUMBER.fullmatch(gold):
        return Decimal(number.replace(",", "")) == Decimal(gold.replace(",", ""))
    if len(answer) > MAX_LENGTH or gold_fault(gold):
        return False
    answer = sentence = normalize(answer)
    gold = normalize(gold)
    # Where the gold lists words too, as in "12, a right triangle", they are a part of the answer.
    if not _WORDED_PART.match(gold):
        answer, gold = value_in(answer), value_in(gold)
    if squeeze(answer) == squeeze(gold):
        return True
    expected = read_choice(gold)
    choice = read_choice(answer, expected=bool(expected)) or (expected and read_choice(sentence, expected=True))
    if expected:
        if choice or not expected.text:
            return choice is not None and choice.letter == expected.letter
        gold = value_in(expected.text)
    elif choice and choice.text:
        answer = value_in(choice.text)
    target = expand_signs(read(gold))
    if is_list(target) and re.fullmatch(r"[-\d,]+", answer):
        # Against a list, 100,200 is two numbers.
        answer = answer.replace(",", ", ")
    return _same(expand_signs(read(answer)), target, algebra)


def canonical(answer: str) -> str:
    """Return a key that plainly equal answers share. It leaves out units and names, and does no algebra."""
    if integer := _INTEGER.fullmatch(answer.strip()):
        # It stays text, since Python refuses to convert very long integers.
        digits = integer[2].lstrip("0")
        return integer[1].strip("+") + digits if digits else "0"
    if len(answer) > MAX_LENGTH:
        return " ".join(answer.split())
    text = value_in(normalize(answer))
    choice = read_choice(text)
    return choice.letter.lower() if choice else _key(expand_signs(read(text)))


def gold_fault(gold: str) -> str | None:
    """Say why nothing could be graded against this gold, as a clause such as "it is empty"."""
    gold = gold.strip(" \n\r")
    if _INTEGER.fullmatch(gold):
        return None
    if len(gold) > MAX_LENGTH:
        return f"it has over {MAX_LENGTH} characters, so it is not a final answer"
    if _MISSING.fullmatch(gold.strip()):
        return f"'{gold}' marks a missing value"
    if _LOST_BACKSLASH.search(gold):
        return "it has a control character, perhaps from a lost backslash"
    if gold.count("{") - gold.count(r"\{") != gold.count("}") - gold.count(r"\}"):
        return "its braces do not balance"
    text = normalize(gold)
    if not _ANY_VALUE.search(text):
        return "it holds no value" if text else "it is empty"
    if sum(map(text.count, "([")) != sum(map(text.count, ")]")) and not read_choice(text):
        return "its brackets do not balance"
    return None


def _same(answer: Value, gold: Value, algebra: Algebra) -> bool:
    if is_list(answer) and not is_list(gold):
        if isinstance(gold, Equation) and gold.name and isinstance(gold.value, Compound):
            return _same(answer, gold.value, algebra)
        if isinstance(gold, Compound) and (point := _point(answer)):
            return _same(point, gold, algebra)
        # Alternatives are right only if every one is.
        return all(_same(item, gold, algebra) for item in answer.items)
    if isinstance(answer, Equation) and isinstance(gold, Equation):
        if answer.name is not None and answer.name.lower() == (gold.name or "").lower():
            return _same(answer.value, gold.value, algebra)
        # Otherwise, copying a problem's equation 3x + 5 = 20 would count as solving it.
        if gold.name and evaluate(gold.text.rpartition("=")[2]) is not None and not squeeze(answer.text).endswith("=0"):
            return False
        texts = (answer.text, gold.text)
        return all(text.count("=") == 1 and _is_algebra(text) for text in texts) and algebra(*texts)
    if isinstance(answer, Equation):
        return answer.name is not None and _same(answer.value, gold, algebra)
    if isinstance(gold, Equation):
        return gold.name is not None and _same(answer, gold.value, algebra)
    if isinstance(answer, Compound) and isinstance(gold, Compound):
        return _same_compound(answer, gold, algebra)
    return isinstance(answer, Quantity) and isinstance(gold, Quantity) and _same_quantity(answer, gold, algebra)


def _same_compound(answer: Compound, gold: Compound, algebra: Algebra) -> bool:
    point = _point(gold)
    if point and not any(isinstance(item, Equation) or is_list(item) for item in answer.items):
        gold = point
        if answer.kind == "list":
            answer = Compound("()", answer.items)
    if answer.kind != gold.kind:
        if answer.kind == "[]" and gold.kind == "matrix":
            answer = Compound("()", answer.items)
        answer, gold = _vector(answer), _vector(gold)
    if answer.kind != gold.kind or len(answer.items) != len(gold.items):
        return False
    if gold.kind in _UNORDERED:
        return _paired(answer.items, gold.items, algebra)
    return all(_same(ours, theirs, algebra) for ours, theirs in zip(answer.items, gold.items, strict=True))


def _paired(answers: Sequence[Value], golds: Sequence[Value], algebra: Algebra) -> bool:
    """Whether each gold has an answer of its own, in any order."""
    left = list(answers)
    for gold in golds:
        # The likeliest partner goes first, which spares algebra when only the order differs.
        key = _key(gold)
        left.sort(key=lambda item: _key(item) != key)
        partner = next((item for item in left if _same(item, gold, algebra)), None)
        if partner is None:
            return False
        left.remove(partner)
    return True


def _point(value: Compound) -> Compound | None:
    """Read `y = 2, x = 1` as `(1, 2)`."""
    names = unknowns(value.items)
    if value.kind != "list" or value.either or len(set(names)) < len(value.items):
        return None
    coordinates = [item.value for item in value.items if isinstance(item, Equation)]
    named = dict(zip(names, coordinates, strict=True))
    in_order = sorted(names) if all(len(name) == 1 for name in names) else names
    return Compound("()", tuple(named[name] for name in in_order))


def _vector(value: Compound) -> Compound:
    """Read a matrix of one column as a tuple, and leave any other value as it is."""
    rows = [row.items for row in value.items if isinstance(row, Compound) and row.kind == "row"]
    is_column = rows and all(len(row) == 1 for row in rows)
    return Compound("()", tuple(row[0] for row in rows)) if is_column else value


def _same_quantity(answer: Quantity, gold: Quantity, algebra: Algebra) -> bool:
    if not compatible(answer.unit, gold.unit):
        return False
    if _spelling(answer.text) == _spelling(gold.text):
        return True
    # `12m` could be a product, so only a gold in that unit makes it a length.
    glued = _NUMBER_AND_LETTER.fullmatch(answer.text)
    if glued and gold.unit:
        spaced = read(f"{glued[1]} {glued[2]}")
        return isinstance(spaced, Quantity) and bool(spaced.unit) and _same_quantity(spaced, gold, algebra)
    ours, theirs = evaluate(answer.text), evaluate(gold.text)
    if isinstance(ours, Fraction) and isinstance(theirs, Fraction):
        # A gold that was stored as a float holds no more than a float's digits.
        stored = _STORED_FLOAT.fullmatch(gold.text) and repr(float(gold.text)) == gold.text
        if ours == theirs or (stored and abs(ours) < 1e100 and float(ours) == float(theirs)):
            return True
        if answer.unit[:1] == ("percent",) and not gold.unit:
            return _is_share(theirs, ours)
        return gold.unit[:1] == ("percent",) and not answer.unit and _is_share(ours, theirs)
    if ours is not None and theirs is not None and far_apart(ours, theirs):
        return False
    return _is_algebra(answer.text) and _is_algebra(gold.text) and algebra(answer.text, gold.text)


def _is_share(share: Fraction, percent: Fraction) -> bool:
    """Whether a bare number is a percentage, as 0.25 is 25%. A whole number such as 25 is not taken for 2500%."""
    return share * 100 == percent and (abs(share) <= 1 or share.denominator > 1)


def _is_algebra(text: str) -> bool:
    """Whether a LaTeX parser may read the text. It would take words, times and ratios for products and quotients."""
    symbols = re.sub(r"\\(?:begin|end)\{\w+\}", "", text)
    return bool(text) and not (WORD.search(symbols) or _SHORT_WORD.search(symbols) or _NOT_ALGEBRA.search(symbols))


def _spelling(text: str) -> str:
    """Return the text without what does not matter: spaces, the case of words, and the first zero in 07:15."""
    if (WORD.search(text) and "\\" not in text) or text.lower() == "no":
        text = _WORD_TRIMMINGS.sub("", text.casefold())
    return squeeze(re.sub(r"^0(?=\d:)", "", text))


def _key(value: Value) -> str:
    if isinstance(value, Quantity):
        number = evaluate(value.text)
        return str(number) if isinstance(number, Fraction) else _spelling(value.text.replace(r"\cdot", " "))
    if isinstance(value, Equation):
        return _key(value.value) if value.name is not None else squeeze(value.text)
    if point := _point(value):
        return _key(point)
    keys = [_key(item) for item in value.items]
    if value.kind in _UNORDERED:
        keys.sort()
    return f"{value.kind}[{','.join(keys)}]"
