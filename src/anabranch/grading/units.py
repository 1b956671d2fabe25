"""Split a quantity into its value and its unit, and say when two units conflict."""

import re

from anabranch.grading.prose import CHANGES_VALUE, WORD

Unit = tuple[str, ...]

_SPELLINGS = """
    millimeter mm millimetre; centimeter cm centimetre; meter m metre; kilometer km kilometre; inch inches;
    foot ft feet; yard yd; mile mi; milligram mg; gram g; kilogram kg kilo; pound lb £ gbp; ounce oz; ton tonne;
    milliliter ml millilitre; liter l litre; gallon gal; quart qt; pint; cup; acre; hectare;
    millisecond ms; second s sec; minute min; hour h hr; day; week; month; year yr; am; pm;
    degree ° deg 度; radian rad; celsius; fahrenheit; kelvin; newton; joule; watt; volt; hertz hz; kwh; kw; kj; mol;
    kb; mb; gb; tb; μm; ohm ω;
    percent % pct; dollar ¤ usd buck; cent ¢; euro € eur; yen ¥; yuan 元; rupee ₹; unit
"""
_NAMES = {word: group.split()[0] for group in _SPELLINGS.split(";") for word in group.split()}
_CAPITALS = {"L": "liter", "N": "newton", "J": "joule", "W": "watt", "V": "volt", "C": "celsius", "F": "fahrenheit"}
_SHORTHAND = {"mph": "mile per hour", "kph": "km per hour", "kmh": "km per hour", "cc": "cubic cm"}
_POWERS = {"square": "^{2}", "sq": "^{2}", "cubic": "^{3}", "cu": "^{3}"}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_OPEN_ENDED = ("dollar", "euro", "cent", "degree")
_FILLER = {"in", "total", "the", "of", "a", "an", "all", "altogether", "each", "exactly", "approximately", "unit"}

_CURRENCY = re.compile(r"(-?) ?([¤€£¥₹]) ?")
_SCALE = re.compile(rf" ?({'|'.join(_SCALES)})\b", re.IGNORECASE)
_START = re.compile(r"(?<![a-zA-Z\\])[a-zA-Z]++|μm|[°%¢€£¤Ω]|/(?=[a-z]{3}|hr)|[\u4e00-\u9fff]")
_TAIL = re.compile(r"(?:[^\W\d_]|[ °%¢€£¤/.'!-]|\^\{[23]\})++")
_TOKEN = re.compile(r"[^\W\d_]+|[°%¢€£¤¥₹/]|\^\{\d\}")
_CHINESE_CHANGES = re.compile("[或不万亿千百十半]|以[上下]")


def split_unit(text: str) -> tuple[str, Unit]:
    """The value, with any scale word multiplied in, and the unit. Words that would change the value stay in it."""
    currency = ""
    if sign := _CURRENCY.match(text):
        text, currency = sign[1] + text[sign.end() :], sign[2]
    text = re.sub(r"\\frac\{([cmk]?[mg]|mi|ft)\}\{(s(?:\^\{2\})?|hr?|min|sec)\}$", r" \1/\2", text)
    value, tail = text, ""
    for start in _START.finditer(text):
        if start.start() and _starts_unit(start[0], text[: start.start()], text[start.end() :]):
            value, tail = text[: start.start()].strip(), text[start.start() :]
            break
    while scale := _SCALE.match(tail):
        value, tail = rf"({value})\cdot {_SCALES[scale[1].lower()]}", tail[scale.end() :]
    tail = re.sub(r"\b([a-z]+) (squared|cubed)\b", _with_power, tail.replace("per cent", "percent"))
    if tail and (not _TAIL.fullmatch(tail) or CHANGES_VALUE.search(tail) or _CHINESE_CHANGES.search(tail)):
        return text, ()
    return value, _unit(f"{currency} {tail}")


def compatible(one: Unit, other: Unit) -> bool:
    """A missing unit conflicts with none."""
    if not one or not other:
        return True
    one, other = sorted((one, other), key=len)
    if _known(one[0]) or _known(other[0]):
        return one == other or (one[0] in _OPEN_ENDED and other[: len(one)] == one)
    return set(one) <= set(other)


def _starts_unit(word: str, before: str, after: str) -> bool:
    if not re.search(r"[\d})!]$|(?<![a-zA-Z])[b-z]$|\\pi$", before.rstrip()):
        return False
    if word == "/":
        return bool(WORD.match(after)) or after.startswith("hr")
    if not word.isascii() or not word.isalpha():
        return not re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", before)
    if (
        WORD.fullmatch(word) or re.match(r"[-'][a-z]{3}", after) or re.fullmatch("[A-Z]{2,}s", word)
    ) and before.endswith(" "):
        return True
    # Beside other letters, or with no space before it, a short word is a product of variables.
    if re.search(r"(?<![a-zA-Z\\])[a-zA-Z]", before):
        return False
    if len(word) == 1:
        return (before.endswith(" ") or after.startswith(("/s", "/h"))) and (word in _NAMES or word in _CAPITALS)
    spaced = before.endswith(" ") and word in ("in", "sq", "cu")
    return spaced or _name(word) in _NAMES or word.lower() in (*_SHORTHAND, *_SCALES, "st", "nd", "rd", "th")


def _with_power(match: re.Match[str]) -> str:
    return match[1] + ("^{2}" if match[2] == "squared" else "^{3}") if _known(_name(match[1])) else match[0]


def _name(word: str) -> str:
    if word in _CAPITALS:
        return _CAPITALS[word]
    word = word.lower()
    return _NAMES.get(word) or _NAMES.get(word.removesuffix("s")) or word.removesuffix("s")


def _known(name: str) -> bool:
    return name.partition("^")[0] in _NAMES


def _unit(tail: str) -> Unit:
    """The measures that are named, or else the nouns."""
    tail = re.sub(r"\bin(?=\.?$|\^)", "inch", re.sub(r"[a-z]+", lambda word: _SHORTHAND.get(word[0], word[0]), tail))
    names: list[str] = []
    power = ""
    for token in _TOKEN.findall(tail):
        if token.lower() in _POWERS:
            power = _POWERS[token.lower()]
        elif token.startswith("^") and names:
            names[-1] += token
        else:
            names.append(_name(token) + power)
            power = ""
    names = [name for name in dict.fromkeys(names) if name not in _FILLER]
    if {"celsius", "fahrenheit"} & set(names) and "degree" not in names:
        names.insert(0, "degree")
    return tuple(filter(_known, names)) or tuple(names)
