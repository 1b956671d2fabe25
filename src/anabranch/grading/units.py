"""Split a quantity into its value and its unit, and say when two units conflict."""

import re

from anabranch.grading.prose import CHANGES_VALUE, VARIABLE_LETTER, WORD

Unit = tuple[str, ...]

# Each group holds a unit's name and then its other spellings.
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
# More may follow these without a conflict, as in "dollars per day" and "degrees Celsius".
_OPEN_ENDED = ("dollar", "euro", "cent", "degree")
_FILLER = {"in", "total", "the", "of", "a", "an", "all", "altogether", "each", "exactly", "approximately", "unit"}

_CURRENCY = re.compile(r"(-?) ?([¤€£¥₹]) ?")
_SCALE = re.compile(rf" ?({'|'.join(_SCALES)})\b", re.IGNORECASE)
_POSSIBLE_UNIT = re.compile(r"(?<![a-zA-Z\\])[a-zA-Z]++|μm|[°%¢€£¤Ω]|/(?=[a-z]{3}|hr)|[\u4e00-\u9fff]")
_ONLY_UNITS = re.compile(r"(?:[^\W\d_]|[ °%¢€£¤/.'!-]|\^\{[23]\})++")
_TOKEN = re.compile(r"[^\W\d_]+|[°%¢€£¤¥₹/]|\^\{\d\}")
_CHINESE_CHANGES = re.compile("[或不万亿千百十半]|以[上下]")
_UNIT_FRACTION = re.compile(r"\\frac\{([cmk]?[mg]|mi|ft)\}\{(s(?:\^\{2\})?|hr?|min|sec)\}$")
_POWER_AFTER_UNIT = re.compile(r"\b([a-z]+) (squared|cubed)\b")
_END_OF_VALUE = re.compile(r"[\d})!]$|(?<![a-zA-Z])[b-z]$|\\pi$")
_TRIGONOMETRY = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc)")
_INCH = re.compile(r"\bin(?=\.?$|\^)")


def split_unit(text: str) -> tuple[str, Unit]:
    """Return the value, with any scale word multiplied in, and the unit. Words that change the value stay in it."""
    currency = ""
    if sign := _CURRENCY.match(text):
        currency = sign[2]
        text = sign[1] + text[sign.end() :]
    text = _UNIT_FRACTION.sub(r" \1/\2", text)
    value, tail = text, ""
    for start in _POSSIBLE_UNIT.finditer(text):
        if start.start() and _starts_unit(start[0], text[: start.start()], text[start.end() :]):
            value, tail = text[: start.start()].strip(), text[start.start() :]
            break
    while scale := _SCALE.match(tail):
        value = rf"({value})\cdot {_SCALES[scale[1].lower()]}"
        tail = tail[scale.end() :]
    tail = _POWER_AFTER_UNIT.sub(_with_power, tail.replace("per cent", "percent"))
    if tail and (not _ONLY_UNITS.fullmatch(tail) or CHANGES_VALUE.search(tail) or _CHINESE_CHANGES.search(tail)):
        return text, ()
    return value, _unit(f"{currency} {tail}")


def compatible(one: Unit, other: Unit) -> bool:
    """Whether two units can describe the same quantity. A missing unit conflicts with none."""
    if not one or not other:
        return True
    one, other = sorted((one, other), key=len)
    if _known(one[0]) or _known(other[0]):
        return one == other or (one[0] in _OPEN_ENDED and other[: len(one)] == one)
    return set(one) <= set(other)


def is_measure(unit: Unit) -> bool:
    """Whether a unit is a known one, such as hours, and not a noun that is counted."""
    return bool(unit) and _known(unit[0])


def _starts_unit(word: str, before: str, after: str) -> bool:
    if not _END_OF_VALUE.search(before.rstrip()):
        return False
    if word == "/":
        return bool(WORD.match(after)) or after.startswith("hr")
    if not word.isascii() or not word.isalpha():
        # In sin 30°, the degree sign belongs to the argument.
        return not _TRIGONOMETRY.search(before)
    spaced = before.endswith(" ")
    # Nouns include "t-shirts", "o'clock" and "TVs".
    is_noun = WORD.fullmatch(word) or re.match(r"[-'][a-z]{3}", after) or re.fullmatch("[A-Z]{2,}s", word)
    if is_noun and spaced:
        return True
    # Beside other letters, or with no space before it, a short word is a product of variables.
    if VARIABLE_LETTER.search(before):
        return False
    if len(word) == 1:
        return (spaced or after.startswith(("/s", "/h"))) and (word in _NAMES or word in _CAPITALS)
    if word in ("in", "sq", "cu"):
        return spaced
    return _name(word) in _NAMES or word.lower() in (*_SHORTHAND, *_SCALES, "st", "nd", "rd", "th")


def _with_power(match: re.Match[str]) -> str:
    power = "^{2}" if match[2] == "squared" else "^{3}"
    return match[1] + power if _known(_name(match[1])) else match[0]


def _name(word: str) -> str:
    if word in _CAPITALS:
        return _CAPITALS[word]
    word = word.lower()
    return _NAMES.get(word) or _NAMES.get(word.removesuffix("s")) or word.removesuffix("s")


def _known(name: str) -> bool:
    return name.partition("^")[0] in _NAMES


def _unit(tail: str) -> Unit:
    """Return the known units that the words name, or else the nouns among them."""
    tail = re.sub(r"[a-z]+", lambda word: _SHORTHAND.get(word[0], word[0]), tail)
    tail = _INCH.sub("inch", tail)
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
