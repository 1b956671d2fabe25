"""Take one answer from a response, without seeing the gold, in time linear in the response's length.

So no response is right for two unequal numbers, and a hedge cannot earn more than a plain guess.
"""

import re

from anabranch.grading.markers import find_markers, first_hint
from anabranch.grading.notation import MAX_LENGTH, normalize, squeeze
from anabranch.grading.options import as_option
from anabranch.grading.sentences import restates, value_in, with_neighbours
from anabranch.grading.visible import CONTROL_TOKEN, visible_text

_NUMBER = r"[-−*• $]{0,4}\d[\d,./]*+[$*%]{0,3}"
# Most responses end in this way, and need none of the slower reading.
_PLAIN_ENDING = re.compile(r"(?:Final Answer:|####|A:) (\$?-?\d++(?:[,.]\d++)*+)\.?\s*+\Z")
_BARE_ANSWER = re.compile(rf"{_NUMBER}|[*(]*[A-J][*).]*")
# A heading that opens a new question or turn, such as "### Next question 2:".
_HEADING = r"""[ #*\[]{0,9}+(?=[A-Z问题u])(?:[A-Z][a-z-]++[ ](?=[QqPp]))?
    (?:Q|(?i:question|problem|exercise|example|instruction|task|input|human|user)|问题|题目)
    (?:[ ]?\#?\d+[*\]]*[:.)\n]|[*\]]*[:：\n])"""
_NEW_TURN = re.compile(rf"{CONTROL_TOKEN.pattern}|\n{_HEADING}|\.(?!u){_HEADING}", re.VERBOSE)
_FORMATTING = r"(?:[\s$*}]|\\[][()]|\\q?quad|\\text\{){0,40}+"
# The first two forms are line breaks in the middle of a sentence, which are found so that they are passed over.
_BREAK = re.compile(
    rf"""(?=[\n.。!?:,=\\aio])(?:
    (?:\b(?:or|and|is|are)|[:,=]|\\\\|\\begin\{{[\w*}}{{]{{1,20}}) (?!\s{{1,9}}\d+[.)][ ]){_FORMATTING}
    | \n{_FORMATTING}(?:(?:or|and)\b|=|\\end){_FORMATTING}
    | (?P<end>\n|。
        | (?<!\b[MD]r)(?<!\bMrs)(?<!\b[MR]s)(?<!\.[a-z])(?<!\.)(?<!approx)\.[*_$"]{{0,2}}(?:\\[])])?[ ]
          (?!(?<=[a-z]\.[ ])(?<![a-z]{{4}}\.[ ])[a-z\d]|or\b)          # "sq. ft." goes on.
        | [!?][*_$]{{0,2}}[ ](?![^A-Z])))""",
    re.VERBOSE,
)
_BULLET = r" *+(?:[-*•]|\(?[A-J][).]) .++"
_COLUMN = re.compile(rf"^(?:{_BULLET}|{_NUMBER})(?:\n(?:{_BULLET}|{_NUMBER}$))++", re.MULTILINE)
_ITEM = re.compile(r"^(?: *[-*•] )?(.+)", re.MULTILINE)
_LEADING_NUMBER = re.compile(rf"{_NUMBER}(?=(?<=,) |;| or\b)")
# A box that holds only a part of the answer, as in "x > \boxed{58}" and "Final Answer: 57, \boxed{58}", is written \0.
_OPERATOR = r"(?:[-+/^<>≠≤≥×]|\\(?:times|cdot|div|pm|neq?|[lg]eq?|[lg]t)\b|\}\{)"
_PARTIAL_BOX = re.compile(
    rf"(?:(?:\b[a-z]|[\d}})]) ?(?!- ){_OPERATOR} ?|(?<![-\w*])-\$?|(?:frac|sqrt)\{{)\0(?![^$]*=)"
    rf"|\0 ?(?:{_OPERATOR} ?\{{?\d|\\pi|\\sqrt)(?![^$]*=)|nswer\W*?:(?=.*\d)(?!.*(?:=|(?<![\\a-z])[a-z]{{3}}|approx))"
)
_JOINT = re.compile(r"(?:\W|\\[a-z]+|\b(?:and|or|[a-z]{1,9} and the \w+ is|\w(?:_\w)? ?=))*+")
_ASKED_SCALE = re.compile(r" (?:many|in) (dozen|hundred|thousand|[mb]illion)s?\b")
_LETTER = re.compile(r"(?:\\\w+\{)?\(?[A-J]\)?\}?")
_BOLD_VALUE = re.compile(r"(?:^|\*\*)[\\$(]*\d[^*]*(?<! )\*\*|\*\*[\\$(]*\d[^*]*$")
_NEAR = 120
_MAX_MARKERS = 64


def extract(response: str, problem: str | None = None, *, whole: bool = False) -> str | None:
    """Return the answer of the last marker outside blocks and thinking, or None if the response marks none.

    A sentence is narrowed to its value, with the help of the `problem`'s text. With `whole`, it is left as it stands.
    """
    text = visible_text(response)
    first = first_hint(text)
    if plain := _PLAIN_ENDING.match(text, text.rfind("\n", 0, first) + 1):
        return (problem and not whole and as_option(plain[1], problem)) or plain[1]
    ending = text[max(0, first - _NEAR) :]
    # An answer ends the response at the next turn, but a control token may also stand between a label and its answer.
    turns = dict.fromkeys([*_NEW_TURN.split(ending), CONTROL_TOKEN.sub(" ", ending)])
    marked = next(filter(None, (final_answer(turn, units=not whole) for turn in turns)), None)
    if marked is None:
        marked = CONTROL_TOKEN.sub(" ", text).strip()
        if not (_BARE_ANSWER.fullmatch(marked) or as_option(marked, problem or "", marked=False)):
            return None
    if whole or len(marked) > MAX_LENGTH:
        return marked
    answer = _narrowed(marked, problem or "") if " " in marked or not marked.isascii() else marked
    return (problem and (as_option(marked, problem) or as_option(answer, problem))) or answer


def _narrowed(marked: str, problem: str) -> str:
    """Return the value that a marked answer gives. The answer stays as it was written if it holds no other digits."""
    text = normalize(marked)
    # Numbers outside a bold value count no more than those of the problem.
    value = value_in(text, f"{problem} {_BOLD_VALUE.sub(' ', marked)}" if "**" in marked else problem)
    is_all = not re.search(r"\d", text.removeprefix(value))
    # Where the problem asks for dozens, "7 dozen" is 7. Where it asks for m + n, that is a name.
    if (asked := _ASKED_SCALE.search(problem)) and f" {asked[1]}" in value:
        value, is_all = re.sub(f" {asked[1]}s?", "", value), False
    name, _, result = value.partition("=")
    if result and re.search(rf"(?<![-+=\d]){re.escape(squeeze(name))}\$?(?:\\\))?[.?]\s*$", squeeze(problem)):
        value, is_all = result.strip(), False
    return marked if is_all else value.replace("¤", "$")


def final_answer(text: str, *, units: bool = False, trusted: bool = False) -> str | None:
    """Return the last marker's answer, joined to the other values that its sentence marks.

    `units` adds the unit that follows a box. A `trusted` solution does not hedge, so only a list is joined in it.
    """
    text = text.rstrip("*_ \t\n")
    markers = find_markers(text)
    if not markers:
        return None
    *earlier, last = markers
    after = _first_sentence(text[last.end :])
    answer = last.content or _trim(after)
    if text.startswith("<", last.start):
        answer = final_answer(answer) or _trim(answer)
    start = first_box = last.start
    for marker in reversed(earlier[-_MAX_MARKERS:]):
        gap = text[marker.end : start]
        if _first_sentence(gap) != gap or (trusted and not _JOINT.fullmatch(gap)):
            break
        other = marker.content or ((number := _LEADING_NUMBER.match(gap)) and number[0].strip(", "))
        # A letter and a value are no rivals, since the letter names the option that has the value.
        is_rival = other and bool(_LETTER.fullmatch(other)) == bool(_LETTER.fullmatch(answer))
        if other and is_rival and other not in answer.split(", ") and not restates(other, answer):
            answer = other + (" or " if re.search(r"\bor\b", gap) else ", ") + answer
        start, first_box = marker.start, marker.start if marker.content else first_box
    if trusted or last.content is None:
        return answer or None
    before = text[max(0, first_box - _NEAR) : first_box]
    before = before[max((found.end() for found in _BREAK.finditer(before) if found["end"]), default=0) :]
    if _PARTIAL_BOX.search(f"{before}\0{after[:_NEAR]}"):
        return _trim(before.rpartition(":")[2] + (f"({answer})" if re.search("[-+ ]", answer) else answer) + after)
    return with_neighbours(before, answer, after[:_NEAR], units)


def _first_sentence(text: str) -> str:
    """A column of numbers or bullets is one sentence, and the full stop after an option's letter ends none."""
    text = _COLUMN.sub(lambda column: ", ".join(dict.fromkeys(map(_trim, _ITEM.findall(column[0])))), text)
    start = 2 if text[1:3] == ". " and "A" <= text[0] <= "J" else 0
    return text[: next((found.start() for found in _BREAK.finditer(text, start) if found["end"]), None)]


def _trim(answer: str) -> str:
    """Remove the Markdown and the full stop around an answer."""
    answer = answer.strip("*_` \t\n")
    if answer.endswith("}") and answer.count("}") > answer.count("{"):
        answer = answer[:-1]
    return answer if answer.endswith("...") else answer.rstrip("*_`.。 \t\n")
