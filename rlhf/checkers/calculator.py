"""Arithmetic on text that a model wrote. Nothing in it is run, and the work is bounded."""

import ast
import operator
import re
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

from rlhf.checkers.numbers import DIGITS, plain

LONGEST, MOST_BITS = 200, 1000  # characters of an expression, and bits of any value within it
SIGNS = {"×": "*", "·": "*", "x": "*", "\\times": "*", "\\cdot": "*", "÷": "/", "\\div": "/"}
OPERATIONS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def calculate(expression: str) -> Fraction:
    """The exact value of numbers, + − × ÷ ^ and brackets. A ValueError says what else it holds."""
    if len(expression) > LONGEST:
        raise ValueError("the expression is too long")
    text = plain(expression.replace("**", "^").replace("%", "?")).strip()  # a % is ambiguous
    for sign, usual in SIGNS.items():
        text = text.replace(sign, usual)
    if re.search(r"[^-+*/^() ]", re.sub(DIGITS, "", text)):
        raise ValueError("write only numbers, + - * / ^ and brackets")
    # Python parses the shape, with a name in the place of each number.
    numbers = (Fraction(re.sub("[, ]", "", x)) for x in re.findall(DIGITS, text))
    try:
        tree = ast.parse(re.sub(DIGITS, " n ", text).replace("^", "**").strip(), mode="eval")
    except SyntaxError:
        raise ValueError("the expression is not whole") from None

    def value(node: ast.expr) -> Fraction:
        match node:
            case ast.Name():
                return next(numbers)
            case ast.UnaryOp(op, operand):
                return OPERATIONS[type(op)](value(operand))
            case ast.BinOp(left, op, right) if type(op) in OPERATIONS:
                return apply(op, value(left), value(right))
        raise ValueError("the expression is not whole")

    return value(tree.body)


def apply(op: ast.operator, a: Fraction, b: Fraction) -> Fraction:
    if isinstance(op, ast.Pow) and (b.denominator != 1 or abs(b) > MOST_BITS):
        raise ValueError("a power must be a small whole number")
    try:
        result = OPERATIONS[type(op)](a, b)
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    if max(result.numerator.bit_length(), result.denominator.bit_length()) > MOST_BITS:
        raise ValueError("the result has too many digits")
    return result


def decimal(number: Fraction) -> str:
    """A whole number in full, and any other to twelve digits."""
    if number.denominator == 1:
        return str(number)
    return f"{Context(prec=12).divide(Decimal(number.numerator), number.denominator):f}"
