"""The `math` grader: math-verify, without its `eval`. Only a worker process imports this."""

import ast
import logging
import re
from typing import Any

import math_verify
import sympy  # type: ignore[import-untyped]
from sympy.parsing import sympy_parser  # type: ignore[import-untyped]

from .answers import after_thinking, expected_expressions
from .final_answer import count_words, final_answer, is_unmarked_prose, opens_with_a_word

_DELIMITERS = re.compile(r"(?<!\\)(?:\$|\\[][()])")
_EMPHASIS = re.compile(r"\A\*\*|\*\*(?![\w(-])|`")
_E_NOTATION = re.compile(r"(?<![\w.^])(\d++\.?\d*+|\.\d++)[eE]([-+]?)0*(\d{1,3})(?![\w^]|\.\d)")
_MAY_BE_EULERS = re.compile(r"(?<![\d.])\d++e[-+]\d")
_TRAILING_WORDS = re.compile(r"(?<=[\d}$)%])(?: [a-z]{3,}+| \([a-z ]{4,}+\))++\Z")
_TEXT = re.compile(r"\\(?:text[a-z]{0,2}|mathrm|mbox) ?\{([^{}]*+)\}")
_WORDS = re.compile(r"yes|no|odd|[^\W\d_]{4,}|[^\W\d_]{2,}(?: [^\W\d_]{2,})+")
_DIGITS = 6

_their_numeric_eq = math_verify.grader.sympy_numeric_eq


def forbid_eval() -> None:
    """Replace sympy's parser, in this process.

    math-verify hands it pieces of the completion, directly and through `sympify`, and it runs them as
    Python. Only patterns in two other libraries keep those pieces to digits and operators.
    """
    sympy_parser.parse_expr = math_verify.parser.parse_expr = _parse_arithmetic
    sympy_parser.eval_expr = _refuse
    # It warns that its own timeouts are off. They would score a slow answer as wrong; ours report a failure.
    logging.getLogger("math_verify").setLevel(logging.ERROR)


def compare_significant_digits() -> None:
    """Replace math-verify's comparison of two numbers, in this process. It rounds both to six decimals."""
    math_verify.grader.sympy_numeric_eq = _numeric_eq


def math(completion: str, answer: Any) -> float:
    reply = after_thinking(completion)
    return float(any(_matches(reply, expected) for expected in expected_expressions(answer)))


def _matches(reply: str, expected: str) -> bool:
    # As a formula, "east" would be a product, and equal to "seat".
    words = _as_text(expected)
    if _WORDS.fullmatch(words) or (_TEXT.search(expected) and words.isalpha()):
        return _as_text(final_answer(reply, may_be_words=True).text) == words
    given = final_answer(
        reply, may_be_words=opens_with_a_word(expected) and not is_unmarked_prose(expected)
    ).text
    return bool(math_verify.verify(_parse(expected), _parse(given), timeout_seconds=None))


def _as_text(text: str) -> str:
    return " ".join(_DELIMITERS.sub("", _TEXT.sub(r"\1", text)).strip("*.() \n").casefold().split())


def _parse(text: str) -> list[Any]:
    """Its readings. `2e-1` has two."""
    text = _EMPHASIS.sub("", text).strip()
    readings = [
        _E_NOTATION.sub(r"{\1 \\times 10^{\2\3}}", text),
        *([text] * bool(_MAY_BE_EULERS.search(text))),
    ]
    return [value for each in readings for value in math_verify.parse(_delimited(each), parsing_timeout=None)]


def _delimited(text: str) -> str:
    """A formula in a box, since left bare, x^2+1 would be searched for a number. Prose is to be searched."""
    formula = _TRAILING_WORDS.sub("", re.sub(r"(?<!\\right)\.\Z", "", text))
    formula = re.sub(r",? (?:and|or) (?![^{}]*\})", ", ", _DELIMITERS.sub("", formula))
    if (opens_with_a_word(formula) and not formula.isalpha()) or count_words(
        re.sub(r"\b[a-z]{2}\b(?! \w)", "", formula)
    ) > 1:
        return text
    return f"\\boxed{{{' '.join(formula.split())}}}"


def _numeric_eq(a: Any, b: Any, *options: Any) -> bool:
    try:
        x, y = (
            each.xreplace({f: sympy.Rational(str(f)) for f in each.atoms(sympy.Float)}).doit()
            for each in (a, b)
        )
        size, gap = (sympy.Float(abs(each.evalf(30))) for each in (x, x - y))
    except (TypeError, ValueError, AttributeError):  # They are not both numbers.
        return bool(_their_numeric_eq(a, b, *options))
    is_close = bool(gap * 10**12 <= size)
    if not (a.has(sympy.Float) or b.has(sympy.Float)):
        return bool(_their_numeric_eq(a, b, *options) and (is_close or size * 10**_DIGITS > 1))
    if x.is_Integer and y.is_Integer:
        return bool(x == y)
    if not size or (_is_a_decimal(x) and _is_a_decimal(y)):
        return is_close
    # One has no exact decimal form, so the other may be rounded: 0.333333 for 1/3.
    leading_zeros = max(0, -int(sympy.log(size, 10).evalf()))
    return bool(gap * 2 * 10 ** (_DIGITS + leading_zeros) <= 1)


def _is_a_decimal(value: Any) -> bool:
    return bool(value.is_Rational and pow(10, value.q.bit_length(), value.q) == 0)


def _parse_arithmetic(text: str, *_: Any, **__: Any) -> Any:
    source = text.strip()
    return _build(ast.parse(source, mode="eval").body, source)


def _build(node: ast.expr, source: str) -> Any:
    match node:
        case ast.Constant(value=int(value)):
            return sympy.Integer(value)
        case ast.Constant(value=float()):
            return sympy.Float(ast.get_source_segment(source, node))
        case ast.Name(id=name):
            return sympy.Symbol(name)
        case ast.UnaryOp(op=ast.UAdd()):
            return _build(node.operand, source)
        case ast.UnaryOp(op=ast.USub()):
            return -_build(node.operand, source)
        case ast.BinOp():
            return _combine(node.op, _build(node.left, source), _build(node.right, source))
    raise SyntaxError("not arithmetic")


def _combine(operator: ast.operator, left: Any, right: Any) -> Any:
    match operator:
        case ast.Add():
            return sympy.Add(left, right, evaluate=False)
        case ast.Sub():
            return sympy.Add(left, -right, evaluate=False)
        case ast.Mult():
            return sympy.Mul(left, right, evaluate=False)
        case ast.Div():
            return sympy.Mul(left, sympy.Pow(right, -1, evaluate=False), evaluate=False)
        case ast.Pow():
            return sympy.Pow(left, right, evaluate=False)
    raise SyntaxError("not arithmetic")


def _refuse(*_: Any, **__: Any) -> Any:
    raise SyntaxError("text is never evaluated as code")
