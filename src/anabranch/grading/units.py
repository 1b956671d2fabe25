"""Split a quantity into its value and its unit, and say when two units conflict."""

import re

from anabranch.grading.notation import VARIABLE_LETTER, WORD

Unit = tuple[str, ...]

# Each group holds a unit's name and then its other spellings. Capitals are matched only as they are written here.
_SPELLINGS = """
    millimeter mm millimetre; centimeter cm centimetre; meter m metre; kilometer km kilometre; inch inches in;
    foot ft feet; yard yd; mile mi; milligram mg; gram g; kilogram kg kilo; pound lb £ gbp; ounce oz; ton tonne;
    milliliter ml millilitre; liter l L litre; gallon gal; quart qt; pint; cup; acre; hectare;
    millisecond ms; second s sec; minute min; hour h hr; day; week; month; year yr; am; pm; mile/hour mph;
    kilometer/hour kph kmh; centimeter^{3} cc; degree ° deg 度; radian rad; degree/celsius celsius C;
    degree/fahrenheit fahrenheit F; kelvin; newton N; joule J; watt W; volt V; hertz hz; kwh; kw; kj; mol;
    kb; mb; gb; tb; μm; ohm ω Ω; percent % pct; dollar ¤ usd buck; cent ¢; euro € eur; yen ¥; yuan 元; rupee ₹;
    unit
"""
_NAMES = {word: group.split()[0] for group in _SPELLINGS.split(";") for word in group.split()}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"万": 10**4, "亿": 10**8}
# More may follow these without a conflict, as in "dollars per day" and "degrees Celsius".
_OPEN_ENDED = ("dollar", "euro", "cent", "degree")

_SIGNS = "°%¢€£¤¥₹度元"
_WORDS = "|".join(word for word in _NAMES if len(word) > 1 and word.isalpha() and word != "in")
_MEASURE = re.compile(
    rf"(?:(?P<prefix>square|sq|cubic|cu)\.? )?(?P<name>[{_SIGNS}]"
    rf"|(?<![a-zA-Z])(?:(?ai:{_WORDS})s?|[mglshLCFNJWVΩ]|in(?! [\w¤\\]))(?![\w'-]))"
    r"(?P<power> ?\^\{[23]\}| squared| cubed)?"
)
_SCALE = re.compile(rf" ?((?ai:{'|'.join(_SCALES)}))(?![a-z])")
_ANY_MEASURE = re.sub(r"\?P<\w+>", "?:", _MEASURE.pattern)
FRACTION_WORD = r"(?:(?:half|third|quarter|fourth|fifth)(?=$| of)|halves|thirds|(?:four|fif|\w*(?:x|gh|en|ed|nd))ths)"
_NO_NOUN = rf"was|has|less|plus|minus|times ¤?\d|{FRACTION_WORD}"
_COUNTED = rf"(?: [a-z]{{3,}})?? (?!{_NO_NOUN})[A-Za-z][\w-]+s\b| ?(?:st|nd|rd|th)\b| ?个"
MEASURED = re.compile(rf"(?:{_SCALE.pattern})*+(?:(?: ?/ ?| per | an | ?){_ANY_MEASURE}){{0,5}}")
UNIT = re.compile(rf"{MEASURED.pattern}(?:{_COUNTED})?")
"""What may follow a value as its unit: scale words, known units and a plural noun."""

_CURRENCY = re.compile(r"(-?) ?(?:US)?([¤€£¥₹]) ?")
_POSSIBLE_UNIT = re.compile(rf"(?<![a-zA-Z\\])[a-zA-Z]++|μm|[{_SIGNS}Ω\u4e00-\u9fff]|/(?=[a-z]{{3}}|hr)")
_UNIT_FRACTION = re.compile(r"\\frac\{([cmk]?[mg]|mi|ft)\}\{(s(?:\^\{2\})?|hr?|min|sec)\}$")
_END_OF_VALUE = re.compile(r"[\d})!]$|(?<![a-zA-Z])[b-z]$|\\pi$")
_TRIGONOMETRY = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc)")


def split_unit(text: str) -> tuple[str, Unit]:
    """Return the value, with any scale word multiplied in, and the unit. Words that are no unit stay in the value."""
    currency = ""
    if sign := _CURRENCY.match(text):
        currency, text = sign[2], sign[1] + text[sign.end() :]
    text = _UNIT_FRACTION.sub(r" \1/\2", text)
    starts = (word.start() for word in _POSSIBLE_UNIT.finditer(text) if _starts_unit(word[0], text, word.start()))
    start = next(starts, len(text))
    value, tail = text[:start].strip(), text[start:]
    while scale := _SCALE.match(tail):
        value, tail = rf"({value})\cdot {_SCALES[scale[1].lower()]}", tail[scale.end() :].strip()
    measures = "/".join(map(_name, _MEASURE.finditer(f"{currency} {tail}")))
    if measures and measures != "unit":
        return value, tuple(dict.fromkeys(measures.split("/")))
    return value, tuple(word.removesuffix("s") for word in tail.lower().split()[-1:] if word != "units")


def compatible(one: Unit, other: Unit) -> bool:
    """Whether two units can describe the same quantity. A missing unit conflicts with none."""
    one, other = sorted((one, other), key=len)
    return not one or one == other or (one[0] in _OPEN_ENDED and other[: len(one)] == one)


def is_measure(unit: Unit) -> bool:
    """Whether a unit is a known one, such as hours, and not a noun that is counted."""
    return bool(unit) and unit[0].partition("^")[0] in _NAMES


def _starts_unit(word: str, text: str, start: int) -> bool:
    before, tail = text[:start], text[start:]
    if not _END_OF_VALUE.search(before.rstrip()) or not UNIT.fullmatch(f" {tail}"):
        return False
    if not word.isascii() or not word.isalpha():
        # In sin 30°, the degree sign belongs to the argument.
        return not _TRIGONOMETRY.search(before)
    if before.endswith(" ") and (WORD.search(tail) or not VARIABLE_LETTER.search(before)):
        return True
    # Beside other letters, or with no space before it, a short word is a product of variables.
    is_known = _MEASURE.match(tail) or _SCALE.match(tail) or word in ("st", "nd", "rd", "th")
    return bool(is_known) and not VARIABLE_LETTER.search(before) and (len(word) > 1 or tail[1:3] in ("/s", "/h"))


def _name(measure: re.Match[str]) -> str:
    word = measure["name"]
    name = _NAMES.get(word) or _NAMES.get(word.lower()) or _NAMES[word.lower().removesuffix("s")]
    power = measure["prefix"] or measure["power"]
    return name + ("^{3}" if re.search("cu|3", power) else "^{2}") if power else name
