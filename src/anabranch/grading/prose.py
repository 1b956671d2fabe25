"""Take the words from around a value, unless they change it or cast doubt on it."""

import re

from anabranch.grading.arithmetic import evaluate
from anabranch.grading.notation import closing

# fmt: off
_SMALL = (
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve",
    "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen",
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
# fmt: on
_NUMBER_WORDS = {word: n for n, word in enumerate(_SMALL)} | {word: 20 + 10 * n for n, word in enumerate(_TENS)}
_SPELLED_NUMBER = re.compile(rf"(?i)(?:({'|'.join(_TENS)})[ -](?=\w))?({'|'.join(_NUMBER_WORDS)})(?![\w-])")

_DOUBT = (
    r"or|either|maybe|perhaps|possibly|might|(?-i:may)|could|unless|if|otherwise|alternatively|wrong|incorrect|false"
    r"|impossible|unlikely|doubt|unsure|actually|rather|instead|wait|although|though|but|however"
)
# In "the chance of not winning" and "with no remainder", the negation does not deny the value.
_NEGATION = r"(?<!of )(?<!that )(?<!with )(?:not|no|never|neither|nor|cannot|\w+n't|except|excluding)"
_OPERATION = (
    r"plus|minus|negative|squared|cubed|factorial|roots? of|power|divided|multiplied|divisible|twice|thrice|doubled?"
    r"|tripled?|halved|half(?!-)|halves|thirds?|fourths|quarters? of|fifths|sixths|sevenths|eighths|ninths|tenths"
    r"|hundredths|thousandths|mod|modulo|base|choose|repeating|recurring|reciprocal|at least|at most|between"
    r"|^\w+ than(?! (?-i:[A-Z][a-z])| s?he\b| before)|than [b-z]|(?:in|de)creased by|reduced by|give or take"
    r"|(?<!add )(?<!adds )(?<!added )(?<!sum )(?<!sums )up to|and (?:up|above|over|more|below|under)"
    rf"|hundreds?|thousands?|[mb]illions?|(?<!each )(?:{'|'.join(_NUMBER_WORDS)})"
)
CHANGES_VALUE = re.compile(rf"\b(?:{_DOUBT}|{_NEGATION}|{_OPERATION})\b", re.IGNORECASE)
_DOUBTS = re.compile(rf"\b(?:{_DOUBT})\b", re.IGNORECASE)
_DENIES = re.compile(rf"\b(?:{_DOUBT}|{_NEGATION})\b", re.IGNORECASE)
# A word has three or more letters and a vowel. Other runs of letters, such as "xyz", are products of variables.
WORD = re.compile(r"(?<![a-zA-Z\\])(?!abc|bcd|xyz)(?=[a-zA-Z]*(?:[aeiouAEIOU]|[b-v]y[b-v]|[b-v]{2}y))[a-zA-Z]{3,}+")
VARIABLE_LETTER = re.compile(r"(?<![a-zA-Z\\])[a-zA-Z]")

_REASON = re.compile(
    r"(?:[,;:]? (?:because|since|which|as (?!well)(?=[a-z]{2})|where|when|after|given that|i\.e\.)"
    r"| —| - (?=[a-z]{3,} )|, not |, so )"
)
_CONCLUSION = re.compile(r"^(?:So|Thus|Therefore|Hence),? ")
# "The area of triangle ABC is" and "x is", before a value. An earlier "is" must be passive, as in "is divided".
_SUBJECT = re.compile(
    r"(?:[Tt]he (?:[a-z]{3}|\d+[a-z]{2} )(?:\([^()]*\)|(?! is (?![a-z]+ed ))[^,;(])*?|[a-zA-Z])"
    r" (?:is|equals):? (?=[-¤(\[\d\\])"
)
# Numbers that the problem gave, as in "the 3 boxes", and in a circumstance: "in two days" or "to arrange 4 books".
_COUNT = (
    rf" (?:\d+|{'|'.join(_NUMBER_WORDS)})"
    r"(?=,? (?!and |plus |times |chance)(?:of )?[a-z]{3})(?! [a-z]+,? (?:and|or) ¤?\d)"
)
_KNOWN_COUNT = re.compile(
    rf"\b((?:the|all|these|those|his|her|their)(?: first| last)?){_COUNT}|^one (?=[a-z]+ [a-z]+s )", re.IGNORECASE
)
_CIRCUMSTANCE = re.compile(
    r",? ?\b(?:(?<!\b1 )(?:in|on|for|during|after|among|across)|(?<=[a-z]s )over|to (?!about|around|[a-z]+ly)[a-z]{3,}"
    rf"|to(?= \w+ (?:decimal|significant))){_COUNT},? [a-z]+|(?<=[a-z]s) (?:between|from) \d+ (?:and|to) \d+$"
    rf"|(?<=\d) (?:\d+|{'|'.join(_NUMBER_WORDS)})-(?:digit|letter|sided|element)",
    re.IGNORECASE,
)
# Closing words with no value of their own: ", a prime number", ", by symmetry", ", altogether" or " is the solution".
_DESCRIPTION = re.compile(
    r"(?:(?:[,;]|; (?:this|that|it) is| is| are) (?P<article>the|an?|our) "
    r"|, (?=[a-z]{2,} )(?!(?:and(?! we | th[ia][st] )|more|less|fewer|times|over|then|all real) ))"
    r"(?:(?:of|[Ss]tep|[Ee]quation) \d+(?: and \d+)?|at [a-z] ?= ?-?\d+|[A-Za-z' -])++$"
    r"|, (?:altogether|total|overall|simplified|rounded|[a-z]{4,}ly)$"
)
# A description that leaves the value open, or makes it one term of a calculation.
_VAGUE = re.compile(
    r"\b(?:at [a-z ]*(?:least|most|minimum|maximum)|bound|estimate|error|margin|candidate|possibilit\w+|among others"
    r"|so far|before|on top|(?:added|addition|subtracted|raised|taken|scaled|compared) (?:to|from|by|with))\b"
    r"|^, with .*\d"
)
# A run of words at the start of the answer, such as "She sold".
_LEAD = re.compile(r"(?:(?:[A-Za-z][a-z']+|[A-Z]{2,3}|I|[Aa](?= [a-z]{3}))(?:[,:.]? |(?=[¤€£])))++")
_UP_TO_VERB = re.compile(r".*(?:\b(?:is|are|was|were|be|equals?(?: to)?)\b|:)", re.IGNORECASE)
# Words that make the next number a bound or an operand, as in "over 31" and "a multiple of 31".
_RELATIVE = re.compile(
    r"\b(?:over|under|above|below|almost|nearly|beyond|within|from|roots?|any|every|all|times|exceeds?|than.*|"
    r"(?<!total )(?<!profit )(?<!cost )(?<!value )(?<!area )(?<!average )(?<!speed )(?<!sum )of)\W*$",
    re.IGNORECASE,
)
# An aside is a closing remark in brackets. It may offer another value, or only explain the first.
_ALTERNATIVE = re.compile(
    r"\b(?:also|(?<!st )(?<!um )(?<!only )possible|guess|alternative|depending|other)\b"
    r"|^[\d.]+ (?:with|includ|count|when)"
)
_REMARK = re.compile(r"\b(?:about|approx|rounded|nearest|decimal|exactly)|\\approx|=|^not ")
_VALUE = re.compile(r"[\d\\]")
_NUMBER_WITH_UNIT = re.compile(r"[\d.,/]+ (?P<unit>[a-z]+?)s?")
_UNIT_AROUND = re.compile(r"^¤| [a-z ]+$")
_OPERATOR = re.compile(r"[-+] |[=<>/^]|\\cdot")
_SHORT_LEAD = re.compile(r"\b(?:so|is|it|in|us|rs)\b", re.IGNORECASE)


def without_commentary(text: str) -> str:
    """Remove a sentence's subject, reason or aside. An aside that offers another value becomes an alternative."""
    if " " not in text:
        return text
    text = _CONCLUSION.sub("", text)
    subject = _SUBJECT.match(text)
    if subject and not _DENIES.search(subject[0]):
        text = text[subject.end() :]
    head, _, aside = text[:-1].rpartition(" (")
    if head and not head.endswith((",", ";", " or", " and")) and closing(text, len(head) + 1) == len(text) - 1:
        if _DOUBTS.search(aside) or _ALTERNATIVE.search(aside):
            return f"{head} or {aside.removeprefix('or ')}"
        if not re.search(r"\d", aside) and (WORD.search(aside) or aside == "cm"):
            # A single word may be the unit.
            text = f"{head} {aside}" if " " not in aside or _DENIES.search(aside) else head
        elif _REMARK.search(aside) or len(WORD.findall(aside)) > 1 or _restates(aside, head):
            text = head
    reason = _REASON.search(text)
    if reason and not _DOUBTS.search(text, reason.start()):
        head = text[: reason.start()]
        # In "The trains meet after 3 hours", the value is still to come.
        text = head if _VALUE.search(head) or head.count(" ") < 2 or "after" not in reason[0] else text
    return text.removesuffix(" is the answer")


def without_context(text: str) -> str:
    """Remove the numbers that only repeat the problem, and a closing description, where a value remains."""
    if " " not in text:
        return text
    shorter = _KNOWN_COUNT.sub(r"\1", text)
    value = _VALUE.search(shorter)
    if value:
        # In "They finish in 5 hours", the first number is the answer. Only an opening phrase comes before the answer.
        start = 0 if _CIRCUMSTANCE.match(shorter) else value.end()
        shorter = _CIRCUMSTANCE.sub(lambda phrase: phrase[0] if phrase.start() < start else "", shorter).lstrip(", ")
    if _VALUE.search(shorter):
        text = shorter
    description = _DESCRIPTION.search(text)
    if not description or not _VALUE.search(text, 0, description.start()):
        return text
    words = description[0]
    # After an article, the words name the value and do nothing to it.
    changes = _DENIES if description["article"] else CHANGES_VALUE
    if changes.search(words) or _ALTERNATIVE.search(words) or _VAGUE.search(words):
        return text
    return text[: description.start()]


def is_lead_in(line: str) -> bool:
    """Whether a line such as "The total cost is:" holds no value itself, and announces one without qualifying it."""
    if not line.endswith((":", " is", " are", " equals")) or _DENIES.search(line) or not line[0].isalpha():
        return False
    verb = _UP_TO_VERB.match(line.removesuffix(":"))
    predicate = line[verb.end() :] if verb else _CIRCUMSTANCE.sub("", _KNOWN_COUNT.sub("", line))
    return not (_VALUE.search(predicate) or CHANGES_VALUE.search(predicate) or _RELATIVE.search(predicate))


def _restates(aside: str, head: str) -> bool:
    """Whether an aside gives the same value, or a value in another unit."""
    first, second = _NUMBER_WITH_UNIT.fullmatch(head), _NUMBER_WITH_UNIT.fullmatch(aside)
    if first and second:
        return first["unit"] != second["unit"]
    value = evaluate(aside)
    return value is not None and value == evaluate(_UNIT_AROUND.sub("", head).replace("%", "/100"))


def without_lead(text: str) -> str:
    """Remove the words before the value in a sentence such as "She sold 72 clips"."""
    lead = _LEAD.match(text)
    if not lead or _DENIES.search(lead[0]):
        return text
    verb = _UP_TO_VERB.match(lead[0])
    predicate = lead[0][verb.end() :] if verb else lead[0]
    rest = text[lead.end() :]
    if not _VALUE.search(rest):
        # With no numeral to mark where the value starts, only a verb can.
        return text[verb.end() :].strip() if verb else re.sub("^[Oo]n (?=[A-Z])", "", text)
    if CHANGES_VALUE.search(predicate) or _RELATIVE.search(predicate) or _OPERATOR.match(rest):
        return text
    return rest if WORD.search(lead[0]) or _SHORT_LEAD.search(lead[0]) else text


def with_numeral(text: str) -> str:
    """Write in digits a number under a hundred that is spelled out at the start of the text."""
    spelled = _SPELLED_NUMBER.match(text)
    if not spelled:
        return text
    number = sum(_NUMBER_WORDS[word.lower()] for word in spelled.groups() if word)
    return f"{number}{text[spelled.end() :]}"
