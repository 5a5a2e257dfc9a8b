"""A row's tests, in the layouts of the common code datasets."""

import ast
import builtins
import io
import json
import symtable
import sys
import tokenize
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ..sandbox.inside.judge import Tests

LAYOUTS = "test_list; test and entry_point; or pairs in inputs and outputs, input_output, tests or test_cases"

_PAIR_COLUMNS = ("input_output", "tests", "test_cases")
# Tests often count on the solution's imports. Taken from the program, these could be anything.
_USUAL_IMPORTS = {
    **dict.fromkeys(
        ["Counter", "OrderedDict", "defaultdict", "deque", "namedtuple"], "from collections import {}"
    ),
    **dict.fromkeys(["Any", "Dict", "List", "Optional", "Set", "Tuple"], "from typing import {}"),
    **dict.fromkeys(["inf", "isclose"], "from math import {}"),
    "Decimal": "from decimal import {}",
    "Fraction": "from fractions import {}",
    "np": "import numpy as {}",
}
_CALL_AND_COMPARE = """
def _plain(value):
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value
try:
    _function = Solution().{name}
except NameError:
    _function = {name}
for _arguments, _expected in __import__("json").loads({cases!r}):
    _result = _plain(_function(*_arguments))
    assert _result == _expected or [_result] == _expected
"""


@dataclass(frozen=True)
class Pair:
    stdin: str
    stdout: str


@dataclass(frozen=True)
class Calls:
    """Tests that call into the program."""

    tests: Tests
    stub: str = ""
    """The prompt, if it is code that the reply goes on from."""


def read_tests(row: Mapping[str, Any], info: Any, answer: Any) -> Calls | list[Pair]:
    """Raises `ValueError` with the reason. A problem's info or answer may hold the tests' columns too."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of escapes such as "\d" in a dataset's strings.
        for place in (row, info, answer):
            if isinstance(cells := _decoded(place), Mapping) and (found := _read(cells, row.get("prompt"))):
                return found
    raise ValueError(f"it has no tests. They are read from the columns {LAYOUTS}")


def _read(cells: Mapping[str, Any], prompt: Any) -> Calls | list[Pair] | None:
    if cells.get("test_list"):
        names = ("test_imports", "test_setup_code", "test_list")
        return Calls(_tests("\n".join(line for name in names for line in _lines(cells.get(name), name))))
    if cells.get("test") and cells.get("entry_point"):
        return _human_eval(str(cells["test"]), str(cells["entry_point"]).strip(), cells.get("prompt", prompt))
    for table in (cells, *(_decoded(cells.get(name)) for name in _PAIR_COLUMNS)):
        if pairs := _pairs(table, is_row=table is cells):
            name = cells.get("fn_name") or (isinstance(table, Mapping) and table.get("fn_name"))
            return _called_by_name(str(name), pairs) if name else [Pair(*map(_text, pair)) for pair in pairs]
    return None


def _human_eval(test: str, entry_point: str, prompt: Any) -> Calls:
    stub = ""
    with suppress(SyntaxError, ValueError):
        if isinstance(prompt, str) and defined_names(prompt):
            stub = prompt
    if "check" in defined_names(_parsed(test)):
        test += f"\ncheck({entry_point})"
    roots = [node.id for node in ast.walk(_parsed(entry_point)) if isinstance(node, ast.Name)]
    return Calls(_tests(test, stub, roots), stub)


def _called_by_name(name: str, pairs: list[tuple[Any, Any]]) -> Calls:
    if not name.isidentifier():
        raise ValueError(f"its fn_name, {name!r:.40}, is not a name")
    try:
        # Some datasets have the arguments as text, one a line.
        cases = [
            ([*map(json.loads, given.splitlines())], json.loads(due))
            if isinstance(given, str)
            else (given, due)
            for given, due in pairs
        ]
        text = json.dumps([[list(given), due] for given, due in cases])
    except (TypeError, ValueError):
        raise ValueError("with fn_name, each input must be a list of arguments, or JSON lines") from None
    return Calls(Tests("", ["Solution", name], _CALL_AND_COMPARE.format(name=name, cases=text)))


def _tests(source: str, helpers: str = "", entry_points: list[str] | None = None) -> Tests:
    """The tests alone decide which names are the program's, so it cannot replace `abs` or a helper."""
    nodes = list(ast.walk(_parsed(source)))
    if not any(isinstance(node, ast.Assert | ast.Raise) or "assert" in _called(node) for node in nodes):
        raise ValueError("its tests assert nothing")
    called = [name for node in nodes if (name := _called(node))]
    dotted = {getattr(node.value, "id", "") for node in nodes if isinstance(node, ast.Attribute)}
    free = sorted(_free_names(source) - _bound_names(helpers) - set(entry_points or ()))
    imports = {name: _USUAL_IMPORTS[name] for name in free if name in _USUAL_IMPORTS}
    imports |= {name: "import {}" for name in free if name in sys.stdlib_module_names & dotted - {*called}}
    names = [
        *(entry_points or ()),
        *(name for name in free if name not in imports and not hasattr(builtins, name)),
    ]
    # With no other candidate, the task is to write a function that has a built-in's name, such as sum.
    names = names or [name for name in called if name in free][:1]
    if not names:
        raise ValueError("its tests use nothing of the program's")
    return Tests("\n".join([*(line.format(name) for name, line in imports.items()), helpers]), names, source)


def defined_names(source: str | ast.Module) -> set[str]:
    """The functions and classes at the top of some code."""
    tree = ast.parse(source) if isinstance(source, str) else source
    return {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def _called(node: ast.AST) -> str:
    return str(getattr(node.func, "id", getattr(node.func, "attr", ""))) if isinstance(node, ast.Call) else ""


def _bound_names(source: str) -> set[str]:
    symbols = symtable.symtable(source, "tests.py", "exec").get_symbols()
    return {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}


def _free_names(source: str) -> set[str]:
    def read_in(table: symtable.SymbolTable) -> Iterator[str]:
        yield from (
            each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()
        )
        for child in table.get_children():
            yield from read_in(child)

    return set(read_in(symtable.symtable(source, "tests.py", "exec"))) - _bound_names(source)


def _parsed(source: str) -> ast.Module:
    try:
        compile(source, "tests.py", "exec", dont_inherit=True)
        return ast.parse(source)
    except (SyntaxError, RecursionError) as error:
        raise ValueError(f"its tests are not valid Python: {error}") from None


def _pairs(table: Any, *, is_row: bool) -> list[tuple[Any, Any]]:
    if isinstance(table, list) and all(isinstance(each, Mapping) for each in table):
        if any("input" not in each or "output" not in each for each in table):
            raise ValueError("each of its tests must have an input and an output")
        return [(each["input"], each["output"]) for each in table]
    # In a row, the singular is more often a part of the prompt and a model answer.
    for one, other in [("inputs", "outputs"), ("input", "output")][: 1 if is_row else 2]:
        if isinstance(table, Mapping) and table.get(one) is not None:
            given, due = _decoded(table[one]), _decoded(table.get(other))
            if not (isinstance(given, list) and isinstance(due, list) and len(given) == len(due)):
                raise ValueError(f"its {one} and {other} must be two lists of the same length")
            return list(zip(given, due, strict=True))
    return []


def _text(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(type(line) in (str, int, float) for line in lines):
        raise ValueError(f"an input or output must be text or a list of lines, not {value!r:.60}")
    return "\n".join(map(str, lines))


def _lines(value: Any, name: str) -> list[str]:
    lines = _decoded(value) or []
    if isinstance(lines, str):
        return [lines]
    if not (isinstance(lines, list) and all(isinstance(line, str) for line in lines)):
        raise ValueError(f"its {name} must be a list of lines of code, not {value!r:.60}")
    return lines


def _decoded(value: Any) -> Any:
    """In a CSV cell, a list is text: JSON, or as Python prints it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        try:
            decoded = ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError):
            return value
        # Python would join the strings of an array as NumPy prints it, with no commas.
        tokens = tokenize.generate_tokens(io.StringIO(value.strip()).readline)
        kinds = (each.type for each in tokens if each.type != tokenize.NL)
        if (tokenize.STRING, tokenize.STRING) in pairwise(kinds):
            raise ValueError(f"the list {value!r:.60} has no commas. Save the data as JSONL or Parquet")
        return decoded
    return value
