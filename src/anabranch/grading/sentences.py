"""Find the one value that a sentence gives, with the unit, negation or bound that belongs to it."""

import math
import re
from functools import lru_cache
from typing import NamedTuple

from anabranch.grading.arithmetic import Number, evaluate
from anabranch.grading.choices import read_choice
from anabranch.grading.notation import MAX_LENGTH, PROSE, SPELLED_NUMBER, normalize, with_numeral
from anabranch.grading.units import FRACTION_WORD, MEASURED, UNIT, compatible, is_measure
from anabranch.grading.values import quantity

# Letters that touch a digit or an operator are part of a formula, as in "2ab" and "cost = 8".
_LETTERS = re.compile(
    r"""[\u4e00-\u9fff]+ | (?<![\w\\{+=^])(?<![a-zA-Z)}]-)(?<![+=][ ])(?<!\\cdot[ ])
    (?:[aAI](?=[ ](?:[\d¤]|[A-Za-z]{2}))[ ]                             # An article is no variable.
    | [^\W\d_\u4e00-\u9fff]++(?:['-][^\W\d_]++)*+(?![\d^_({+]|[ ]?(?:[=<>]|\\cdot)|[ ]\+[ ]))""",
    re.VERBOSE,
)
# Formulas are found in a copy of the sentence, in which each word is a run of \0, or of \1 if it spells a number.
_FORMULA = re.compile(r'\x01+|(?:[^\0\x01\s,;:."—]|\.\d)(?:(?!(?<! ): | \d+-\0)[^\0\x01—])*(?:\.\.|(?<![\s,;:.?"/-]))')
_IS_VALUE = re.compile(r"[\d\\\x01]|\w ?[+^=<>/] ?\w")
_NUMERAL = re.compile(rf"\d+(?:,\d{{3}})*(?:\.\d+)?|\b{SPELLED_NUMBER.pattern}", re.IGNORECASE | re.ASCII)
_ASIDE = re.compile(r"(?<=\S) \(([^()]*)\)")
REASON = re.compile(
    r"^((?:[Oo]ption )?\(?[A-J]\)?|\D*\d.*?|\S+?(?=,? because|\D*$))(?:[,;]? (?:— )?(?:because|since)|, (?:as|not)"
    r"|,? assuming(?!.*,)|,? (?:instead of|rather than)(?=(?: \S+){1,2}$)) .*"
)
# The left side of a chain whose terms have words, as in "12 cups of tea / 3 cups a day = 4 days".
_WORD = r"[ /](?!and |or )[A-Za-z]{2,}+"
_TERM = rf"[(¤]*\.?\d[\d.,%]*+(?:{_WORD})*+\)?"
_WORKING = re.compile(rf"(?<!\S)(?<!= ){_TERM}(?: ?(?:[-+/]|\\cdot) ?{_TERM})++(?= ?=)")
# The text between two alternatives. In "a 6 or a king is", "or" joins something else.
_OR = re.compile(
    r"(?:.*[,;—(]| \w+)? ?(?:\bor|或者?),?(?:(?: \w+)? (?:it|the answer)\b.*|(?: (?!is |are )\w+){0,2})[ =]*|.*\bor "
)
_BOUND = r"at (?:the )?(?:very )?(?:least|most)"
_QUALIFIER_BEFORE = re.compile(
    r"(?i)(?:(?:\b(?:not|never|cannot)|n't)(?: (?!is|are|was|were|equals)\w+)?(?:(?: \w+)? (?:to|to be|it is))?"
    rf"|\b(?:no|anything but|except|than(?: or equal to)?|{_BOUND}|over|under|above|below|almost|nearly|exceeds)"
    r"|不\w{0,2}|至[少多]|(?<!add )(?<!sum )(?<![dm]s )(?<!ed )\bup to"
    # These make the number one term of a calculation.
    r"|\b(?:twice|(?:half|root|multiple) of)|% of) ?$"
)
_JOINING = re.compile(r".(?:(?:, )?and|和|plus|minus|times|divided by|\w+ than|up to|nor)|\dover")
_QUALIFIER_AFTER = re.compile(
    rf"(?: \w+)?(?:,| —)? \(?(?:or (?:more|less|fewer|greater|higher|lower|above|below)\b|(?:and up|{_BOUND})(?! ?\w))"
    rf"| is(?:n't| not| wrong| incorrect)\b| (?:squared|cubed|factorial|{FRACTION_WORD}|and a half)|\w?以[上下]"
)
_VERB = r"(?<!here) (?:is|are|was|were|be|equals)"
_SUBJECT = re.compile(rf"^[A-Za-z].*(?:{_VERB}|:) |^[Oo]n (?=[A-Z])")
_PREPOSITION = r"(?i:\b(?:in|for|after|on|by|at|with|per|during|each|every)) "
_MARKUP = re.compile(r"\\(?:text\w*|mathrm|q?quad)|\\[][(),; ]|\\(?=%)|[$*{}]")
# Before a box, "he can have at most" names the extreme that was asked for, and "spread over" is no bound.
_NO_BOUND = re.compile(rf"\b(?:can|must|should|needs?)(?: \w+)? {_BOUND}$|(?!{_VERB} | not| just) \w+ (?:over|up to)$")


class _Value(NamedTuple):
    """A sentence, split around one of its values."""

    before: str
    text: str
    after: str

    @property
    def qualified(self) -> str:
        before, after = _QUALIFIER_BEFORE.search(self.before[-30:]), _QUALIFIER_AFTER.match(self.after)
        return (before[0] if before else "") + self.text + (after[0] if after else "")


@lru_cache(4096)
def value_in(sentence: str, problem: str = "") -> str:
    """Return the one value in normalized text, or all the text if none stands out."""
    if " (" not in sentence and not PROSE.search(sentence):
        return sentence
    text = _WORKING.sub(lambda working: re.sub(_WORD, "", working[0]), sentence)
    text = REASON.sub(r"\1", _ASIDE.sub(_aside, text))
    if read_choice(text):
        return text
    # The comma of "In 2020, 25 came" joins no list.
    values = _values(re.sub(rf"^({_PREPOSITION}[^,(=]*), ", r"\1: ", text))
    if len(values) > 1:
        given = _numbers(problem)
        terms = _numbers(" ".join(_WORKING.findall(text)))
        merits = [_merits(value, given, terms) for value in values]
        values = [value for value, merit in zip(values, merits, strict=True) if merit == max(merits)]
    if not values:
        return _SUBJECT.sub("", text)
    is_one = all(restates(values[0].text, other.text, converted=False) for other in values[1:])
    return values[0].qualified if is_one else sentence


def _merits(value: _Value, given: set[float], terms: set[float]) -> tuple[bool, ...]:
    """The signs that this is the answer among a sentence's values, strongest first. The last is "20% of 60 is 12"."""
    is_known = value.before.lower().endswith(("the ", "all "))
    is_spelled = SPELLED_NUMBER.match(value.text)
    is_setting = re.search(f"{'' if given or is_spelled else '^'}{_PREPOSITION}$", value.before)
    return (
        not (is_spelled and (is_known or value.text.lower().startswith("one"))),  # "each one"
        not (is_known or _numbers(value.text) <= (given if "=" in value.text else given | terms)),
        not is_setting,  # "in 7 days", if the problem said a week
        bool(re.search(rf"\d\S*(?: \w+)?{_VERB}:?(?: \w+ly| about)? $", value.before) and not _numbers(value.after)),
    )


def with_neighbours(before: str, answer: str, after: str, units: bool) -> str:
    """Add to a box's answer what the rest of its sentence says of it: a negation, a bound, or a rival after "or"."""
    head, tail = (" ".join(_MARKUP.sub(" ", text).split()) for text in (before, after))
    tail = f" {tail}".replace(" ,", ",")
    unit = found[0] if re.fullmatch(r"[-\d.,]+", answer) and (found := MEASURED.match(tail)) else ""
    box = _Value(_NO_BOUND.sub("", head[-40:]) + " ", answer + unit if units else answer, tail[len(unit) :])
    rivals = []
    if re.search(r"\bor\b|或", head + tail):
        sides = [(value, value.after) for value in _values(normalize(before) + " ")[-1:]]
        following = _ASIDE.sub(_aside, normalize(f"0{tail[len(unit) :]}"))[1:]
        sides += [(value, value.before) for value in _values(following)[:1]]
        rivals = [
            value.qualified for value, gap in sides if _OR.fullmatch(gap) and _number(value.qualified) is not None
        ]
    rivals = [rival.replace("¤", "$") for rival in rivals if not restates(rival, answer + unit)]
    return " or ".join([box.qualified, *rivals])


def restates(one: str, other: str, *, converted: bool = True) -> bool:
    """Whether two values are equal, rounded or as a percentage. If `converted`, so are two in different units."""
    one, other = normalize(one[:MAX_LENGTH]), normalize(other[:MAX_LENGTH])
    first, second = _number(one), _number(other)
    if first is None or second is None:
        return one == other
    units = quantity(one).unit, quantity(other).unit
    if converted and not compatible(*units):
        return all(map(is_measure, units))
    is_share = units.count(("percent",)) == 1 and math.isclose(max(first, second), 100 * min(first, second))
    places = [len(decimals) for decimals in re.findall(r"\.(\d\d+)", f"{one} {other}")]
    is_rounded = len(places) == 1 and math.isclose(first, second, rel_tol=0, abs_tol=10.0 ** -places[0] / 2)
    return is_share or is_rounded or first == second


def _values(text: str) -> list[_Value]:
    """Return the formulas with their units. Those that are joined into a list, or by "or", are one value."""
    values: list[_Value] = []
    for formula in _FORMULA.finditer(_LETTERS.sub(_mask, text)):
        if not _IS_VALUE.search(formula[0]) or (values and len(text) - formula.end() >= len(values[-1].after)):
            continue
        start, end = formula.start(), unit.end() if (unit := UNIT.match(text, formula.end())) else formula.end()
        if values:
            last = values[-1]
            gap = text[len(text) - len(last.after) : start]
            if (_OR.fullmatch(gap) or "—" in gap) and restates(last.text, text[start:end]):
                continue
            if _OR.fullmatch(gap) or _are_parts(last, gap.strip(), text[start:end], not text[end:]):
                start = len(values.pop().before)
        values.append(_Value(text[:start], text[start:end], text[end:]))
    return values


def _mask(letters: re.Match[str]) -> str:
    if SPELLED_NUMBER.fullmatch(letters[0]):
        return "\x01" * len(letters[0])
    head, rest = letters.string[: letters.start()], letters.string[letters.start() :]
    # No product has letters and then a number, as "KFC $5" does.
    is_word = letters[0].endswith(" ") or PROSE.search(letters[0]) or re.match(r"\w\w+ ¤?\d", rest)
    return "\0" * len(letters[0]) if is_word and head.count("{") == head.count("}") else letters[0]


def _aside(aside: re.Match[str]) -> str:
    """Brackets after a value hold its unit, its working, which is dropped, or a remark, which is set off by dashes."""
    head, inside = aside.string[: aside.start()], aside[1]
    if re.search(r"\d", head) and UNIT.fullmatch(f" {inside}"):
        return f" {inside}"
    is_number = aside.end() == len(aside.string) and head[-1] in "0123456789%}s" and evaluate(inside) is not None
    if not re.search(r"\d", head) or not (is_number or "=" in inside or PROSE.search(inside)):
        return aside[0]
    is_working = not is_number and re.search(r"\d .*\d", inside) and not inside.startswith("or ")
    return "" if is_working else f" — {inside} —"


def _are_parts(first: _Value, gap: str, second: str, is_last: bool) -> bool:
    """Whether two values are parts of one answer, as in "3 and 5", "3 plus 5", "3 cm, 4 cm" and "5 feet 3 inches"."""
    if gap not in ("", ",", "to"):
        # Words that only stand between two bare numbers, as in "3 out of 4", relate them.
        is_phrase = is_last and not first.before and (first.text[-1] + second[-1]).isdigit()
        return bool(_JOINING.fullmatch(first.text[-1] + gap) or (is_phrase and not re.fullmatch(_VERB, f" {gap}")))
    units = quantity(first.text).unit, quantity(second).unit
    return (not first.before or not units[0] or units[0] == units[1]) if gap else all(map(is_measure, units))


def _numbers(text: str) -> set[float]:
    return {float(with_numeral(numeral).replace(",", "")) for numeral in _NUMERAL.findall(text)}


def _number(text: str) -> Number | None:
    number = evaluate(quantity(text).text)
    return number if number is not None and -1e100 < number < 1e100 else None
