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
_SPELLED = re.compile(rf"(?:({'|'.join(_TENS)})[ -](?=\w))?({'|'.join(_NUMBER_WORDS)})(?![\w-])", re.IGNORECASE)

_DOUBT = (
    r"or|either|maybe|perhaps|possibly|might|(?-i:may)|could|unless|if|otherwise|alternatively|wrong|incorrect|false"
    r"|impossible|unlikely|doubt|unsure|actually|rather|instead|wait|although|though|but|however"
)
_NEGATION = r"not|no|never|neither|nor|cannot|\w+n't|except|excluding"
_OPERATION = (
    r"plus|minus|negative|squared|cubed|factorial|roots? of|power|divided|multiplied|divisible|twice|thrice|doubled?"
    r"|tripled?|halved|half(?!-)|halves|thirds?|fourths|quarters? of|fifths|sixths|sevenths|eighths|ninths|tenths"
    r"|hundredths|thousandths|mod|modulo|base|choose|repeating|recurring|reciprocal|at least|at most|between"
    r"|than(?! (?-i:[A-Z][a-z])| s?he\b| before)"
    rf"|up to|and (?:up|above|over|more|below|under)|hundreds?|thousands?|[mb]illions?"
    rf"|(?<!each )(?:{'|'.join(_NUMBER_WORDS)})"
)
CHANGES_VALUE = re.compile(rf"\b(?:{_DOUBT}|{_NEGATION}|{_OPERATION})\b", re.IGNORECASE)
_DOUBTS = re.compile(rf"\b(?:{_DOUBT})\b", re.IGNORECASE)
_DENIES = re.compile(rf"\b(?:{_DOUBT}|{_NEGATION})\b", re.IGNORECASE)
WORD = re.compile(r"(?<![a-zA-Z\\])(?!abc|bcd|xyz)(?=[a-zA-Z]*(?:[aeiouAEIOU]|[b-v]y[b-v]|[b-v]{2}y))[a-zA-Z]{3,}+")

_REASON = re.compile(
    r"(?:[,;:]? (?:because|since|which|as (?=[a-z]{2})|where|when|after|given that|i\.e\.)"
    r"| —| - (?=[a-z]{3,} )|, not |, so )"
)
_SUBJECT = re.compile(r"(?:The [a-z]{3}(?:(?! is |[,;=]).)*|[a-zA-Z]) is (?=[-¤(\d\\])")
_LEAD = re.compile(r"(?:(?:[A-Za-z][a-z']+|[A-Z]{2,3}|I|[Aa](?= [a-z]{3}))(?:[,:.]? |(?=[¤€£])))++")
_COPULA = re.compile(r".*(?:\b(?:is|are|was|were|be|equals?(?: to)?)\b|:)", re.IGNORECASE)
_RELATIVE = re.compile(
    r"\b(?:over|under|above|below|almost|nearly|beyond|within|from|roots?|any|every|all|times|"
    r"(?<!total )(?<!profit )(?<!cost )(?<!value )(?<!area )(?<!average )(?<!speed )(?<!sum )of)\W*$",
    re.IGNORECASE,
)
_CIRCUMSTANCE = re.compile(r"(?<!\b1)(?: in| for| during|(?<=[a-z]) over) (?:the |all )?\d+ [a-z]{3,}$")
_ALTERNATIVE = re.compile(r"\b(?:also|possible|guess|alternative|depending|other)\b|^[\d.]+ (?:with|includ|count|when)")
_REMARK = re.compile(r"\b(?:about|approx|rounded|nearest|decimal|exactly)|\\approx|=|^not ")


def without_commentary(text: str) -> str:
    """Without a sentence's subject, reason or aside. An aside that offers another value becomes an alternative."""
    if (subject := _SUBJECT.match(text)) and not _DENIES.search(subject[0]):
        text = text[subject.end() :]
    if (start := text.rfind(" (")) > 0 and closing(text, start + 1) == len(text) - 1:
        head, aside = text[:start], text[start + 2 : -1]
        if _DOUBTS.search(aside) or _ALTERNATIVE.search(aside):
            return f"{head} or {aside.removeprefix('or ')}"
        if not re.search(r"\d", aside) and (WORD.search(aside) or aside == "cm"):
            text = f"{head} {aside}" if " " not in aside or _DENIES.search(aside) else head
        elif _REMARK.search(aside) or len(WORD.findall(aside)) > 1 or _restates(aside, head):
            text = head
    if (reason := _REASON.search(text)) and not _DOUBTS.search(text, reason.start()):
        text = text[: reason.start()]
    return _CIRCUMSTANCE.sub("", text).removesuffix(" is the answer")


def _restates(aside: str, head: str) -> bool:
    """Whether an aside gives the same value, or a value in another unit."""
    units = [re.fullmatch(r"[\d.,/]+ ([a-z]+?)s?", part) for part in (aside, head)]
    if units[0] and units[1]:
        return units[0][1] != units[1][1]
    value = evaluate(aside)
    return value is not None and value == evaluate(re.sub(r"^¤| [a-z ]+$", "", head).replace("%", "/100"))


def without_lead(text: str) -> str:
    """From the value on, in a sentence such as "She sold 72 clips"."""
    lead = _LEAD.match(text)
    if not lead or _DENIES.search(lead[0]):
        return text
    copula = _COPULA.match(lead[0])
    predicate = lead[0][copula.end() if copula else 0 :]
    rest = text[lead.end() :]
    if not re.search(r"[\d\\]", rest):
        # With no numeral to mark where the value starts, only a verb can.
        return text[copula.end() :].strip() if copula else re.sub("^[Oo]n (?=[A-Z])", "", text)
    if CHANGES_VALUE.search(predicate) or _RELATIVE.search(predicate) or re.match(r"[-+] |[=<>/^]|\\cdot", rest):
        return text
    return rest if WORD.search(lead[0]) or re.search(r"(?i)\b(?:so|is|it|us|rs)\b", lead[0]) else text


def with_numeral(text: str) -> str:
    """With a number under a hundred that is spelled out at the start written in digits."""
    spelled = _SPELLED.match(text)
    if not spelled:
        return text
    return f"{sum(_NUMBER_WORDS[word.lower()] for word in spelled.groups() if word)}{text[spelled.end() :]}"
