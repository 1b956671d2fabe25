"""Compare two expressions or relations with SymPy and math-verify. Only worker processes import this."""

import random
import re
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import verify
from sympy.core.cache import clear_cache
from sympy.core.evalf import PrecisionExhausted, mp
from sympy.core.parameters import global_parameters
from sympy.parsing import sympy_parser

_NUMERAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_POINTS = 6
_DIGITS = 1000


def prepare() -> None:
    """Take `eval` out of SymPy, and pay for the parser's slow first use before any deadline runs."""
    sympy_parser.parse_expr = _numeral
    sympy_parser.eval_expr = _numeral
    if not equal(r"\frac{\sqrt{12}}{2}+(x+1)^{2}", r"\sqrt{3}+x^{2}+2x+1"):
        raise RuntimeError("SymPy or its LaTeX parser does not behave as expected")


def reset() -> None:
    """Undo what an interrupted computation may have left."""
    clear_cache()
    global_parameters.evaluate = True
    mp.prec = 53


def equal(answer: str, gold: str) -> bool:
    try:
        ours, theirs = _read(answer), _read(gold)
        if isinstance(ours, sympy.Expr) and isinstance(theirs, sympy.Expr):
            return not ours.has(sympy.zoo, sympy.nan) and (ours == theirs or _vanishes(ours - theirs))
        if isinstance(ours, sympy.Rel) and isinstance(theirs, sympy.Rel):
            return _same_relation(ours, theirs)
        # Otherwise math-verify would take one side of a relation for the whole.
        if isinstance(ours, sympy.Expr) or isinstance(theirs, sympy.Expr):
            return False
        return bool(verify(theirs, ours, float_rounding=_DIGITS, numeric_precision=_DIGITS, timeout_seconds=None))
    except MemoryError:
        raise
    except Exception:
        # The parser raises plain `Exception` for what it cannot read.
        return False


def _numeral(text: str, *_: Any, **__: Any) -> Any:
    """Stand in for SymPy's string parser. Decimals become exact, so no rounding can make two values equal."""
    if not _NUMERAL.fullmatch(text):
        raise ValueError("only numerals are read from strings")
    return sympy.Rational(text)


def _read(latex: str) -> Any:
    latex = latex.replace("°", r"^\circ").replace("<=", r"\le ").replace(">=", r"\ge ")
    settings = ConversionConfig(lowercase_symbols=False, interpret_as_mixed_fractions=False)
    value = latex2sympy(latex, convert_degrees=True, normalization_config=None, conversion_config=settings)
    return value.xreplace({symbol: sympy.I for symbol in value.free_symbols if symbol.name == "i"})


def _vanishes(difference: Any) -> bool:
    """Whether an expression is zero, exactly or to `_DIGITS` digits at each of several points."""
    difference = difference.doit()
    symbols = sorted(difference.free_symbols, key=str)
    draw = random.Random(0)
    for point in range(_POINTS if symbols else 1):
        value = difference.xreplace({symbol: _sample(point, draw) for symbol in symbols})
        if value == 0:
            continue
        if not value.is_number or value.has(sympy.nan, sympy.zoo):
            return bool(sympy.simplify(difference) == 0)
        try:
            if value.evalf(15, maxn=_DIGITS, strict=True) != 0:
                return False
        except PrecisionExhausted:
            # The cancellation may be in one term only, so the whole must be tiny too.
            if abs(value.evalf(15, maxn=_DIGITS)) > sympy.Rational(1, 10 ** (_DIGITS // 4)):
                return False
    return True


def _sample(point: int, draw: random.Random) -> Any:
    """Values are positive at the first point, negative at the second and mixed after that, so that |x| is not x."""
    sign = (1, -1)[point] if point < 2 else draw.choice((1, -1))
    return sympy.Rational(sign * draw.randrange(1009, 1009 * 3 ** (point + 1)), 2003)


def _same_relation(ours: Any, theirs: Any) -> bool:
    """Whether one is a multiple of the other, and for inequalities a positive one."""
    ours, theirs = (each.reversed if ">" in each.rel_op else each for each in (ours, theirs))
    if ours.rel_op != theirs.rel_op:
        return False
    ratio = sympy.simplify(((ours.lhs - ours.rhs) / (theirs.lhs - theirs.rhs)).doit())
    if not (ratio.is_number and ratio.is_finite and ratio != 0):
        return False
    return ours.rel_op in ("==", "!=") or bool(ratio.is_positive)
