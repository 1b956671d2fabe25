"""Find the final answer of a response, in time linear in its length."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

_TAG = re.compile(r"<(/?)(Parallel|Path|Summary|(?i:think|thinking|thought))>")
_DEBRIS = re.compile(r"\r(?=\n)|\x00|\x1b\[[\d;]{0,12}m|</?(?:strong|em|br ?/?)>|</[bipu]>|<[bipu]>(?=\w)")
_BLOCKS = ("Parallel", "Path", "Summary")
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s{0,9}(?:(\{)|(-?[\w.]*\w))|\\.|[{}]", re.DOTALL)
_MARKER = re.compile(
    r"""(?P<tag><answer>)
    | (?P<label>(?:\bfinal[ _-]answers?|^[ \t>#*_-]{0,12}answers?|最终答案|答案)
        (?:[ ]\([^()\n]{1,30}\))?[*_} \t]{0,6}(?:[:：=]|[-–—][ ]|$))
    | (?P<hash>(?<!\#)\#{4}(?!\#))
    | (?P<phrase>(?:\b(?P<final>final[ ])?answer(?:[ ]to[ ][a-z ]{1,30}?)?[*_]{0,2}
        (?:[ ](?:is|would[ ]be|should[ ]be|must[ ]be)\b|s[ ]are\b|:)|答案[是为])[*_ ]{0,3}[:：]?)
    | (?P<letter>^[ \t]{0,8}(?-i:A):)""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_HINT = re.compile("nswer|NSWER|####|A:|答案")
_END_TAG = re.compile(r"</answer>", re.IGNORECASE)
_BLANK = re.compile(r"(?:\s|[*_]{2,}(?=\s)|[*_](?=\n)|\}|```\w*(?=\n))*+")
_DISPLAY = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$|[^\n]*?\\begin\{.*\\end\{\w+\*?\}[^\n]*", re.DOTALL)
_VALUE = re.compile(r"[\s*_`]*+(?:[-−+$€£(\[]|\.?\d|\\)")
_HEADING = re.compile(r"\s*\d+[.):][ *]+[A-Za-z]")
_BARE = re.compile(r"[-−*• $]{0,4}\d[\d,./]*+[$*%]{0,3}")
_SENTENCE_END = re.compile(r"(?<!\b[a-z]\.[a-z])(?<!\bsq)(?<!\bMrs)(?<!\b[MD]r)(?<!\bMs)[.!。][*_$]{0,2} +(?=[A-Z])")
_SECOND_THOUGHT = re.compile(
    r"""[$\\\])]*+(?:(?:[ ][a-z]++){1,2}(?=,?[ ]or\b))?[\s$*.,;(\\\])]*+
    (?P<doubt>(?:(?:but|(?:al)?though|however|no),?[ ])?
        (?:or|alternatively|maybe|perhaps|possibly|(?:wait|actually)(?=,?[ ]it)
            |(?:it|the[ ]answer)[ ](?:could|might|may))
        (?:,?[ ](?:it|it's|is|could|might|should|also|be|maybe|perhaps|possibly|rather|even|the|answer)\b){0,6}
        [ ,:$*\\(]{1,6}(?:-?\d|frac|sqrt)[^\n]*)""",
    re.IGNORECASE | re.VERBOSE,
)
_OTHER_CASE = re.compile(r"[$*.,; ]{1,6}(?P<doubt>(?:If|if|unless|Unless) [^\n.]{1,60}(?:then|it is|it's) \$?-?\d+)")
_CORRECTION = re.compile(r"\b(?:wait|actually|mistake|correction|corrected|oops|wrong|instead|sorry)\b", re.IGNORECASE)
_WORKING = re.compile(r"(?:Let|First|To|We|Step)\b")
_UNASSERTED = re.compile(r"(?:\b(?:if|whether|suppose|assume|doubt)|(?:not|n't) \w+)(?: that)? the $", re.IGNORECASE)
_DRESSING = re.compile(r"\\(?:text|mathrm|q?quad)|\\[][(),; ]|[$*{}]|\b[a-zA-Z](?:_\{?\w\}?)? ?=")
_OR = re.compile(
    r"\b(?:or|maybe|perhaps|possibly|alternatively|if|otherwise)\b|\b(?:could|might|may) (?:also )?be\b", re.I
)
_AND = re.compile(r"[\s,;/&-]*|(?: ?[a-z]+){0,2} ?(?:,|,? ?and)(?: the [a-z ]{1,24} is)?")
_BEFORE_BOX = re.compile(r"(?:\d[$)\\ ,]{1,5}or(?: [a-z]+){0,2}|(?:\bnot|n't|\bcannot)(?: be| equal(?: to)?)?) ?$")
_NEAR = 80
_MOST_JOINED = 64
_LONGEST_DISPLAY = 2000


class _Span(NamedTuple):
    kind: str
    start: int
    body: int
    end: int = -1
    """Known only for boxes and tags. The other kinds run to the end of a line."""


def extract(response: str) -> str | None:
    """The last answer that is marked as one, outside blocks and thinking. Hedges and all parts are kept in it."""
    text = _visible(_DEBRIS.sub("", response))
    return _last_answer(text) or (text.strip() if _BARE.fullmatch(text.strip()) else None)


def solution_answer(solution: str) -> str | None:
    """The final answer of a trusted solution, whose prose around the answer is never read as a hedge."""
    return _last_answer(_visible(_DEBRIS.sub("", solution)), hedges=False)


def _visible(response: str) -> str:
    kept: list[str] = []
    stack: list[str] = []
    opened: Counter[str] = Counter()
    position, thought = 0, False
    for tag in _TAG.finditer(response):
        if not stack:
            kept.append(response[position : tag.start()])
        position = tag.end()
        name = tag[2] if tag[2] in _BLOCKS else "think"
        if not tag[1]:
            if name != "think" or not opened[name]:
                stack.append(name)
                opened[name] += 1
        elif opened[name]:
            while (top := stack.pop()) != name:
                opened[top] -= 1
            opened[name] -= 1
        elif name == "think" and not thought:
            kept, stack, opened = [], [], Counter()
        thought = thought or name == "think"
    if not stack:
        kept.append(response[position:])
    return "\n".join(kept)


def _last_answer(text: str, hedges: bool = True) -> str | None:
    firm, loose = _markers(text)
    boxes = _boxes(text)
    if firm and firm[-1].kind == "tag" and not (boxes and boxes[-1].start > firm[-1].end):
        return _joined(text, firm, hedges)
    spans = boxes if boxes and not (firm and _outranks(text, firm[-1], boxes[-1])) else firm
    if loose and not spans:
        return _joined(text, [loose], hedges)
    answer = _joined(text, spans, hedges) if spans else None
    if loose and loose.start > spans[-1].body and _VALUE.match(text, loose.body):
        # Prose overrides a marked answer only where it corrects one, or the marker only headed the working.
        heading = spans[-1].kind == "label" and _WORKING.match(answer or "")
        if heading or _CORRECTION.search(text, spans[-1].body, loose.start):
            return _joined(text, [loose], hedges)
    return answer


def _outranks(text: str, marker: _Span, box: _Span) -> bool:
    """Whether the marker comes later, or the box is only a part of the value after it."""
    if marker.start > box.start:
        return True
    if marker.kind == "tag" or box.start - marker.body > _NEAR:
        return False
    around = text[marker.body : box.start] + text[box.end : _line_end(text, box.end, len(text))]
    return bool(re.search(r"\d|-\$*$", around)) and not re.search(r"[=\n]|(?<![\\a-z])[a-z]{3}|box|approx", around)


def _markers(text: str) -> tuple[list[_Span], _Span | None]:
    """The conventional markers that something follows, and the last phrase such as "the answer is"."""
    firm: list[_Span] = []
    loose = None
    text = text.rstrip("*_ \t\n")
    last_line = text.rfind("\n")
    end_tag: re.Match[str] | None = _END_TAG.search(text)
    for marker in _find_markers(text):
        span = _Span(marker.lastgroup or "", marker.start(), marker.end())
        if span.body == len(text):
            continue
        if span.kind == "phrase" and _UNASSERTED.search(text, max(0, span.start - _NEAR), span.start):
            continue
        value = _VALUE.match(text, span.body, span.body + _NEAR)
        if span.kind == "tag":
            if end_tag and end_tag.start() < span.body:
                end_tag = _END_TAG.search(text, span.body)
            if end_tag:
                firm.append(span._replace(end=end_tag.end()))
        elif firm and span.start < firm[-1].end:
            continue
        elif span.kind == "hash":
            if value and not _HEADING.match(text, span.body, span.body + _NEAR):
                firm.append(span)
            elif span.start > last_line:
                loose = loose or span
        elif span.kind == "letter":
            if span.start > last_line:
                firm.append(span)
        elif span.kind == "label" or (marker["final"] and value):
            firm.append(span)
        elif value or not loose or not _VALUE.match(text, loose.body, loose.body + _NEAR):
            loose = span
    return firm, loose


def _find_markers(text: str) -> Iterator[re.Match[str]]:
    """Nearly all lines hold no marker, and a cheap pattern skips them several times faster."""
    end = 0
    while hint := _HINT.search(text, end):
        end = _line_end(text, hint.end(), len(text))
        yield from _MARKER.finditer(text, text.rfind("\n", 0, hint.start()) + 1, end)


def _boxes(text: str) -> list[_Span]:
    """The outermost boxes that are closed and not empty."""
    if (first := text.find("box")) < 0:
        return []
    boxes: list[_Span] = []
    depth = start = body = 0
    for token in _BOX.finditer(text, max(0, first - len(r"\frame"))):
        if depth:
            depth += 1 if token[1] or token[0] == "{" else -1 if token[0] == "}" else 0
            if not depth and text[body : token.start()].strip():
                boxes.append(_Span("box", start, body, token.end()))
        elif token[1]:
            depth, start, body = 1, token.start(), token.end()
        elif token[2]:
            boxes.append(_Span("bare box", token.start(), token.start(2), token.end()))
    # A box that is cut short is the final answer, and it cannot be read.
    return [] if depth else boxes


def _joined(text: str, spans: list[_Span], hedges: bool) -> str | None:
    """The last span's answer, with those that are offered alongside it."""
    last = spans[-1]
    answer, end = _content(text, last, len(text))
    if not answer:
        return None
    parts, first = [answer], last
    for span in reversed(spans[-_MOST_JOINED:-1]):
        earlier, earlier_end = _content(text, span, first.start)
        if span.kind != last.kind or first.start - earlier_end > _NEAR or not earlier:
            break
        gap = " ".join(_DRESSING.sub(" ", text[earlier_end : first.start]).split())
        if _CORRECTION.search(gap) or not (_OR.search(gap) or _AND.fullmatch(gap)):
            break
        if earlier not in parts:
            parts[:0] = [earlier, " or " if _OR.search(gap) else ", "]
        first = span
    if not hedges:
        return "".join(parts)
    if "box" in last.kind:
        before = text[max(0, first.start - _NEAR) : first.start].rstrip("$\\([* ").rpartition("\n")[2]
        if qualifier := _BEFORE_BOX.search(before):
            parts.insert(0, re.sub(r"\\\)|\$", "", before[before.rfind(" ", 0, qualifier.start() + 1) + 1 :]) + " ")
    if doubt := _SECOND_THOUGHT.match(text, end) or _OTHER_CASE.match(text, end):
        parts.append(" or " + re.sub(r"^\W*(?:or\b)?", "", doubt["doubt"], flags=re.IGNORECASE).strip(" .)"))
    return "".join(parts)


def _content(text: str, span: _Span, limit: int) -> tuple[str, int]:
    """What a span holds, and where that ends."""
    if span.kind == "tag":
        inside = text[span.body : span.end - len("</answer>")] if span.end <= limit else ""
        return _last_answer(inside) or _trim(inside), span.end
    if "box" in span.kind:
        return text[span.body : span.end - (span.kind == "box")].strip(), span.end
    blank = _BLANK.match(text, span.body, limit)
    start = blank.end() if blank else span.body
    end = _line_end(text, start, limit)
    reach = min(limit, start + _LONGEST_DISPLAY)
    line = text[start:end]
    unfinished = line.count("\\begin") > line.count("\\end") or line.count("$$") == 1 or line.startswith("\\[")
    if unfinished and (display := _DISPLAY.match(text, start, reach)):
        end = max(end, display.end())
    elif stop := _SENTENCE_END.search(text, start + 2 * line.startswith(tuple(f"{c}." for c in "ABCDE")), end):
        return _trim(text[start : stop.start()]), stop.start()
    parts = [_trim(text[start:end])]
    # A column of bare numbers is one answer with several parts.
    while end < limit and _BARE.fullmatch(line := text[end : (after := _line_end(text, end + 1, limit))].strip()):
        parts.append(line)
        end = after
    if len(parts) > 1:
        parts = [part.removeprefix("- ") for part in parts]
    return ", ".join(dict.fromkeys(parts)), end


def _line_end(text: str, start: int, limit: int) -> int:
    end = text.find("\n", start, limit)
    return limit if end < 0 else end


def _trim(answer: str) -> str:
    """Without Markdown, an end token and a full stop around it."""
    answer = answer.partition("<|")[0].removesuffix("</s>").strip("*_` \t\n")
    if answer.endswith("}") and answer.count("}") > answer.count("{"):
        answer = answer[:-1]
    return answer if answer.endswith("...") else answer.rstrip("*_`.。 \t\n")
