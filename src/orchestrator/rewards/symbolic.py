"""The `math` grader: math-verify, without its `eval`. Only a worker process imports this."""

import ast
import logging
import re
from typing import Any

import math_verify
import sympy  # type: ignore[import-untyped]
from sympy.parsing import sympy_parser  # type: ignore[import-untyped]

from .answers import after_thinking, references

_DELIMITED = re.compile(r"(?<!\\)\$.*\$|\\boxed|\\\(|\\\[", re.DOTALL)
_PROSE = re.compile(r"(?<![\\A-Za-z{])[A-Za-z]{2,}\W+[A-Za-z]{2,}|(?<![\\A-Za-z{])[A-Za-z]{5}")


def forbid_eval() -> None:
    """Replace sympy's parser, in this process.

    math-verify hands it pieces of the completion, directly and through `sympify`, and it runs them as
    Python. Only patterns in two other libraries keep those pieces to digits and operators.
    """
    sympy_parser.parse_expr = math_verify.parser.parse_expr = _parse_arithmetic
    sympy_parser.eval_expr = _refuse
    # It warns that its own timeouts are off. They would score a slow answer as wrong; ours report a failure.
    logging.getLogger("math_verify").setLevel(logging.ERROR)


def math(completion: str, answer: Any) -> float:
    given = _parse(after_thinking(completion))
    for reference in references(answer):
        expected = _parse(reference) or _parse(f"${reference}$")
        if not expected:
            raise ValueError(f"math-verify cannot read the reference answer {reference[-80:]!r}.")
        if math_verify.verify(expected, given, timeout_seconds=None):
            return 1.0
    return 0.0


def _parse(text: str) -> list[Any]:
    text = text.strip()
    if marked := re.search(r"#### *(.+)\Z", text):
        text = marked[1]
    if text and not _DELIMITED.search(text) and not _PROSE.search(text):
        # Left bare, x^2+1 would be searched for a number.
        text = f"${text.removesuffix('.')}$"
    return list(math_verify.parse(text, parsing_timeout=None))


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
