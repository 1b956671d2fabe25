"""Read the prose around a marked answer for a hedge, which is a second answer that is offered beside it.

Both answers are extracted, as in "12 or 15", so that neither earns a reward.
"""

import math
import re
from fractions import Fraction

from anabranch.grading.arithmetic import evaluate
from anabranch.grading.markers import SENTENCE_END
from anabranch.grading.notation import normalize
from anabranch.grading.units import compatible, is_measure, split_unit

CORRECTION = re.compile(
    r"""\b(?:wait|actually|mistake|error|correct(?:ion|ed|ing)|(?:correct|right)[ ](?:answer|value|result)|oops|wrong
    |incorrect|(?:not|\w+n't)[ ](?:be[ ])?(?:right|correct|work)|instead|sorry|forgot|missed|overlooked|no(?=[,.!])
    |(?:mis|over|double[ -]?)count\w*|re-?(?:check|count|comput|calculat)\w*|fails|scratch[ ]that|second[ ]thoughts?
    |should[ ]have)\b""",
    re.IGNORECASE | re.VERBOSE,
)
# Signs that the working went on from one answer to the next.
_PROGRESS = re.compile(
    r"""=|\b(?:so(?![ ](?:does|is|could|might))|therefore|thus|hence|final(?:ly)?|total|altogether|overall|then|now
    |next|step|after|since|because|which[ ](?:is|gives|makes|means)|should[ ]be|we[ ](?:get|find|obtain)
    |(?:giv|substitut|plugg|multiply|divid|add|subtract|doubl|squar|solv|simplify|summ|combin)ing)\b""",
    re.IGNORECASE | re.VERBOSE,
)
_DOUBT = re.compile(
    r"""\b(?:maybe|perhaps|possibly|alternativ\w+|otherwise|unless|depending|then[ ]again|other[ ]hand|whichever|unsure
    |(?:could|might|may)[ ](?:\w+[ ]){0,3}(?:be|have)|(?:not|\w+n't|cannot)[ ](?:sure|certain|tell|decide|choose|know)
    |(?:also|equally|as)[ ](?:\w+[ ])?(?:possible|likely|plausible|valid)
    |(?:another|other|second|different)[ ](?:\w+[ ])?(?:possibility|answer|option|reading|interpretation|guess)
    |(?:method|approach|option|candidate|guess|interpretation)[ ][2-9B])\b""",
    re.IGNORECASE | re.VERBOSE,
)
# After the later of two answers, these words keep the earlier one in play.
_BOTH_STAND = re.compile(r"\b(?:either|both|one of|pick|choose|too|as well)\b", re.IGNORECASE)
_ANOTHER_QUESTION = re.compile(
    r"\b(?:How many|How much|What is)\b[^.?\n]{0,200}\?|\b(?:[Aa]nother|next|new|following) (?:problem|question)\b"
)
_OTHER_BRANCH = re.compile(r"\W*(?:but )?(?:or|if|assuming)\b", re.IGNORECASE)
# Formatting includes a name such as "x =".
_FORMATTING = re.compile(r"\\(?:text|mathrm|q?quad)|\\[][(),; ]|[$*{}]|\b[a-zA-Z](?:_\{?\w\}?)? ?=")
_AND = re.compile(r"[\s,;/&-]*|(?: ?[a-z]+){0,2} ?(?:,|,? ?and)(?: the [a-z ]{1,24} is)?")
_PARAGRAPH = 300

# The words that may stand between "or" and a value.
_FILLER = (
    r"(?:,? (?:it|it's|is|could|might|should|also|be|maybe|perhaps|rather|even|the|answer|just|about|else"
    r"|in other words|[a-z]+ly)\b){0,6}"
)
_OR_AT_END = re.compile(rf"[ ,.(]+[Oo]r{_FILLER}[ ,:]*$")
_NEGATION_AT_END = re.compile(r"(?:\bnot|\w+n't|\bcannot)(?: be| equal(?: to)?)?$")
_LONGEST_NEGATION = len(" shouldn't equal to")
_UNIT_AFTER = re.compile(r"[$\\\])]*+(?P<unit>(?: (?!or\b)[a-z]++){0,2})")
_SECOND_THOUGHT = re.compile(
    r"[$\\\])]*+(?:(?: [a-z]++){1,2}(?=,? or\b))?[\s$*.,;(\\\])]*+"  # the answer's unit and punctuation
    r"(?:(?:but|(?:al)?though|however|no),? )?"
    r"(?:or|alternatively|maybe|perhaps|possibly|(?:wait|actually)(?=,? it)|(?:it|the answer) (?:could|might|may))"
    rf"{_FILLER}[ ,:*]*+(?P<other>[ $*\\(]{{0,6}}(?:-?\d|d?frac|sqrt)[^\n]*)",
    re.IGNORECASE,
)
# "If the ends count, then 15", just after an answer.
_OTHER_CASE = re.compile(r"[$*.,; ]{1,6}(?:[Ii]f|[Uu]nless) [^\n.]{1,60}(?:then|it is|it's) (?P<other>\$?-?\d+)")

_OPERATORS = {"plus": "+", "minus": "-", "times": r"\cdot", "divided by": "/", "out of": "/", "% of": r"/100\cdot"}
_OPERATOR_WORD = re.compile(rf"(?<=\d) ?({'|'.join(_OPERATORS)})(?= ¤?\d)")
# The formula that ends a normalized clause, with its unit. It starts after the last word or punctuation mark.
_LAST_FORMULA = re.compile(
    r"(?:.*(?:(?<![\\\w])[A-Za-z']{2,}:?|[.,:;]) )?(?P<formula>.*(?:[\d)}!%°]|\\pi|(?<![A-Za-z])[a-z])(?: [a-z]+){0,2})"
)
_FORMULA_IN_LETTERS = re.compile(r"(?!.*(?<![a-zA-Z\\])[a-zA-Z]{2}).*(?<![a-zA-Z\\])[a-df-hj-z]")
_DECIMAL = re.compile(r"-?\d*\.(\d{2,})")


def conjunction(gap: str, after: str, *, concludes: bool) -> str | None:
    """Return what joins two marked answers, given the text between and after them, or None if the later one stands.

    The later answer replaces the earlier one only where the response corrects itself or works on to it, or where its
    marker `concludes` by itself, as "Final Answer:" does.
    """
    if is_doubtful(gap, after):
        return " or "
    gap = _words(gap)
    if CORRECTION.search(gap):
        return None
    if _AND.fullmatch(gap):
        return ", "
    return None if concludes or len(gap) > _PARAGRAPH or _PROGRESS.search(gap) else " or "


def conjunction_in_solution(earlier: str, gap: str, later: str) -> str | None:
    """As `conjunction`, for a trusted solution. It does not hedge, so two answers are joined only as parts of one."""
    gap = _words(gap)
    if gap.strip(", ") == "or":
        return None if _same_value(normalize(earlier[:_PARAGRAPH]), normalize(later[:_PARAGRAPH])) else " or "
    return ", " if _AND.fullmatch(gap) else None


def is_doubtful(gap: str, after: str) -> bool:
    """Whether the text between and after two answers leaves the choice between them open."""
    words = _words(gap)
    after = after[:_PARAGRAPH]
    if CORRECTION.search(words):
        # A correction settles the doubts that came before its own sentence.
        words = SENTENCE_END.split(words)[-1]
    elif _ANOTHER_QUESTION.search(gap) or (_BOTH_STAND.search(after) and not _AND.fullmatch(words)):
        return True
    return bool(_OTHER_BRANCH.match(words) or _DOUBT.search(words[-_PARAGRAPH:]) or _DOUBT.search(after))


def hedge_before(before: str, answer: str, after: str) -> str:
    """Return the "not " or the "54 or " that stands just before a box, unless it only restates the box."""
    before = before.rstrip("$\\([* ").rpartition("\n")[2]
    if negation := _NEGATION_AT_END.search(before[-_LONGEST_NEGATION:]):
        return negation[0] + " "
    disjunction = _OR_AT_END.search(before) if "or" in before.lower() else None
    if not disjunction:
        return ""
    clause = _OPERATOR_WORD.sub(lambda word: _OPERATORS[word[1]], normalize(before[: disjunction.start()]))
    formula = _LAST_FORMULA.fullmatch(clause)
    if not formula:
        return ""
    other = formula["formula"] if "=" in answer else formula["formula"].rpartition("=")[2].strip()
    return "" if _restates(other, answer, after) else other.replace("¤", r"\$") + " or "


def hedge_after(answer: str, after: str) -> str:
    """Return the " or 15" that stands just after an answer, unless it only restates the answer."""
    match = _SECOND_THOUGHT.match(after) or _OTHER_CASE.match(after)
    if not match:
        return ""
    other = match["other"].strip(" .")
    if other.count(")") > other.count("("):
        other = other.removesuffix(")")
    first_sentence = SENTENCE_END.split(other[:_PARAGRAPH])[0]
    if _restates(normalize(first_sentence), answer, after) and not _DOUBT.search(other):
        return ""
    return " or " + other


def contradicts(later: str, answer: str) -> bool:
    """Whether two plain numbers differ."""
    values = [normalize(text[:_PARAGRAPH]) for text in (later, answer)]
    return all(evaluate(value) is not None for value in values) and not _same_value(*values)


def _words(gap: str) -> str:
    return " ".join(_FORMATTING.sub(" ", gap[-2 * _PARAGRAPH :]).split())


def _restates(other: str, answer: str, after: str) -> bool:
    """Whether the normalized text `other`, which no marker points at, is only the answer in another form."""
    unit = _UNIT_AFTER.match(after)
    answer = normalize(answer[:_PARAGRAPH] + (unit["unit"] if unit else ""))
    # A formula such as "a + b" is no rival to a number.
    is_formula = _FORMULA_IN_LETTERS.match(split_unit(other)[0]) and evaluate(split_unit(answer)[0]) is not None
    return bool(is_formula) or _same_value(other, answer)


def _same_value(one: str, other: str) -> bool:
    """Whether two numbers are equal, or one is the other as a percentage, rounded, or measured in another unit."""
    (one, one_unit), (other, other_unit) = split_unit(one), split_unit(other)
    first, second = evaluate(one), evaluate(other)
    if first is None or second is None or not (-1e100 < first < 1e100 and -1e100 < second < 1e100):
        return False
    if not compatible(one_unit, other_unit):
        return first != second and is_measure(one_unit) and is_measure(other_unit)
    if (one_unit == ("percent",) and first == 100 * second) or (other_unit == ("percent",) and second == 100 * first):
        return True
    places = [len(match[1]) for match in map(_DECIMAL.fullmatch, (one, other)) if match]
    if len(places) == 1:
        return round(Fraction(first), places[0]) == round(Fraction(second), places[0])
    return first == second or (isinstance(first - second, float) and math.isclose(first, second))
