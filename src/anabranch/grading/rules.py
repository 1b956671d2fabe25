"""Whether an answer matches a gold. Rules settle what they can, and hand single expressions to algebra."""

import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache

from anabranch.grading.arithmetic import evaluate, far_apart
from anabranch.grading.notation import normalize, squeeze
from anabranch.grading.prose import CHANGES_VALUE, WORD, without_commentary
from anabranch.grading.units import compatible
from anabranch.grading.values import Equation, Group, Quantity, Value, expand_signs, read

Algebra = Callable[[str, str], bool]

LONGEST = 1000
_INTEGER = re.compile(r"([-+]?)([0-9]++)(?:\.0*+)?")
_MISSING = re.compile(r"(?i:[-+]?nan|null|n/a|<na>)|None|#[A-Z/0]+[!?]?")
_CHOICE = re.compile(r"(?:(?i:option|choice|answer) )?(?:\( ?([A-Ja-j]) ?\)|([A-J])(?:[).:]|$))(?: ?(.+))?")
_OTHER_CHOICE = re.compile(r"\([A-J]\)|\b[A-J][).:]|(?:^|,|and|or|/) ?[A-J]\b(?! [a-z])")
_NOT_ALGEBRA = re.compile(r"[\dA-F)]_\{\d|[:?¤%\"]|\.\.|\d \d|\\[lc]?dots|[^ -~°]|^[a-z]{2,} \d|\d [a-z]{2} \d|[-+]$")
_UNORDERED = ("list", "union")


class Undecided(Exception):
    """Rules cannot tell, and algebra must."""


def _undecided(answer: str, gold: str) -> bool:
    raise Undecided


def matches(answer: str, gold: str, algebra: Algebra = _undecided) -> bool:
    """Without `algebra`, this takes bounded time and may raise `Undecided`."""
    if (ours := _integer(answer)) and (theirs := _integer(gold)):
        return ours == theirs
    if len(answer) > LONGEST or gold_fault(gold):
        return False
    answer, gold = _clean(answer), _clean(gold)
    if squeeze(answer) == squeeze(gold):
        return True
    choice = _choice(answer)
    if expected := _choice(gold):
        choice = choice or _choice(re.sub(r"^.* is |^[a-j]$", lambda m: m[0].upper() * (len(m[0]) == 1), answer))
        if choice or not expected[1]:
            return choice is not None and choice[0] == expected[0]
        gold = expected[1]
    elif choice and choice[1]:
        answer = choice[1]
    target = _read(gold)
    if isinstance(target, Group) and target.kind == "list" and re.fullmatch(r"[-\d,]+", answer):
        answer = answer.replace(",", ", ")
    return _same(_read(answer), target, algebra)


def canonical(answer: str) -> str:
    """A key that plainly equal answers share. It leaves out units and names, and does no algebra."""
    if integer := _integer(answer):
        return integer
    if len(answer) > LONGEST:
        return " ".join(answer.split())
    text = _clean(answer)
    return choice[0].lower() if (choice := _choice(text)) else _key(_read(text))


def gold_fault(gold: str) -> str | None:
    """Why nothing could be graded against this gold, as a clause such as "it is empty"."""
    gold = gold.strip(" \n\r")
    if _INTEGER.fullmatch(gold):
        return None
    if len(gold) > LONGEST:
        return f"it has over {LONGEST} characters, so it is not a final answer"
    if _MISSING.fullmatch(gold.strip()):
        return f"'{gold}' marks a missing value"
    if re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffd]|\t(?:ext|imes|frac|heta|an)|\right", gold):
        return "it has a control character, perhaps from a lost backslash"
    if gold.count("{") - gold.count(r"\{") != gold.count("}") - gold.count(r"\}"):
        return "its braces do not balance"
    text = _clean(gold)
    if not re.search(r"[^\W_]|[<>]|\{ ?\\?\}", text):
        return "it holds no value" if text else "it is empty"
    if sum(map(text.count, "([")) != sum(map(text.count, ")]")) and not _choice(text):
        return "its brackets do not balance"
    return None


def _integer(text: str) -> str | None:
    """Compared as text, since Python refuses to convert very long integers."""
    match = _INTEGER.fullmatch(text.strip())
    if not match:
        return None
    digits = match[2].lstrip("0")
    return match[1].strip("+") + digits if digits else "0"


@lru_cache(4096)
def _clean(text: str) -> str:
    return without_commentary(normalize(text))


@lru_cache(4096)
def _read(text: str) -> Value:
    return expand_signs(read(text))


def _choice(text: str) -> tuple[str, str] | None:
    """The letter of a single choice, and the text that follows it."""
    match = _CHOICE.fullmatch(text)
    if not match:
        return None
    rest = match[3] or ""
    if rest and (_OTHER_CHOICE.search(rest) or re.match(r"(?:or|and|is)\b|[(^+*/=\\]\D", rest) or match[1] == "i"):
        return None
    return (match[1] or match[2]).upper(), rest


def _same(answer: Value, gold: Value, algebra: Algebra) -> bool:
    if isinstance(answer, Group) and answer.kind == "list" and not (isinstance(gold, Group) and gold.kind == "list"):
        if isinstance(gold, Equation) and gold.name and isinstance(gold.sides[-1], Group):
            gold = gold.sides[-1]
            return _same(answer, gold, algebra)
        if isinstance(gold, Group) and (point := _point(answer)):
            return _same(point, gold, algebra)
        # Alternatives are right only if every one is.
        return all(_same(item, gold, algebra) for item in answer.items)
    if isinstance(answer, Equation) and isinstance(gold, Equation):
        if answer.name is not None and answer.name.lower() == (gold.name or "").lower():
            return all(_same(side, gold.sides[-1], algebra) for side in answer.sides)
        return all(e.text.count("=") == 1 and _is_algebra(e.text) for e in (answer, gold)) and algebra(
            answer.text, gold.text
        )
    if isinstance(answer, Equation):
        return all(_same(side, gold, algebra) for side in answer.sides)
    if isinstance(gold, Equation):
        return gold.name is not None and _same(answer, gold.sides[-1], algebra)
    if isinstance(answer, Group) and isinstance(gold, Group):
        return _same_group(answer, gold, algebra)
    return isinstance(answer, Quantity) and isinstance(gold, Quantity) and _same_quantity(answer, gold, algebra)


def _same_group(answer: Group, gold: Group, algebra: Algebra) -> bool:
    if (point := _point(gold)) and not any(isinstance(item, Equation) for item in answer.items):
        gold, answer = point, Group("()" if answer.kind == "list" else answer.kind, answer.items)
    if answer.kind != gold.kind:
        if answer.kind == "[]" and gold.kind == "matrix":
            answer = Group("()", answer.items)
        answer, gold = _vector(answer), _vector(gold)
    if answer.kind != gold.kind or len(answer.items) != len(gold.items):
        return False
    if gold.kind in _UNORDERED:
        return _paired(answer.items, gold.items, algebra)
    return all(_same(ours, theirs, algebra) for ours, theirs in zip(answer.items, gold.items, strict=True))


def _paired(answers: Sequence[Value], golds: Sequence[Value], algebra: Algebra) -> bool:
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


def _point(group: Group) -> Group | None:
    """`y = 2, x = 1` as `(1, 2)`."""
    named = {item.name: item.sides[-1] for item in group.items if isinstance(item, Equation) and item.name}
    if group.kind != "list" or len(named) < len(group.items) or len({name[0] for name in named}) < len(named):
        return None
    in_order = sorted(named) if all(len(name) == 1 for name in named) else named
    return Group("()", tuple(named[name] for name in in_order))


def _vector(group: Group) -> Group:
    """A matrix of one column as a tuple."""
    rows = [row.items for row in group.items if isinstance(row, Group) and row.kind == "row"]
    return Group("()", tuple(row[0] for row in rows)) if rows and all(len(row) == 1 for row in rows) else group


def _same_quantity(answer: Quantity, gold: Quantity, algebra: Algebra) -> bool:
    if not compatible(answer.unit, gold.unit):
        return False
    if _spelling(answer.text) == _spelling(gold.text):
        return True
    # `12m` could be a product, so only a gold in that unit makes it a length.
    if gold.unit and (glued := re.fullmatch(r"([\d.]+)([a-zA-Z](?:\^\{\d\})?)", answer.text)):
        spaced = read(f"{glued[1]} {glued[2]}")
        return isinstance(spaced, Quantity) and bool(spaced.unit) and _same_quantity(spaced, gold, algebra)
    ours, theirs = evaluate(answer.text), evaluate(gold.text)
    if isinstance(ours, Fraction) and isinstance(theirs, Fraction):
        # A gold that was stored as a float holds no more than a float's digits.
        stored = re.fullmatch(r"-?\d+\.\d{14,}", gold.text) and repr(float(gold.text)) == gold.text
        if ours == theirs or (stored and abs(ours) < 1e100 and float(ours) == float(theirs)):
            return True
        if answer.unit[:1] == ("percent",) and not gold.unit:
            return _is_share(theirs, ours)
        return gold.unit[:1] == ("percent",) and not answer.unit and _is_share(ours, theirs)
    if ours is not None and theirs is not None and far_apart(ours, theirs):
        return False
    return _is_algebra(answer.text) and _is_algebra(gold.text) and algebra(answer.text, gold.text)


def _is_share(share: Fraction, percent: Fraction) -> bool:
    """0.25 is 25%, but 25 is not taken for 2500%: there it is the number of percent."""
    return share * 100 == percent and (abs(share) <= 1 or share.denominator > 1)


def _is_algebra(text: str) -> bool:
    """False for words, bases, times and ratios, which a parser would take for products and quotients."""
    symbols = re.sub(r"\\(?:begin|end)\{\w+\}", "", text)
    return bool(text) and not (WORD.search(symbols) or CHANGES_VALUE.search(symbols) or _NOT_ALGEBRA.search(symbols))


def _spelling(text: str) -> str:
    if WORD.search(text) and "\\" not in text:
        text = re.sub(r"^(?:the|an?) |!$|(?<=[a-z])-(?=[a-z])", "", text.casefold())
    elif text.lower() == "no":
        return "no"
    return squeeze(re.sub(r"^0(?=\d:)", "", text))


def _key(value: Value) -> str:
    if isinstance(value, Quantity):
        number = evaluate(value.text)
        return str(number) if isinstance(number, Fraction) else _spelling(value.text.replace(r"\cdot", " "))
    if isinstance(value, Equation):
        return _key(value.sides[-1]) if value.name is not None else squeeze(value.text)
    if isinstance(point := _point(value), Group):
        return _key(point)
    keys = [_key(item) for item in value.items]
    return f"{value.kind}[{','.join(sorted(keys) if value.kind in _UNORDERED else keys)}]"
