"""The built-in calculator. It parses arithmetic and evaluates no code, and bounds on size also bound its time."""

import ast
import operator
import re
from decimal import Context
from fractions import Fraction

from anabranch.core.calls import CallError
from anabranch.grading.arithmetic import Number, bounded, power

_MAX_CHARACTERS = 1000
_DIGITS = Context(prec=12)
_NUMERAL = re.compile(r"\d{1,3}(?:,\d{3})+(?:\.\d*)?|\d+\.?\d*|\.\d+")
_SIGNS = str.maketrans({"×": "*", "÷": "/", "−": "-", "^": "**", "$": ""})
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: power,
}


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers with + - * / // % ** and brackets, such as (48 + 2) / 5.
    """
    if len(text := str(expression)) > _MAX_CHARACTERS:
        raise CallError(f"An expression may have {_MAX_CHARACTERS} characters at most.")
    # As strings, numerals keep their exact values and may have leading zeros.
    source = _NUMERAL.sub(lambda numeral: f"('{numeral[0].replace(',', '')}')", text.translate(_SIGNS).strip())
    try:
        if "'" in text or '"' in text:
            raise ValueError("not arithmetic")
        value = Fraction(_value(ast.parse(source, mode="eval").body))
    except ZeroDivisionError:
        raise CallError("Division by zero.") from None
    except OverflowError:
        raise CallError("The result is out of range.") from None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise CallError("Use only numbers, + - * / // % ** and brackets.") from None
    if value.denominator == 1:
        return str(value.numerator)
    return f"{_DIGITS.divide(value.numerator, value.denominator).normalize():f}"


def _value(node: ast.expr) -> Number:
    match node:
        case ast.Constant(str(numeral)):
            return Fraction(numeral)
        case ast.UnaryOp(ast.UAdd() | ast.USub() as sign, inner):
            return -_value(inner) if isinstance(sign, ast.USub) else _value(inner)
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            return bounded(Fraction(_OPERATORS[type(operation)](_value(left), _value(right))))
    raise ValueError("not arithmetic")
