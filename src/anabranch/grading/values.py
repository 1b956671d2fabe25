"""Read an answer's structure: lists, tuples, intervals, unions, matrices and equations, down to quantities."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

from anabranch.grading.notation import closing, squeeze
from anabranch.grading.prose import CHANGES_VALUE, VARIABLE_LETTER, WORD, with_numeral, without_lead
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
    """The first side, where it only names what follows: `x`, `f(x)`, `(a,b)` or `Area`."""
    sides: tuple["Value", ...]
    """The other sides."""
    text: str


Value = Quantity | Compound | Equation

_MAX_NESTING = 8
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_SEPARATOR = re.compile(r"[,;]? ?\b(?:and|or)\b|[,;]|或者?|和")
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
_PLUS_MINUS = re.compile(r"\\(?:pm|mp)(?![a-z])")
_ALIASES = {
    **dict.fromkeys(("no solution", "no solutions", "no real solutions", "empty set", r"\{\}", "{}"), r"\emptyset"),
    **dict.fromkeys(("all real numbers", "all reals", r"\mathbb{r}"), r"(-\infty,\infty)"),
    **dict.fromkeys(("one half", "one-half", "a half", "half"), "1/2"),
}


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
    if not depth:
        text = without_lead(text)
    parts = _split(_join_thousands(text), _SEPARATOR)
    if len(parts) > 1 and not _names_what_is_counted(parts, text):
        either = " or " in text and " and " not in text
        values = compound("list", parts)
        if either and all(map(_INEQUALITY.search, parts)):
            return _union(values)
        return _as_solutions(values) or Compound("list", values.items, either)
    first, *others = _split(text, _APPROX)
    if others:
        text = others[0] if _is_name(first) else first
    first, *others = _split(text, _EQUALS)
    if others and _is_name(first):
        return Equation(_SEGMENT.sub(r"\1\2", squeeze(first)), compound("list", others).items, text)
    if others:
        return Equation(None, compound("list", [first, *others]).items, text)
    parts = _split(text, _UNION)
    if len(parts) > 1:
        return compound("union", parts)
    if inequality := _as_interval(text):
        variable, interval = inequality
        return Equation(variable, (read(interval, depth + 1),), text)
    bare = _SET_BRACES.sub(r"{\1}", text)
    if bare.startswith(("(", "[", "{")) and closing(bare, 0) == len(bare) - 1:
        # Only a space after some commas shows that the others group digits.
        inside = _join_thousands(bare[1:-1]) if ", " in bare else bare[1:-1]
        parts = _split(inside, _COMMA)
        kind = "list" if bare[0] == "{" else bare[0] + bare[-1]
        return _as_matrix(compound(kind, parts)) if len(parts) > 1 else read(inside, depth + 1)
    text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
    return Quantity(*split_unit(with_numeral(text)))


def is_list(value: Value) -> TypeGuard[Compound]:
    return isinstance(value, Compound) and value.kind == "list"


def expand_signs(value: Value) -> Value:
    r"""Replace `1 \pm x` with the list of its two values."""
    items: list[Value] = []
    listed = value.items if is_list(value) else (value,)
    for item in listed:
        inner = item.sides[0] if isinstance(item, Equation) and item.name and len(item.sides) == 1 else item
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
        depth += _depth(text[seen : match.start()])
        seen = match.start()
        if not depth:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]


def _depth(text: str) -> int:
    return sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))


def _join_thousands(text: str) -> str:
    """Remove the commas that group digits, except inside brackets, where (1,250) is a pair."""

    def joined(number: re.Match[str]) -> str:
        return number[0] if _depth(text[: number.start()]) else number[0].replace(",", "")

    return _THOUSANDS.sub(joined, text)


def _names_what_is_counted(parts: list[str], text: str) -> bool:
    """Whether the text is like "18 apples and pears", which is one value and not a list."""
    if len(parts) != 2 or " and " not in text:
        return False
    return bool(re.search(r"\d.* [A-Za-z]{3,}$", parts[0]) and re.fullmatch("[A-Za-z]{3,}", parts[1]))


def _is_name(text: str) -> bool:
    """Whether the left side of an equation only names a quantity, as `x`, `|PQ|`, `dy/dx` and `Area` do."""
    if not text or _VARIABLES.fullmatch(squeeze(text)) or (WORD.search(text) and re.fullmatch(r"[A-Za-z' ,:]+", text)):
        return True
    core = _WITHIN_NAME.sub("", squeeze(text))
    return bool(re.search("[a-zA-Z]", core)) and not _FORMULA.search(core) and not CHANGES_VALUE.search(text)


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


def _union(inequalities: Compound) -> Value:
    """Read `x < 0 or x > 1` as a union of intervals."""
    named = [item for item in inequalities.items if isinstance(item, Equation) and item.name]
    if len(named) < len(inequalities.items) or len({item.name for item in named}) > 1:
        return inequalities
    return Equation(named[0].name, (Compound("union", tuple(item.sides[0] for item in named)),), "")


def _as_matrix(value: Compound) -> Compound:
    """Read `[[1, 2], [3, 4]]` as a matrix, and leave any other value as it is."""
    rows = [item for item in value.items if isinstance(item, Compound) and item.kind == "[]"]
    if value.kind != "[]" or len(rows) < len(value.items):
        return value
    return Compound("matrix", tuple(Compound("row", row.items) for row in rows))
