"""Read the prose around a marked answer for a hedge, which is a second answer that is offered beside it.

Both answers are extracted, as in "12 or 15", so that neither earns a reward.
"""

import math
import re
from fractions import Fraction

from anabranch.grading.arithmetic import evaluate
from anabranch.grading.markers import SENTENCE_END
from anabranch.grading.notation import normalize
from anabranch.grading.prose import with_numeral
from anabranch.grading.units import compatible, is_measure, split_unit

_CORRECTION = re.compile(
    r"""\b(?:wait|hold[ ]on|actually|mistake\w*|error|slip|correct(?:ion|ed|ing)|the[ ](?:correct|right)[ ]\w+[ ]is|oops
    |wrong|incorrect|(?:not|\w+n't)[ ](?:be[ ])?(?:right|correct|work)|instead|sorry|forgot|missed|overlooked|ignore[sd]
    |(?:mis|over|double[ -]?)count\w*|re-?(?:check|count|comput|calculat|vis)\w*|fails|scratch[ ]that|no(?=[,.!])
    |second[ ]thoughts?|should[ ]have|(?:correct|right)[ ](?:answer|value|result)|typo|edit|redo|on[ ]reflection
    |(?:is|was)[ ]too[ ]\w+|I[ ](?:meant|left[ ]out|dropped|omitted|skipped|neglected|mis(?!s\b)\w+))\b""",
    re.IGNORECASE | re.VERBOSE,
)
_FIRST_ATTEMPT = re.compile(r"\b(?:at first|I first|initially|originally|my (?:earlier|previous))\b", re.IGNORECASE)
# A clause that supposes something and does not assert it.
_SUPPOSITION = re.compile(
    r"\b(?:if|in case|unless|assuming|suppos\w+|could|might|may|would|chance|guess|ambiguous)\b[^.,;\n]*", re.IGNORECASE
)
# Signs that an answer's own sentence builds on the answer before it.
_INFERENCE = re.compile(r"\b(?:so(?! (?:does|is|could|might))|therefore|thus|hence)\b", re.IGNORECASE)
_NEXT_STEP = re.compile(
    r"""\b(?:final(?:ly)?|total|altogether|overall|(?-i:Then|Now|Next)|step|which[ ](?:is|gives|leaves|makes|means)
    |should[ ]be
    |(?:substitut|plugg|multiply|divid|add|subtract|remov|doubl|squar|solv|simplify|summ|combin)(?:e|ing)?)\b""",
    re.IGNORECASE | re.VERBOSE,
)
# A sentence between two answers that objects to the first or checks it.
_OBJECTION = re.compile(r"(?:But|However|Hmm|Let|Check|Verify|That (?:can't|cannot|is off)|```)")
_DOUBT = re.compile(
    r"""\b(?:maybe|perhaps|possibly|less[ ](?:probabl|likel)y|alternativ\w+|otherwise|unless|depending|then[ ]again
    |other[ ]hand|whichever|unsure|unclear|ambiguous|vague|wording|argu(?:e|ably)|to[ ]be[ ]safe
    |(?:could|might|may)[ ](?:\w+[ ]){0,3}(?:be|have)
    |(?:not|\w+n't|cannot)[ ](?:sure|certain|say|tell|decide|choose|know)
    |(?:also|equally|as)[ ](?:\w+[ ])?(?:possible|likely|plausible|valid)
    |(?:another|other|second|different)[ ](?:\w+[ ])?(?:possibility|answer|option|reading|interpretation|guess)
    |(?:method|approach|option|candidate|guess|interpretation)[ ][2-9B])\b""",
    re.IGNORECASE | re.VERBOSE,
)
# Words that end the text between two answers, and offer the later one only as an alternative or as the wrong one.
_DISOWNS = re.compile(r"\b(?:or|instead of|(?:mistake|error|(?:wrong|incorrect) \w+) (?:is|would be))$")
# Beside the later of two answers, these words keep the earlier one in play.
_BOTH_STAND = re.compile(r"\b(?:either|both|one of|pick|choose|too|as well)\b", re.IGNORECASE)
_CONTRAST = re.compile(r"\b(?:also|without|whereas|while)\b", re.IGNORECASE)
_ANOTHER_QUESTION = re.compile(
    r"\b(?:How m(?:any|uch)|What is|(?:[Aa]nother|next|new|similar|following)(?: \w+)? (?:problem|question))\b"
)
_OTHER_BRANCH = re.compile(r"\W*(?:but )?(?:or|if|assuming)\b", re.IGNORECASE)
# Formatting includes a name such as "x =".
_FORMATTING = re.compile(r"\\(?:text|mathrm|q?quad)|\\[][(),; ]|[$*{}]|\b[a-zA-Z](?:_\{?\w\}?)? ?=")
_AND = re.compile(r"[\s,;/&-]*|(?: ?[a-z]+){0,2} ?(?:,|,? ?and)(?: the [a-z ]{1,24} is)?")
_SENTENCE_BREAK = re.compile(r"[.!?](?=\s)\s*|\n+")
_NUMBER = re.compile(r"\d+(?:\.\d+)?(?![:.)])")
_PARAGRAPH = 300

# The words that may stand between "or" and a value.
_FILLER = (
    r"(?:,? (?:it|it's|is|was|could|might|should|also|be|maybe|perhaps|rather|even|the|answer|just|about|else"
    r"|in other words|[a-z]+ly)\b){0,6}"
)
_OR = (
    r"(?:(?:but|(?:al)?though|however|no),? )?"
    r"(?:or|alternatively|maybe|perhaps|possibly|(?:it|the answer) (?:could|might|may))"
)
_OR_AT_END = re.compile(rf"[ ,.(]+(?:Or|{_OR}){_FILLER}[ ,:]*(?:[$\\(]*(?P<name>[^\s=$]+) ?=)?$")
_OR_HINT = re.compile(r"[Oo]r\b|ay|haps|ly|could|might")
_NEGATION_AT_END = re.compile(r"(?:\bnot|\w+n't|\bcannot)(?: be| equal(?: to)?)?$")
_LONGEST_NEGATION = len(" shouldn't equal to")
_UNIT_AFTER = re.compile(r"[$\\\])]*+(?P<unit>(?: (?!or\b)[a-z]++){0,2})")
_SECOND_THOUGHT = re.compile(
    r"[$\\\])]*+(?:(?: [a-z]++){1,2}(?=,? or\b))?[\s$*.,;(\\\])]*+"  # the answer's unit and punctuation
    rf"(?:{_OR}|(?:no,? |but )?(?:wait|actually)(?=,? it))"
    rf"{_FILLER}[ ,:*]*+(?P<other>[ $*\\(]{{0,6}}(?:-?\d|d?frac|sqrt)[^\n]*)",
    re.IGNORECASE,
)
# "If the ends count, then 15", just after an answer.
_OTHER_CASE = re.compile(
    r"[$*.,; ]{1,6}(?:[Ii]f|[Uu]nless) [^\n.]{1,60}(?:then|it is|it's) (?P<other>\$?-?\d[\d.]*+)"
    r"(?=\$?(?: [a-z]+)?(?:[.\n]|$))"
)

# Arithmetic in words or with dots, as in "half of 18", is working and not a rival answer.
_WORKING = re.compile(
    r"(?:plus|minus|times|twice|by|%|half|third|quarter|root|out)(?: of)? ¤?[\d.]+(?: [a-z]+)?$"
    r"|(?:dots|\.\.\.) ?(?:\+|\\cdot)[^,]*$"
)
# The formula that ends a normalized clause, with its unit. It starts after the last word or punctuation mark.
_LAST_FORMULA = re.compile(
    r"(?:.*(?:(?<![\\\w])[A-Za-z']{2,}:?|[.,:;]) )?"
    r"(?P<formula>.*(?:[\d)}!%°]|\\pi|(?<![A-Za-z])[a-zA-H])(?: [a-z]+){0,2})"
)
_FORMULA_IN_LETTERS = re.compile(r"(?!.*(?<![a-zA-Z\\])[a-zA-Z]{2}).*(?<![a-zA-Z\\])[a-df-hj-z]")
_DECIMAL = re.compile(r"-?\d*\.(\d+)")


def conjunction(before: str, earlier: str, gap: str, after: str, *, concludes: bool) -> str | None:
    """Return what joins an `earlier` answer to the next, given the text around them, or None if the later one stands.

    The later answer replaces the earlier one only where the response corrects itself or works on to it, or where it
    `concludes` by its form, as one after "Final Answer:" does.
    """
    if is_doubtful(gap, after):
        return " or "
    words = _words(gap)
    if corrects(words):
        return None
    if _AND.fullmatch(words):
        return ", "
    replaces = concludes or len(words) > _PARAGRAPH or _works_on(before, earlier, gap[-2 * _PARAGRAPH :])
    return None if replaces else " or "


def _works_on(before: str, earlier: str, gap: str) -> bool:
    """Whether the text between two answers leads from the earlier one to the later."""
    between = _SENTENCE_BREAK.split(gap)[1:-1]
    if any(map(_OBJECTION.match, between)) or _INFERENCE.search(gap):
        return True
    if earlier in _NUMBER.findall(gap) or (_FIRST_ATTEMPT.search(before) and "but" in gap.lower()):
        return True
    # The same words before both answers give one quantity two values.
    return bool(_NEXT_STEP.search(gap)) and _words(before).lower().split()[-3:] != _words(gap).lower().split()[-3:]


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
    sentence = f"{words} ".rpartition(". ")[2]
    if _DISOWNS.search(words):
        return True
    if corrects(words):
        # A correction settles the doubts that came before the answer's own sentence.
        words = sentence
    elif not _AND.fullmatch(words) and (
        _SUPPOSITION.search(sentence)
        or _CONTRAST.search(sentence)
        or _BOTH_STAND.search(after)
        or _ANOTHER_QUESTION.search(gap)
    ):
        return True
    return bool(_OTHER_BRANCH.match(words) or _DOUBT.search(words[-_PARAGRAPH:]) or _DOUBT.search(after))


def corrects(text: str) -> bool:
    """Whether the text withdraws what came before it. "In case that is wrong" does not."""
    return bool(_CORRECTION.search(_SUPPOSITION.sub("", text)))


def hedge_before(before: str, answer: str, after: str) -> str:
    """Return the "not " or the "54 or " that stands just before a box, unless it only restates the box."""
    before = before.rstrip("$\\([* ").rpartition("\n")[2]
    if negation := _NEGATION_AT_END.search(before[-_LONGEST_NEGATION:]):
        return negation[0] + " "
    disjunction = _OR_AT_END.search(before) if _OR_HINT.search(before) else None
    if not disjunction:
        return ""
    opening, space, last_word = normalize(before[: disjunction.start()]).rpartition(" ")
    clause = opening + space + with_numeral(last_word)
    formula = _LAST_FORMULA.fullmatch(clause)
    if not formula or _WORKING.search(clause):
        return ""
    name, _, other = (part.strip() for part in formula["formula"].rpartition("="))
    # In "2x = 14, or x = 7", the first equation is only a step towards the second.
    own_name, _, answer = answer.rpartition("=")
    own_name = own_name.partition("=")[0].strip() or disjunction["name"]
    if name and own_name and name.partition("=")[0].strip() != own_name:
        return ""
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
    # One decimal place is too coarse to tell a rounded fraction from a rival.
    if len(places) == 1 and (places[0] > 1 or isinstance(first - second, float)):
        return round(Fraction(first), places[0]) == round(Fraction(second), places[0])
    return first == second or (isinstance(first - second, float) and math.isclose(first, second))
