"""Read an answer's structure: lists, tuples, intervals, unions, matrices and equations, down to quantities."""

import re
from dataclasses import dataclass

from anabranch.grading.notation import closing, squeeze
from anabranch.grading.prose import WORD, with_numeral, without_lead
from anabranch.grading.units import Unit, split_unit


@dataclass(frozen=True)
class Quantity:
    text: str
    unit: Unit = ()


@dataclass(frozen=True)
class Group:
    kind: str
    """`list` and `union` have no order. `matrix`, `row` and a pair of brackets such as `(]` have."""
    items: tuple["Value", ...]


@dataclass(frozen=True)
class Equation:
    name: str | None
    """The first side, where it only names what follows: `x`, `f(x)`, `(a,b)` or `Area`."""
    sides: tuple["Value", ...]
    """The other sides."""
    text: str


Value = Quantity | Group | Equation

_MOST_NESTING = 8
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_SEPARATOR = re.compile(r"[,;]? ?\b(?:and|or)\b|[,;]|或者?|和")
_COMMA = re.compile(r"[,;]")
_UNION = re.compile(r"\\cup(?![a-z])")
_EQUALS = re.compile(r"(?<![<>!])=|\\in(?![a-z])")
_APPROX = re.compile(r"\\approx")
_ORDER = re.compile(r"([<>]=?)")
_MATRIX = re.compile(
    r"(-?(?:\d+|\\frac\{\d+\}\{\d+\})?) ?\\begin\{matrix\}((?:(?!\\begin).)*?)(?:\\\\ ?)?\\end\{matrix\}"
)
_VARIABLE = r"(?:[a-zA-Z]|\\(?!pi|infty)[a-zA-Z]+)(?:_\{\w+\})?"
_NAME = re.compile(
    rf"{_VARIABLE}(?:'|\^\{{-1\}})?(?:\([^()]*\))?|\({_VARIABLE}(?:,{_VARIABLE})+\)|(?:m?\\angle)?[A-Z]{{1,3}}"
    r"|\\(?:vec|overline)\{\w+\}"
)
_ALIASES = {
    **dict.fromkeys(("no solution", "no solutions", "no real solutions", "empty set", r"\{\}", "{}"), r"\emptyset"),
    **dict.fromkeys(("all real numbers", "all reals", r"\mathbb{r}"), r"(-\infty,\infty)"),
    **dict.fromkeys(("one half", "one-half", "a half", "half"), "1/2"),
}


def read(text: str, depth: int = 0) -> Value:
    """`text` is normalized. Whatever has no structure that is known here is a quantity."""
    text = text.strip()
    text = _ALIASES.get(text.lower().removeprefix("the "), text)
    if depth > _MOST_NESTING:
        return Quantity(text)

    def group(kind: str, parts: list[str]) -> Group:
        return Group(kind, tuple(read(part, depth + 1) for part in parts))

    if matrix := _MATRIX.fullmatch(text):
        factor, rows = matrix[1], [row.split("&") for row in matrix[2].split(r"\\")]
        rows = [[f"{factor}({cell.strip()})" if factor else cell for cell in row] for row in rows]
        return Group("matrix", tuple(group("row", row) for row in rows))
    if not depth:
        text = without_lead(re.sub(r"^(?:So|Thus|Therefore|Hence), ", "", text))
    if len(parts := _split(_join_thousands(text), _SEPARATOR)) > 1 and _is_list(parts, text):
        values = group("list", parts)
        either = " or " in text and " and " not in text
        return _union(values) if either and all(_ORDER.search(part) for part in parts) else values
    if len(sides := _split(text, _APPROX)) > 1:
        text = sides[1] if not sides[0] or _is_name(sides[0]) else sides[0]
    if len(sides := _split(text, _EQUALS)) > 1:
        named = not sides[0] or _is_name(sides[0])
        return Equation(squeeze(sides[0]) if named else None, group("", sides[named:]).items, text)
    if len(parts := _split(text, _UNION)) > 1:
        return group("union", parts)
    if interval := _interval(text):
        return Equation(interval[0], (read(interval[1], depth + 1),), text)
    bare = re.sub(r"^\\\{(.*)\\\}$", r"{\1}", text)
    if bare[:1] in ("(", "[", "{") and closing(bare, 0) == len(bare) - 1:
        # Only a space after some commas shows that the others group digits.
        inside = _join_thousands(bare[1:-1]) if ", " in bare else bare[1:-1]
        parts = _split(inside, _COMMA)
        if len(parts) > 1:
            return _as_matrix(group("list" if bare[0] == "{" else bare[0] + bare[-1], parts))
        return read(inside, depth + 1)
    return Quantity(*split_unit(with_numeral(_THOUSANDS.sub(lambda digits: digits[0].replace(",", ""), text))))


def expand_signs(value: Value) -> Value:
    r"""With `1 \pm x` as the list of its two values."""
    items: list[Value] = []
    listed = value.items if isinstance(value, Group) and value.kind == "list" else (value,)
    for item in listed:
        inner = item.sides[0] if isinstance(item, Equation) and item.name and len(item.sides) == 1 else item
        if isinstance(inner, Quantity) and len(signs := re.findall(r"\\(?:pm|mp)(?![a-z])", inner.text)) == 1:
            items += [Quantity(inner.text.replace(signs[0], sign).lstrip("+ "), inner.unit) for sign in "+-"]
        else:
            items.append(item)
    return value if len(items) == len(listed) else Group("list", tuple(items))


def _split(text: str, separator: re.Pattern[str]) -> list[str]:
    """Split outside brackets."""
    parts, start, seen, depth = [], 0, 0, 0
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
    return _THOUSANDS.sub(lambda n: n[0] if _depth(text[: n.start()]) else n[0].replace(",", ""), text)


def _is_list(parts: list[str], text: str) -> bool:
    """False for "18 apples and pears", where the words go on naming what is counted."""
    counted = re.search(r"\d.* [A-Za-z]{3,}$", parts[0]) and " and " in text and len(parts) == 2
    return not (counted and re.fullmatch("[A-Za-z]{3,}", parts[1]))


def _is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(squeeze(text)) or (WORD.search(text) and re.fullmatch(r"[A-Za-z' ,:]+", text)))


def _interval(text: str) -> tuple[str, str] | None:
    """The variable and the interval of an inequality such as `2 < x <= 5`."""
    parts = [part.strip() for part in _ORDER.split(text)]
    if all(sign[0] == ">" for sign in parts[1::2]):
        parts.reverse()
    elif any(sign[0] == ">" for sign in parts[1::2]):
        return None
    if len(parts) == 3:
        parts = [r"-\infty", "<", *parts] if re.fullmatch(_VARIABLE, parts[0]) else [*parts, "<", r"\infty"]
    if len(parts) != 5 or not re.fullmatch(_VARIABLE, parts[2]):
        return None
    low, above, name, below, high = parts
    if re.search(r"(?<![a-zA-Z\\])[a-zA-Z]", f"{low} {high}"):
        return None
    return name, f"{'[' if '=' in above else '('}{low}, {high}{']' if '=' in below else ')'}"


def _union(inequalities: Group) -> Value:
    named = [item for item in inequalities.items if isinstance(item, Equation) and item.name]
    if len(named) < len(inequalities.items) or len({item.name for item in named}) > 1:
        return inequalities
    return Equation(named[0].name, (Group("union", tuple(item.sides[0] for item in named)),), "")


def _as_matrix(group: Group) -> Group:
    rows = [item for item in group.items if isinstance(item, Group) and item.kind == "[]"]
    if group.kind != "[]" or len(rows) < len(group.items):
        return group
    return Group("matrix", tuple(Group("row", row.items) for row in rows))
