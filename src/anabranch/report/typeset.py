"""Turns a model's words into HTML, and their LaTeX into MathML. Nothing in them can become markup of its own."""

import html
import re
from functools import lru_cache
from xml.etree.ElementTree import Element

from markupsafe import Markup

# Control characters, those that turn the direction of text, and halves of surrogate pairs.
_HIDDEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_INSIDE_DOLLARS = r"(?:[^$\\\n]|\\.){1,500}?"
_MATHS = re.compile(
    r"\$\$(?P<dollars>[^$]{1,2000})\$\$"
    r"|\\\[(?P<brackets>[\s\S]{1,2000}?)\\\]"
    r"|(?P<environment>\\begin\{(?P<name>align\*?|equation\*?)\}[\s\S]{1,2000}?\\end\{(?P=name)\})"
    r"|\\\((?P<round>.{1,500}?)\\\)"
    # Prices are not maths: in "$5 and $6" the second sign has a space before it and a digit after it.
    rf"|(?<!\\)\$(?=\S)(?P<tight>{_INSIDE_DOLLARS})(?<=\S)\$(?!\d)"
    rf"|(?<![\\\d])\$ (?![\d,.]+ [a-z]{{2}})(?P<spaced>{_INSIDE_DOLLARS}) \$(?! ?\d)"
    r"|(?P<boxed>\\boxed\{(?:[^{}\n]|\{(?:[^{}\n]|\{[^{}\n]*\})*\}){1,500}\})"
)
_DISPLAYED = ("dollars", "brackets", "environment")
_DEFINITION = re.compile(r"\\(?:(?:re)?new|provide|def|let|Declare)")  # Macros can expand without bound.
_ELEMENTS = re.compile(
    "math|m(?:[ino]|row|text|space|style|frac|sqrt|root|sub|sup|subsup|under|over|underover|table|tr|td|enclose|padded"
    "|phantom)"
)
_ATTRIBUTES = re.compile(
    "display|displaystyle|scriptlevel|mathvariant|stretchy|fence|form|accent|movablelimits|linethickness|columnalign"
    "|notation|minsize|maxsize|lspace|rspace|width"
)
_ARGUMENTS = {"mfrac": 2, "mroot": 2, "msub": 2, "msup": 2, "msubsup": 3}
_PLAIN_VALUE = re.compile(r"[a-z -]{1,40}|-?\d(?:\.\d+)?[a-z]{0,2}")


def visible(text: str) -> str:
    """The text with terminal escapes and the like spelt out."""
    return _HIDDEN.sub(lambda match: ascii(match[0])[1:-1], text)


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}…"


def typeset(text: str) -> Markup:
    text = text.replace("\r\n", "\n").strip()
    pieces = []
    done = 0
    for match in _MATHS.finditer(text):
        kind = str(match.lastgroup)
        displayed = kind in _DISPLAYED
        formula = _formula(match[kind], displayed)
        if formula:
            start, end = match.span()
            if displayed:  # It has a line of its own, so the line breaks around it are not shown.
                start = done + len(text[done:start].rstrip())
                end += text.startswith("\n", end)
            source = html.escape(visible(text[start:end]))  # A search of the page reads this.
            pieces += [_escaped(text[done:start]), f'<math alttext="{source}"{formula.removeprefix("<math")}']
            done = end
    return Markup("".join([*pieces, _escaped(text[done:])]))


@lru_cache(maxsize=4096)
def _formula(latex: str, displayed: bool) -> str | None:
    """The formula as MathML, or None where its LaTeX is better shown as it was written."""
    from latex2mathml.converter import convert_to_element

    if not latex.strip() or _DEFINITION.search(latex) or _HIDDEN.search(latex):
        return None
    # The converter knows `aligned` by its other name, and drops what follows a bare per cent sign.
    latex = re.sub(r"(?<!\\)%", r"\\%", latex.replace("{aligned}", "{align*}"))
    try:
        return _rebuilt(convert_to_element(latex, display="block" if displayed else "inline"))
    except Exception:  # Bad LaTeX raises a dozen unrelated kinds.
        return None


def _rebuilt(element: Element) -> str:
    """The converter passes `\\text`, `\\href` and `\\style` through as they are, so only known parts are kept."""
    text = html.unescape(element.text or "")
    if not _ELEMENTS.fullmatch(element.tag) or (element.tag == "mi" and re.match(r"\\\w", text)):
        raise ValueError("unknown command")
    if len(element) != _ARGUMENTS.get(element.tag, len(element)):
        raise ValueError("missing argument")
    attributes = "".join(
        f' {name}="{value}"'
        for name, value in element.attrib.items()
        if _ATTRIBUTES.fullmatch(name) and _PLAIN_VALUE.fullmatch(value)
    )
    return f"<{element.tag}{attributes}>{_escaped(text)}{''.join(map(_rebuilt, element))}</{element.tag}>"


def _escaped(text: str) -> str:
    return html.escape(visible(text), quote=False)
