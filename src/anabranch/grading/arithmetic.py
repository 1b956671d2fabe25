"""The value of a small constant expression, found in bounded time, so that most answers never need a worker."""

import ast
import math
import operator
import re
from fractions import Fraction

Number = Fraction | float

_TOKEN = re.compile(r"(?P<numeral>\d+\.?\d*|\.\d+)|\\[a-zA-Z]+|\S")
# Python's parser reads the tokens in these spellings, so `\frac{1}{2}` becomes `frac[..][..]`. Nothing is executed.
_AS_PYTHON = {"^": "**", "{": "[", "}": "]", r"\cdot": "*", r"\frac": "frac", r"\sqrt": "sqrt", r"\pi": "pi"}
_AS_PYTHON |= {symbol: symbol for symbol in "+-/()"}
_IMPLIED_PRODUCT = re.compile(r"(?:(?<=[)\]])|(?<=pi))(?= (?:\((?!')|frac|sqrt|pi))")  # as in 2(3) and 2\pi
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_MAX_BITS = 8192


def evaluate(latex: str) -> Number | None:
    """Return a fraction where the value is exact, a float where it is only close, and None where it is out of reach."""
    try:
        words = [f"('{token[0]}')" if token["numeral"] else _AS_PYTHON[token[0]] for token in _TOKEN.finditer(latex)]
        source = _IMPLIED_PRODUCT.sub(" *", " ".join(words))
        return _value(ast.parse(source, mode="eval").body)
    except (KeyError, SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError):
        return None


def far_apart(one: Number, other: Number) -> bool:
    """Whether two values differ by far more than rounding can explain."""
    return -1e100 < one < 1e100 and -1e100 < other < 1e100 and not math.isclose(one, other, rel_tol=1e-6)


def _value(node: ast.expr) -> Number:
    match node:
        case ast.Constant(str(numeral)):
            return Fraction(numeral)
        case ast.Name("pi"):
            return math.pi
        case ast.List([inner]) | ast.UnaryOp(ast.UAdd(), inner):
            return _value(inner)
        case ast.UnaryOp(ast.USub(), inner):
            return -_value(inner)
        case ast.Subscript(ast.Name("sqrt"), inner):
            return power(_value(inner), Fraction(1, 2))
        case ast.Subscript(ast.Subscript(ast.Name("frac"), numerator), denominator):
            return bounded(_value(numerator) / _value(denominator))
        case ast.BinOp(base, ast.Pow(), exponent):
            return power(_value(base), _value(exponent))
        case ast.BinOp(left, operation, right):
            first = _value(left)
            result = _OPERATORS[type(operation)](first, _value(right))
            is_sum = isinstance(operation, ast.Add | ast.Sub)
            if is_sum and isinstance(result, float) and abs(result) < 1e-4 * abs(float(first)):
                raise ArithmeticError("too many digits cancelled")
            return bounded(result)
    raise ValueError("not arithmetic")


def power(base: Number, exponent: Number) -> Number:
    if isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1:
        if _bits(base) * abs(exponent) > _MAX_BITS:
            raise OverflowError
        return base**exponent.numerator
    return bounded(math.pow(base, exponent))


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def bounded(value: Number) -> Number:
    in_range = _bits(value) <= _MAX_BITS if isinstance(value, Fraction) else 1e-100 < abs(value) < 1e100
    if not in_range:
        raise OverflowError
    return value
