"""Read an answer's structure: lists, tuples, intervals, unions, matrices and equations, down to quantities."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeGuard

from anabranch.grading.arithmetic import Number, evaluate
from anabranch.grading.notation import VARIABLE_LETTER, WORD, closing, squeeze, with_numeral
from anabranch.grading.units import Unit, split_unit


@dataclass(frozen=True)
class Quantity:
    text: str
    unit: Unit = ()


@dataclass(frozen=True)
class Compound:
    kind: str
    """The items of a "list" or a "union" have no order. Those of a "matrix", a "row" or brackets such as "(]" do."""
    items: tuple["Value", ...]
    either: bool = False
    """Whether only "or" joins the items of a list."""


@dataclass(frozen=True)
class Equation:
    name: str | None
    """The side that only names the other, if one does: `x`, `f(x)`, `(a,b)` or `Area`."""
    value: "Value"
    text: str


Value = Quantity | Compound | Equation

_MAX_NESTING = 8
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
# A number with commas in it is matched only so that it is passed over.
_SEPARATOR = re.compile(rf"(?P<number>{_THOUSANDS.pattern})|[,;]? ?\b(?:and|or)\b|[,;]|或者?|和")
_COMMA = re.compile(r"[,;]")
_UNION = re.compile(r"\\cup(?![a-z])")
_EQUALS = re.compile(r"(?<![<>!])=|\\in(?![a-z])")
_APPROX = re.compile(r"\\approx")
_INEQUALITY = re.compile(r"([<>]=?)")
# A matrix, with any factor before it.
_MATRIX = re.compile(
    r"(-?(?:\d+|\\frac\{\d+\}\{\d+\})?) ?\\begin\{matrix\}((?:(?!\\begin).)*?)(?:\\\\ ?)?\\end\{matrix\}"
)
_VARIABLE = r"(?:[a-zA-Z]|\\(?!pi|infty)[a-zA-Z]+)(?:_\{\w+\})?"
# Subscripts, arguments, and the powers in an inverse, a derivative or AB^2, all of which a name may hold.
_WITHIN_NAME = re.compile(
    r"_\{(?:[^{}]|\{[^{}]*\})*\}|(?<=[a-zA-Z'}])\([^()]*\)|\^\{-1\}|(?:(?<=d)|(?<=d[a-z])|(?<=[A-Z]{2}))\^\{\d\}"
)
# What makes the left side of an equation a formula. `xy = 6` is a curve, and `|x| = 3` is unsolved.
_FORMULA = re.compile(r"[-+<>^\d,]|\\(?:pi|infty|sqrt|pm)|^[xyz]{2}|\|[xy]\|")
_VARIABLES = re.compile(rf"\({_VARIABLE}(?:,{_VARIABLE})+\)")
_SEGMENT = re.compile(r"\|([A-Z]{2})\||\\overline\{([A-Z]{2})\}")
_SET_BRACES = re.compile(r"^\\\{(.*)\\\}$")
_CONDITION = re.compile(r"[<>]|\\(?:neq|in)(?![a-z])")
# `x \neq 1, 2`, where only numbers follow the sign.
_EXCLUDED = re.compile(rf"({_VARIABLE}) ?\\neq(?!.*(?<![\\a-zA-Z])[a-zA-Z](?![a-zA-Z]))(.*)")
_SET_MINUS = re.compile(r"\\(?:setminus|backslash)|- ?(?=\\\{)")
_OPERATOR = re.compile(r"[-+=]| / |/(?=[a-z]{3})|\\cdot")
_UNKNOWN = re.compile(r"(?<![a-zA-Z\\'])[a-zA-Z]{1,2}(?![a-zA-Z])|xyz|abc|\\(?:theta|alpha|beta|lambda)")
_REALS = Compound("()", (Quantity(r"-\infty"), Quantity(r"\infty")))
_PLUS_MINUS = re.compile(r"\\(?:pm|mp)(?![a-z])")
_ALIASES = {
    **dict.fromkeys(("no solution", "no solutions", "no real solutions", "empty set", r"\{\}", "{}"), r"\emptyset"),
    **dict.fromkeys(("all real numbers", "all reals", r"\mathbb{r}"), r"(-\infty,\infty)"),
    **dict.fromkeys(("one half", "one-half", "a half", "half"), "1/2"),
}


@lru_cache(4096)
def read(text: str, depth: int = 0) -> Value:
    """Read normalized text. Whatever has no structure that is known here is a quantity."""
    text = text.strip()
    text = _ALIASES.get(text.lower().removeprefix("the "), text)
    if depth > _MAX_NESTING:
        return Quantity(text)

    def compound(kind: str, parts: list[str]) -> Compound:
        return Compound(kind, tuple(read(part, depth + 1) for part in parts))

    if matrix := _MATRIX.fullmatch(text):
        factor = matrix[1]
        rows = [row.split("&") for row in matrix[2].split(r"\\")]
        if factor:
            rows = [[f"{factor}({cell.strip()})" for cell in row] for row in rows]
        return Compound("matrix", tuple(compound("row", row) for row in rows))
    if excluded := _EXCLUDED.fullmatch(text):
        return Equation(excluded[1], _without(_REALS, read(excluded[2], depth + 1)), text)
    if len(parts := _split(text, _SEPARATOR)) > 1:
        either = " or " in text and " and " not in text
        values = compound("list", parts)
        if all(map(_CONDITION.search, parts)):
            return _conditions(values, either)
        return _as_solutions(values) or Compound("list", values.items, either)
    first, *others = _split(text, _APPROX)
    if others:
        text = others[0] if _is_name(first) else first
    if len(parts := _split(text, _EQUALS)) > 1:
        return _equation(parts, text, depth)
    if len(parts := _split(text, _SET_MINUS)) == 2:
        return _without(*compound("list", parts).items)
    if len(parts := _split(text, _UNION)) > 1:
        return compound("union", parts)
    if inequality := _as_interval(text):
        variable, interval = inequality
        return Equation(variable, read(interval, depth + 1), text)
    bare = _SET_BRACES.sub(r"{\1}", text)
    if bare.startswith(("(", "[", "{")) and closing(bare, 0) == len(bare) - 1:
        # Only a space after some commas shows that the others group digits.
        parts = _split(bare[1:-1], _SEPARATOR if ", " in bare else _COMMA)
        kind = "list" if bare[0] == "{" else bare[0] + bare[-1]
        return _as_matrix(compound(kind, parts)) if len(parts) > 1 else read(parts[0], depth + 1)
    text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
    return Quantity(*split_unit(with_numeral(text)))


@lru_cache(4096)
def quantity(text: str) -> Quantity:
    """Read text as a single quantity, without the name that it may be given."""
    value = read(text)
    value = value.value if isinstance(value, Equation) and value.name is not None else value
    return value if isinstance(value, Quantity) else Quantity(text)


def is_list(value: Value) -> TypeGuard[Compound]:
    return isinstance(value, Compound) and value.kind == "list"


def _items(value: Value, kind: str) -> tuple[Value, ...]:
    """The items of a list or a union, of which any other value is the only one."""
    return value.items if isinstance(value, Compound) and value.kind == kind else (value,)


def expand_signs(value: Value) -> Value:
    r"""Replace `1 \pm x` with the list of its two values."""
    items: list[Value] = []
    listed = _items(value, "list")
    for item in listed:
        inner = item.value if isinstance(item, Equation) and item.name else item
        if isinstance(inner, Quantity) and len(_PLUS_MINUS.findall(inner.text)) == 1:
            items += [Quantity(_PLUS_MINUS.sub(sign, inner.text).lstrip("+ "), inner.unit) for sign in "+-"]
        else:
            items.append(item)
    return value if len(items) == len(listed) else Compound("list", tuple(items))


def _split(text: str, separator: re.Pattern[str]) -> list[str]:
    """Split at the separators that are outside all brackets."""
    parts = []
    start = seen = depth = 0
    for match in separator.finditer(text):
        passed, seen = text[seen : match.start()], match.start()
        depth += sum(map(passed.count, "([{")) - sum(map(passed.count, ")]}"))
        if not depth and match.lastgroup != "number":
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]


def _equation(sides: list[str], text: str, depth: int) -> Value:
    """A chain of arithmetic is its last side. An equation with unknowns stays whole, unless one side is a name."""
    if re.fullmatch(_VARIABLE, sides[-1]) and not _is_name(sides[0]):
        sides = sides[::-1]
    last = read(sides[-1], depth + 1)
    if _is_name(sides[0]):
        return Equation(_SEGMENT.sub(r"\1\2", squeeze(sides[0])), last, text)
    terms = [split_unit(term.strip(" ()"))[0] for term in _OPERATOR.split(text)]
    return Equation(None, last, text) if any(map(_UNKNOWN.search, terms)) else last


def _is_name(text: str) -> bool:
    """Whether the left side of an equation only names a quantity, as `x`, `|PQ|`, `dy/dx` and `Area` do."""
    if not text or _VARIABLES.fullmatch(squeeze(text)) or (WORD.search(text) and re.fullmatch(r"[A-Za-z'-]+", text)):
        return True
    core = _WITHIN_NAME.sub("", squeeze(text))
    return bool(re.search("[a-zA-Z]", core)) and not _FORMULA.search(core) and not WORD.search(core)


def unknowns(items: Sequence[Value]) -> list[str]:
    """Return the name of each named item without its subscript, since x_1 and x_2 are two values of one unknown."""
    return [item.name.partition("_")[0] for item in items if isinstance(item, Equation) and item.name]


def _as_solutions(values: Compound) -> Compound | None:
    """Read `x = 2, y = 3 or x = 6, y = 1` as two solutions, each of which names every unknown once."""
    size = len(set(unknowns(values.items)))
    if not 1 < size < len(values.items):
        return None
    solutions = [values.items[start : start + size] for start in range(0, len(values.items), size)]
    if any(len(set(unknowns(solution))) < size for solution in solutions):
        return None
    return Compound("list", tuple(Compound("list", solution) for solution in solutions))


def _as_interval(text: str) -> tuple[str, str] | None:
    """Return the variable and the interval of an inequality such as `2 < x <= 5`."""
    parts = [part.strip() for part in _INEQUALITY.split(text)]
    if all(sign[0] == ">" for sign in parts[1::2]):
        parts.reverse()
    elif any(sign[0] == ">" for sign in parts[1::2]):
        return None
    if len(parts) == 3:
        parts = [r"-\infty", "<", *parts] if re.fullmatch(_VARIABLE, parts[0]) else [*parts, "<", r"\infty"]
    if len(parts) != 5 or not re.fullmatch(_VARIABLE, parts[2]):
        return None
    low, above, name, below, high = parts
    if VARIABLE_LETTER.search(f"{low} {high}"):
        return None
    left = "[" if "=" in above else "("
    right = "]" if "=" in below else ")"
    return name, f"{left}{low}, {high}{right}"


def _conditions(conditions: Compound, either: bool) -> Value:
    """Read `x < 0 or x > 1` as a union of intervals, and `x > 1 and x < 6` as what its parts have in common."""
    named = [item for item in conditions.items if isinstance(item, Equation) and item.name]
    if len(named) < len(conditions.items) or len({item.name for item in named}) > 1:
        return conditions
    sets = tuple(item.value for item in named)
    value = Compound("union", sets) if either else _intersection(sets)
    return Equation(named[0].name, value, "") if value else conditions


def _without(whole: Value, points: Value) -> Value:
    """Take the given points out of an interval or a union."""
    points = expand_signs(points)
    low, high = _REALS.items
    sides = [(Compound("()", (low, each)), Compound("()", (each, high))) for each in _items(points, "list")]
    return _intersection([whole, *(Compound("union", pair) for pair in sides)]) or Compound("minus", (whole, points))


def _intersection(sets: Sequence[Value]) -> Value | None:
    """Return None if the sets share nothing, or are not all intervals between numbers."""
    common = [_REALS]
    try:
        for each in sets:
            overlaps = (_overlap(one, other) for one in common for other in _items(each, "union"))
            common = list(dict.fromkeys(filter(None, overlaps)))
    except ValueError:
        return None
    return Compound("union", tuple(common)) if len(common) > 1 else next(iter(common), None)


def _overlap(one: Compound, other: Value) -> Compound | None:
    if not (isinstance(other, Compound) and len(other.kind) == len(other.items) == 2):
        raise ValueError("not an interval")
    # Where two ends are at one place, the open one is the tighter.
    left = max(one, other, key=lambda each: (_place(each.items[0]), each.kind[0] == "("))
    right = min(one, other, key=lambda each: (_place(each.items[1]), each.kind[1] == "]"))
    low, high = left.items[0], right.items[1]
    return Compound(left.kind[0] + right.kind[1], (low, high)) if _place(low) < _place(high) else None


@lru_cache(4096)
def _place(end: Value) -> Number:
    text = squeeze(end.text) if isinstance(end, Quantity) else ""
    number = evaluate(text)
    return float(text.replace(r"\infty", "inf")) if number is None else number


def _as_matrix(value: Compound) -> Compound:
    """Read `[[1, 2], [3, 4]]` as a matrix, and leave any other value as it is."""
    rows = [item for item in value.items if isinstance(item, Compound) and item.kind == "[]"]
    is_matrix = value.kind == "[]" and len(rows) == len(value.items)
    return Compound("matrix", tuple(Compound("row", row.items) for row in rows)) if is_matrix else value
