"""The value of a small constant expression, in bounded time, so that most answers never need a worker."""

import math
import re
from fractions import Fraction

Number = Fraction | float

_TOKEN = re.compile(r"\d+\.?\d*|\.\d+|\\[a-zA-Z]+|\S")
_CLOSERS = {"(": ")", "{": "}"}
_MOST_BITS = 8192
_MOST_NESTING = 40


def evaluate(latex: str) -> Number | None:
    """A fraction where the value is exact, a float where it is only close, and None where it is out of reach."""
    parser = _Parser(latex)
    try:
        value = parser.sum()
    except (ValueError, ArithmeticError):
        return None
    return value if parser.peek() == "" else None


def far_apart(one: Number, other: Number) -> bool:
    """Whether two values differ by far more than rounding can explain."""
    return all(-1e100 < value < 1e100 for value in (one, other)) and not math.isclose(one, other, rel_tol=1e-6)


class _Parser:
    def __init__(self, latex: str) -> None:
        self._tokens = ["", *reversed(_TOKEN.findall(latex))]
        self._depth = 0

    def peek(self) -> str:
        return self._tokens[-1]

    def take(self, *tokens: str) -> str:
        return self._tokens.pop() if self.peek() in tokens else ""

    def sum(self) -> Number:
        total = self.product()
        while sign := self.take("+", "-"):
            term = self.product()
            total = total + term if sign == "+" else total - term
            if isinstance(total, float) and abs(total) < 1e-4 * math.fabs(term):
                raise ArithmeticError("too many digits cancelled")
        return _bounded(total)

    def product(self) -> Number:
        value = self.power()
        while True:
            if self.take("/"):
                value /= self.power()
            elif self.take(r"\cdot") or self.peek() in ("(", r"\frac", r"\sqrt", r"\pi"):
                value *= self.power()
            else:
                return value
            _bounded(value)

    def power(self) -> Number:
        self._depth += 1
        if self._depth > _MOST_NESTING:
            raise ValueError("nested too deeply")
        if sign := self.take("+", "-"):
            value = self.power() * (-1 if sign == "-" else 1)
        else:
            value = self.atom()
            if self.take("^"):
                value = _raised(value, self.power())
        self._depth -= 1
        return value

    def atom(self) -> Number:
        if opener := self.take(*_CLOSERS):
            value = self.sum()
            if not self.take(_CLOSERS[opener]):
                raise ValueError("unbalanced")
            return value
        if self.take(r"\frac"):
            return self.argument() / self.argument()
        if self.take(r"\sqrt"):
            return _raised(self.argument(), Fraction(1, 2))
        if self.take(r"\pi"):
            return math.pi
        value = Fraction(self.peek())
        self._tokens.pop()
        return value

    def argument(self) -> Number:
        if self.peek() != "{":
            raise ValueError("no argument")
        return self.atom()


def _raised(base: Number, exponent: Number) -> Number:
    if isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1:
        if _bits(base) * abs(exponent) > _MOST_BITS:
            raise OverflowError
        return base**exponent.numerator
    return _bounded(math.pow(base, exponent))


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _bounded(value: Number) -> Number:
    if _bits(value) > _MOST_BITS if isinstance(value, Fraction) else not 1e-100 < abs(value) < 1e100:
        raise OverflowError
    return value
