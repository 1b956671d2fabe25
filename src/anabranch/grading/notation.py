"""Bring Markdown, Unicode, plain-text maths and the dialects of LaTeX to one spelling."""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache

_Replacement = str | Callable[[re.Match[str]], str]

MAX_LENGTH = 1000
"""Longer answers are not normalized, so that the work on any answer is bounded."""
FUNCTIONS = "arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec|csc|log|ln|exp"
# A word has three or more letters and a vowel. Other runs of letters, such as "xyz", are products of variables.
WORD = re.compile(r"(?<![a-zA-Z\\])(?!abc|bcd|xyz)(?=[a-zA-Z]*(?:[aeiouAEIOU]|[b-v]y[b-v]|[b-v]{2}y))[a-zA-Z]{3,}+")
VARIABLE_LETTER = re.compile(r"(?<![a-zA-Z\\])[a-zA-Z]")
_SHORT_WORDS = "a[nst]|[bm][ey]|[dgnst]o|[hw]e|i[fnst]|o[fnr]|u[ps]"
PROSE = re.compile(rf"{WORD.pattern}|\b(?:{_SHORT_WORDS}|[A-Z][a-z]+)\b|[\u4e00-\u9fff]")
_SMALL = "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|thirteen|fourteen|fifteen|sixteen"
_SMALL += "|seventeen|eighteen|nineteen"
_TENS = "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
_NUMBER_WORDS = dict(zip(f"{_SMALL}|{_TENS}".split("|"), (*range(20), *range(20, 100, 10)), strict=True))
SPELLED_NUMBER = re.compile(rf"(?:(?:{_TENS})[ -](?=\w))?(?:{_SMALL}|{_TENS})(?![\w-])", re.IGNORECASE | re.ASCII)

# fmt: off
_SYMBOLS = str.maketrans({
    "−": "-", "–": "-", "‐": "-", "‑": "-", "—": " — ", "×": r"\cdot ", "·": r"\cdot ", "⋅": r"\cdot ", "∗": "*",
    "÷": "/", "⁄": "/", "∕": "/", "π": r"\pi ", "∞": r"\infty ", "√": r"\sqrt ", "∛": r"\sqrt[3]", "±": r"\pm ",
    "∓": r"\mp ", "≤": "<=", "≥": ">=", "≠": r"\neq ", "≈": r"\approx ", "∪": r"\cup ", "∩": r"\cap ", "∈": r"\in ",
    "∅": r"\emptyset ", "ℝ": r"\mathbb{R}", "º": "°", "˚": "°", "⟨": r"\langle ", "⟩": r"\rangle ", "α": r"\alpha ",
    "β": r"\beta ", "θ": r"\theta ", "λ": r"\lambda ", "’": "'", "“": "", "”": "", "、": ",", "。": ".", "`": "",
    "⌊": r"\lfloor ", "⌋": r"\rfloor ", "⌈": r"\lceil ", "⌉": r"\rceil ",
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
# Functions as a program spells them, with #1 and #2 for their arguments.
_CALLS = {
    "abs": "|#1|", "cbrt": r"\sqrt[3]{#1}", "root": r"\sqrt[#2]{#1}", "pow": "(#1)^{#2}", "log": r"\log_{#2}(#1)",
    "floor": r"\lfloor #1\rfloor ", "ceil": r"\lceil #1\rceil ", "ceiling": r"\lceil #1\rceil ", "factorial": "(#1)!",
    "binomial": r"\binom{#1}{#2}", "binom": r"\binom{#1}{#2}", "comb": r"\binom{#1}{#2}", "gcd": r"\gcd(#1,#2)",
    "asin": r"\arcsin(#1)", "acos": r"\arccos(#1)", "atan": r"\arctan(#1)", "max": r"\max(#1,#2)",
    "min": r"\min(#1,#2)", "lcm": r"\lcm(#1,#2)",
}
# fmt: on
_BASES = _NUMBER_WORDS | {"binary": 2, "octal": 8, "decimal": 10, "hex": 16, "hexadecimal": 16}
_CALL = re.compile(rf"(?<![a-z\\])({'|'.join(_CALLS)})\(", re.IGNORECASE | re.ASCII)
_COMMAND = re.compile(r"\\([a-zA-Z]+|.)")
# Commands that only change how their argument looks. Those in the group set text, which needs spaces around it.
_WRAPPER = re.compile(
    r"\\(?:(text(?:rm|normal|it|sf|tt|up)?|mbox|mathrm|operatorname)|boxed|fbox|textbf|math(?:bf|it|sf)|boldsymbol|bm"
    r"|underline|emph) ?\{"
)
_CURRENCY_DOLLAR = re.compile(r"(?<!\\)\$(?= ?-?[\d.])")
# LaTeX's marks between thousands, colours, a program's module names and emoji.
_DECORATION = re.compile(
    r"(?<=\d)(?:,\\! ?|\{,\}|\\,)(?=\d{3}(?!\d))|\\(?:text)?color\{\w+\}|\b(?:math|np|sympy)\.(?=[a-z])"
    r"|[\u2600-\u27bf\U0001f300-\U0001faff]"
)

_ARGUMENT = r"(?:\\[a-zA-Z]+|[^\s{}\\])"
_BARE_ARGUMENT = re.compile(rf"(\\sqrt(?:\[\w+\])?+|\^|_) ?(-?\d+(?:\.\d+)?|-?(?!\\sqrt|\\frac){_ARGUMENT})")
_SPACE_AT_BRACE = re.compile(r"(?<=\\frac) |(?<=\\sqrt) |(?<=\{) | (?=[{}])")
_ROUND_ARGUMENT = re.compile(r"(\\sqrt(?:\[\w+\])?|\^|_) ?\(")
_FRACTION = re.compile(r"\\(?:frac|binom) ?")
_ONE_ARGUMENT = re.compile(rf" ?({_ARGUMENT}) ?")
_DEPTH_CHANGE = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


@lru_cache(4096)
def normalize(answer: str) -> str:
    """Return the answer in plain LaTeX. The result has `¤` for the dollar sign, and plain `°`, `%`, `<=` and `>=`."""
    text = _plain_characters(answer)
    if text.count("$") % 2:
        text = _CURRENCY_DOLLAR.sub("¤", text, count=1)
    text = _DECORATION.sub("", text)
    text = _COMMAND.sub(lambda command: _COMMANDS.get(command[1], command[0]), text).replace("$", "")
    while wrapper := _WRAPPER.search(text):
        end = closing(text, wrapper.end() - 1)
        space = " " if wrapper[1] else ""
        text = f"{text[: wrapper.start()]}{space}{text[wrapper.end() : end]}{space}{text[end + 1 :]}"
    text = _calls_as_latex(" ".join(text.split()))
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    text = _brace_arguments(text)
    for pattern, replacement in _NUMERALS:
        text = pattern.sub(replacement, text)
    return " ".join(text.split()).removesuffix(".").lstrip(" ,;").rstrip(" ,;\\")


def with_numeral(text: str) -> str:
    """Write in digits a number under a hundred that is spelled out at the start of the text."""
    if not (spelled := SPELLED_NUMBER.match(text)):
        return text
    return f"{sum(_NUMBER_WORDS[word] for word in re.split('[ -]', spelled[0].lower()))}{text[spelled.end() :]}"


def squeeze(text: str) -> str:
    """Remove the spaces that mean nothing, which are all but those between digits."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def closing(text: str, start: int) -> int:
    """Find where the bracket at `start` closes, or else the text's end. Any kind closes any other, as in intervals."""
    depth = 0
    for index in range(start, len(text)):
        depth += _DEPTH_CHANGE.get(text[index], 0)
        if not depth:
            return index
    return len(text)


def _plain_characters(text: str) -> str:
    if not text.isascii():
        # Compatibility forms would turn 2³ into 23 and 1½ into 11/2.
        text = re.sub(r"[⁰¹²³⁴-⁹⁺⁻ⁿ]+", r"^{\g<0>}", text)
        text = re.sub(r"[₀-₉₍₎]+", r"_{\g<0>}", text)
        text = re.sub(r"[¼-¾⅐-⅞]", r"\\frac{\g<0>}", text)
        text = unicodedata.normalize("NFKC", text.translate(_SYMBOLS))
        text = re.sub(r"(?<=\\frac\{)(\d)⁄", r"\1}{", text).translate(_SYMBOLS)
    return " ".join(text.replace("`", "").split())


def _calls_as_latex(text: str) -> str:
    # From the right, inner calls come first and no earlier position moves.
    for call in reversed(list(_CALL.finditer(text))):
        end = closing(text, call.end() - 1)
        latex = _CALLS[call[1].lower()]
        arguments = text[call.end() : end].split(",")
        if len(arguments) == latex.count("#") and "#" not in text:
            for number, argument in enumerate(arguments, 1):
                latex = latex.replace(f"#{number}", argument.strip())
            text = text[: call.start()] + latex + text[end + 1 :]
    return text


def _brace_arguments(text: str) -> str:
    r"""Put braces around every argument, as in `\sqrt(2)`, `2^10` and `\frac12`."""
    while opening := _ROUND_ARGUMENT.search(text):
        end = closing(text, opening.end() - 1)
        text = f"{text[: opening.end(1)]}{{{text[opening.end() : end]}}}{text[end + 1 :]}"
    text = _BARE_ARGUMENT.sub(r"\1{\2}", text)
    for command in reversed(list(_FRACTION.finditer(text))):
        position = command.end()
        for _ in range(2):
            if bare := _ONE_ARGUMENT.match(text, position):
                text = f"{text[:position]}{{{bare[1]}}}{text[bare.end(1) :]}"
            if text.startswith(" ", position):
                position += 1
            position = closing(text, position) + 1
    return _SPACE_AT_BRACE.sub("", text)


def _mixed_number(match: re.Match[str]) -> str:
    whole, top, bottom = (int(part) for part in match.groups() if part)
    if top >= bottom:
        # An improper fraction after a number is a factor.
        return rf"{whole}\cdot\frac{{{top}}}{{{bottom}}}"
    return rf"\frac{{{whole * bottom + top}}}{{{bottom}}}"


def _repeating_decimal(match: re.Match[str]) -> str:
    whole, fixed, period = match.groups()
    value = Fraction(f"0{whole}.{fixed}0") + Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(fixed))
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _base_subscript(match: re.Match[str]) -> str:
    digits = match["digits"].replace(" ", "")
    base = str(_BASES.get(match["base"], match["base"]))
    if base == "10" and digits.replace(".", "").isdigit():
        return digits
    # Letters are digits only above base ten, and a lone letter with a subscript is a variable.
    if base.isdigit() and int(base) > 10 and len(digits) > 1:
        digits = digits.upper()
    return f"{digits}_{{{base}}}"


def _compiled(*rules: tuple[str, _Replacement]) -> list[tuple[re.Pattern[str], _Replacement]]:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


# These patterns are applied in order. A comment at the end of a line shows what the pattern finds.
_SPELLINGS = _compiled(
    (r"(?<=[\w)])(?:\*\*| \*\* )(?=-?[\w(])(?![a-z]{2,}+(?<!pi)(?!\())", "^"),  # 2**3, but not **2**ml
    # Markdown emphasis, where the stars are not products.
    (r"\*\*|__|^[*_]|[*_]$|(?<= )\*(?=\w)(?!.*[\w)]\*[\w(])(?=.*\*)|(?<=\w)\*(?= [a-z]{2}|\.)", ""),
    (r"^\"(.*)\"$|^'(.*)'$|^<([^<>,]+)>$", r"\1\2\3"),  # quotes and <angle brackets>
    (r"^\](.+,.+[][])$", r"(\1"),  # ]1, 2]
    (r"^([(\[].+,.+)\[$", r"\1)"),  # [1, 2[
    (r"^\\\{ ?([a-z]) ?(?:\\in ?\\mathbb\{R\} ?)?(?:\\mid|\||:)(.*\1.*)\\\}$", r"\2"),  # {x | x > 2}
    (r"(?i)all real(?:s| numbers) except (?:[a-z] ?= ?)?", r"x \\neq "),
    (r"\*|(?<=[\w%]) x (?=¤?\d)|(?<=\d)x(?=\d)", r"\\cdot "),  # 2*3, 2 x 3
    (r"^~ ?(?=[\d¤])", r"\\approx "),  # ~5
    (r"~", " "),
    (r" ?\^ ?(?:\{ ?(?:\\circ|°) ?\}|\\circ|°)", "°"),  # degrees
    (r"\^\{ ?(st|nd|rd|th) ?\}", r"\1"),  # 4^{th}
    (r"\+/-", r"\\pm "),
    (r"(?<=[)\]]) ?U ?(?=[(\[])", r"\\cup "),  # (0,1) U (2,3)
    (r"(?<![a-zA-Z\\])log(\d+)(?=\()", r"\\log_{\1}"),  # log10(3)
    (r"\b(?:Pi\b|Sqrt(?=\())(?<!\\Pi)", lambda name: name[0].lower()),
    # Function names get their backslash, except where "sec" means seconds.
    (rf"(?<![a-zA-Z\\])(sqrt|pi|theta|{FUNCTIONS})(?![a-zA-Z])(?<!\d sec)(?<!\dsec)(?<!/sec)", r"\\\1"),
    (r"(?<=\d) ?sec(?= ?\(| [a-z]$)", r"\\sec"),
    (r"(?i)(?<![a-z\\])(?:infinity|inf|oo)\b", r"\\infty"),
    (r"(?<![\w})] )(?<![\w})])\+ ?(?=\\infty|\d)", ""),  # a leading plus
    (r"(?i)(?:^|(?<=is )|(?<== ))minus |\bnegative (?=[\d\\¤]|\w+$)", "-"),
    ("per cent", "percent"),
    (r"\\(begin|end) ?\{[pb]?matrix\}", r"\\\1{matrix}"),
    (r"\( ?\\begin\{array\}\{\w+\}(.*)\\end\{array\} ?\)", r"\\begin{matrix}\1\\end{matrix}"),
    (r"\[ ?\\begin\{array\}\{\w+\}(.*)\\end\{array\} ?\]", r"\\begin{matrix}\1\\end{matrix}"),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\{([^{}]+?) ?\\over(?![a-z]) ?([^{}]+)\}", r"\\frac{\1}{\2}"),  # {1 \over 2}
    (r"\{([^{}]+?) ?\\choose ?([^{}]+)\}|^(\w+) \\?choose (\w+)$", r"\\binom{\1\3}{\2\4}"),
    (r"^\\begin\{cases\}([^&]+)\\end\{cases\}$", lambda system: system[1].replace(r"\\", ",")),
    (r"(?i)(?<=\d) ?([ap])\. ?m\b\.?", r" \1m"),  # 7 p.m.
    (r"_ ?([a-z]{3,})\b", r"_{\1}"),  # 61_seven
)
_NUMERALS = _compiled(
    (r"(?<![\d.])(?<!\d )\d{1,3}(?: \d{3})+(?![\d/])", lambda digits: digits[0].replace(" ", "")),  # 1 250 000
    (r"(?<![\d.,])\d{1,3}(?:'\d{3})+(?!\d)", lambda digits: digits[0].replace("'", "")),  # 1'250
    (r"^¤?\d\d?(?:,\d\d)+,000$", lambda digits: digits[0].replace(",", "")),  # 1,00,000
    (r"(?<![\w./])(\d+)(?: ?\\frac\{(\d+)\}\{(\d+)\}|(?: | and )(\d+)/(\d+)(?![\d.^]))", _mixed_number),  # 2 3/4
    (r"(?<![\d.])(\d*)\.(\d*)\\(?:overline|bar) ?\{(\d+)\}", _repeating_decimal),
    (r"(?<![\w.])(\d+\.?\d*)[eE](?!\+\d(?!\d))\+?(-?\d+)(?![\w.])", r"\1\\cdot 10^{\2}"),  # 2.5e3
    # (61)_7, 61_{(7)} and 61_{base seven}.
    (r"(?:^|(?<=[=,])|(?<=^-))\(?(?P<digits>[\dA-Fa-f. ]+)\)?_\{\(?(?:base[ -]?)?(?P<base>\w+)\)?\}$", _base_subscript),
    # 61 in base 7, 61 (base seven) and 11 in binary.
    (
        r"\b(?P<digits>[\dA-F]+|[a-f]*\d[\da-f]*) \(?(?:(?:in )?base[ -]|in (?=bin|oct|dec|hex))"
        rf"(?P<base>\d+|{'|'.join(_BASES)})\b\)?",
        _base_subscript,
    ),
)
