"""Bring Markdown, Unicode, plain-text maths and the dialects of LaTeX to one spelling."""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction

FUNCTIONS = "arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec|csc|log|ln|exp"

# fmt: off
_SYMBOLS = str.maketrans({
    "−": "-", "–": "-", "‐": "-", "‑": "-", "—": " — ", "×": r"\cdot ", "·": r"\cdot ", "⋅": r"\cdot ", "∗": "*",
    "÷": "/", "⁄": "/", "∕": "/", "π": r"\pi ", "∞": r"\infty ", "√": r"\sqrt ", "∛": r"\sqrt[3]", "±": r"\pm ",
    "∓": r"\mp ", "≤": "<=", "≥": ">=", "≠": r"\neq ", "≈": r"\approx ", "∪": r"\cup ", "∩": r"\cap ", "∈": r"\in ",
    "∅": r"\emptyset ", "ℝ": r"\mathbb{R}", "º": "°", "˚": "°", "⟨": r"\langle ", "⟩": r"\rangle ", "α": r"\alpha ",
    "β": r"\beta ", "θ": r"\theta ", "λ": r"\lambda ", "’": "'", "“": "", "”": "", "、": ",", "。": ".", "`": "",
    "\u200b": "", "\ufeff": "", "\ufe0f": "", "∎": "",
})
_COMMANDS = {
    "dfrac": r"\frac", "tfrac": r"\frac", "cfrac": r"\frac", "dbinom": r"\binom", "tbinom": r"\binom",
    "times": r"\cdot", "ast": r"\cdot", "div": "/", "le": "<=", "leq": "<=", "leqslant": "<=", "ge": ">=",
    "geq": ">=", "geqslant": ">=", "lt": "<", "gt": ">", "ne": r"\neq", "varnothing": r"\emptyset",
    "lbrace": r"\{", "rbrace": r"\}", "lbrack": "[", "rbrack": "]", "lvert": "|", "rvert": "|", "vert": "|",
    "degree": "°", "textdegree": "°", "euro": "€", "pounds": "£", "textdollar": "¤", "quad": " ", "qquad": " ",
    "lor": " or ", "vee": " or ", "left": "", "right": "", "displaystyle": "", "textstyle": "", "big": "", "Big": "",
    "bigl": "", "bigr": "", "Bigl": "", "Bigr": "", "bigg": "", "bf": "", "rm": "", "checkmark": "",
    "$": "¤", "%": "%", "!": "", ",": " ", ";": " ", ":": " ", " ": " ", "(": "", ")": "", "[": "", "]": "",
}
# fmt: on
_COMMAND = re.compile(r"\\([a-zA-Z]+|.)")
_WRAPPER = re.compile(
    r"\\(?:(text(?:rm|normal|it|sf|tt|up)?|mbox|mathrm|operatorname)|boxed|fbox|textbf|math(?:bf|it|sf)|boldsymbol|bm"
    r"|underline|emph) ?\{"
)
_ARGUMENT = r"(?:\\[a-zA-Z]+|[^\s{}\\])"
_OPENING = re.compile(r"(\\sqrt(?:\[\w+\])?|\^) ?\(")
_FRACTION = re.compile(r"\\(?:frac|binom) ?")
_ONE_ARGUMENT = re.compile(rf" ?({_ARGUMENT}) ?")
_BASES = {"binary": 2, "two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "octal": 8}
_BASES |= {"nine": 9, "hexadecimal": 16}


def normalize(answer: str) -> str:
    """The same answer in plain LaTeX, with `¤` for the dollar sign, `°`, `%`, `<=` and `>=`."""
    text = _plain_characters(answer)
    if text.count("$") % 2:
        text = re.sub(r"(?<!\\)\$(?= ?-?[\d.])", "¤", text, count=1)
    text = re.sub(r"(?<=\d)(?:,\\! ?|\{,\}|\\,)(?=\d{3}(?!\d))", "", text)
    text = _COMMAND.sub(lambda command: _COMMANDS.get(command[1], command[0]), text).replace("$", "")
    text = re.sub(r"\\(?:text)?color\{\w+\}", "", text)
    while wrapper := _WRAPPER.search(text):
        end = closing(text, wrapper.end() - 1)
        space = " " if wrapper[1] else ""
        text = f"{text[: wrapper.start()]}{space}{text[wrapper.end() : end]}{space}{text[end + 1 :]}"
    text = " ".join(text.split())
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    text = _brace_arguments(text)
    for pattern, replacement in _NUMERALS:
        text = pattern.sub(replacement, text)
    return " ".join(text.split()).removesuffix(".").strip(" ,;")


def squeeze(text: str) -> str:
    """Without the spaces that mean nothing, which are all but those between digits."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def closing(text: str, start: int) -> int:
    """Where the bracket at `start` closes, or the text's length. Any kind closes any other, as in intervals."""
    depth = 0
    for index in range(start, len(text)):
        depth += (text[index] in "([{") - (text[index] in ")]}")
        if not depth:
            return index
    return len(text)


def _plain_characters(text: str) -> str:
    if not text.isascii():
        # Compatibility forms would turn 2³ into 23 and 1½ into 11/2.
        text = re.sub(r"[⁰¹²³⁴-⁹⁺⁻ⁿ]+", r"^{\g<0>}", text)
        text = re.sub(r"[₀-₉]+", r"_{\g<0>}", text)
        text = re.sub(r"[¼-¾⅐-⅞]", _vulgar_fraction, text)
        text = unicodedata.normalize("NFKC", text.translate(_SYMBOLS)).translate(_SYMBOLS)
        text = re.sub("[\u2600-\u27bf\U0001f300-\U0001faff]", "", text)
    return " ".join(text.replace("`", "").split())


def _vulgar_fraction(match: re.Match[str]) -> str:
    top, bottom = unicodedata.normalize("NFKC", match[0]).split("⁄")
    return rf"\frac{{{top}}}{{{bottom}}}"


def _brace_arguments(text: str) -> str:
    while opening := _OPENING.search(text):
        end = closing(text, opening.end() - 1)
        text = f"{text[: opening.end(1)]}{{{text[opening.end() : end]}}}{text[end + 1 :]}"
    text = re.sub(rf"(\\sqrt(?:\[\w+\])?+|\^|_) ?(-?\d+(?:\.\d+)?|-?(?!\\sqrt|\\frac){_ARGUMENT})", r"\1{\2}", text)
    for command in reversed(list(_FRACTION.finditer(text))):
        position = command.end()
        for _ in range(2):
            if bare := _ONE_ARGUMENT.match(text, position):
                text = f"{text[:position]}{{{bare[1]}}}{text[bare.end(1) :]}"
            position = closing(text, position + text.startswith(" ", position)) + 1
    return re.sub(r"(?<=\\frac) |(?<=\\sqrt) |(?<=\{) | (?=[{}])", "", text)


def _mixed(match: re.Match[str]) -> str:
    whole, top, bottom = (int(part) for part in match.groups() if part)
    # An improper fraction after a number is a factor.
    return (
        rf"\frac{{{whole * bottom + top}}}{{{bottom}}}" if top < bottom else rf"{whole}\cdot\frac{{{top}}}{{{bottom}}}"
    )


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, period = match.groups()
    value = Fraction(f"0{whole}.{fixed}0") + Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(fixed))
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _base(match: re.Match[str]) -> str:
    return f"{match[1]}_{{{_BASES.get(match[2], match[2])}}}"


_Replacement = str | Callable[[re.Match[str]], str]


def _compiled(*rules: tuple[str, _Replacement]) -> list[tuple[re.Pattern[str], _Replacement]]:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


_SPELLINGS = _compiled(
    (r"(?<=[\w)])(?:\*\*| \*\* )(?=-?[\w(])", "^"),
    (r"\*\*|__|^[*_]|[*_]$|(?<= )\*(?=\w)(?!.*[\w)]\*[\w(])(?=.*\*)|(?<=\w)\*(?= [a-z]{2}|\.)", ""),
    (r"^\"(.*)\"$|^'(.*)'$|^<([^<>,]+)>$", r"\1\2\3"),
    (r"^\](.+,.+[][])$", r"(\1"),
    (r"^([(\[].+,.+)\[$", r"\1)"),
    (r"^\\\{ ?([a-z]) ?(?:\\mid|\||:)(.*\1.*)\\\}$", r"\2"),
    (r"\*|(?<=\d) x (?=\d)|(?<=\d)x(?=10\^)", r"\\cdot "),
    (r"^~ ?(?=[\d¤])", r"\\approx "),
    (r"~", " "),
    (r" ?\^ ?(?:\{ ?(?:\\circ|°) ?\}|\\circ|°)", "°"),
    (r"\^\{ ?(st|nd|rd|th) ?\}", r"\1"),
    (r"\+/-", r"\\pm "),
    (r"(?<=[)\]]) ?U ?(?=[(\[])", r"\\cup "),
    (rf"(?<![a-zA-Z\\])(sqrt|pi|theta|{FUNCTIONS})(?![a-zA-Z])(?<!\d sec)(?<!\dsec)(?<!/sec)", r"\\\1"),
    (r"(?<=\d) ?sec(?= ?\(| [a-z]$)", r"\\sec"),
    (r"(?i)(?<![a-z\\])(?:infinity|inf|oo)\b", r"\\infty"),
    (r"(?<![\w})] )(?<![\w})])\+ ?(?=\\infty|\d)", ""),
    (r"(?i)(?:^|(?<=is )|(?<== ))(?:negative|minus) ", "-"),
    (r"\\(begin|end) ?\{[pb]?matrix\}", r"\\\1{matrix}"),
    (r"\( ?\\begin\{array\}\{\w+\}(.*)\\end\{array\} ?\)", r"\\begin{matrix}\1\\end{matrix}"),
    (r"\[ ?\\begin\{array\}\{\w+\}(.*)\\end\{array\} ?\]", r"\\begin{matrix}\1\\end{matrix}"),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\{([^{}]+?) ?\\over(?![a-z]) ?([^{}]+)\}", r"\\frac{\1}{\2}"),
    (r"(?i)(?<=\d) ?([ap])\. ?m\b\.?", r" \1m"),
    (r"_ ?([a-z]{3,})\b", r"_{\1}"),
)
_NUMERALS = _compiled(
    (r"(?<![\d.])(?<!\d )\d{1,3}(?: \d{3})+(?![\d/])", lambda digits: digits[0].replace(" ", "")),
    (r"(?<![\d.,])\d{1,3}(?:'\d{3})+(?!\d)", lambda digits: digits[0].replace("'", "")),
    (r"^¤?\d\d?(?:,\d\d)+,000$", lambda digits: digits[0].replace(",", "")),
    (r"(?<![\w./])(\d+)(?: ?\\frac\{(\d+)\}\{(\d+)\}|(?: | and )(\d+)/(\d+)(?![\d.^]))", _mixed),
    (r"(?<![\d.])(\d*)\.(\d*)\\(?:overline|bar) ?\{(\d+)\}", _repeating),
    (r"(?<![\w.])(\d+\.?\d*)[eE](?!\+\d(?!\d))\+?(-?\d+)(?![\w.])", r"\1\\cdot 10^{\2}"),
    (r"^\(?([\dA-F.]+)\)?_\{(\w+)\}$", _base),
    (rf"\b([\dA-F]+) \(?(?:in |(?=base))(?:base[ -])?((?<=base.)\d+|{'|'.join(_BASES)})\b\)?", _base),
)
