"""Compare two expressions or relations with SymPy. Only worker processes import this."""

import importlib
import random
import re
from collections.abc import Iterator
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from sympy.core.cache import clear_cache
from sympy.core.evalf import PrecisionExhausted, mp
from sympy.core.parameters import global_parameters
from sympy.parsing import sympy_parser

from anabranch.grading.rules import Undecided

_NUMERAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+|/\d+)?")
_PIECEWISE = (sympy.Abs, sympy.floor, sympy.ceiling, sympy.Max, sympy.Min)
_MATRIX = (sympy.MatrixBase, sympy.MatrixExpr)
_POINTS = 6
_DIGITS = 1000
_MAX_TRIES = 200


def prepare() -> None:
    """Take `eval` out of SymPy, and pay for the parser's slow first use before any deadline runs."""
    # `sympy.simplify` imports this module on first use, and the module needs the real parser to load.
    importlib.import_module("sympy.physics.units")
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
    """Text that is not LaTeX equals nothing. Raises `Undecided` where SymPy fails on what it has read."""
    try:
        return _same(_read(answer), _read(gold))
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        raise Undecided(repr(error)) from error


def _numeral(text: str, *_: Any, **__: Any) -> Any:
    """Stand in for SymPy's string parser. Decimals become exact, so no rounding can make two values equal."""
    if not _NUMERAL.fullmatch(text):
        raise ValueError("only numerals are read from strings")
    return sympy.Rational(text)


def _read(latex: str) -> Any:
    latex = latex.replace("°", r"^\circ").replace("<=", r"\le ").replace(">=", r"\ge ")
    settings = ConversionConfig(lowercase_symbols=False, interpret_as_mixed_fractions=False)
    try:
        value = latex2sympy(latex, convert_degrees=True, normalization_config=None, conversion_config=settings)
    except Exception as error:
        # The parser raises a plain `Exception` for bad syntax. Any other type is a fault in the parser.
        if type(error) is not Exception:
            raise
        return None
    if "!!" in latex:
        # The parser takes the double factorial n!! for (n!)!.
        n = sympy.Wild("n")
        value = value.replace(sympy.factorial(sympy.factorial(n)), sympy.factorial2(n))
    return value.xreplace({symbol: sympy.I for symbol in value.free_symbols if symbol.name == "i"})


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, _MATRIX) and isinstance(theirs, _MATRIX):
        ours, theirs = sympy.Matrix(ours.doit()), sympy.Matrix(theirs.doit())
        return ours.shape == theirs.shape and all(map(_same, ours, theirs))
    if isinstance(ours, sympy.Expr) and isinstance(theirs, sympy.Expr):
        return not ours.has(sympy.zoo, sympy.nan) and (ours == theirs or _same_expression(ours, theirs))
    if isinstance(ours, sympy.Rel) and isinstance(theirs, sympy.Rel):
        return _same_relation(ours, theirs)
    if isinstance(ours, sympy.And) and isinstance(theirs, sympy.And) and len(ours.args) == len(theirs.args):
        return all(any(_same(one, other) for one in ours.args) for other in theirs.args)
    return ours is not None and bool(ours == theirs)


def _same_expression(ours: Any, theirs: Any) -> bool:
    """Whether two expressions are equal at several points, or else simplify to the same."""
    ours, theirs = ours.doit(), theirs.doit()
    has_symbols = bool(ours.free_symbols or theirs.free_symbols)
    for tried, (one, other) in enumerate(_values_at_points(ours, theirs), 1):
        if not (one.is_number and other.is_number):
            break
        if not _vanishes(one - other):
            return False
        if tried == _POINTS or not has_symbols:
            return True
    return bool(ours == theirs or sympy.simplify(ours - theirs) == 0)


def _same_relation(ours: Any, theirs: Any) -> bool:
    """Whether one is a multiple of the other, and for inequalities a positive one."""
    ours, theirs = (each.reversed if ">" in each.rel_op else each for each in (ours, theirs))
    if ours.rel_op != theirs.rel_op:
        return False
    one, other = ((each.lhs - each.rhs).doit() for each in (ours, theirs))
    # The values at any one point give the only multiple that is possible.
    first, second = next(_values_at_points(one, other), (one, other))
    ratio = first / second if first.is_number and second.is_number else sympy.simplify(one / other)
    if not (ratio.is_number and ratio.is_finite) or _vanishes(ratio) or not _same_expression(one, ratio * other):
        return False
    return ours.rel_op in ("==", "!=") or bool(ratio.is_positive)


def _values_at_points(ours: Any, theirs: Any) -> Iterator[tuple[Any, Any]]:
    """Yield both values at fixed points, but not where either is undefined or both are zero, which shows nothing."""
    symbols = sorted(ours.free_symbols | theirs.free_symbols, key=str)
    both = sympy.Tuple(ours, theirs)
    counting = [term for term in both.atoms(sympy.factorial, sympy.factorial2, sympy.binomial) if term.free_symbols]
    counts = {symbol for term in counting for symbol in term.free_symbols}
    # "n choose 30" is zero until n reaches 30, so every other point lies beyond the numbers in such terms.
    beyond = max((abs(number) for term in counting for number in term.atoms(sympy.Integer)), default=0)
    # |x + 500| differs from x + 500 only far from zero.
    reach = 10**4 if both.has(*_PIECEWISE) else 1
    draw = random.Random(0)
    for index in range(_MAX_TRIES if counts else 2 * _POINTS if symbols else 1):
        # Factorials are exact and quick at whole numbers, and very slow elsewhere.
        point = {each: sympy.Integer(draw.randrange(1, 25) + index % 2 * beyond) for each in symbols if each in counts}
        point |= {each: _sample(index, draw) * (reach if index < 2 else 1) for each in symbols if each not in counts}
        one, other = ours.xreplace(point), theirs.xreplace(point)
        if not (one - other).has(sympy.nan, sympy.zoo) and (one, other) != (0, 0):
            yield one, other


def _sample(index: int, draw: random.Random) -> Any:
    """Values are positive at the first point, negative at the second and mixed after that, so that |x| is not x."""
    sign = (1, -1)[index] if index < 2 else draw.choice((1, -1))
    return sympy.Rational(sign * draw.randrange(1009, 1009 * 3 ** (index % _POINTS + 1)), 2003)


def _vanishes(number: Any) -> bool:
    """Whether a number is zero, exactly or to `_DIGITS` digits."""
    try:
        return bool(number.evalf(15, maxn=_DIGITS, strict=True) == 0)
    except PrecisionExhausted:
        # The cancellation may be in one term only, so the whole must be tiny too.
        return bool(abs(number.evalf(15, maxn=_DIGITS)) <= sympy.Rational(1, 10 ** (_DIGITS // 4)))
